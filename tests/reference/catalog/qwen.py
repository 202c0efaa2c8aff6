from catalog import Row, text

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 48}

ROWS = {
    "qwen2": Row("Qwen2ForCausalLM", text(), "qwen2"),
    "qwen2_moe": Row("Qwen2MoeForCausalLM", text(**SHARED_EXPERT), "qwen2"),
    "qwen3": Row("Qwen3ForCausalLM", text(head_dim=32), "qwen2"),
    "qwen3_moe": Row(
        "Qwen3MoeForCausalLM", text(head_dim=32, norm_topk_prob=True, **EXPERTS), "qwen2"
    ),
}
