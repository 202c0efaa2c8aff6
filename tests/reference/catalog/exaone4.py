import json

from catalog import PIXELS, Row, text
from catalog.layer_lists import FULL, LLAMA3, SLIDING, add_mtp, in_turn, published

ROPE = LLAMA3 | {"rope_theta": 1e6}
MOE = text(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, sliding_window=8)
MOE |= {"layer_types": [SLIDING, FULL], "scoring_func": "sigmoid"}
MTP_NORMS = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
MTP_PATTERN = {"*.sliding_window_pattern": "ours has an entry for the MTP layer too"}

# llama.cpp has a window only at this depth.
HYBRID = text(model_type="exaone4_5_text", num_hidden_layers=64, sliding_window=8)
HYBRID |= {"hidden_size": 32, "intermediate_size": 32, "rope_parameters": ROPE}
VISION = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "fullatt_block_indexes": [1]}
VISION |= {"num_heads": 4, "num_key_value_heads": 2, "patch_size": 14, "out_hidden_size": 32}
FILES = {"preprocessor_config.json": PIXELS | {"min_pixels": 784, "max_pixels": 50176}}


def publish_hybrid(folder):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"model_type": "exaone4_5_text", "sliding_window_pattern": "LLLG"}
    (folder / "config.json").write_text(json.dumps(config))


ROWS = {
    "exaone4": Row(
        "Exaone4ForCausalLM",
        text(sliding_window=None, layer_types=[FULL, FULL], rope_parameters=ROPE),
    ),
    "moe": Row(
        "ExaoneMoeForCausalLM",
        MOE,
        prepare=in_turn(
            published(num_nextn_predict_layers=1),
            add_mtp("model.layers.0.", "mtp.layers.0.", "mtp.fc", MTP_NORMS),
        ),
        differs=MTP_PATTERN,
    ),
    "exaone4.5": Row(
        "Exaone4_5_ForConditionalGeneration",
        {"text_config": HYBRID, "vision_config": VISION},
        prepare=publish_hybrid,
        files=FILES,
        senses=("image",),
    ),
}
