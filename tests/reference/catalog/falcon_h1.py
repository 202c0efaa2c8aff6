from catalog import Row, text

MULTIPLIERS = {
    "attention_in_multiplier": 0.9,
    "attention_out_multiplier": 0.7,
    "embedding_multiplier": 5.6,
    "key_multiplier": 1.4,
    "lm_head_multiplier": 0.3,
    "mlp_multipliers": [0.8, 0.6],
    "ssm_in_multiplier": 1.25,
    "ssm_multipliers": [0.35, 0.6, 1.0, 1.5, 0.7],
    "ssm_out_multiplier": 0.45,
}
MIXER = {"mamba_d_ssm": 96, "mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 8}
FALCON = text(head_dim=32, mamba_chunk_size=8, mamba_norm_before_gate=False) | MIXER | MULTIPLIERS

ROWS = {
    "falcon_h1": Row("FalconH1ForCausalLM", FALCON | {"mamba_rms_norm": True}),
    "tied": Row(
        "FalconH1ForCausalLM",
        FALCON | {"tie_word_embeddings": True, "ssm_in_multiplier": 1.0},
        differs={"output_norm.weight": "the reference drops lm_head_multiplier of a tied model"},
    ),
}
