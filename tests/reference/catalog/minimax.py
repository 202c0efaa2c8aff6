import json

from catalog import Row, text

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "scoring_func": "sigmoid"}
M2 = text(**EXPERTS, head_dim=32, rotary_dim=16)
SPARSE = {"sparse_num_index_heads": 2, "sparse_index_dim": 32, "sparse_block_size": 32}
SPARSE |= {"sparse_topk_blocks": 2, "sparse_local_block": 1, "sparse_attention_freq": [0, 1]}
M3 = M2 | {"partial_rotary_factor": 0.5, "intermediate_size": 32, "dense_intermediate_size": 96}
M3 |= {"shared_intermediate_size": 32, "n_shared_experts": 1}
M3_PUBLISHED = {"sparse_attention_config": SPARSE, "moe_layer_freq": [0, 1]}

# The reference takes only heads of the published size, and needs three layers for its names.
VISION = {"hidden_size": 80, "num_attention_heads": 1, "intermediate_size": 48}
VISION |= {"num_hidden_layers": 3, "image_size": 64, "patch_size": 4}


def publish_m3(folder):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= M3_PUBLISHED
    for name in ("layer_types", "mlp_layer_types", "index_n_heads", "index_head_dim"):
        del config["text_config"][name]
    (folder / "config.json").write_text(json.dumps(config))


ROWS = {
    "m2": Row("MiniMaxM2ForCausalLM", M2),
    "m3-text": Row(
        "MiniMaxM3VLForCausalLM",
        M3 | M3_PUBLISHED,
        no_reference="it knows neither this class nor its fused MLPs",
        back=False,
    ),
    "m3": Row(
        "MiniMaxM3SparseForConditionalGeneration",
        {"text_config": M3 | M3_PUBLISHED, "vision_config": VISION, "projector_hidden_size": 96},
        prepare=publish_m3,
        senses=("image",),
        back=False,
    ),
}
