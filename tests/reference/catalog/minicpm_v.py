from catalog import PIXELS, Row, add_tokens
from catalog.qwen35 import DENSE, MOE

VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 140, "patch_size": 2}
SLICING = PIXELS | {"scale_resolution": 32, "max_slice_nums": 4}
MARKS = add_tokens("<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>")
DENSE_TEXT = DENSE | {"model_type": "qwen3_5_text"}


def row(name, text_config=DENSE_TEXT, mode="16x"):
    settings = {"text_config": text_config, "vision_config": VISION}
    return Row(
        f"MiniCPM{name}ForConditionalGeneration",
        settings | {"insert_layer_id": 0, "downsample_mode": mode},
        "qwen35",
        prepare=MARKS,
        files={"preprocessor_config.json": SLICING | {"downsample_mode": mode}},
        reference_flags={"no_mtp": True, "_SHARED_INPUT_MERGES": ()},
        senses=("image",),
    )


ROWS = {
    "v4_6": row("V4_6"),
    "v4_7": row("V4_7"),
    "v4_7_moe": row("V4_7", MOE | {"model_type": "qwen3_5_moe_text"}),
    "ocr": row("Ocr", mode="4x"),
}
