from catalog import Row, add_tokens, text
from catalog.qwen import EXPERTS
from catalog.qwen_retrieval import KEPT_HEAD, RERANKER, change_config, change_weights

MARKS = add_tokens("<|vision_start|>", "<|vision_end|>")
ENCODER = {"depth": 4, "num_heads": 2, "patch_size": 4}
QWEN2_VISION = ENCODER | {"embed_dim": 32, "hidden_size": 64}
SIZED = ENCODER | {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
QWEN25_VISION = SIZED | {"fullatt_block_indexes": [1, 3]}
QWEN35_VISION = SIZED | {"num_position_embeddings": 36}
QWEN3_VISION = QWEN35_VISION | {"deepstack_visual_indexes": [1, 2]}


def sections(*counts):
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": list(counts)}
    return {"rope_parameters": rope}


QWEN2_TEXT = text(rms_norm_eps=1e-6, **sections(2, 3, 3))
QWEN3_TEXT = text(head_dim=32, **sections(6, 5, 5))


def row(model_class, text_config, vision_config, tokenizer="qwen2", **rest):
    settings = {"text_config": text_config, "vision_config": vision_config}
    usual = {"prepare": MARKS, "senses": ("image",), "back": False}
    return Row(model_class, settings, tokenizer, **usual | rest)


def as_first_published(folder):
    """The text model's settings at the top, and M-RoPE as a kind of scaling."""

    def flatten(config):
        own = config.pop("text_config")
        rope = own.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        return own | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}

    MARKS(folder)
    change_config(folder, flatten)


def with_transposed_experts(folder):
    def transpose(name, weight):
        return weight.transpose(1, 2).contiguous() if ".experts." in name else weight

    MARKS(folder)
    change_weights(folder, lambda weights: {n: transpose(n, w) for n, w in weights.items()})


WIDTH = {"clip.vision.feed_forward_length": "the reference writes the text model's width"}
MOE_TEXT = QWEN3_TEXT | EXPERTS | {"moe_intermediate_size": 96, "tie_word_embeddings": False}
MOE = "Qwen3VLMoeForConditionalGeneration", MOE_TEXT, QWEN3_VISION

ROWS = {
    "qwen2_vl": row(
        "Qwen2VLForConditionalGeneration",
        QWEN2_TEXT,
        QWEN2_VISION,
        prepare=as_first_published,
        differs=WIDTH,
    ),
    "qwen2_vl_body": row(
        "Qwen2VLModel", QWEN2_TEXT, QWEN2_VISION, output="embeddings", differs=WIDTH
    ),
    "qwen2_5_vl": row("Qwen2_5_VLForConditionalGeneration", QWEN2_TEXT, QWEN25_VISION),
    "qwen3_vl": row("Qwen3VLForConditionalGeneration", QWEN3_TEXT, QWEN3_VISION),
    "qwen3_vl_reranker": row(
        "Qwen3VLForConditionalGeneration",
        QWEN3_TEXT,
        QWEN3_VISION,
        senses=(),
        differs=KEPT_HEAD,
        **RERANKER,
    ),
    "qwen3_vl_moe": row(*MOE, prepare=with_transposed_experts),
    "qwen3_vl_moe_saved": row(*MOE, no_reference="it takes all experts for transposed"),
}
