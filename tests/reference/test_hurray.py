"""Hurray against pyhurray and hurray-io, both ways."""

import filecmp
import os
import subprocess
from pathlib import Path

import gguf
import hurray
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

FILES = ["types", "layouts-dense", "layouts-sparse", "quantization", "composites", "kv-sorted"]
FILES += ["no-tensors", "align-65536", "sections", "python"]
NUMPY_TYPES = ["f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


@pytest.fixture(scope="session")
def peer():
    """What hurray-io reads, as rows of kind, name, description and buffers."""
    program = os.environ.get("HURRAY_PEER")
    if program is None:
        folder = Path(__file__).parents[1] / "peers" / "hurray"
        build = ["cargo", "build", "--quiet", "--locked", "--target-dir", "target"]
        subprocess.run(build, cwd=folder, check=True)
        program = folder / "target" / "debug" / "hurray-peer"

    def read(mode, path):
        done = subprocess.run([program, mode, path], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return [line.split("\t") for line in done.stdout.splitlines()]

    return read


def contents(item):
    if isinstance(item, hurray.Composite):
        return [tuple(item.shape), *map(contents, item.members)]
    buffers = [bytes(np.from_dlpack(item.buffer(n))) for n in range(item.buffer_count)]
    return [tuple(item.shape), repr(item.dtype), repr(item.layout), buffers]


def loaded(path):
    tensors = {name: contents(item) for name, item in hurray.load(str(path)).items()}
    return tensors, hurray.load_kv(str(path))


@pytest.mark.parametrize("name", FILES)
def test_upstream_reads_our_copy_as_it_reads_its_own(weigh, peer, fixtures, tmp_path, name):
    original, copy = fixtures / "hurray" / "written" / f"{name}.hrry", tmp_path / "copy.hrry"
    weigh("convert", original, copy, "--align", 8192)
    assert peer("file", copy) == peer("file", original)
    assert loaded(copy) == loaded(original)

    stream = tmp_path / "stream"
    stream.write_bytes(weigh("convert", original, "-", "--format", "hurray-stream").stdout)
    tensors = [row[2:] for row in peer("file", original) if row[0] == "tensor"]
    assert [row[2:] for row in peer("stream", stream)] == tensors


def test_arrays_and_keys_go_both_ways_through_pipes(weigh, peer, tmp_path):
    arrays = {code: np.arange(15).reshape(3, 5).astype(code) for code in NUMPY_TYPES}
    source, ours = tmp_path / "a.safetensors", tmp_path / "ours.hrry"
    save_file(arrays | {"mask": np.array([True, False, True])}, source, {"note": "é"})
    piped = weigh("convert", "-", "-", "--format", "hurray", input=source.read_bytes())
    ours.write_bytes(piped.stdout)

    buffers = {row[1]: row[3] for row in peer("file", ours) if row[0] == "tensor"}
    assert buffers == {"mask": "05"} | {n: array.tobytes().hex() for n, array in arrays.items()}
    assert hurray.load_kv(str(ours)) == {"note": "é"}
    for name, tensor in hurray.load(str(ours), names=list(arrays)).items():
        np.testing.assert_array_equal(np.asarray(tensor), arrays[name], strict=True)

    theirs, back = tmp_path / "theirs.hrry", tmp_path / "b.safetensors"
    hurray.save(str(theirs), {n: hurray.from_numpy(a) for n, a in arrays.items()}, kv={"n": -3})
    assert b"spooled" in weigh("convert", "-", back, input=theirs.read_bytes()).stderr
    assert load_file(back).keys() == arrays.keys()
    for name, array in load_file(back).items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
    assert weigh("meta", back, "n").stdout.strip() == b"-3"


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_ggml_blocks_become_per_block_schemes(weigh, peer, tmp_path, kind):
    values = np.random.default_rng(1).standard_normal((4, 64), dtype=np.float32)
    values[1, :32] = 0
    kind = gguf.GGMLQuantizationType[kind]
    blocks, source, ours = gguf.quantize(values, kind), tmp_path / "a.gguf", tmp_path / "a.hrry"
    writer = gguf.GGUFWriter(source, "toy")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    weigh("convert", source, ours)

    assert isinstance(hurray.load(str(ours))["w"].quantization, hurray.PerBlockAffine)
    data, scales = map(bytes.fromhex, peer("file", ours)[-1][3].split(","))
    codes, scales = np.frombuffer(data, np.int8), np.frombuffer(scales, np.float16)
    if len(codes) < values.size:
        codes = np.stack([codes << 4 >> 4, codes >> 4], axis=1)
    assert scales.all()
    decoded = codes.reshape(-1, 32) * scales.astype(np.float32)[:, None]
    np.testing.assert_array_equal(decoded.reshape(4, 64), gguf.dequantize(blocks, kind))


def test_a_wrapped_q4_k_m_comes_back_as_the_same_file(weigh, smollm2, tmp_path):
    first, wrapped, back = (tmp_path / name for name in ("a.gguf", "a.hrry", "b.gguf"))
    weigh("convert", smollm2, first, "--quant", "Q4_K_M")
    assert b"--wrap" in weigh("convert", first, wrapped, code=2).stderr
    assert not wrapped.exists()
    weigh("convert", first, wrapped, "--wrap")
    assert len(hurray.load(str(wrapped))) == len(weigh.json("ls", first)["tensors"])
    weigh("convert", wrapped, back)
    assert filecmp.cmp(first, back, shallow=False)
