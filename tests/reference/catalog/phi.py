from catalog import Row, text

ROWS = {
    "phi2": Row(
        "PhiForCausalLM",
        text(intermediate_size=256, num_key_value_heads=4, rope_theta=500.0),
        differs={"*.rope.freq_base": "the reference leaves it out, and llama.cpp assumes 10000"},
    ),
    "phi3": Row("Phi3ForCausalLM", text(original_max_position_embeddings=256), "spm"),
}
