"""Settings, markers and keys that change what stored tensors mean: each is applied or refused."""

import json
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

RANDOM = np.random.default_rng(0)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
TYPE_NAMES = {FP8.name: "F8_E4M3", "float32": "F32", "float16": "F16", "uint8": "U8",
              "int8": "I8", "int32": "I32", "uint32": "U32"}  # fmt: skip
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def save(path, tensors, header=None):
    entries, body = {"__metadata__": header or {}}, b""
    for name, array in tensors.items():
        span = [len(body), len(body) + array.nbytes]
        entries[name] = dict(
            dtype=TYPE_NAMES[array.dtype.name], shape=array.shape, data_offsets=span
        )
        body += array.tobytes()
    text = json.dumps(entries).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


@pytest.fixture
def decode(weigh, tmp_path):
    """Decodes a named weights file that has `files` beside it. Gives the tensors or the error."""

    def decode(tensors, settings=None, header=None, files=None, code=0, **config):
        (folder := tmp_path / "source").mkdir(exist_ok=True)
        save(folder / "model.safetensors", tensors, header)
        if settings is not None:
            files = {"config.json": config | {"quantization_config": settings}} | (files or {})
        for name, content in (files or {}).items():
            (folder / name).write_text(json.dumps(content))
        output = tmp_path / "out.safetensors"
        done = weigh("convert", folder / "model.safetensors", output, "--dtype", "f32", "--force",
                     code=code)  # fmt: skip
        return done.stderr.decode().replace(str(tmp_path), "") if code else load_file(output)

    return decode


def words(fields):
    """Eight 4-bit fields of each row to a word."""
    eights = fields.astype(np.uint32).reshape(len(fields), -1, 8)
    return (eights << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32)


def gptq(zeros, stored_zeros, module="l"):
    codes = RANDOM.integers(0, 16, (8, 32))
    tensors = {
        f"{module}.qweight": words(codes).T.copy().view(np.int32),
        f"{module}.qzeros": stored_zeros.view(np.int32),
        f"{module}.scales": np.full((1, 8), 0.5, np.float16),
    }
    return tensors, 0.5 * (codes - zeros.T)


ZEROS = np.array([[3, 0, 0, 15, 8, 1, 0, 9]])
MIDDLE = np.full((1, 8), 8)


@pytest.mark.parametrize(
    ("zeros", "stored", "settings", "files"),
    [
        (ZEROS, words(ZEROS), GPTQ | {"checkpoint_format": "gptq_v2"}, None),
        (ZEROS, words(ZEROS), GPTQ, {"quantize_config.json": {"format": "gptq_v2"}}),
        (ZEROS, words((ZEROS - 1) % 16), GPTQ, None),
        (ZEROS, words(ZEROS) - 0x11111111, GPTQ | {"meta": {"quantizer": ["gptqmodel:4.0"]}}, None),
        (MIDDLE, words(MIDDLE), None, None),
        (MIDDLE, words(MIDDLE - 1), None, None),
    ],
)
def test_gptq_zeros(decode, zeros, stored, settings, files):
    tensors, weight = gptq(zeros, stored)
    assert np.array_equal(decode(tensors, settings, files=files)["l.weight"], weight)


def test_gptq_is_not_decoded_by_a_guess(decode):
    assert "gptq_v2" in decode(gptq(ZEROS, words(ZEROS))[0], code=2)
    assert "Conv1D" in decode(gptq(MIDDLE, words(MIDDLE), "h.0.c_fc")[0], code=2)
    files = {"quantize_config.json": {"format": "gptq_v2"}}
    tensors, _ = gptq(ZEROS, words(ZEROS))
    assert "two formats" in decode(tensors, GPTQ | {"format": "gptq"}, files=files, code=2)


