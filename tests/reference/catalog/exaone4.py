from catalog import Row, text
from catalog.layer_lists import FULL, LLAMA3, SLIDING, add_mtp, in_turn, published

ROPE = LLAMA3 | {"rope_theta": 1e6}
MOE = text(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, sliding_window=8)
MOE |= {"layer_types": [SLIDING, FULL], "scoring_func": "sigmoid"}
MTP_NORMS = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
MTP_PATTERN = {"*.sliding_window_pattern": "ours has an entry for the MTP layer too"}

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
}
