from catalog import Row, text

SETTINGS = text(num_local_experts=12, num_experts_per_tok=3, head_dim=32, sliding_window=8)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

ROWS = {"gpt-oss": Row("GptOssForCausalLM", SETTINGS | {"rope_parameters": YARN}, "gpt-4o")}
