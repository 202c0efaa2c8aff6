from catalog import Row, text

ROWS = {"phi3": Row("Phi3ForCausalLM", text(original_max_position_embeddings=256), "spm")}
