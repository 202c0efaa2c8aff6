from catalog import Row, text, tiny

SETTINGS = text(intermediate_size=..., head_dim=32, sliding_window=8, num_experts=12)
SETTINGS |= {"num_experts_per_tok": 3, "layer_types": [tiny.SLIDING, tiny.FULL]}
SETTINGS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48}

ROWS = {"kolibri1": Row("Kolibri1ForCausalLM", SETTINGS)}
