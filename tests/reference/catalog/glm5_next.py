import tiny_models as tiny

from catalog import PIXELS, Row, text
from catalog.deepseek import INDEXER, ROUTED, add_mtp_layer
from catalog.glm4v import MARKS, VISION
from catalog.kimi_linear import KDA

TEXT = text(**tiny.LATENT | ROUTED | INDEXER | {"rope_parameters": ...}) | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "linear_attn_config": KDA | {"gate_lower_bound": -4.0},
    "qk_rope_head_dim": 0,
    "mla_use_nope": True,
    "index_kpool": 4,
    "swiglu_limit": 1.5,
}
TOKENS = {"min_image_tokens": 4, "max_image_tokens": 64, "patch_size": 4, "merge_size": 2}


def publish(folder):
    add_mtp_layer(folder, without="hc_")
    MARKS(folder)


ROWS = {
    "glm5.3-flash": Row(
        "Glm5NextForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION | {"projection_intermediate_size": 80}},
        "glm4",
        publish,
        files={"preprocessor_config.json": PIXELS | TOKENS},
        senses=("image",),
        back=False,
    )
}
