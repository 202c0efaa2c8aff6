"""`weigh export-gguf` against the files that Fucina's exporter wrote."""

import hashlib
import json
import os
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

FOLDER = Path(os.environ.get("WEIGHBRIDGE_FIXTURES", "")).resolve() / "fucina"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())["gguf"]
NATIVE = "gguf/ptqtp_native.gguf"
INPUT, QUANTIZED = FOLDER / "gguf/input_f32.gguf", FOLDER / "gguf/dtype_q8_0.gguf"
ADAPTERS = ["--adapters", FOLDER / "checkpoint_lora"]


def export(weigh, source, output, *flags, **options):
    return weigh("export-gguf", "--from-gguf", source, "--out", output, *flags, **options)


def values(weigh, path, name, *flags):
    return np.frombuffer(weigh("cat", path, name, "--as", "f32", *flags).stdout, "<f4")


def types(weigh, path):
    return {row["name"]: row["type"] for row in weigh.json("ls", path)["tensors"]}


def write_gguf(path, tensors, **keys):
    writer = gguf.GGUFWriter(path, "qwen3")
    for key, value in keys.items():
        writer.add_uint32(key, value)
    for name, array in tensors.items():
        is_plane = array.dtype == np.uint8
        raw_dtype = gguf.GGMLQuantizationType.TQ2_0 if is_plane else None
        writer.add_tensor(name, array, raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("simd", ["", "scalar"])
@pytest.mark.parametrize("name", sorted(set(EXPECTED) - {NATIVE}))
def test_fixtures_are_reproduced_byte_for_byte(weigh, tmp_path, name, simd):
    recipe, output = EXPECTED[name], tmp_path / "out.gguf"
    source, flags = recipe.get("input", name), recipe.get("arguments", "").split()
    export(weigh, source, output, *flags, cwd=FOLDER, env={"WEIGHBRIDGE_SIMD": simd})
    assert output.read_bytes() == (FOLDER / name).read_bytes()


@pytest.mark.parametrize("name", [name for name in EXPECTED if "ptqtp" in name])
def test_planes_are_seen_as_their_weight(weigh, name):
    recipe, path = EXPECTED[name], FOLDER / name
    for weight, error in recipe["relative_error"].items():
        original = values(weigh, FOLDER / recipe["input"], weight).astype(float)
        difference = values(weigh, path, weight) - original
        assert np.linalg.norm(difference) / np.linalg.norm(original) == pytest.approx(error, 1e-5)
        plane = values(weigh, path, f"{weight}.ptqtp0").tobytes()
        expected = recipe["tensors"][f"{weight}.ptqtp0"]["decoded_f32_sha256"]
        assert hashlib.sha256(plane).hexdigest() == expected
    reports = [
        weigh("stats", path, "--json").stdout,
        weigh("diff", INPUT, path, "--json", code=1).stdout,
    ]
    for report in reports:
        assert b'"blk.0.attn_q.weight"' in report and b"weight.ptqtp" not in report


def test_the_private_type_is_listed_decoded_and_copied(weigh, tmp_path):
    path, rows = FOLDER / NATIVE, weigh.json("ls", FOLDER / NATIVE)["tensors"]
    stored = EXPECTED[NATIVE]["tensors"]
    assert [(row["name"], row["bytes"]) for row in rows] == [
        (n, stored[n]["bytes"]) for n in stored
    ]
    folded = [row["name"] for row in rows if row["type"] == "tq2_0_fx4"]
    assert folded == [name for name in stored if stored[name]["type"] == 43]
    for name in folded:
        # The coarse plane's scale is three times the fine one's, but for f16 rounding.
        planes = values(weigh, FOLDER / "gguf/ptqtp2_tie.gguf", name)
        np.testing.assert_allclose(values(weigh, path, name), planes, rtol=2e-3, atol=2e-7)
    whole = values(weigh, path, folded[0]).reshape(8, 256)
    assert (values(weigh, path, folded[0], "--slice", "3:6,7:") == whole[3:6, 7:].ravel()).all()
    assert b"slice.alignment" in weigh("cat", path, folded[0], "--slice", "1:5", code=2).stderr
    export(weigh, path, tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("source", "flags", "said"),
    [
        (QUANTIZED, ["--dtype", "q4_k"], "export.quantized_source"),
        (QUANTIZED, [*ADAPTERS, "--alpha", "16"], "lora.quantized_base"),
        (INPUT, ADAPTERS, "needs --alpha"),
        (INPUT, [*ADAPTERS, "--alpha", "16", "--dtype", "f16"], "cannot be combined"),
        (INPUT, [*ADAPTERS, "--alpha", "16", "--experts-dtype", "f16"], "cannot be combined"),
        (INPUT, ["--adapters", FOLDER / "checkpoint_full/model.safetensors", "--alpha=1"], "empty"),
        (INPUT, ["--ptqtp", "--dtype", "f16"], "cannot be combined"),
        (INPUT, ["--ptqtp=4"], "1, 2 or 3"),
        (INPUT, ["--ptqtp-planes", "0"], "1, 2 or 3"),
        (INPUT, ["--ptqtp=1", "--ptqtp-tie"], "at least 2"),
        (INPUT, ["--dry-run"], "needs --ptqtp"),
        (INPUT, ["--dtype", "q4_0"], "cannot give q4_0"),
        (FOLDER / "gguf/ptqtp2.gguf", ["--ptqtp-tie", "--ptqtp-include=embd"], "ptqtp.mixed"),
        (FOLDER / "checkpoint_full/model.safetensors", [], "no GGUF"),
    ],
)
def test_refusals_say_why_and_write_nothing(weigh, tmp_path, source, flags, said):
    assert said in export(weigh, source, tmp_path / "out.gguf", *flags, code=2).stderr.decode()
    assert not list(tmp_path.iterdir())


def test_filters_and_the_plan(weigh, tmp_path):
    flags = ["--ptqtp-planes=3", "--ptqtp-include=embd,attn_", "--ptqtp-include", "nothing"]
    flags += ["--ptqtp-exclude", "attn_v,attn_output"]
    plan = weigh.json("export-gguf", "--from-gguf", INPUT, "--dry-run", *flags, cwd=tmp_path)
    assert not list(tmp_path.iterdir())
    chosen = ["token_embd.weight", "blk.0.attn_q.weight", "blk.0.attn_k.weight"]
    assert [row["name"] for row in plan["tensors"] if row["planes"] == 3] == chosen
    text = weigh("export-gguf", "--from-gguf", INPUT, "--dry-run", *flags).stdout.decode()
    assert re.search(r"blk.0.attn_q.weight +\[8, 256\] +f32 +tq2_0 x3 +8192 +1584\n", text)

    output = tmp_path / "out.gguf"
    closing = export(weigh, INPUT, output, *flags).stdout.decode()
    assert output.stat().st_size == plan["bytes"]
    assert [name[:-7] for name in types(weigh, output) if name.endswith(".ptqtp2")] == chosen
    assert "9 verbatim, 3 quantized into 9 planes" in closing
    assert re.search(r"peak working set: [\d.]+ MiB\npeak RSS: [\d.]+ MiB", closing)


def test_experts_can_be_exempted(weigh, tmp_path):
    export(weigh, INPUT, tmp_path / "out.gguf", "--dtype=q8_0", "--experts-dtype=verbatim")
    expected = types(weigh, QUANTIZED) | {"blk.0.ffn_gate_exps.weight": "f32"}
    assert types(weigh, tmp_path / "out.gguf") == expected


def test_a_split_source_gives_the_same_planes(weigh, tmp_path):
    weigh("convert", INPUT, tmp_path / "part.gguf", "--max-shard-size", "20kB")
    export(weigh, sorted(tmp_path.iterdir())[1], tmp_path / "out.gguf", "--ptqtp")
    assert (tmp_path / "out.gguf").read_bytes() == (FOLDER / "gguf/ptqtp2.gguf").read_bytes()


def test_threads_and_memory_change_no_byte(weigh, tmp_path):
    stack = np.random.default_rng(0).normal(0, 0.02, (3, 401, 512)).astype("f4")
    tensors = {"a_exps.weight": stack, "b.weight": stack.reshape(-1, 512)}
    source, results = write_gguf(tmp_path / "in.gguf", tensors), set()
    for flags in [["--threads=1"], ["--threads=5"], ["--threads=3", "--memory=4MB"]]:
        done = export(weigh, source, tmp_path / "out.gguf", "--ptqtp", "--force", *flags)
        results.add(((tmp_path / "out.gguf").read_bytes(), done.stderr))
    assert len(results) == 1
    assert np.array_equal(*(values(weigh, tmp_path / "out.gguf", name) for name in tensors))


def test_non_finite_weights_are_named(weigh, tmp_path):
    matrix = np.ones((2, 256), "f4")
    matrix[1, 7] = np.nan
    source, output = write_gguf(tmp_path / "in.gguf", {"w.weight": matrix}), tmp_path / "out.gguf"
    refused = export(weigh, source, output, "--dtype=q8_0", code=2).stderr
    assert b"'w.weight'" in refused and b"codec.non_finite" in refused and not output.exists()
    refused = export(weigh, source, output, "--ptqtp", code=2).stderr
    assert b"'w.weight'" in refused and b"codec.non_finite" in refused and not output.exists()


@pytest.mark.parametrize(
    ("planes", "version", "rule"),
    [
        ({0: 1}, 2, "ptqtp.version"),
        ({0: 1, 2: 1}, 1, "decoded.missing"),
        ({1: 1}, 1, "decoded.missing"),
        ({0: 1, 1: 2}, 1, "decoded.shape"),
    ],
)
def test_broken_sets_of_planes_are_refused(weigh, tmp_path, planes, version, rule):
    tensors = {f"w.ptqtp{plane}": np.zeros((rows, 66), "u1") for plane, rows in planes.items()}
    path = write_gguf(tmp_path / "in.gguf", tensors, **{"fucina.ptqtp.version": version})
    assert rule in weigh("cat", path, "w", "--as", "f32", code=2).stderr.decode()


def test_convert_merges_a_checkpoint_with_its_own_alpha(weigh, tmp_path):
    weigh("convert", INPUT, tmp_path / "out.gguf", "--lora", FOLDER / "checkpoint_lora")
    assert (tmp_path / "out.gguf").read_bytes() == (FOLDER / "gguf/merged_f32.gguf").read_bytes()
