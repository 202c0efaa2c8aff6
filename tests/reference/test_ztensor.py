"""`.zt` files against upstream's `ztensor` package, in both directions."""

import filecmp
import json
import os
import random
import resource
import struct

import numpy as np
import pytest
import ztensor
from safetensors import deserialize
from safetensors.numpy import save_file

MIB = 1 << 20
# Every safetensors type that upstream takes, with its width.
WIDTHS = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1}
WIDTHS |= {"U16": 2, "I16": 2, "F16": 2, "BF16": 2, "U32": 4, "I32": 4, "F32": 4}
WIDTHS |= {"U64": 8, "I64": 8, "F64": 8}


def random_safetensors(path, seed):
    """Scalars, empty tensors, equal bytes, and names that sort differently by bytes and length."""
    rng = random.Random(seed)
    header, data = {}, b""
    if keys := rng.choice([None, {"format": "pt"}, {"b": "", "aa": "é" * 300}]):
        header["__metadata__"] = keys
    for _ in range(rng.randrange(1, 14)):
        name = "".join(rng.choices("aZ.0é中", k=rng.choice([1, 2, 3, 30])))
        dtype = rng.choice(list(WIDTHS))
        shape = rng.choices([0, 1, 2, 4, 4, 33], k=rng.randrange(4))
        size = int(np.prod(shape)) * WIDTHS[dtype]
        raw = rng.choice([rng.randbytes(size), bytes(size)])
        if name not in header:
            offsets = [len(data), len(data) + size]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
            data += bytes(byte & 1 for byte in raw) if dtype == "BOOL" else raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def tensors_of(path):
    return {name: bytes(t["data"]) for name, t in deserialize(path.read_bytes())}


def upstream_reads(path):
    """Every tensor's bytes, after upstream's deep verification has found a digest for each."""
    verified, without_digest = ztensor.verify(str(path), deep=True)
    with ztensor.open(str(path)) as source:
        tensors = {name: source[name].tobytes() for name in source.keys()}  # noqa: SIM118
    assert (verified, without_digest) == (len(tensors), 0)
    return tensors


def identity(weigh, path, *options):
    return weigh("id", path, *options).stdout


