from catalog import Row, text

ROWS = {
    "nemotron": Row("NemotronForCausalLM", text(head_dim=32, attention_bias=True, mlp_bias=True))
}
