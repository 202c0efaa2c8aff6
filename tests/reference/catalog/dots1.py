from catalog import Row, text
from catalog.deepseek import ROUTED

SETTINGS = text(**ROUTED, num_key_value_heads=4, n_shared_experts=2, norm_topk_prob=True)

ROWS = {"dots1": Row("Dots1ForCausalLM", SETTINGS, "qwen2")}
