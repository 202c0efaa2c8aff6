from catalog import Row, noise, text, tiny

SETTINGS = text(num_hidden_layers=4, head_dim=32, sliding_window=8, num_experts=12)
SETTINGS |= {
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}


def add_what_the_reference_reads(folder):
    own = {"no_rope_layer_indices": [0, 1, 3], "router_expert_bias": False}
    tiny.edit_json(folder / "config.json", **own, router_score_function="sigmoid")
    names = [f"model.layers.{layer}.mlp.gate.expert_bias" for layer in (2, 3)]
    tiny.edit_weights(folder, lambda weights: weights | {n: noise(n, [12]) for n in names})


ROWS = {"flint": Row("FlintForCausalLM", SETTINGS, prepare=add_what_the_reference_reads)}
