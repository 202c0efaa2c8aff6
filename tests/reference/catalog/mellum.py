from catalog import Row, noise, text, tiny

ROPE = {
    tiny.FULL: tiny.YARN | {"rope_theta": 5000.0},
    tiny.SLIDING: {"rope_type": "default", "rope_theta": 500.0},
}
SETTINGS = text(
    head_dim=32, sliding_window=8, layer_types=[tiny.SLIDING, tiny.FULL], rope_parameters=ROPE
)
SETTINGS |= {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}


def add_mtp_layer(folder):
    def add(weights):
        first = [name for name in weights if name.startswith("model.layers.0.")]
        shapes = {name.replace("model.", "mtp."): weights[name].shape for name in first}
        norms = ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
        shapes |= {f"mtp.{name}.weight": (64,) for name in norms} | {"mtp.fc.weight": (64, 128)}
        return weights | {name: noise(name, shape).bfloat16() for name, shape in shapes.items()}

    tiny.edit_weights(folder, add)
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)


ROWS = {
    "mellum": Row("MellumForCausalLM", SETTINGS, back=False),
    "mtp": Row("MellumForCausalLM", SETTINGS, prepare=add_mtp_layer, back=False),
}
