from tiny_models import edit_weights

from catalog import PIXELS, Row, text

SLIDING = text(head_dim=32, query_pre_attn_scalar=32, sliding_window=8)
GEMMA3 = SLIDING | {"num_hidden_layers": 6}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
BASE = {"*.rope.freq_base": "the reference leaves it out, whatever the config says"}
ROLES = {
    f"tokenizer.ggml.{role}_token_id": "the reference gives every Gemma the ids of CodeGemma"
    for role in ("prefix", "suffix", "middle", "fsep", "eot")
}


def nest_the_tower(folder):
    """As transformers 4 saved it, which is all that the reference reads."""
    old, new = "vision_tower.", "vision_tower.vision_model."
    edit_weights(folder, lambda all: {name.replace(old, new): all[name] for name in all})


ROWS = {
    "gemma": Row("GemmaForCausalLM", text(head_dim=32), "gemma", differs=BASE | ROLES),
    "gemma2": Row("Gemma2ForCausalLM", SLIDING, "gemma", differs=BASE),
    "gemma3": Row("Gemma3ForCausalLM", GEMMA3, "gemma"),
    "gemma3-vision": Row(
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA3, "vision_config": VISION, "mm_tokens_per_image": 16},
        "gemma",
        prepare=nest_the_tower,
        files={"preprocessor_config.json": PIXELS | {"image_seq_length": 16}},
        senses=("image",),
    ),
    "embedding": Row(
        "Gemma3TextModel",
        GEMMA3 | {"use_bidirectional_attention": True},
        "gemma",
        output="embeddings",
    ),
    "causal-embedding": Row(
        "Gemma3TextModel",
        GEMMA3,
        "gemma",
        no_reference="it takes every model of this class to attend both ways",
        output="embeddings",
        expected=lambda model, ids: model.base_model(ids)[0],
    ),
}
