from catalog import Row, text

# The published config has `n_ctx`, and the reference converter needs it.
ROWS = {
    "gpt2": Row("GPT2LMHeadModel", text(intermediate_size=..., num_key_value_heads=..., n_ctx=256))
}
