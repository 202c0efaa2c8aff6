"""safetensors and GGUF against their reference programs, both ways."""

import json
import subprocess

import gguf
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

TORCH_TYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32),
    *(torch.int64, torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz),
    *(torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2),
]
NAMES = ["w", "layers.10.b", "layers.2.b", 'quote"\\', "tab\t\x01\x7f", "é漢😀", "Z"]


def random_tensors(seed):
    rng = np.random.default_rng(seed)
    tensors = {}
    for number, dtype in enumerate(TORCH_TYPES):
        shape = [*rng.integers(1, 4, rng.integers(0, 3)), int(rng.integers(1, 5)) * dtype.itemsize]
        raw = rng.integers(0, 2 if dtype == torch.bool else 256, shape, dtype=np.uint8)
        tensors[f"{rng.choice(NAMES)}.{number}"] = torch.from_numpy(raw).view(dtype)
    return tensors | {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)}


@pytest.mark.parametrize("seed", range(8))
def test_our_safetensors_bytes_are_the_packages(weigh, tmp_path, seed):
    # One key at most: the package writes several in an order that varies from run to run.
    theirs = safetensors.torch.save(random_tensors(seed), {"é\n": 'a"b'} if seed % 2 else None)
    # The same tensors in another order and spelling, so that nothing can just be copied.
    length = int.from_bytes(theirs[:8], "little")
    header, data = dict(reversed(json.loads(theirs[8 : 8 + length]).items())), b""
    for entry in header.values():
        if "data_offsets" in entry:
            start, end = entry["data_offsets"]
            entry["data_offsets"] = [len(data), len(data) + end - start]
            data += theirs[8 + length + start : 8 + length + end]
    text = json.dumps(header, indent=1).encode()
    source = tmp_path / "shuffled.safetensors"
    source.write_bytes(len(text).to_bytes(8, "little") + text + data)
    assert weigh("convert", source, "-", "--format", "safetensors").stdout == theirs


def test_smollm2_rewrites_to_the_same_file(weigh, smollm2, tmp_path):
    weigh("convert", smollm2, f"{tmp_path}/copy/")
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert (tmp_path / "copy" / name).read_bytes() == (smollm2 / name).read_bytes()


def test_transformers_and_we_read_each_others_shards(weigh, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes))
    model.save_pretrained(tmp_path / "theirs", max_shard_size="30KB")
    weigh("convert", tmp_path / "theirs", f"{tmp_path}/ours/", "--max-shard-size", "20KB")
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) > 3
    loaded = LlamaForCausalLM.from_pretrained(tmp_path / "ours").state_dict()
    torch.testing.assert_close(loaded, model.state_dict(), rtol=0, atol=0)


def test_cat_gives_numpy_its_own_slices(weigh, tmp_path):
    values = np.random.default_rng(0).standard_normal((5, 6, 7)).astype(np.float16)
    safetensors.numpy.save_file({"t": values}, tmp_path / "a.safetensors")
    cases = {"1:3,:,2:5": values[1:3, :, 2:5], "-1,2": values[-1, 2], "0,0,0": values[0, 0, 0]}
    for text, expected in cases.items():
        out = tmp_path / f"{len(text)}.npy"
        weigh("cat", tmp_path / "a.safetensors", "t", "--slice", text, "--as", "f32", "-o", out)
        np.testing.assert_array_equal(np.load(out), expected.astype(np.float32), strict=True)