@pytest.mark.parametrize(("model_type", "is_conv1d"), [("gpt2", True), ("gpt_bigcode", False)])
def test_gptq_of_a_conv1d_has_the_outputs_last(decode, model_type, is_conv1d):
    tensors, weight = gptq(MIDDLE, words(MIDDLE - 1), "h.0.mlp.c_fc")
    decoded = decode(tensors, GPTQ, model_type=model_type)["h.0.mlp.c_fc.weight"]
    assert np.array_equal(decoded, weight.T if is_conv1d else weight)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("rotation", {"rotation": "hadamard"}),
        ("adapter", {"adapter": {"name": "lora", "rank": 32}}),
        ("pack_dtype", {"pack_dtype": "int16"}),
        ("brand_new", {"brand_new": False}),
        ("brand_new", {"dynamic": {"+:.*": {"bits": 4, "brand_new": 1}}}),
        ("brand_new", {"config_groups": {"g": {"weights": {"brand_new": 1}}}}),
        ("transform_config", {"transform_config": {"config_groups": {"u": {}}}}),
    ],
)
def test_an_unknown_setting_is_refused_wherever_it_stands(decode, name, setting):
    tensors, _ = gptq(MIDDLE, words(MIDDLE - 1))
    assert name in decode(tensors, GPTQ | setting, code=2)
    assert name in decode(tensors, GPTQ, files={"quantize_config.json": setting}, code=2)


def test_the_settings_that_transformers_writes_are_known(decode):
    import transformers

    tensors, weight = gptq(MIDDLE, words(MIDDLE - 1))
    settings = transformers.GPTQConfig(bits=4, group_size=32, dataset="c4").to_dict()
    assert np.array_equal(decode(tensors, settings)["l.weight"], weight)
    plain = {"l.weight": normal(2, 2)}
    for kind in ["Awq", "FineGrainedFP8", "FbgemmFp8", "Mxfp4", "BitNetQuant"]:
        settings = getattr(transformers, f"{kind}Config")().to_dict()
        # The integers make the settings beside the file count.
        decoded = decode(plain | {"ids": np.ones((1, 2), np.int32)}, settings)
        assert np.array_equal(decoded["l.weight"], plain["l.weight"])


def test_plain_floats_beside_a_quantized_checkpoint_are_not_held_to_its_settings(decode):
    weight = normal(2, 2)
    decoded = decode({"l.weight": weight}, {"quant_method": "bitsandbytes"})
    assert np.array_equal(decoded["l.weight"], weight)


def test_fp8_scale_divides_where_the_settings_say_so(decode):
    codes, scale = (50 * normal(4, 32)).astype(FP8), np.full(4, 4096, np.float32)
    tensors = {"l.weight": codes, "l.weight_scale_inv": scale}
    assert "divisor" in decode(tensors, code=2)
    decoded = decode(tensors, {"quant_method": "fp8", "weight_scale_semantics": "inverse"})
    assert np.array_equal(decoded["l.weight"], codes.astype(np.float32) / 4096)


def test_fp8_groups_have_their_own_blocks(decode):
    ones, scales = np.ones((192, 128), FP8), {"a": normal(2, 1), "b": normal(192, 4)}
    tensors = {f"{n}.weight": ones for n in scales}
    tensors |= {f"{n}.weight_scale": scale for n, scale in scales.items()}
    assert "decoded.shape" in decode(tensors, code=2)
    groups = {
        "a": {"targets": ["a"], "weights": {"strategy": "block", "block_structure": [128, 128]}},
        "b": {"targets": ["b"], "weights": {"strategy": "group", "group_size": 32}},
    }
    decoded = decode(tensors, {"quant_method": "compressed-tensors", "config_groups": groups})
    assert np.array_equal(decoded["a.weight"], np.kron(scales["a"], np.ones((128, 128)))[:192])
    assert np.array_equal(decoded["b.weight"], scales["b"].repeat(32, 1))


CODES, ONE = np.ones((2, 32), FP8), np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("tensors", "settings", "header", "word"),
    [
        ({"l.weight": CODES}, {"quant_method": "fp8"}, None, "weight_scale"),
        ({"l.weight": CODES, "l.w_scales": ONE}, None, None, "w_scales"),
        ({"l.weight": CODES, "l.weight_scale": ONE, "l.turn": ONE}, None, None, "l.turn"),
        ({"l.up": np.ones((2, 2), np.int8), "l.up_scale": ONE}, None, None, "scaled integer"),
        ({"l.weight": np.ones((2, 2), np.uint32), "l.weight.scale": ONE}, None, None, "MLX"),
        ({"l.weight": np.ones((2, 2), np.uint32)}, None, {"quant_type": "int4"}, "quant_type"),
        ({"l.qweight": np.ones((2, 2), np.int8), "l.wscales": ONE}, None, None, "SVDQuant"),
    ],
)
def test_codes_are_never_taken_for_values(decode, tensors, settings, header, word):
    assert word in decode(tensors, settings, header, code=2)


