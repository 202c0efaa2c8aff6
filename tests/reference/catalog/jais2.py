from catalog import Row, text

ROWS = {"jais2": Row("Jais2ForCausalLM", text())}
