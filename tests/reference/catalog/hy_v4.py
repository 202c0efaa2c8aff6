import tiny_models as tiny

from catalog import Row, text
from catalog.deepseek import INDEXER, PLAIN_ROPE, rename

SETTINGS = text(**tiny.LATENT | INDEXER | PLAIN_ROPE, num_hidden_layers=3, swiglu_limit=1.5)
SETTINGS |= {"n_group": 1, "topk_group": 1}


def publish(folder):
    """`save_pretrained` misplaces `hc_pre`, and gives every gate the name of attention's."""
    layers = [(f"hc_pre.hc_{it}_layer", f"hc_{it}_layer.hc_pre") for it in ("attn", "mlp")]
    gates = [(f"{it}.linear_gate", f"{it}.gate_proj") for it in ("mlp", "shared_experts")]
    rename(folder, *layers, ("hc_pre.hc_head.", "hc_head."), *gates)


ROWS = {"hy4": Row("HYV4ForCausalLM", SETTINGS, prepare=publish)}
