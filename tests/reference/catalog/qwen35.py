import tiny_models as tiny

from catalog import Row, text
from catalog.qwen import SHARED_EXPERT
from catalog.qwen_vl import QWEN35_VISION, row

DENSE = text(**tiny.LINEAR)
MOE = text(intermediate_size=..., **tiny.LINEAR, **SHARED_EXPERT)

ROWS = {
    "qwen35": row("Qwen3_5ForConditionalGeneration", DENSE, QWEN35_VISION, "qwen35", back=True),
    "qwen35_moe": row(
        "Qwen3_5MoeForConditionalGeneration", MOE, QWEN35_VISION, "qwen35", back=True
    ),
    "qwen35_body": Row(
        "Qwen3_5TextModel",
        DENSE,
        "qwen35",
        output="embeddings",
        expected=lambda model, ids: model.base_model(input_ids=ids)[0],
    ),
}
