from catalog import Row, text

LONG = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 256}
LONG |= {"long_factor": [1.0, 2.0, 3.0, 4.0], "short_factor": [1.0, 2.0, 3.0, 4.0]}
SETTINGS = text(num_key_value_heads=4, kv_lora_rank=32, q_lora_rank=64, rope_parameters=LONG)
SETTINGS |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
ROPE = "the reference leaves RoPE's settings to llama.cpp's defaults"

ROWS = {
    "minicpm3": Row(
        "MiniCPM3ForCausalLM",
        SETTINGS,
        "spm",
        differs={"*.rope.freq_base": ROPE, "*.rope.scaling.*": ROPE},
    ),
}
