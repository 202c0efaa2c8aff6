"""`.trit` against transformers' BitNet layers, and its ternary forms against their own readers."""

import json
import shutil

import gguf
import hurray
import numpy as np
import pytest
import torch
import transformers
import ztensor
from safetensors.torch import load_file, save_file
from transformers.integrations import bitnet

CLASSES = ["bitlinear", "autobitlinear"]


@pytest.fixture(autouse=True)
def eager():
    """transformers wraps these layers in torch.compile, which is slow and needs a compiler."""
    with torch.compiler.set_stance("force_eager"):
        yield


def packed_checkpoint(folder, linear_class, dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.BitNetConfig(
        vocab_size=32,
        hidden_size=256,
        intermediate_size=72,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=1,
        eos_token_id=2,
    )
    tensors = {}
    for name, weight in transformers.BitNetForCausalLM(config).to(dtype).state_dict().items():
        tensors[name] = weight
        if name.endswith("_proj.weight"):
            tensors[name] = bitnet.pack_weights(torch.randint(-1, 2, weight.shape))
            tensors[f"{name}_scale"] = (torch.rand(1) * 3 + 0.1).to(dtype)
    config.quantization_config = transformers.BitNetQuantConfig(linear_class=linear_class).to_dict()
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def weights_in_use(model):
    """Each ternary layer's matrix, as its own forward pass applies it."""
    for name, layer in model.named_modules():
        if isinstance(layer, bitnet.BitLinear | bitnet.AutoBitLinear):
            # An activation of 127 is quantized with a scale of exactly 1.
            yield f"{name}.weight", layer(torch.eye(layer.in_features) * 127).detach().T / 127


def values(weigh, path, name):
    return np.frombuffer(weigh("cat", path, name, "--as", "f32").stdout, np.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("linear_class", CLASSES)
def test_packed_bitnet_decodes_to_transformers_weights(weigh, tmp_path, linear_class, dtype):
    folder = packed_checkpoint(tmp_path / "packed", linear_class, dtype)
    done = weigh("convert", folder, tmp_path / "model.trit")
    assert b"ternariz" not in done.stderr
    assert (folder / "config.json").read_bytes() in (tmp_path / "model.trit").read_bytes()

    stored = load_file(folder / "model.safetensors")
    used = dict(weights_in_use(load(folder)))
    assert len(used) == 7
    for name, weight in used.items():
        trits = bitnet.unpack_weights(stored[name], torch.float32)
        scale = stored[f"{name}_scale"].float()
        exact = trits / scale if linear_class == "bitlinear" else trits * scale
        torch.testing.assert_close(exact, weight, rtol=1e-6, atol=0)
        for source in (folder, tmp_path / "model.trit"):
            np.testing.assert_array_equal(values(weigh, source, name), exact.flatten())


def test_an_unpacked_checkpoint_keeps_its_scales(weigh, tmp_path):
    folder = packed_checkpoint(tmp_path / "packed", "autobitlinear")
    weigh("convert", folder, tmp_path / "packed.trit")
    unpacked = load(folder).state_dict()
    assert all(tensor.is_floating_point() for tensor in unpacked.values())
    save_file(unpacked, folder / "model.safetensors")
    weigh("convert", folder, tmp_path / "unpacked.trit")
    assert (tmp_path / "unpacked.trit").read_bytes() == (tmp_path / "packed.trit").read_bytes()


def test_a_decoded_trit_loads_as_a_plain_model(weigh, tmp_path):
    folder = packed_checkpoint(tmp_path / "packed", "bitlinear")
    weigh("convert", folder, tmp_path / "model.trit")
    weigh("convert", tmp_path / "model.trit", f"{tmp_path}/plain/", "--dtype", "f32")
    plain = load(tmp_path / "plain").state_dict()
    for name, weight in weights_in_use(load(folder)):
        torch.testing.assert_close(plain[name], weight, rtol=1e-6, atol=0)


@pytest.mark.parametrize("suffix", ["zt", "hrry"])
def test_a_packed_checkpoints_trit_still_decodes_in_another_format(weigh, tmp_path, suffix):
    folder, other = packed_checkpoint(tmp_path / "packed", "bitlinear"), tmp_path / f"m.{suffix}"
    weigh("convert", folder, tmp_path / "model.trit")
    weigh("convert", tmp_path / "model.trit", other)
    weigh("diff", folder, other)
    weigh("convert", other, f"{tmp_path}/plain/", "--dtype", "f32")
    assert "quantization_config" not in (tmp_path / "plain/config.json").read_text()


def test_damaged_or_ambiguous_packed_weights_are_refused(weigh, tmp_path):
    folder = packed_checkpoint(tmp_path / "packed", "bitlinear")
    file, out = folder / "model.safetensors", tmp_path / "model.trit"
    alone = shutil.copy(file, tmp_path / "alone.safetensors")
    assert b"BitNet" in weigh("convert", alone, out, code=2).stderr

    name = "model.layers.0.mlp.up_proj.weight"
    whole = {key: tensor.clone() for key, tensor in load_file(file).items()}
    for rule, change in [
        ("ternary.code", {name: whole[name] | 0b1100}),
        ("ternary.code", {name: whole[name].float()}),
        ("trit.scale", {f"{name}_scale": torch.zeros(1)}),
        ("decoded.shape", {f"{name}_scale": torch.ones(2)}),
        ("decoded.missing", {f"{name}_scale": None}),
    ]:
        save_file({k: v for k, v in (whole | change).items() if v is not None}, file)
        message = weigh("convert", folder, out, code=2).stderr.decode()
        assert rule in message and name in message
        assert not out.exists()


def test_only_the_master_weights_of_a_bitnet_are_rounded_unasked(weigh, tmp_path):
    save_file({"q_proj.weight": torch.randn(4, 8)}, tmp_path / "model.safetensors")
    for model_type, code, text in [("bitnet", 0, b"RMS error"), ("llama", 2, b"ternary.untrained")]:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        assert text in weigh("convert", tmp_path, tmp_path / f"{model_type}.trit", code=code).stderr


@pytest.fixture
def ternary(weigh, tmp_path):
    """A .trit file, and the values of its two matrices. The scales are exact in f16."""
    signs = np.random.default_rng(0).choice([-1, 1], 4096)
    wide = np.random.default_rng(1).permutation(signs * (np.arange(4096) % 2)).reshape(8, 512)
    odd = np.array([[1, 0, -1], [-1, 1, 0], [1, 1, -1]])
    tensors = {"wide.up_proj.weight": wide * 4.0, "odd.up_proj.weight": odd * 9.0}
    save_file({k: torch.tensor(v).float() for k, v in tensors.items()}, tmp_path / "a.safetensors")
    weigh("convert", tmp_path / "a.safetensors", tmp_path / "a.trit")
    return tmp_path / "a.trit", {"wide.up_proj.weight": wide * 2.0, "odd.up_proj.weight": odd * 7.0}


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_ggml_blocks_are_the_gguf_packages(weigh, tmp_path, kind):
    ggml_type = gguf.GGMLQuantizationType[kind]
    weights = np.random.default_rng(0).integers(-1, 2, (8, 512)).astype(np.float32) * 0.25
    blocks = gguf.quantize(weights, ggml_type)
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "none")
    writer.add_tensor("w", blocks, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    weigh("convert", tmp_path / "theirs.gguf", tmp_path / "a.trit")
    assert weigh.json("ls", tmp_path / "a.trit")["tensors"][0]["type"].startswith("trit")
    np.testing.assert_array_equal(values(weigh, tmp_path / "a.trit", "w"), weights.flatten())
    flags = ["--quant", kind] if kind == "TQ1_0" else []
    weigh("convert", tmp_path / "a.trit", tmp_path / "ours.gguf", *flags)
    (tensor,) = gguf.GGUFReader(tmp_path / "ours.gguf").tensors
    assert (tensor.name, tensor.tensor_type) == ("w", ggml_type)
    assert tensor.data.tobytes() == blocks.tobytes()


def fields(data, bits, count):
    unpacked = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
    return unpacked[: bits * count].reshape(-1, bits) @ (1 << np.arange(bits))


def test_ztensor_reads_the_groups(weigh, tmp_path, ternary):
    source, expected = ternary
    weigh("convert", source, tmp_path / "a.zt")
    ztensor.verify(str(tmp_path / "a.zt"), deep=True)
    with ztensor.open(str(tmp_path / "a.zt")) as file:
        for name, weights in expected.items():
            tensor = file[name]
            assert tensor.layout == "zt.quant_group/1"
            bits = 2 if weights.size % 4 == 0 else 8
            codes = fields(tensor["data"].tobytes(), bits, weights.size).reshape(tensor.shape)
            scales = np.frombuffer(tensor["scales"].tobytes(), np.float32)
            np.testing.assert_array_equal((codes - 1) * scales[:, None], weights)


def test_hurray_reads_the_int2(weigh, tmp_path, ternary):
    source, expected = ternary
    weigh("convert", source, tmp_path / "a.hrry")
    tensors = hurray.load(str(tmp_path / "a.hrry"))
    for name, weights in expected.items():
        tensor = tensors[name]
        assert (tensor.dtype, tensor.quantization.zero_point) == (hurray.dtype.int2, 0)
        codes = fields(np.from_dlpack(tensor.buffer(0)).tobytes(), 2, weights.size)
        trits = np.array([0, 1, -2, -1])[codes].reshape(tensor.shape)
        np.testing.assert_array_equal(trits * tensor.quantization.scale, weights)
