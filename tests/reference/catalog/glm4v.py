import tiny_models as tiny

from catalog import Row, add_tokens, text
from catalog.deepseek import add_mtp_layer

VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
VISION |= {"image_size": 32, "patch_size": 4, "out_hidden_size": 64}
MARKS = add_tokens("<|begin_of_image|>", "<|end_of_image|>")


def row(name, share, prepare=MARKS, **settings):
    """`share` is the part of each head that is rotated. It must come to 8."""
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": share}
    return Row(
        f"{name}ForConditionalGeneration",
        {"text_config": text(rope_parameters=rope, **settings), "vision_config": VISION},
        "glm4",
        prepare,
        senses=("image",),
        back=False,
    )


def publish_with_mtp(folder):
    add_mtp_layer(folder)
    MARKS(folder)


ROWS = {
    "glm4v": row("Glm4v", 0.5),
    "glm-ocr": row("GlmOcr", 1.0, publish_with_mtp, head_dim=8),
    "glm4.5v": row("Glm4vMoe", 0.25, publish_with_mtp, head_dim=32, **tiny.ROUTED),
}
