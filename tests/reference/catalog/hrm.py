from catalog import Row, text

SETTINGS = text(num_key_value_heads=..., head_dim=32, H_cycles=2, L_cycles=2)

ROWS = {"hrm-text": Row("HrmTextForCausalLM", SETTINGS, flags=("--allow-loss", "prefix_lm"))}
