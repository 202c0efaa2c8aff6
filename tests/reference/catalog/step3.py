import json

from catalog import Row, add_tokens, text
from catalog.layer_lists import (
    FULL,
    LLAMA3,
    SLIDING,
    add_mtp_within,
    in_turn,
    index_with_published_config,
)

# The publisher's lists have an entry for the MTP layer too.
TEXT = text(head_dim=32, num_key_value_heads=..., num_attention_groups=2, sliding_window=8)
TEXT |= {"model_type": "step3p5", "layer_types": [FULL, SLIDING, FULL]}
TEXT |= {"rope_theta": [5e6, 1e4, 5e6], "partial_rotary_factors": [0.5, 1.0, 0.5]}
TEXT |= {"rope_scaling": LLAMA3, "num_nextn_predict_layers": 1, "rms_norm_eps": 1e-5}
TEXT |= {"attention_other_setting": {"num_attention_heads": 6}, "moe_layers_enum": "1"}
TEXT |= {"moe_num_experts": 4, "moe_top_k": 2, "moe_intermediate_size": 32, "share_expert_dim": 64}
TEXT |= {"moe_router_scaling_factor": 3.0, "moe_router_activation": "sigmoid"}
TEXT |= {"norm_expert_weight": True, "pad_token_id": 0}
TEXT |= {"swiglu_limits": [0.0, 0.5, 0.0], "swiglu_limits_shared": [1.0, 0.7, 0.0]}
VISION = {"width": 32, "layers": 2, "heads": 2, "mlp_ratio": 1.5, "image_size": 64, "patch_size": 4}
SETTINGS = {"text_config": TEXT, "vision_config": VISION}
MARKS = add_tokens("<im_start>", "<im_end>", "<patch_start>", "<patch_end>", "<patch_newline>")
PROJECTOR = {"projector": "the reference converts only the published sizes"}


def write_published_config(folder):
    config = {"architectures": ["Step3p7ForConditionalGeneration"], "model_type": "step3p7"}
    (folder / "config.json").write_text(json.dumps(config | SETTINGS))


ROWS = {
    "published": Row(
        "Step3p7ForConditionalGeneration",
        SETTINGS,
        prepare=in_turn(
            MARKS,
            write_published_config,
            add_mtp_within("model.layers.0.", "model.layers.2.", "transformer.shared_head.norm"),
        ),
        reference_flags={"index_tensors": index_with_published_config, "_n_main_layers": 2},
        differs=PROJECTOR,
        senses=("image",),
        back=False,
    ),
    "saved-again": Row(
        "Step3p7ForConditionalGeneration",
        SETTINGS,
        no_reference="it lacks the names that transformers saves",
        back=False,
    ),
}
