from catalog import Row, text
from catalog.layer_lists import FULL, SLIDING

SETTINGS = text(head_dim=32, sliding_window=8, mlp_layer_types=["dense", "sparse"])
SETTINGS |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS |= {"n_group": 4, "topk_group": 2}
SETTINGS |= {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": 500}, FULL: None}}

ROWS = {"beam": Row("BeamForCausalLM", SETTINGS)}
