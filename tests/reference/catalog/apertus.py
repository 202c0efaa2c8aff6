from catalog import Row, text

ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 32}
ROPE |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

ROWS = {"apertus": Row("ApertusForCausalLM", text(rope_parameters=ROPE), "tekken", back=False)}