def comfy(place, **settings):
    """The tensors and the header that describe layer `l`."""
    if place == "marker":
        return {"l.comfy_quant": np.frombuffer(json.dumps(settings).encode(), np.uint8)}, None
    return {}, {"_quantization_metadata": json.dumps({"layers": {"l": settings}})}


@pytest.mark.parametrize("place", ["marker", "header"])
def test_comfy_markers_are_applied_and_dropped(decode, tmp_path, place):
    codes = (50 * normal(130, 192)).astype(FP8)
    exponents = RANDOM.integers(120, 130, (256, 8), np.uint8)
    tiled = exponents.reshape(2, 4, 32, 2, 4).transpose(0, 3, 2, 1, 4).reshape(256, 8)
    layer = {"l.weight": codes, "l.weight_scale": tiled}
    marker, header = comfy(place, format="mxfp8", full_precision_matrix_mult=True)
    decoded = decode(layer | marker, header=header)
    factors = np.exp2(exponents[:130, :6] - 127.0).repeat(32, 1)
    assert list(decoded) == ["l.weight"]
    assert np.array_equal(decoded["l.weight"], codes.astype(np.float32) * factors)
    assert b"_quantization_metadata" not in (tmp_path / "out.safetensors").read_bytes()

    marker, header = comfy(place, format="mxfp8", convrot=True)
    assert "convrot" in decode(layer | marker, header=header, code=2)


