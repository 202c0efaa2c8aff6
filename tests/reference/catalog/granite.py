from catalog import Row, text

GRANITE = text(attention_multiplier=0.2, embedding_multiplier=6.0)
GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 3.0}
EXPERTS = {"num_local_experts": 4}
SHARED = EXPERTS | {"shared_intermediate_size": 32}
WINDOW = GRANITE | {"sliding_window": 8, "num_hidden_layers": 3}

ROWS = {
    "granite": Row("GraniteForCausalLM", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "moe": Row("GraniteMoeForCausalLM", GRANITE | EXPERTS),
    "shared": Row("GraniteMoeSharedForCausalLM", GRANITE | SHARED),
    "swa": Row(
        "GraniteSWAForCausalLM",
        WINDOW | {"layer_rope_theta": [0, 10000.0, 10000.0]},
        differs={"*.rope_pattern": "the reference gives RoPE to layers that have none"},
    ),
    "moe_swa": Row("GraniteMoeSWAForCausalLM", WINDOW | SHARED),
}
