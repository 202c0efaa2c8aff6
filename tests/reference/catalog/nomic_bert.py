import tiny_models as tiny

from catalog.bert import SETTINGS, encoder

# As in nomic-embed-text-v1.5, whose config is for the publisher's own code.
ORIGINAL = {
    "n_embd": 64, "n_inner": 96, "n_head": 4, "n_layer": 2, "n_positions": 8192,
    "layer_norm_epsilon": 1e-12, "activation_function": "swiglu", "causal": False,
    "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False, "prenorm": False,
    "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}  # fmt: skip

ROWS = {
    "nomic-bert": encoder(
        "NomicBertModel",
        SETTINGS | {"pad_token_id": 0},
        prepare=lambda folder: tiny.edit_json(folder / "config.json", **ORIGINAL),
    ),
}