def write_gguf(path, tensors, keys=None, architecture="qwen35"):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (keys or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, dtype = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def values(weigh, path, name):
    weigh("cat", path, name, "--as", "f32", "-o", output := path.with_suffix(".npy"))
    array = np.load(output)
    output.unlink()
    return array


def test_a_scale_tensor_multiplies_its_matrix_or_each_expert(weigh, tmp_path):
    matrix, stack, scales = normal(4, 32), normal(3, 4, 32), normal(3)
    stored = {
        "blk.0.attn_q.weight": matrix,
        "blk.0.attn_q.scale": scales[:1],
        "blk.0.ffn_down_exps.weight": stack,
        "blk.0.ffn_down_exps.scale": scales,
    }
    plain = {
        "blk.0.attn_q.weight": matrix * scales[0],
        "blk.0.ffn_down_exps.weight": stack * scales[:, None, None],
    }
    source = write_gguf(tmp_path / "scaled.gguf", stored)
    weigh("diff", source, write_gguf(tmp_path / "plain.gguf", plain))
    gemma = write_gguf(tmp_path / "gemma.gguf", stored, architecture="gemma4")
    assert np.array_equal(values(weigh, gemma, "blk.0.ffn_down_exps.weight"), stack)


def test_type_43_is_fp8_where_its_size_says_so(weigh, tmp_path):
    codes = (50 * normal(4, 256)).astype(FP8)
    stored = {"a.weight": codes.view(np.int8), "a.scale": np.full(1, 0.25, np.float32)}
    source = write_gguf(tmp_path / "a.gguf", stored)
    as_i8 = struct.pack("<QQI", 256, 4, gguf.GGMLQuantizationType.I8)
    source.write_bytes(source.read_bytes().replace(as_i8, struct.pack("<QQI", 256, 4, 43)))
    assert np.array_equal(values(weigh, source, "a.weight"), codes.astype(np.float32) / 4)
    weigh("convert", source, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == source.read_bytes()


def test_a_rotation_is_undone(weigh, tmp_path):
    hadamard = np.ones((1, 1))
    for _ in range(4):
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) / np.sqrt(2)
    signs = RANDOM.choice([-1, 1], 48)
    turn = signs[:, None] * np.kron(np.eye(3), hadamard)
    names = ["blk.0.ffn_up.weight", "blk.0.ssm_out.weight", "token_embd.weight", "output.weight"]
    plain = {name: normal(5, 48) for name in names}
    # Six value heads of eight columns, on two key heads.
    grouped = plain | {names[1]: plain[names[1]].reshape(5, 3, 2, 8).swapaxes(1, 2).reshape(5, 48)}
    stored = plain | {name: (grouped[name] @ turn).astype(np.float32) for name in names[:3]}
    rotation = {
        "version": 1,
        "block_size": 16,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": [48],
        "sign_values": signs.tolist(),
        "weight_names": names[:2],
        "inverse_weight_names": names[2:3],
        "gdn_v_grouped": True,
    }
    keys = {f"prism.hadamard.{key}": value for key, value in rotation.items()}
    keys |= {"qwen35.ssm.time_step_rank": 6, "qwen35.ssm.group_count": 2}
    source = write_gguf(tmp_path / "a.gguf", stored, keys)
    for name in names:
        np.testing.assert_allclose(values(weigh, source, name), plain[name], atol=1e-5)

    for key, value in [("version", 3), ("block_size", 32), ("sign_values", [1]), ("new", 1)]:
        write_gguf(source, stored, keys | {f"prism.hadamard.{key}": value})
        assert f"prism.hadamard.{key}" in weigh("stats", source, code=2).stderr.decode()


@pytest.mark.parametrize("dtype", [gguf.GGMLQuantizationType.F16, gguf.GGMLQuantizationType.Q8_0])
def test_original_shapes_are_restored(weigh, tmp_path, dtype):
    blocks = gguf.quantize(normal(9, 256), dtype)
    keys = {"comfy.gguf.orig_shape.conv.weight": [16, 16, 3, 3]}
    source = write_gguf(tmp_path / "a.gguf", {"conv.weight": (blocks, dtype)}, keys, "sdxl")
    expected = gguf.dequantize(blocks, dtype).reshape(16, 16, 3, 3)
    assert np.array_equal(values(weigh, source, "conv.weight"), expected)


def test_an_adapter_is_added_after_the_scale_and_the_rotation(weigh, tmp_path):
    names = [f"blk.0.{name}.weight" for name in ["ffn_up", "ffn_gate", "ffn_down"]]
    stored = {name: normal(4, 32) for name in names}
    stored |= {name.replace("weight", "scale"): normal(1) for name in names}
    rotation = {
        "version": 1,
        "block_size": 32,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "identity",
        "weight_names": names[:2],
    }
    keys = {f"prism.hadamard.{key}": value for key, value in rotation.items()}
    base = write_gguf(tmp_path / "base.gguf", stored, keys)
    left, right = normal(4, 2), normal(2, 32)
    pair = {f"{names[0]}.lora_a": right, f"{names[0]}.lora_b": left}
    kind = {"general.type": "adapter", "adapter.type": "lora"}
    adapter = write_gguf(tmp_path / "adapter.gguf", pair, kind)
    weigh("convert", base, merged := tmp_path / "merged.gguf", "--lora", adapter)
    for name, update in zip(names, [left @ right, 0, 0], strict=True):
        expected = values(weigh, base, name) + update
        np.testing.assert_allclose(values(weigh, merged, name), expected, atol=1e-5)

    # From GGUF to GGUF, llama.cpp is left to apply them.
    weigh("convert", base, cast := tmp_path / "cast.gguf", "--quant", "f32")
    reader = gguf.GGUFReader(cast)
    assert {t.name: t.data.tobytes() for t in reader.tensors} == {
        name: tensor.tobytes() for name, tensor in stored.items()
    }
    assert reader.fields["prism.hadamard.weight_names"].contents() == names[:2]


def test_a_plain_copy_restores_original_shapes(weigh, tmp_path):
    kernel, keys = normal(16, 16, 3, 3), {"comfy.gguf.orig_shape.conv.weight": [16, 16, 3, 3]}
    source = write_gguf(tmp_path / "a.gguf", {"conv.weight": kernel.reshape(9, 256)}, keys, "sdxl")
    weigh("convert", source, tmp_path / "a.safetensors")
    assert np.array_equal(load_file(tmp_path / "a.safetensors")["conv.weight"], kernel)
