import json

import torch
from tiny_models import edit_weights

from catalog import Row, noise
from catalog.gemma3n import SHALLOW, with_sample_variance

WIDTH, HIDDEN = 8, SHALLOW["hidden_size"]
NORM, POINTWISE, DEPTHWISE = [WIDTH], [WIDTH, WIDTH, 1, 1], [WIDTH, 1, 3, 3]


def block(stage, place):
    """The modules of one block of MobileNetV5, with their shapes."""
    if stage == 0:
        return {"conv_exp": [WIDTH, WIDTH, 3, 3], "bn1": NORM, "conv_pwl": POINTWISE, "bn2": NORM}
    if place % 2 and (stage == 3 or (stage == 2 and place > 8)):
        modules = {f"attn.{it}.proj": POINTWISE for it in ("query", "key", "value", "output")}
        for it in ("key", "value") if stage == 2 else ():
            modules |= {f"attn.{it}.down_conv": DEPTHWISE, f"attn.{it}.norm": NORM}
        return modules | {"norm": NORM}
    kernels = {"pw_exp": POINTWISE, "pw_proj": POINTWISE}
    kernels |= {"dw_start": DEPTHWISE} if place < (1 if stage == 3 else 8) else {}
    kernels |= {"dw_mid": DEPTHWISE} if place == 0 else {}
    return {f"{it}.conv": kernels[it] for it in kernels} | {f"{it}.bn": NORM for it in kernels}


def tower():
    """transformers needs timm to build it, so its tensors are listed here."""
    modules = {"conv_stem.conv": [WIDTH, 3, 3, 3], "conv_stem.bn": NORM, "msfa.norm": [HIDDEN]}
    modules |= {"msfa.ffn.pw_exp.conv": [WIDTH, 2 * WIDTH, 1, 1], "msfa.ffn.pw_exp.bn": NORM}
    modules |= {"msfa.ffn.pw_proj.conv": [HIDDEN, WIDTH, 1, 1], "msfa.ffn.pw_proj.bn": [HIDDEN]}
    bare = {"conv_stem.conv.bias": NORM}
    for stage, count in enumerate([3, 5, 37, 39]):
        for place in range(count):
            start = f"blocks.{stage}.{place}."
            modules |= {start + name: shape for name, shape in block(stage, place).items()}
            bare |= {start + "layer_scale.gamma": NORM} if stage else {}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()} | bare
    return {f"vision_tower.timm_model.{name}": shape for name, shape in shapes.items()}


def wrap(folder):
    shapes = tower() | {
        "embed_vision.soft_embedding_norm.weight": [HIDDEN],
        "embed_vision.hard_embedding_norm.weight": [HIDDEN],
        "embed_vision.embedding.weight": [4, HIDDEN],
        "embed_vision.embedding_projection.weight": [HIDDEN, HIDDEN],
        "embed_audio.embedding_projection.weight": [HIDDEN, HIDDEN],
    }
    added = {
        f"model.{name}": (noise(name, shape) / 4 + ("weight" in name and len(shape) == 1))
        for name, shape in shapes.items()
    }

    def change(weights):
        text = {
            name.replace("model.", "model.language_model.", 1): weights[name] for name in weights
        }
        return text | {name: added[name].to(torch.bfloat16) for name in added}

    edit_weights(folder, change)
    config = {"architectures": ["Gemma3nForConditionalGeneration"], "model_type": "gemma3n"}
    config["text_config"] = json.loads((folder / "config.json").read_text())
    del config["text_config"]["architectures"]
    config["vision_config"] = {"hidden_size": HIDDEN}
    (folder / "config.json").write_text(json.dumps(config))


ROWS = {
    "gemma3n": Row(
        "Gemma3nForCausalLM",
        SHALLOW,
        "gemma",
        prepare=wrap,
        files={"preprocessor_config.json": {"size": {"height": 256, "width": 256}}},
        differs={"projector": "the reference's layer scales lie along the wrong axis: mtmd aborts"},
        expected=with_sample_variance,
        senses=("image",),
        back=False,
    )
}
