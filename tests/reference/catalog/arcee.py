from catalog import Row, text, tiny

ROWS = {"arcee": Row("ArceeForCausalLM", text(head_dim=32, rope_parameters=tiny.YARN), "llama-bpe")}
