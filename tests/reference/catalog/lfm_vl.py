import tiny_models as tiny

from catalog import PIXELS, Row, add_tokens
from catalog.lfm import LFM2, LFM3

VISION = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
LFM2_VL = {
    "text_config": LFM2 | {"model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"]},
    "vision_config": VISION | {"num_hidden_layers": 3, "num_patches": 16, "vision_use_head": False},
    "projector_hidden_size": 48,
}
LFM3_VL = {
    "text_config": LFM3 | {"model_type": "lfm3"},
    "vision_config": VISION | {"num_hidden_layers": 3, "num_key_value_heads": 1, "patch_size": 4},
    "projector_hidden_size": 48,
    # The published config has these too, and the reference needs them.
    "projector_layer_norm_eps": 1e-6,
    "downsample_factor": 2,
}
BOUNDS = {"size": {"shortest_edge": 256, "longest_edge": 4096}}


def as_published(folder):
    """With the names that SigLIP had before transformers 5, and the tokens around a picture."""
    old, new = "vision_tower.", "vision_tower.vision_model."
    tiny.edit_weights(folder, lambda all_: {n.replace(old, new): it for n, it in all_.items()})
    add_tokens("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>")(folder)


ROWS = {
    "lfm2": Row(
        "Lfm2VlForConditionalGeneration",
        LFM2_VL,
        prepare=as_published,
        files={"preprocessor_config.json": PIXELS | {"resample": 3, "max_tiles": 6}},
        senses=("image",),
    ),
    "lfm3": Row(
        "Lfm3VlForConditionalGeneration",
        LFM3_VL,
        files={"preprocessor_config.json": PIXELS | BOUNDS | {"resample": 3}},
        senses=("image",),
    ),
}
