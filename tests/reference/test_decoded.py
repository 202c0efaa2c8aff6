"""Quantized checkpoints as sources.

FP8 and MXFP4 are checked against transformers. GPTQ's and AWQ's own kernels need a GPU, so known
codes are packed here as AutoGPTQ and AutoAWQ pack them, and must come back by the papers' formula.
"""

import json

import gguf
import numpy as np
import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


@pytest.fixture
def decode(weigh, tmp_path):
    """Writes a checkpoint, and returns its weight as every way of decoding it gives it."""

    def decode(tensors, settings, name="l.weight"):
        source, target = tmp_path / "source", tmp_path / "target"
        source.mkdir()
        save_file({k: v.contiguous() for k, v in tensors.items()}, source / "model.safetensors")
        config = {"hidden_size": 1, "quantization_config": settings}
        (source / "config.json").write_text(json.dumps(config))

        weigh("convert", source, f"{target}/", "--dtype", "f32")
        assert json.loads((target / "config.json").read_text()) == {"hidden_size": 1}
        written = load_file(target / "model.safetensors")
        assert list(written) == [name]
        weigh("cat", source, name, "--as", "f32", "-o", tmp_path / "cat.npy")
        assert np.array_equal(np.load(tmp_path / "cat.npy"), written[name].numpy())

        weigh("convert", source, tmp_path / "copy.safetensors")
        assert load_file(tmp_path / "copy.safetensors").keys() == tensors.keys()
        return written[name]

    torch.manual_seed(0)
    return decode


def fp8(*shape, dtype=torch.float8_e4m3fn):
    return (torch.randn(shape) * 50).to(dtype)


@pytest.mark.parametrize(
    ("shape", "grid", "block"),
    [
        ((256, 384), (2, 3), [128, 128]),
        ((3, 64, 96), (3, 2, 6), [32, 16]),
        ((40, 24), (40, 1), None),
        ((40, 24), (1, 1), None),
    ],
)
def test_fp8_equals_transformers(decode, shape, grid, block):
    weight, scale = fp8(*shape), torch.rand(grid)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    ours = decode({"l.weight": weight, "l.weight_scale_inv": scale}, settings)
    assert torch.equal(ours, Fp8Dequantize(None)._dequantize_one(weight, scale, torch.float32))


def test_mxfp8_equals_transformers(decode):
    weight, scale = fp8(8, 96), torch.randint(100, 140, (8, 3), dtype=torch.uint8)
    settings = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    ours = decode({"l.weight": weight, "l.weight_scale_inv": scale}, settings)
    assert torch.equal(ours, Fp8Dequantize(None)._dequantize_one(weight, scale, torch.float32))


@pytest.mark.parametrize("block", [[128, 128], None])
def test_fp8_blocks_are_cut_at_the_edges_not_shrunk(decode, block):
    weight, scale = fp8(192, 300, dtype=torch.float8_e5m2), torch.rand(2, 3)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    ours = decode({"l.weight": weight, "l.weight_scale_inv": scale}, settings)
    assert torch.equal(ours, weight.float() * torch.kron(scale, torch.ones(128, 128))[:192, :300])


@pytest.mark.parametrize("grid", [(), (1,), (24,), (24, 1)])
def test_fp8_with_a_scale_for_the_tensor_or_each_row(decode, grid):
    weight, scale = fp8(24, 24), torch.rand(grid).bfloat16()
    tensors = {"l.weight": weight, "l.weight_scale": scale, "l.input_scale": torch.ones(1)}
    ours = decode(tensors, {"quant_method": "compressed-tensors", "format": "float-quantized"})
    assert torch.equal(ours, weight.float() * scale.float().reshape(-1, 1))


def test_mxfp4_equals_transformers(decode):
    blocks = torch.randint(0, 256, (3, 10, 4, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, 10, 4), dtype=torch.uint8)
    tensors = {"up_blocks": blocks, "up_scales": scales}
    ours = decode(tensors, {"quant_method": "mxfp4"}, name="up")
    assert torch.equal(ours, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))


