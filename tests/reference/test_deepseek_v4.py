"""DeepSeek V4 as it is published: FP8 matrices and MXFP4 experts, under the publisher's names."""

import shutil

import catalog
import conversions
import gguf_file
import pytest
import tiny_models as tiny
import torch
from catalog.deepseek import rename
from catalog.deepseek_v4 import PUBLISHED, ROWS
from safetensors.torch import load_file

ROW = ROWS["v4"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8_MODULES = ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3")
SCHEME = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
SCHEME |= {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def whole_numbers(name, shape, count):
    return (catalog.noise(name, shape) * 591).round().long() % count


def quantized(name, weight):
    """The stored weight, the exponents of its scale, and the values that they stand for."""
    rows, columns = weight.shape
    if ".experts." in name:
        codes = whole_numbers(name, weight.shape, 16)
        powers = whole_numbers(f"{name}.scale", (rows, columns // 32), 3) - 6
        packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
        return packed, powers, E2M1[codes] * 2.0 ** powers.repeat_interleave(32, 1)
    numbers = (weight.float() * 256).to(torch.float8_e4m3fn)
    return numbers, torch.full((-(-rows // 128), -(-columns // 128)), -8), numbers.float() / 256


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The published form, and the same model in floats."""
    plain, published = (catalog.build(ROW, tmp_path_factory.mktemp("v4") / "model") for _ in "12")
    own_names = [("model.", ""), ("embed_tokens", "embed"), ("hc_head.hc_", "hc_head_")]
    stored, values = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if name.startswith("model.layers.") and module.endswith(FP8_MODULES):
            stored[name], powers, values[name] = quantized(name, weight)
            stored[f"{module}.scale"] = (powers + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    draft = {"mtp.0.enorm.weight": torch.ones(64)}
    tiny.edit_weights(plain, lambda weights: weights | values)
    tiny.edit_weights(published, lambda weights: weights | stored | draft)
    rename(published, *own_names, (".attn.norm.", ".attn.kv_norm."))
    tiny.edit_json(
        published / "config.json",
        drop=["layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"],
        rope_scaling=tiny.YARN,
        expert_dtype="fp4",
        quantization_config=SCHEME,
        **PUBLISHED,
    )
    return published, plain


def test_the_keys_experts_and_table_are_the_references(weigh, folders, tmp_path):
    paths = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    weigh("convert", folders[0], paths[0], "--no-mmproj")
    conversions.convert_theirs(ROW, folders[0], paths[1], "bf16")
    ours, theirs = (conversions.contents(ROW, path, "model") for path in paths)
    assert ours.keys() == theirs.keys()
    assert ours["blk.1.ffn_up_exps.weight"][0] == "MXFP4"
    for name, entry in theirs.items():
        # The reference rounds FP8 matrices to Q8_0, and keeps the others' types.
        if entry[0] in ("Q8_0", "BF16"):
            assert ours[name][1] == entry[1], name
        else:
            assert ours[name] == entry, name


def test_the_values_are_those_of_the_codes(weigh, folders, tmp_path):
    published, plain = folders
    weigh("convert", published, f"{tmp_path}/decoded/", "--dtype", "f32")
    paths = tmp_path / "decoded.gguf", tmp_path / "plain.gguf"
    for folder, path in zip((tmp_path / "decoded", plain), paths, strict=True):
        weigh("convert", folder, path, "--dtype", "f32", "--no-mmproj")
    assert gguf_file.read(paths[0])[1] == gguf_file.read(paths[1])[1]


def test_a_scale_for_other_blocks_is_refused(weigh, folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "model")
    name = "layers.0.ffn.experts.0.w1.scale"
    tiny.edit_weights(folder, lambda weights: weights | {name: weights[name][:, :1].contiguous()})
    assert b"decoded.shape" in weigh("convert", folder, tmp_path / "out.gguf", code=2).stderr


def test_a_missing_chat_template_is_noted(weigh, folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "model")
    assert b"no chat template" not in weigh("convert", folder, tmp_path / "with.gguf").stderr
    tiny.edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    assert b"no chat template" in weigh("convert", folder, tmp_path / "without.gguf").stderr
