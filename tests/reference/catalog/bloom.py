from catalog import Row, text, tiny

# ALiBi's slopes have a second rule for a number of heads that is no power of two.
SETTINGS = text(
    hidden_size=96,
    num_attention_heads=6,
    num_key_value_heads=...,
    intermediate_size=...,
    max_position_embeddings=...,
)


def as_first_published(folder):
    """A bare body, which still generates text through its tied embeddings."""
    tiny.edit_weights(
        folder, lambda weights: {n.removeprefix("transformer."): w for n, w in weights.items()}
    )
    tiny.edit_json(
        folder / "config.json", ["hidden_size"], n_embed=96, architectures=["BloomModel"]
    )


ROWS = {
    "bloom": Row("BloomForCausalLM", SETTINGS | {"seq_length": 256}),
    "bare": Row("BloomForCausalLM", SETTINGS, prepare=as_first_published),
}
