import json

from catalog import PIXELS, Row, text

ROPE = {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [4, 6, 6]}
TEXT = text(head_dim=32, rope_parameters=ROPE)
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
# The reference finds its projector by this name.
VISION |= {"architectures": ["PaddleOCRVisionModel"]}
FILES = {"preprocessor_config.json": PIXELS | {"min_pixels": 256, "max_pixels": 4096}}


def flatten(folder):
    """The publisher has the text model's settings at the top."""
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config.pop("text_config") | config))


ROWS = {
    "paddleocr-vl": Row(
        "PaddleOCRVLForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION},
        "spm",
        prepare=flatten,
        files=FILES,
        senses=("image",),
        back=False,
    ),
}
