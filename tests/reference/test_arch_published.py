"""Small models laid out as their publishers do, which is not as transformers saves them: in a
multimodal wrapper, with layers for multi-token prediction, in FP8, or with an older config.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_models as tiny
import torch
from conftest import required_path
from test_arch import assert_same_file, assert_same_weights, llama_error
from tiny_models import all_weights, build, edit_json, edit_weights, read_gguf

HIDDEN = tiny.SIZES["hidden_size"]
INNER = dict.fromkeys(["model.language_model.", "model."], "model.language_model.")
FUSED = {"save_original_format": False}


def noise(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator) / 8).bfloat16()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def wrap(folder, name, model_type, tower, prefixes):
    """Makes the checkpoint the text model of a wrapper. `prefixes` maps old ones to new."""
    text = config_of(folder)
    del text["architectures"]
    outer = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type}
    outer["tie_word_embeddings"] = text["tie_word_embeddings"]
    if "quantization_config" in text:
        outer["quantization_config"] = text.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))

    def rename(name):
        old = next((old for old in prefixes if name.startswith(old)), "")
        return prefixes.get(old, "") + name.removeprefix(old)

    edit_weights(folder, lambda old: {rename(name): old[name] for name in old} | {tower: noise(4)})


def wrap_mistral(folder):
    wrap(folder, "Mistral3", "mistral3", "vision_tower.ln_pre.weight", {"": "language_model."})


def layer_like(weights, layer, prefix):
    """Another layer with the shapes of `layer`."""
    marker = f"layers.{layer}."
    return {prefix + k.split(marker)[1]: -v for k, v in weights.items() if marker in k}


def append_draft(folder):
    layers = config_of(folder)["num_hidden_layers"]
    hidden = config_of(folder)["hidden_size"]
    prefix, vocabulary = f"model.layers.{layers}.", (tiny.SIZES["vocab_size"], hidden)
    shapes = {"enorm": (hidden,), "hnorm": (hidden,), "shared_head.norm": (hidden,)}
    shapes["eh_proj"] = (hidden, 2 * hidden)
    shapes |= {"embed_tokens": vocabulary, "shared_head.head": vocabulary}
    own = {f"{prefix}{name}.weight": noise(*shape) + len(name) for name, shape in shapes.items()}
    edit_weights(folder, lambda old: old | layer_like(old, layers - 1, prefix) | own)
    edit_json(folder / "config.json", ["num_mtp_layers"], num_nextn_predict_layers=1)


def use_older_rope_layout(folder):
    rope = config_of(folder)["rope_parameters"]
    top = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    rope["type"] = rope.pop("rope_type")
    top["rope_scaling"] = None if rope["type"] == "default" else rope
    edit_json(folder / "config.json", ["rope_parameters"], **top)


def to_fp8(folder, block):
    """Scales each projection by blocks, or as a whole."""

    def quantize(weights):
        for name in [name for name in weights if "_proj" in name and "eh_proj" not in name]:
            shape = [-(-size // block) for size in weights[name].shape] if block else []
            scales = noise(*shape).float().abs() / 8 + 1 / 64
            weights[name] = (weights[name].float() * 40).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scales
            if not block:
                weights[name.replace(".weight", ".activation_scale")] = scales.clone()
        return weights

    edit_weights(folder, quantize)
    scheme = {"quant_method": "fp8", "weight_block_size": block and [block, block]}
    edit_json(folder / "config.json", quantization_config=scheme)


def mistral_small(folder):
    use_older_rope_layout(folder)
    wrap_mistral(folder)


def ministral(folder):
    to_fp8(folder, None)
    wrap_mistral(folder)


def deepseek(folder):
    append_draft(folder)
    use_older_rope_layout(folder)
    edit_json(folder / "config.json", topk_method="noaux_tc", moe_layer_freq=1)
    to_fp8(folder, 32)


def glm(folder):
    append_draft(folder)
    use_older_rope_layout(folder)


def qwen(folder):
    is_moe = "num_experts" in config_of(folder)
    # The drafting layer has its experts one by one, even where the others have them fused.
    source = build("qwen35moe", folder.with_name("apart")) if is_moe else folder
    draft = layer_like(all_weights(source), 3, "mtp.layers.0.")
    norms = ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
    draft |= {f"mtp.{name}.weight": noise(HIDDEN) + len(name) for name in norms}
    edit_weights(folder, lambda old: old | draft | {"mtp.fc.weight": noise(HIDDEN, 2 * HIDDEN)})
    edit_json(folder / "config.json", mtp_num_hidden_layers=1, attn_output_gate=True)
    names = ("Qwen3_5Moe", "qwen3_5_moe") if is_moe else ("Qwen3_5", "qwen3_5")
    wrap(folder, *names, "model.visual.pos_embed.weight", INNER)


def gemma(folder):
    def add_unread_keys(weights):
        for layer in (0, 1):
            twin = layer_like(weights, layer, f"model.layers.{layer + 2}.")
            weights = twin | weights
        return weights

    edit_weights(folder, add_unread_keys)
    older = {"global_head_dim": 32, "num_global_key_value_heads": None}
    edit_json(folder / "config.json", ["per_layer_config"], **older)
    wrap(folder, "Gemma4", "gemma4", "model.embed_audio.embedding_projection.weight", INNER)


def unified_gemma(folder):
    edit_json(folder / "config.json", model_type="gemma4_unified_text")
    edit_json(folder / "generation_config.json", suppress_tokens=[5, 7])
    wrap(folder, "Gemma4Unified", "gemma4_unified", "model.embed_vision.pos_embedding", INNER)


# The family, its settings, and what makes its folder like a published one.
LAYOUTS = {
    "mistral-small": ("mistral", {"tokenizer": "tekken"}, mistral_small),
    "ministral-fp8": ("ministral3", {}, ministral),
    "deepseek-v3-fp8": ("deepseek-v3", {}, deepseek),
    "glm": ("glm4moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1}, glm),
    "qwen35": ("qwen35", {"tie_word_embeddings": True}, qwen),
    "qwen35moe": ("qwen35moe", {"save": FUSED}, qwen),
    "gemma4": ("gemma4", {}, gemma),
    "gemma4-unified": ("gemma4", {"hidden_size_per_layer_input": 0}, unified_gemma),
}


def own_keys(keys):
    """Without the architecture's name: outside its wrapper, Mistral Small is a `llama`."""
    prefix = f"{keys['general.architecture'][1]}."
    return {name.removeprefix(prefix): keys[name] for name in keys if name.startswith(prefix)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout(weigh, tmp_path, layout):
    family, settings, publish = LAYOUTS[layout]
    publish(folder := build(family, tmp_path / "model", **settings))
    weigh("convert", folder, ours := tmp_path / "ours.gguf", "--dtype", "f32")
    pre = settings.get("tokenizer", tiny.FAMILIES[family][1])
    assert_same_file(ours, tiny.reference_convert(folder, tmp_path / "ref.gguf", "f32", pre))

    weigh("convert", ours, f"{tmp_path}/back/", "--dtype", "f32")
    assert llama_error(ours, tmp_path / "back") < 0.002
    weigh("convert", tmp_path / "back", again := tmp_path / "again.gguf")
    (keys, tensors), (keys_again, tensors_again) = read_gguf(ours), read_gguf(again)
    for name, (*_, data) in tensors.items():
        # A rate of decay has been through a logarithm, and a norm may have lost and gained one.
        np.testing.assert_allclose(
            *(np.frombuffer(d, np.float32) for d in (tensors_again[name][2], data)), rtol=3e-7
        )
    assert own_keys(keys).items() <= own_keys(keys_again).items()


def test_qwen35_comes_back_from_joined_projections(weigh, tmp_path):
    folder = build("qwen35", tmp_path / "model")
    theirs = tiny.reference_convert(folder, tmp_path / "ref.gguf", "bf16", "qwen35", joins=True)
    assert {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight"} < read_gguf(theirs)[
        1
    ].keys()
    weigh("convert", theirs, f"{tmp_path}/back/", "--dtype", "bf16")
    assert_same_weights(tmp_path / "back", folder)


# Rows that divide by 256 beside rows that do not, as in the published models.
WIDE = {"hidden_size": 256, "intermediate_size": 256}
MIXED = {
    "deepseek-v3": WIDE | {"kv_lora_rank": 256, "qk_nope_head_dim": 32, "q_lora_rank": 64},
    "glm4moe": WIDE,
    "qwen35moe": WIDE
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    | {"shared_expert_intermediate_size": 32, "num_experts": 4},
    "gemma4": WIDE
    | {"hidden_size_per_layer_input": 64, "enable_moe_block": True, "num_experts": 4}
    | {"top_k_experts": 2, "moe_intermediate_size": 32},
}


@pytest.mark.parametrize("family", MIXED)
def test_mixes_equal_llama_quantize(weigh, tmp_path, family, monkeypatch):
    # Of an absolute path, we record only the last part.
    monkeypatch.chdir(tmp_path)
    folder = build(family, tmp_path / "model", **MIXED[family])
    if family == "glm4moe":
        append_draft(folder)
    weigh("convert", folder, plain := tmp_path / "plain.gguf")
    (text := Path("text.txt")).write_text("\n".join(tiny.CORPUS[:60]))
    matrix = "imatrix.gguf"
    tiny.run(
        "llama-imatrix", "-m", plain, "-f", text, "-o", matrix, "-c", 64, "--chunks", 2, "-t", 1
    )
    for mix, is_weighted in [("q3_k_m", False), ("q4_k_m", True), ("mxfp4_moe", False)]:
        flags = ["--imatrix", matrix] * is_weighted
        ours, theirs = tmp_path / f"ours-{mix}.gguf", tmp_path / f"theirs-{mix}.gguf"
        weigh("convert", folder, ours, "--quant", mix, *flags)
        tiny.run(required_path("LLAMA_CPP_BUILD") / "llama-quantize", *flags, plain, theirs, mix, 1)
        assert ours.read_bytes() == theirs.read_bytes(), mix
