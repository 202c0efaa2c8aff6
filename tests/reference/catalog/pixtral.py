from catalog import PIXELS, Row, add_tokens, text
from catalog.llama import ENCODER, last_states

# The reference knows `linear_2` only in an encoder of three layers or more.
VISION = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 48}
VISION |= {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 64, "patch_size": 8}
MISTRAL = text(model_type="mistral", sliding_window=None, head_dim=32, rms_norm_eps=1e-5)
SMALL = {"text_config": MISTRAL, "vision_config": VISION | {"hidden_act": "silu"}}
SMALL |= {"tie_word_embeddings": False}
SEEING = {
    "tokenizer": "tekken",
    "prepare": add_tokens("[IMG_BREAK]", "[IMG_END]"),
    "senses": ("image",),
}
UNLOADABLE = {"projector": "the reference's lacks the embedding of [IMG_BREAK], and does not load"}

ROWS = {
    "llava": Row(
        "LlavaForConditionalGeneration",
        {"text_config": MISTRAL, "vision_config": VISION}
        | {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        differs=UNLOADABLE,
        **SEEING,
    ),
    "mistral3": Row("Mistral3ForConditionalGeneration", SMALL, differs=UNLOADABLE, **SEEING),
    "mistral3-encoder": Row(
        "Mistral3Model",
        {"text_config": ENCODER | {"model_type": "ministral3"}, "vision_config": VISION},
        files={"preprocessor_config.json": PIXELS | {"size": {"longest_edge": 48}}},
        output="embeddings",
        expected=last_states,
        **SEEING,
    ),
}
