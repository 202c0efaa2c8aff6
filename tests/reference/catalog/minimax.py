from catalog import Row, text

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "scoring_func": "sigmoid"}
M2 = text(**EXPERTS, head_dim=32, rotary_dim=16)
SPARSE = {"sparse_num_index_heads": 2, "sparse_index_dim": 32, "sparse_block_size": 32}
SPARSE |= {"sparse_topk_blocks": 2, "sparse_local_block": 1, "sparse_attention_freq": [0, 1]}
M3 = M2 | {"partial_rotary_factor": 0.5, "intermediate_size": 32, "dense_intermediate_size": 96}
M3 |= {"shared_intermediate_size": 32, "n_shared_experts": 1}
M3_PUBLISHED = {"sparse_attention_config": SPARSE, "moe_layer_freq": [0, 1]}

ROWS = {
    "m2": Row("MiniMaxM2ForCausalLM", M2),
    "m3-text": Row(
        "MiniMaxM3VLForCausalLM",
        M3 | M3_PUBLISHED,
        no_reference="it knows neither this class nor its fused MLPs",
        back=False,
    ),
}
