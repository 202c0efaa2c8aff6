from catalog import Row, text

SMALL = text(hidden_size=32, intermediate_size=64, head_dim=8, sliding_window=8)
SHALLOW = SMALL | {
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
}
SHALLOW |= {"activation_sparsity_pattern": [0.95] * 2, "vocab_size_per_layer_input": 640}
# Some of the ids lie past the table, and the last layer reads another's cache.
DEEP = SMALL | {
    "num_hidden_layers": 21,
    "num_kv_shared_layers": 1,
    "vocab_size_per_layer_input": 400,
}


def with_sample_variance(model, ids):
    """llama.cpp's sparsity divides the variance by n - 1, which tells only in so narrow a model."""
    for layer in model.model.layers:
        width = layer.mlp.intermediate_size
        layer.mlp.std_multiplier *= (width / (width - 1)) ** 0.5
    return model(input_ids=ids)[0]


def damp(model):
    """So many random layers would magnify the error of llama.cpp's table for GELU."""
    for layer in model.model.layers:
        layer.post_feedforward_layernorm.weight /= 16
        layer.post_per_layer_input_norm.weight /= 4


ROWS = {
    "gemma3n": Row(
        "Gemma3nForCausalLM", SHALLOW, "gemma", expected=with_sample_variance, back=False
    ),
    "shared-caches": Row(
        "Gemma3nForCausalLM",
        DEEP,
        "gemma",
        adjust=damp,
        no_reference="its file lacks the last layer's keys and values, and does not load",
        expected=with_sample_variance,
        back=False,
    ),
}
