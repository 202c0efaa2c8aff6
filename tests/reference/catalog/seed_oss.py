from catalog import Row, text

ROWS = {"seed-oss": Row("SeedOssForCausalLM", text(head_dim=32))}
