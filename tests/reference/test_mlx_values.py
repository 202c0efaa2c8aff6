"""Weights that MLX quantized give the values of `mx.dequantize`, bit for bit."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.switch_layers import QuantizedSwitchLinear


def save(folder, weights, **config):
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    return folder


def assert_decodes(weigh, folder, expected):
    target = folder.with_name("decoded")
    weigh("convert", folder, f"{target}/", "--dtype", "f32", "--no-sync")
    assert "quantization" not in (target / "config.json").read_text()
    ours = mx.load(str(target / "model.safetensors"))
    assert ours.keys() == expected.keys()
    for name, values in expected.items():
        bits = [np.array(it.astype(mx.float32)).view(np.int32) for it in (ours[name], values)]
        assert np.array_equal(*bits), name


def quantized(module, shape, dtype, **settings):
    parts = mx.quantize(mx.random.normal(shape, key=mx.random.key(0)).astype(dtype), **settings)
    names = [f"{module}.{leaf}" for leaf in ["weight", "scales", "biases"]]
    return dict(zip(names, parts, strict=False)), mx.dequantize(*parts, **settings)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_every_mode_width_and_group_size(weigh, tmp_path, dtype):
    usual = {"group_size": 64, "bits": 4}
    cases = [{"bits": bits, "group_size": n} for bits in [2, 3, 4, 5, 6, 8] for n in [32, 64, 128]]
    cases += [
        {"mode": mode, "bits": bits, "group_size": size}
        for mode, bits, size in [("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]
    ]
    stored, expected, section = {}, {}, dict(usual)
    for number, settings in enumerate(cases):
        shape = (3, 5, 256) if number % 2 else (7, 128)
        tensors, expected[f"l{number}.weight"] = quantized(f"l{number}", shape, dtype, **settings)
        stored |= tensors
        section[f"l{number}"] = settings == usual or settings
    folder = save(tmp_path / "model", stored, quantization=section, quantization_config=section)
    assert_decodes(weigh, folder, expected)


def test_a_global_scale_for_each_expert(weigh, tmp_path):
    mx.random.seed(0)
    settings = {"group_size": 16, "bits": 4, "mode": "nvfp4"}
    stack = QuantizedSwitchLinear(96, 40, 3, bias=False, global_scale=True, **settings)
    experts = zip(stack.weight, stack.scales, stack.global_scale, strict=True)
    values = [mx.dequantize(w, s, global_scale=largest, **settings) for w, s, largest in experts]
    stored = {f"l.{leaf}": stack[leaf] for leaf in ["weight", "scales", "global_scale"]}
    section = settings | {"l": settings | {"global_scale": True}}
    folder = save(tmp_path / "model", stored, quantization=section)
    assert_decodes(weigh, folder, {"l.weight": mx.stack(values)})


@pytest.mark.parametrize(
    ("section", "word"),
    [
        (None, "4 or 8 bits"),
        ({"bits": 4, "group_size": 64}, "4 or 8 bits"),
        ({"bits": 8, "group_size": 64, "l": {"bits": 3, "group_size": 64}}, "decoded.shape"),
        ({"bits": 8, "group_size": 64, "mode": "rotated"}, "rotated"),
        ({"bits": 8, "group_size": 64, "l": {"hadamard": 32}}, "hadamard"),
    ],
)
def test_a_width_is_never_guessed(weigh, tmp_path, section, word):
    stored, _ = quantized("l", (4, 128), mx.float16, bits=8, group_size=64)
    folder = save(tmp_path / "model", stored, quantization=section)
    assert word in weigh("stats", folder, code=2).stderr.decode()


def test_an_unknown_layout_is_refused_by_name(weigh, tmp_path):
    stored, _ = quantized("l", (4, 128), mx.float16)
    config = {"model_type": "falcon_h1", "quantization": {"bits": 4, "group_size": 64}}
    folder = save(tmp_path / "model", stored, **config)
    weigh("stats", folder)
    for output, flags in [("out.gguf", []), ("out/", ["--dtype", "bf16"])]:
        said = weigh("convert", folder, f"{tmp_path}/{output}", *flags, code=2).stderr.decode()
        assert "mlx.layout" in said and "falcon_h1" in said
