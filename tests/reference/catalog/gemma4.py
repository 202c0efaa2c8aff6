from tiny_models import TOKENS

from catalog import Row, text

SIZES = text(head_dim=16, global_head_dim=32, sliding_window=8, num_hidden_layers=4)
SIZES |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
SIZES |= {"vocab_size": TOKENS, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
CAPPED = SIZES | {"final_logit_softcapping": 30.0, "vocab_size_per_layer_input": TOKENS}
DENSE = CAPPED | {"hidden_size_per_layer_input": 8}
DENSE |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
EXPERTS = CAPPED | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
EXPERTS |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EMBEDDING = SIZES | {"hidden_size_per_layer_input": 8, "embedding_dim": 48, "sliding_window": 4}

ROWS = {"gemma4": Row("Gemma4ForCausalLM", DENSE, "gemma4")}
