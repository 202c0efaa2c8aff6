from catalog import Row, text

JAMBA = text(num_hidden_layers=4, attn_layer_period=3, attn_layer_offset=2, mamba_d_state=8)

ROWS = {
    "jamba": Row("JambaForCausalLM", JAMBA | {"num_experts": 4}, tokenizer="spm"),
    "dense": Row(
        "JambaForCausalLM", JAMBA | {"num_experts": 1, "num_experts_per_tok": 1}, tokenizer="spm"
    ),
}
