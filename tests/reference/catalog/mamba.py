from catalog import Row, text

UNUSED = ("intermediate_size", "num_attention_heads", "num_key_value_heads")
MAMBA = text(state_size=8, **dict.fromkeys((*UNUSED, "max_position_embeddings"), ...))
MAMBA2 = MAMBA | {"num_heads": 8, "head_dim": 16, "n_groups": 2, "chunk_size": 8}

ROWS = {
    "mamba": Row("MambaForCausalLM", MAMBA),
    "falcon_mamba": Row(
        "FalconMambaForCausalLM", MAMBA | {"mixer_rms_eps": 1e-5, "tie_word_embeddings": False}
    ),
    "mamba2": Row("Mamba2ForCausalLM", MAMBA2),
}
