from catalog import Row, text


def make_ternary(model):
    """transformers runs the weights as they are, so rounding must leave them unchanged."""
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.copy_((weight > 0) / 4 - 1 / 8)


SETTINGS = text(hidden_act="silu", tie_word_embeddings=True)

ROWS = {
    "bitnet": Row(
        "BitNetForCausalLM",
        SETTINGS,
        "spm",
        adjust=make_ternary,
        no_reference="it knows only older names for the inner norms",
    )
}
