"""Checkpoints that compressed-tensors wrote give the values that it decompresses them to."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from quantized_sources import assert_same_bits, decoded, write

GROUPS = {"strategy": "group", "group_size": 32}
ASYMMETRIC = {"symmetric": False}
FP8 = {"type": "float"}
BLOCKS = {"strategy": "block", "block_structure": [16, 32]}

# The format, the weights' settings or a preset, and the shape.
CASES = [
    *[("pack-quantized", GROUPS | {"num_bits": bits}, (20, 96)) for bits in range(2, 9)],
    *[("pack-quantized", GROUPS | ASYMMETRIC | {"num_bits": n}, (21, 64)) for n in (3, 4, 8)],
    *[("pack-quantized", {"strategy": "channel", "num_bits": n}, (5, 37)) for n in (3, 4)],
    ("pack-quantized", {"strategy": "channel", "num_bits": 4} | ASYMMETRIC, (11, 40)),
    ("pack-quantized", "W4A16", (8, 256)),
    ("int-quantized", "W8A8", (20, 96)),
    ("int-quantized", "W4A8", (8, 256)),
    ("int-quantized", {"strategy": "tensor"} | ASYMMETRIC, (20, 96)),
    ("int-quantized", BLOCKS, (32, 96)),
    ("naive-quantized", GROUPS | ASYMMETRIC, (20, 96)),
    ("naive-quantized", GROUPS | FP8, (20, 96)),
    ("float-quantized", "FP8", (20, 96)),
    ("float-quantized", "FP8_DYNAMIC", (20, 96)),
    ("float-quantized", BLOCKS | FP8, (32, 96)),
    ("nvfp4-pack-quantized", "NVFP4A16", (20, 96)),
    ("nvfp4-pack-quantized", "NVFP4", (20, 96)),
    ("mxfp4-pack-quantized", "MXFP4A16", (20, 96)),
    ("mxfp8-quantized", "MXFP8A16", (20, 96)),
]


def compressed(form, settings, shape, dtype=torch.bfloat16):
    """The stored tensors of one module, the checkpoint's settings, and the library's values."""
    if isinstance(settings, str):
        scheme = preset_name_to_scheme(settings, ["Linear"])
    else:
        scheme = QuantizationScheme(targets=["Linear"], weights=settings)
    torch.manual_seed(0)
    weight, args = (torch.randn(shape) + 0.3).to(dtype), scheme.weights
    if args.strategy == "block":
        height, width = args.block_structure
        groups = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2)
        groups = groups.flatten(2)
    elif args.strategy == "tensor":
        groups = weight.view(1, -1)
    else:
        groups = weight.view(shape[0], -1, args.group_size or shape[1])
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min()[None], weight.max()[None])
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), args, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=form, quantization_status="compressed"
    )
    values = compressor.decompress(stored, scheme)["weight"]
    return {f"l.{k}": v for k, v in stored.items()}, config.model_dump(mode="json"), values


@pytest.mark.parametrize(("form", "settings", "shape"), CASES)
def test_values(weigh, tmp_path, form, settings, shape):
    stored, config, values = compressed(form, settings, shape)
    if settings == "NVFP4":
        stored["l.input_global_scale"] = torch.ones(1)
    folder = write(tmp_path / "model", stored, quantization_config=config)
    assert_same_bits(decoded(weigh, folder), {"l.weight": values}, rounds=True)


@pytest.mark.parametrize(
    ("settings", "drop", "word"),
    [
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparse-24-bitmask"),
        ({"transform_config": {"config_groups": {"v": {"type": "hadamard"}}}}, None, "transform"),
        ({"format": "marlin-24"}, None, "marlin-24"),
        ({"format": "mxfp6-pack-quantized"}, None, "mxfp6"),
        ({"actorder": "group"}, None, "weight_g_idx"),
        ({}, "l.weight_zero_point", "weight_zero_point"),
        ({}, "l.weight_shape", "weight_shape"),
        ({}, "l.weight_scale", "weight_scale"),
    ],
)
def test_refusals(weigh, tmp_path, settings, drop, word):
    asymmetric = GROUPS | ASYMMETRIC | {"num_bits": 4}
    stored, config, _ = compressed("pack-quantized", asymmetric, (16, 64))
    stored.pop(drop, None)
    folder = write(tmp_path / "model", stored, quantization_config=config | settings)
    assert word in weigh("stats", folder, code=2).stderr.decode()
