import torch
from safetensors.torch import save_file
from tiny_models import edit_weights

from catalog import PIXELS, Row, noise, text

SLIDING = text(head_dim=32, query_pre_attn_scalar=32, sliding_window=8)
GEMMA3 = SLIDING | {"num_hidden_layers": 6}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
BASE = {"*.rope.freq_base": "the reference leaves it out, whatever the config says"}
ROLES = {
    f"tokenizer.ggml.{role}_token_id": "the reference gives every Gemma the ids of CodeGemma"
    for role in ("prefix", "suffix", "middle", "fsep", "eot")
}
DENSE = {"2_Dense": (96, 64), "3_Dense": (64, 96)}
MODULES = {
    "modules.json": [
        {"path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"}
        for path in ("", "1_Pooling", *DENSE, "4_Normalize")
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
} | {
    f"{path}/config.json": {"out_features": rows, "in_features": columns, "bias": False}
    | {"activation_function": "torch.nn.modules.linear.Identity"}
    for path, (rows, columns) in DENSE.items()
}
# The reference's constructor resets the flag, and its class keeps the modules of earlier models.
DENSE_FLAG = {"sentence_transformers_dense_modules": property(lambda _: True, lambda *_: None)}
DENSE_FLAG |= {"module_paths": [], "dense_features_dims": {}}


def dense_matrix(path):
    return (noise(path, DENSE[path]) / 8).to(torch.bfloat16)


def save_dense_modules(folder):
    for path in DENSE:
        save_file({"linear.weight": dense_matrix(path)}, folder / path / "model.safetensors")


def sentence_embedding(model, ids):
    first, second = (dense_matrix(path).float() for path in DENSE)
    return model(ids)[0].mean(1) @ first.T @ second.T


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
        prepare=save_dense_modules,
        files=MODULES,
        reference_flags=DENSE_FLAG,
        output="pooled",
        expected=sentence_embedding,
        back=False,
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