@pytest.fixture
def weights(tmp_path):
    """Tensors of several frames, one frame and none, and a pair of equal ones."""
    rng = np.random.default_rng(0)
    tensors = {
        "embed": rng.integers(0, 50, (700, 1000)).astype(np.float32),
        "empty": np.zeros((0, 3), np.float16),
        "exact": rng.integers(0, 9, MIB, dtype=np.uint8),
        "norm": rng.standard_normal(100).astype(np.float16),
    }
    tensors["head"] = tensors["embed"].copy()
    save_file(tensors, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


def test_canonical_files_are_upstreams(weigh, tmp_path):
    source, ours, theirs = (tmp_path / name for name in ["s.safetensors", "ours.zt", "theirs.zt"])
    for seed in range(100):
        random_safetensors(source, seed)
        ztensor.convert(str(source), str(theirs))
        weigh("convert", source, ours, "--force", "--no-sync")
        assert ours.read_bytes() == theirs.read_bytes(), seed
        assert weigh("convert", source, "-", "--format", "zt").stdout == theirs.read_bytes(), seed


def test_smollm2_is_upstreams_file_and_has_one_identity(weigh, smollm2, tmp_path):
    source = smollm2 / "model.safetensors"
    ours, theirs = tmp_path / "ours.zt", tmp_path / "theirs.zt"
    ztensor.convert(str(source), str(theirs))
    weigh("convert", source, ours, "--no-sync")
    assert filecmp.cmp(ours, theirs, shallow=False)
    ours.unlink()

    weigh("convert", smollm2, f"{tmp_path}/shards/", "--max-shard-size", "100MB", "--no-sync")
    weigh("convert", smollm2, tmp_path / "raw.gguf", "--raw", "--no-sync")
    forms = [source, smollm2, tmp_path / "shards", tmp_path / "raw.gguf", theirs]
    fast, strong = ({identity(weigh, f, "--parts", a) for f in forms} for a in ["xxh3", "sha256"])
    assert len(fast) == len(strong) == 1 and fast != strong


@pytest.mark.parametrize(
    "options",
    [
        ["--align", "4096"],
        ["--compress"],
        ["--max-shard-size", "2MB"],
        ["--max-shard-size", "1", "--compress", "--align", "8192"],
    ],
)
def test_upstream_opens_and_verifies_our_files(weigh, weights, tmp_path, options):
    weigh("convert", weights, tmp_path / "m.zt", *options)
    assert upstream_reads(tmp_path / "m.zt") == tensors_of(weights)
    assert identity(weigh, tmp_path / "m.zt") == identity(weigh, weights)
    is_sharded = len(list(tmp_path.glob("m-*-of-*.zt"))) > 1
    assert is_sharded == ("--max-shard-size" in options)


def test_upstream_opens_our_overlay_of_its_base(weigh, weights, tmp_path):
    base, tuned, overlay = (tmp_path / name for name in ["o-base.zt", "t.safetensors", "o.zt"])
    ztensor.convert(str(weights), str(base))
    with ztensor.open(str(base)) as source:
        embed = np.frombuffer(source["embed"].tobytes(), np.float32)
    save_file({"moved": embed, "norm": np.ones(100, np.float16)}, tuned)
    weigh("convert", tuned, overlay, "--base", base, "--align", "4096")
    assert overlay.stat().st_size < 10_000
    assert upstream_reads(overlay) == tensors_of(tuned)


def test_generations_alternate_with_upstreams(weigh, weights, tmp_path):
    path, more = tmp_path / "m.zt", tmp_path / "more.safetensors"
    save_file({"norm": np.ones(3, np.float32), "new": np.arange(5)}, more)
    ztensor.convert(str(weights), str(path))
    weigh("convert", more, path, "--append", "--compress")
    expected = tensors_of(weights) | tensors_of(more)
    assert upstream_reads(path) == expected

    with ztensor.Writer(str(path), canonical=False, append=True) as writer:
        writer.add("third", b"abc", [3], "u8", encoding="zt.zstd-seekable/1")
    weigh("convert", path, tmp_path / "back.safetensors")
    assert tensors_of(tmp_path / "back.safetensors") == expected | {"third": b"abc"}


def test_gguf_comes_back_the_same_and_has_upstreams_identity(weigh, smollm2, fixtures, tmp_path):
    quantized = tmp_path / "q.gguf"
    weigh("convert", smollm2, quantized, "--quant", "q4_0", "--no-sync")
    raw = tmp_path / "raw.gguf"
    weigh("convert", smollm2, raw, "--raw", "--quant", "q8_0", "--no-sync")
    for source in [fixtures / "zt/written/source.gguf", quantized, raw]:
        weigh("convert", source, tmp_path / "m.zt", "--force", "--no-sync")
        back = tmp_path / "back.gguf"
        weigh(
            "convert", tmp_path / "m.zt", back, "--force", "--no-sync", *["--raw"] * (source == raw)
        )
        assert filecmp.cmp(source, back, shallow=False)
        ztensor.verify(str(tmp_path / "m.zt"))
        ztensor.convert(str(source), str(tmp_path / "theirs.zt"))
        assert identity(weigh, tmp_path / "theirs.zt") == identity(weigh, source)


def test_a_folder_comes_back_with_its_side_files(weigh, smollm2, tmp_path):
    weigh("convert", smollm2, tmp_path / "m.zt", "--no-sync")
    weigh("convert", tmp_path / "m.zt", f"{tmp_path}/back/", "--no-sync")
    names = sorted(os.listdir(smollm2))
    assert sorted(os.listdir(tmp_path / "back")) == names and "tokenizer.json" in names
    assert filecmp.cmpfiles(smollm2, tmp_path / "back", names, shallow=False)[0] == names


def write_object(path, shape, parts, layout, attributes):
    with ztensor.Writer(str(path)) as writer:
        writer.add_object("t", shape, parts, layout=layout, attributes=attributes)


def part(dtype, data, **more):
    return {"dtype": dtype, "data": bytes(data), **more}


GROUPS = {
    "bits": 4,
    "axis": 1,
    "group_size": 4,
    "packing": {"word": "u8", "order": "msb_first", "per_word": 2},
    "scale_form": "f16_factors",
    "zero_point": {"form": "tensor", "packing": "same_as_data"},
}
GROUP_PARTS = {
    "data": part("u8", [0x01, 0x23, 0x45, 0x6F]),
    "scales": part("f16", np.array([2, -0.5], np.float16).tobytes()),
    "zeros": part("u8", [0x14]),
}
MX = {"block_size": 2, "scale_form": "e8m0_exponent"}
MX_PARTS = {
    "data": part("u8", [0x38, 0xC0, 0x38, 0x44], logical="f8_e4m3fn"),
    "scales": part("u8", [128, 126], logical="f8_e8m0"),
}
Q8_0 = {"elems_per_block": 32, "block_bytes": 34}
Q8_0_PARTS = {"data": part("u8", [0, 0x40, *range(32)])}
COO_PARTS = {"values": part("i8", [5, 7]), "coords": part("u32", struct.pack("<4I", 1, 0, 0, 1))}


@pytest.mark.parametrize(
    ("layout", "shape", "parts", "attributes", "values"),
    [
        ("zt.quant_group/1", [2, 4], GROUP_PARTS, GROUPS, [-2, 0, 2, 4, 0, -0.5, -1, -5.5]),
        ("zt.mx/1", [4], MX_PARTS, MX, [2, -4, 0.5, 1.5]),
        ("zt.mx/1", [4], MX_PARTS, MX | {"axis": 0, "note": "x"}, [2, -4, 0.5, 1.5]),
        ("gguf.q8_0/1", [32], Q8_0_PARTS, Q8_0, list(range(0, 64, 2))),
        ("zt.sparse_coo/1", [2, 2], COO_PARTS, None, [0, 7, 5, 0]),
        ("gguf.future/1", [32], Q8_0_PARTS, Q8_0, None),
        ("acme.blocks/2", [9], COO_PARTS, {"bits": 3}, None),
        ("dense", [7], {"data": part("u16", [1, 2], logical="acme.tiny/1")}, {}, None),
    ],
)
def test_profiles_decode_and_are_rewritten_exactly(
    weigh, tmp_path, layout, shape, parts, attributes, values
):
    theirs, ours = tmp_path / "theirs.zt", tmp_path / "ours.zt"
    write_object(theirs, shape, parts, layout, attributes)
    done = weigh("cat", theirs, "t", "--as", "f32", code=0 if values else 2)
    assert np.frombuffer(done.stdout, np.float32).tolist() == (values or [])
    weigh("convert", theirs, ours)
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(
    ("layout", "shape", "parts", "attributes"),
    [
        ("zt.quant_group/1", [2, 4], GROUP_PARTS, GROUPS | {"bits": 3}),
        ("zt.quant_group/1", [2, 4], GROUP_PARTS, GROUPS | {"group_size": 3}),
        ("zt.quant_group/1", [2, 4], GROUP_PARTS, GROUPS | {"axis": 2}),
        ("zt.quant_group/1", [2, 4], GROUP_PARTS, GROUPS | {"zero_point": {"form": "none"}}),
        ("zt.quant_group/1", [2, 4], GROUP_PARTS | {"data": part("u32", [0] * 4)}, GROUPS),
        ("zt.quant_group/1", [2, 8], GROUP_PARTS, GROUPS),
        ("zt.mx/1", [4], MX_PARTS, {"block_size": 2}),
        ("zt.mx/1", [4], MX_PARTS, MX | {"block_size": 4}),
        ("zt.mx/1", [4], MX_PARTS | {"data": part("u8", [0] * 4)}, MX),
        ("zt.mx/1", [], MX_PARTS, MX),
        ("gguf.q8_0/1", [64], Q8_0_PARTS, Q8_0),
        ("gguf.q8_0/1", [32], Q8_0_PARTS, Q8_0 | {"elems_per_block": 0}),
        ("zt.sparse_coo/1", [2, 2, 2], COO_PARTS, None),
    ],
)
def test_profiles_that_upstream_does_not_check_are_checked(
    weigh, tmp_path, layout, shape, parts, attributes
):
    write_object(tmp_path / "m.zt", shape, parts, layout, attributes)
    assert b"[zt.layout_rule]" in weigh("ls", tmp_path / "m.zt", code=2).stderr


@pytest.mark.parametrize("options", [[], ["--compress"], ["--max-shard-size", "2MB"]])
def test_a_flipped_bit_in_any_blob_names_its_tensor(weigh, weights, tmp_path, options):
    root, rng = tmp_path / "m.zt", random.Random(0)
    weigh("convert", weights, root, *options)
    weigh("verify", root)
    for name, path, offset, length in blobs_of(root):
        original = path.read_bytes()
        for at in [0, length - 1, rng.randrange(length)]:
            damaged = bytearray(original)
            damaged[offset + at] ^= 1 << rng.randrange(8)
            path.write_bytes(damaged)
            done = weigh("verify", root, code=1)
            assert f"'{name}'".encode() in done.stdout + done.stderr
        path.write_bytes(original)


def blobs_of(root):
    """Name, file, offset and length of each blob that has any bytes."""
    manifest, _ = decode_cbor(root.read_bytes(), struct.unpack("<Q", root.read_bytes()[-40:-32])[0])
    for name, entry in manifest["objects"].items():
        data = entry["parts"]["data"]
        path = root.with_stem(f"{root.stem}-{data['shard']}") if "shard" in data else root
        if data["blob"][1]:
            yield name, path, *data["blob"]


def decode_cbor(data, at):
    """Enough for a manifest without attributes: numbers, text, arrays and maps."""
    major, number, at = data[at] >> 5, data[at] & 31, at + 1
    if number >= 24:
        width = 1 << number - 24
        number, at = int.from_bytes(data[at : at + width], "big"), at + width
    if major == 0:
        return number, at
    if major == 3:
        return data[at : at + number].decode(), at + number
    items = []
    for _ in range(number * (major - 3)):
        item, at = decode_cbor(data, at)
        items.append(item)
    return items if major == 4 else dict(zip(items[::2], items[1::2], strict=True)), at


def test_a_frame_that_expands_past_its_length_is_refused_in_little_memory(weigh, tmp_path):
    path = tmp_path / "m.zt"
    with ztensor.Writer(str(path), canonical=False) as writer:
        noise = random.Random(0).randbytes(MIB)
        writer.add("bomb", noise, [MIB], "u8", encoding="zt.zstd-seekable/1")
    [(_, _, offset, length)] = blobs_of(path)
    # In the frame's place, run-length blocks of 128 KiB each: 32 GiB in all.
    block = ((128 << 10) << 3 | 2).to_bytes(3, "little") + b"x"
    frame = b"\x28\xb5\x2f\xfd\x00\x50" + block * ((length - 40) // 4) + b"\x01\x00\x00"
    data = bytearray(path.read_bytes())
    data[offset : offset + len(frame)] = frame
    path.write_bytes(data)

    def within_256_mib():
        resource.setrlimit(resource.RLIMIT_DATA, (256 * MIB, 256 * MIB))

    for code, *command in [(1, "verify", path), (2, "convert", path, tmp_path / "copy.zt")]:
        done = weigh(*command, "--threads", 2, code=code, preexec_fn=within_256_mib)
        assert b"'bomb'" in done.stdout + done.stderr
        assert b"too small [zt.encoding]" in done.stdout + done.stderr


def test_a_flipped_bit_in_a_wrapped_tensor_of_several_parts_is_found(weigh, tmp_path):
    write_object(tmp_path / "coo.zt", [2, 2], COO_PARTS, "zt.sparse_coo/1", None)
    weigh("convert", tmp_path / "coo.zt", tmp_path / "coo.hrry")
    path = tmp_path / "wrapped.zt"
    weigh("convert", tmp_path / "coo.hrry", path, "--wrap")
    assert b"weighbridge.envelope" in path.read_bytes()
    assert weigh.json("verify", path)["content_checked"]
    data = bytearray(path.read_bytes())
    data[65536] ^= 1
    path.write_bytes(data)
    assert [fault["tensor"] for fault in weigh.json("verify", path, code=1)["faults"]] == ["t"]
