import tiny_models as tiny

from catalog import Row, text
from catalog.layer_lists import FULL, SLIDING

YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 16.0, "partial_rotary_factor": 0.5}
YARN |= {"original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.01}
PLAIN = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
SETTINGS = text(head_dim=32, sliding_window=8, moe_routed_scaling_factor=2.5)
SETTINGS |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS |= {"shared_expert_intermediate_size": 64, "num_attention_heads_per_layer": [4, 6]}
SETTINGS |= {"layer_types": [FULL, SLIDING], "rope_parameters": {FULL: YARN, SLIDING: PLAIN}}
UNUSUAL = {"layer_types": [SLIDING, FULL], "gating": "per-element"}
UNUSUAL |= {"rope_parameters": {FULL: YARN | {"attention_factor": 1.0}, SLIDING: PLAIN}}


def add_turn_end(folder):
    tokenizer = tiny.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["</assistant>"])
    tokenizer.save(str(folder / "tokenizer.json"))


ROWS = {
    "laguna": Row("LagunaForCausalLM", SETTINGS, prepare=add_turn_end, back=False),
    "unusual": Row(
        "LagunaForCausalLM",
        SETTINGS | UNUSUAL,
        differs={
            "*.sliding_window_pattern": "the reference assumes the published order of layers",
            "*.scaling.attn_factor": "the reference writes only a key that llama.cpp ignores",
        },
        back=False,
    ),
}
