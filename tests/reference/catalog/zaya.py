from tiny_models import TOKENS

from catalog import Row, text

SETTINGS = text(intermediate_size=..., head_dim=32, vocab_size=TOKENS)
SETTINGS |= {"num_experts": 4, "moe_intermediate_size": 32, "router_hidden_size": 32}
SETTINGS |= {"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}


def never_skip(model):
    """On loading, transformers sets the bias for choosing no expert to this, whatever was saved."""
    for layer in model.model.layers:
        layer.mlp.gate.balancing_biases[-1] = -1


ROWS = {"zaya": Row("ZayaForCausalLM", SETTINGS, "gemma4", adjust=never_skip, back=False)}