def write_gguf(path, alignment=None, endianess=gguf.GGUFEndian.LITTLE):
    """Every key type, and every tensor type that the package knows or can byte-swap."""
    writer = gguf.GGUFWriter(path, "test", endianess=endianess)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
        getattr(writer, f"add_{kind}")(kind, int(np.iinfo(kind).max))
    writer.add_float32("f32", 1e-5)
    writer.add_float64("f64", -1e300)
    writer.add_bool("bool", True)
    writer.add_array("strings", ["é", "", "a b"])
    writer.add_array("floats", [0.5, 2.0])
    rng = np.random.default_rng(0)
    for dtype in (np.float32, np.float16, np.float64, np.int16, np.int64):
        writer.add_tensor(dtype.__name__, (100 * rng.standard_normal((2, 3, 5))).astype(dtype))
    # The package has another size for q8_1 than ggml has.
    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items():
        if endianess == gguf.GGUFEndian.LITTLE and block > 1 and kind.name != "Q8_1":
            raw = rng.integers(0, 256, (3, 2 * size), dtype=np.uint8)
            writer.add_tensor(kind.name.lower(), raw, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_a_reference_gguf_rewrites_to_the_same_file(weigh, tmp_path, alignment):
    source = write_gguf(tmp_path / "a.gguf", alignment)
    assert weigh("convert", source, "-", "--format", "gguf").stdout == source.read_bytes()
    expected = [
        (tensor.name, tensor.tensor_type.name.lower(), [*tensor.shape[::-1]], tensor.n_bytes)
        for tensor in gguf.GGUFReader(source).tensors
    ]
    listed = weigh.json("ls", source)["tensors"]
    assert [(t["name"], t["type"], t["shape"], t["bytes"]) for t in listed] == expected


def test_fucinas_ggufs_rewrite_to_the_same_files(weigh, fixtures):
    files = sorted((fixtures / "fucina/gguf").glob("*.gguf"))
    assert len(files) == 19
    for file in files:
        assert weigh("convert", file, "-", "--format", "gguf").stdout == file.read_bytes(), file


def test_a_big_endian_gguf_holds_the_same_model(weigh, tmp_path):
    big = write_gguf(tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG)
    weigh("convert", big, tmp_path / "ours.gguf")
    little = gguf.GGUFReader(write_gguf(tmp_path / "little.gguf"))
    ours = gguf.GGUFReader(tmp_path / "ours.gguf")
    assert len(ours.tensors) == 5
    for found, expected in zip(ours.tensors, little.tensors, strict=False):
        np.testing.assert_array_equal(found.data, expected.data, strict=True)
    for key in ("uint64", "int16", "f32", "strings", "floats"):
        assert ours.fields[key].contents() == little.fields[key].contents()


def test_llama_cpp_and_we_read_each_others_splits(weigh, tmp_path):
    source = write_gguf(tmp_path / "a.gguf")
    split = ["llama-gguf-split", "--split-max-tensors", "7", source, tmp_path / "theirs"]
    subprocess.run(split, check=True, capture_output=True)
    theirs = sorted(tmp_path.glob("theirs-*"))
    assert weigh("convert", theirs[1], "-", "--format", "gguf").stdout == source.read_bytes()

    weigh("convert", source, tmp_path / "ours.gguf", "--max-shard-size", "4KB")
    ours = sorted(tmp_path.glob("ours-*"))
    assert len(ours) > 2 and all(part.stat().st_size <= 4000 for part in ours)
    for name, parts in (("ours", ours), ("theirs", theirs)):
        merge = ["llama-gguf-split", "--merge", parts[0], tmp_path / f"{name}.merged"]
        subprocess.run(merge, check=True, capture_output=True)
    assert (tmp_path / "ours.merged").read_bytes() == (tmp_path / "theirs.merged").read_bytes()


def test_diff_of_a_folder_and_its_gguf_shows_what_quantizing_did(weigh, smollm2, tmp_path):
    weigh("convert", smollm2, tmp_path / "bf16.gguf")
    assert weigh.json("diff", smollm2, tmp_path / "bf16.gguf")["equal"] == 272
    weigh("convert", smollm2, tmp_path / "q.gguf", "--quant", "q4_0")
    changed = weigh.json("diff", smollm2, tmp_path / "q.gguf", code=1)["changed"]
    errors = {change["name"]: change["relative_error"] for change in changed}
    assert len(errors) == 211 and [*errors.values()] == sorted(errors.values(), reverse=True)

    name = "blk.0.attn_q.weight"
    before, after = (
        next(
            gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)
            for tensor in gguf.GGUFReader(tmp_path / file).tensors
            if tensor.name == name
        )
        for file in ("bf16.gguf", "q.gguf")
    )
    expected = np.linalg.norm(before - after) / np.linalg.norm(before)
    assert errors[name] == pytest.approx(expected, rel=1e-5)