def packed(codes, bits):
    """Each row as a stream of bits, lowest first, in 32-bit words."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").copy().view(np.int32))


def grouped(bits, groups, inputs=160, outputs=96):
    count = int(groups.max()) + 1
    codes = torch.randint(0, 2**bits, (inputs, outputs))
    zeros = torch.randint(0, 2**bits, (count, outputs))
    scales = (torch.rand(count, outputs) / 50).half()
    return codes, zeros, scales, (scales[groups].float() * (codes - zeros[groups])).T


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("form", "size", "order"),
    [("gptq", 32, "shuffled"), ("gptq_v2", 64, "listed"), ("gptq", 64, None), ("gptq", -1, None)],
)
def test_gptq(decode, bits, form, size, order):
    inputs = torch.randperm(160) if order == "shuffled" else torch.arange(160)
    groups = inputs // size if size > 0 else inputs * 0
    codes, zeros, scales, expected = grouped(bits, groups)
    stored_zeros = zeros if form == "gptq_v2" else (zeros - 1) % 2**bits
    tensors = {
        "l.qweight": packed(codes.T, bits).T,
        "l.qzeros": packed(stored_zeros, bits),
        "l.scales": scales,
    } | ({"l.g_idx": groups.int()} if order else {})
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size}
    settings |= {"checkpoint_format": form, "desc_act": order == "shuffled"}
    assert torch.equal(decode(tensors, settings), expected)


def test_awq(decode, weigh, tmp_path):
    codes, zeros, scales, expected = grouped(4, torch.arange(160) // 32)
    order = (torch.arange(0, 96, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    tensors = {
        "l.qweight": packed(codes[:, order], 4),
        "l.qzeros": packed(zeros[:, order], 4),
        "l.scales": scales,
    }
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    assert torch.equal(decode(tensors, settings), expected)

    weigh("convert", tmp_path / "source", tmp_path / "out.gguf", "--raw", "--quant", "q8_0")
    (tensor,) = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    reference = gguf.quantize(expected.contiguous().numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert tensor.data.tobytes() == reference.tobytes()


def as_fp8(stem, weight):
    scale = weight.abs().max().float().reshape(1, 1) / 448
    return {
        f"{stem}weight": (weight / scale).to(torch.float8_e4m3fn),
        f"{stem}weight_scale_inv": scale,
    }


def as_gptq(stem, weight):
    outputs, inputs = weight.shape
    groups = torch.randperm(inputs) // 32
    codes, zeros, scales, _ = grouped(4, groups, inputs, outputs)
    return {
        f"{stem}qweight": packed(codes.T, 4).T.contiguous(),
        f"{stem}qzeros": packed(zeros.clamp(min=1) - 1, 4),
        f"{stem}scales": scales,
        f"{stem}g_idx": groups.int(),
    }


@pytest.mark.parametrize(("method", "quantize"), [("fp8", as_fp8), ("gptq", as_gptq)])
def test_the_mapping_equals_the_reference_converters(weigh, tmp_path, method, quantize):
    folder = tmp_path / "model"
    tiny_models.build("llama", folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        is_linear = name.endswith("_proj.weight")
        tensors |= quantize(name.removesuffix("weight"), tensor) if is_linear else {name: tensor}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": method, "bits": 4, "group_size": 32}
    tiny_models.edit_json(folder / "config.json", quantization_config=settings)

    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    weigh("convert", folder, ours, "--dtype", "f32")
    tiny_models.reference_convert(folder, theirs, "f32", pre="smollm")
    assert tiny_models.read_gguf(ours)[1] == tiny_models.read_gguf(theirs)[1]

    weigh("convert", folder, f"{tmp_path}/plain/", "--dtype", "f32")
    _, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", output_loading_info=True)
    assert not any(loading.values())


def test_another_scheme_is_copied_but_not_decoded(weigh, tmp_path):
    source = tmp_path / "mlx.safetensors"
    words = torch.zeros(4, 8, dtype=torch.uint32)
    save_file(
        {"l.weight": words, "l.scales": torch.ones(4, 1), "l.biases": torch.ones(4, 1)}, source
    )
    weigh("convert", source, tmp_path / "copy.safetensors")
    for command in [
        ["convert", source, tmp_path / "out.safetensors", "--dtype", "bf16"],
        ["convert", source, tmp_path / "out.gguf", "--quant", "q8_0"],
        ["cat", source, "l.weight", "--as", "f32"],
    ]:
        assert "MLX" in weigh(*command, code=2).stderr.decode()
