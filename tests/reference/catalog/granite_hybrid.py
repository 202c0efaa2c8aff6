import json

import tiny_models as tiny

from catalog import Row, text
from catalog.granite import GRANITE, SHARED

MIXER = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
HYBRID = GRANITE | MIXER | {"layer_types": ["mamba", "attention"]}
PLAIN = HYBRID | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}


def as_published(folder):
    """The reference knows only the older names of layers, and transformers would rename them."""
    path = folder / "config.json"
    older = {"linear_attention": "mamba", "full_attention": "attention"}
    kinds = [older[kind] for kind in json.loads(path.read_text())["layer_types"]]
    tiny.edit_json(path, ["model_type"], layer_types=kinds)


def granite(settings):
    return Row("GraniteMoeHybridForCausalLM", settings, prepare=as_published)


ROWS = {
    "moe": granite(HYBRID | SHARED),
    "dense": granite(HYBRID | DENSE),
    "without_mixers": granite(PLAIN | DENSE),
    "moe_without_mixers": granite(PLAIN | SHARED),
    "bamba": Row(
        "BambaForCausalLM",
        text(attn_layer_indices=[1], attn_rotary_emb=8) | MIXER,
        differs={"*.attn_[qk].weight": "the reference pairs whole heads, though half is rotated"},
    ),
}
