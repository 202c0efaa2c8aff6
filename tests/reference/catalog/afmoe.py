from catalog import Row, text

SETTINGS = text(num_hidden_layers=4, head_dim=32, sliding_window=8, route_scale=2.5)
SETTINGS |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS |= {"route_norm": True, "score_func": "sigmoid"}

ROWS = {
    "trinity": Row("AfmoeForCausalLM", SETTINGS | {"mup_enabled": True}),
    "without-mup": Row(
        "AfmoeForCausalLM",
        SETTINGS,
        differs={"token_embd.weight": "ours undoes the scale that llama.cpp always applies"},
    ),
}
