"""A fault that is refused on the usual route is refused, or right, on every other: through an
archive, from a named file, in a fallback type, or from a server."""

import hashlib
import json
import re
import struct
import subprocess

import gguf
import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file, save_file
from test_defaults import QUERY, adapter, model, refusal, spoil, tensors_of  # noqa: F401

from bench.range_server import RangeServer

# ruff: noqa: F811


def write_gguf(path, tensors, architecture="llama", **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(2)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_named_file_takes_its_config_into_a_folder(weigh, model, tmp_path):
    weigh("convert", model / "model.safetensors", f"{tmp_path}/out/")
    weigh("diff", model, tmp_path / "out")
    weigh("convert", adapter(tmp_path / "a") / "adapter_model.safetensors", f"{tmp_path}/b/")
    weigh("diff", tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "b/adapter_model.safetensors").exists()


def test_a_copy_of_a_named_file_keeps_its_quantization_settings(weigh, model, tmp_path):
    weigh("convert", model / "model.safetensors", tmp_path / "plain.zt")
    assert b"config.json" not in weigh("info", tmp_path / "plain.zt").stdout
    (model / "config.json").write_text('{"quantization_config": {"quant_method": "novel"}}')
    weigh("convert", model / "model.safetensors", tmp_path / "copy.zt")
    assert b"config.json" in weigh("info", tmp_path / "copy.zt").stdout
    for source in model, tmp_path / "copy.zt":
        assert "output.settings" in refusal(weigh, source, tmp_path / "out.npz")


def test_diff_reads_the_config_beside_a_named_file(weigh, model, tmp_path):
    weigh("convert", model, tmp_path / "a.gguf")
    weigh("convert", model, f"{tmp_path}/copy/")
    for other in "a.gguf", "copy":
        weigh("diff", model / "model.safetensors", tmp_path / other)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    for other in "a.gguf", "copy":
        weigh("diff", model / "model.safetensors", tmp_path / other, code=1)


def test_an_adapter_in_the_folder_is_merged_or_given_up(weigh, model, tmp_path):
    plain = weigh("id", model).stdout
    adapter(model)
    assert b"id.adapter" in weigh("id", model, code=2).stderr
    edit = ["meta", model, "--set", "a=b", "-o", f"{tmp_path}/out/"]
    assert b"--allow-loss adapter" in weigh(*edit, code=2).stderr
    weigh(*edit, "--allow-loss", "adapter")
    assert weigh("id", tmp_path / "out").stdout == plain
    assert b"is merged" in weigh("convert", model, tmp_path / "merged.zt").stderr
    weigh("diff", model, tmp_path / "merged.zt")
    weigh("diff", model, tmp_path / "out", code=1)
    assert weigh.json("stats", model) == weigh.json("stats", tmp_path / "merged.zt")


def test_an_archive_does_not_smuggle_a_type_to_its_runtime(weigh, model, tmp_path):
    weigh("convert", model, tmp_path / "short.zt", "--dtype", "f8_e4m3")
    assert "arch.type" in refusal(weigh, tmp_path / "short.zt", f"{tmp_path}/out/")
    weigh("convert", model, mapped := tmp_path / "a.gguf")
    weigh("convert", mapped, tmp_path / "wide.zt", "--dtype", "f64")
    assert "arch.type" in refusal(weigh, tmp_path / "wide.zt", tmp_path / "out.gguf")
    weigh("convert", mapped, tmp_path / "half.zt", "--dtype", "f8_e4m3")
    weigh("convert", tmp_path / "half.zt", tmp_path / "b.gguf")
    kinds = {row["name"]: row["type"] for row in weigh.json("ls", tmp_path / "b.gguf")["tensors"]}
    assert kinds["output_norm.weight"] == "f32"


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("--quant q8_0 --tensor-type attn_q=f64", "arch.type"),
        ("--quant copy --tensor-type attn_q=q8_0", "mix.options"),
        ("--quant copy --output-tensor-type q8_0", "mix.options"),
    ],
)
def test_a_named_type_acts_and_runs(weigh, model, tmp_path, flags, rule):
    assert rule in refusal(weigh, model, tmp_path / "out.gguf", *flags.split())


def test_a_type_for_experts_needs_experts(weigh, model, tmp_path):
    weigh("convert", model, tmp_path / "a.gguf")
    line = ["--from-gguf", tmp_path / "a.gguf", "--out", tmp_path / "b.gguf"]
    assert b"no experts" in weigh("export-gguf", *line, "--experts-dtype", "q8_0", code=2).stderr


def test_rounding_to_trits_lets_no_nan_pass(weigh, model, tmp_path):
    spoil(model, "model.norm.weight", np.nan)
    said = refusal(weigh, model, tmp_path / "out.trit", "--allow-loss", "ternary")
    assert "cast.non_finite" in said


def test_a_type_that_nobody_chose_does_not_overflow(weigh, tmp_path):
    ragged = write_gguf(tmp_path / "a.gguf", {"blk.0.ffn_up.weight": np.full((2, 24), 1e5, "f4")})
    assert "cast.overflow" in refusal(weigh, ragged, tmp_path / "out.gguf", "--quant", "q4_0")
    save_file({f"{QUERY}.weight": np.full((192, 96), 65504, "f2")}, base := tmp_path / "b.bin")
    strong = f"{adapter(tmp_path / 'adapter')}:1000"
    assert "cast.overflow" in refusal(weigh, base, tmp_path / "out.zt", "--lora", strong)


def test_a_header_that_would_not_open_is_not_written(weigh, model, tmp_path):
    weigh("convert", model, mapped := tmp_path / "a.gguf")
    before = mapped.read_bytes()
    (text := tmp_path / "text.txt").write_bytes(b"x" * (130 << 20))
    twice = ["--set-file", f"a={text}", "--set-file", f"b={text}"]
    assert b"header_size" in weigh("meta", mapped, *twice, "--in-place", code=2).stderr
    assert mapped.read_bytes() == before
    text.rename(model / "vocab.txt")
    (model / "merges.txt").hardlink_to(model / "vocab.txt")
    assert "envelope.size" in refusal(weigh, model, tmp_path / "out.gguf", "--raw")
    for name in "vocab.txt", "merges.txt":
        (model / name).unlink()


def test_an_array_of_arrays_is_refused_by_its_count(weigh, tmp_path):
    key = struct.pack("<Q1sIIQ", 1, b"k", 9, 9, 40_000_000)
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + key)
        file.truncate(500_000_000)
    assert b"gguf.header_size" in weigh("info", tmp_path / "a.gguf", code=2).stderr


def test_a_forks_larger_blocks_are_copied_whole_and_not_decoded(weigh, tmp_path):
    blocks = np.arange(1, 4097, dtype="f4").reshape(16, 256)
    source = write_gguf(tmp_path / "a.gguf", {"w": blocks, "last": np.ones(8, "f4")})
    entry = b"w" + struct.pack("<IQQ", 2, 256, 16)
    q4_0 = struct.pack("<I", gguf.GGMLQuantizationType.Q4_0)
    source.write_bytes(source.read_bytes().replace(entry + bytes(4), entry + q4_0))
    weigh("meta", source, "--set", "general.name=x", "-o", tmp_path / "b.gguf")
    assert blocks.tobytes() in (tmp_path / "b.gguf").read_bytes()
    refusal(weigh, source, tmp_path / "out.safetensors", "--dtype", "f32")


def test_an_empty_key_stays_out_of_a_gguf(weigh, tmp_path):
    save_file({"w": np.ones(2, "f4")}, tmp_path / "a.safetensors", {"": "x"})
    weigh("convert", tmp_path / "a.safetensors", tmp_path / "a.gguf")
    assert "" not in gguf.GGUFReader(tmp_path / "a.gguf").fields
    weigh("diff", tmp_path / "a.safetensors", tmp_path / "a.gguf")


def flipped(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    return bytes(content)


def test_an_ollama_blob_is_held_to_its_name(weigh, model, tmp_path):
    weigh("convert", model, sound := tmp_path / "a.gguf")
    (tmp_path / "blobs").mkdir()
    blob = tmp_path / f"blobs/sha256-{hashlib.sha256(sound.read_bytes()).hexdigest()}"
    blob.write_bytes(flipped(sound))
    assert "blob.digest" in refusal(weigh, blob, tmp_path / "blobs/out.zt")
    assert b"blob.digest" in weigh("id", blob, code=2).stderr
    blob.write_bytes(sound.read_bytes())
    weigh("convert", blob, tmp_path / "sound.zt")


def test_damage_is_found_by_whatever_reads_it_whole(weigh, tmp_path):
    values = np.arange(200_000, dtype="f4")
    save_file({"w": values}, tmp_path / "a.safetensors")
    weigh("convert", tmp_path / "a.safetensors", damaged := tmp_path / "a.zt")
    damaged.write_bytes(flipped(damaged))
    for line in ["id", damaged, "--parts", "sha256"], ["diff", tmp_path / "a.safetensors", damaged]:
        assert b"digest" in weigh(*line, code=2).stderr
    with RangeServer(tmp_path) as server:
        hub = server.hub_environment(tmp_path / "home")
        for source in f"{server.url}/a.zt", "hf://o/n/a.zt":
            line = ["convert", source, tmp_path / "out.gguf", "--dtype", "bf16", "--stream"]
            assert b"digest" in weigh(*line, code=2, env=hub).stderr
    assert not (tmp_path / "out.gguf").exists()


def test_id_uses_the_digests_that_the_manifest_states(weigh, tmp_path):
    values = np.arange(4, dtype="f4")
    save_file({"w": values}, source := tmp_path / "a.safetensors")
    weigh("convert", source, stored := tmp_path / "a.zt")
    content = stored.read_bytes()
    start, length = struct.unpack("<QQ", content[-40:-24])
    sha256 = b"\x78\x47sha256:" + hashlib.sha256(values).hexdigest().encode()
    manifest = re.sub(rb"\x75xxh3:\w{16}", sha256, content[start : start + length])
    footer = struct.pack("<QQQ", start, len(manifest), xxhash.xxh3_64_intdigest(manifest))
    stored.write_bytes(content[:start] + manifest + footer + content[-16:])
    assert weigh("id", stored).stdout == weigh("id", source, "--parts", "sha256").stdout
    assert weigh("id", stored).stdout != weigh("id", source).stdout


def test_overlapping_planes_are_refused_by_every_consumer(weigh, tmp_path):
    save_file({"q_proj.weight": np.ones((1, 64), "f4")}, tmp_path / "a.safetensors")
    weigh("convert", tmp_path / "a.safetensors", trit := tmp_path / "a.trit")
    trit.write_bytes(trit.read_bytes().replace(b"\xff" * 8 + bytes(8), b"\xff" * 16))
    assert "planes_overlap" in refusal(weigh, trit, tmp_path / "out.gguf", "--wrap")
    assert b"planes_overlap" in weigh("diff", trit, trit, code=2).stderr


def test_the_hubs_token_goes_only_over_tls_or_to_loopback(weigh, model, tmp_path):
    with RangeServer(model) as server:
        seen = set()
        server.fault = lambda request, answer: seen.add(request.headers["Authorization"])
        # Linux leads this name to our own server too, though it is no loopback address.
        for host, expected in ("127.0.0.1", "Bearer made-up"), ("0.0.0.0", None):
            seen.clear()
            endpoint = {"HF_ENDPOINT": server.url.replace("127.0.0.1", host), "NO_PROXY": "*"}
            env = {**server.hub_environment(tmp_path / host), **endpoint, "HF_TOKEN": "made-up"}
            weigh("ls", "hf://o/n", env=env)
            assert seen == {expected}


def test_a_rule_for_each_tensor_gives_each_its_type(weigh, tmp_path):
    kinds = {f"blk.{n}.ffn_down.weight": ["q8_0", "q5_1", "q4_1"][n % 3] for n in range(900)}
    save_file(dict.fromkeys(kinds, np.ones((2, 32), "f4")), tmp_path / "a.safetensors")
    (rules := tmp_path / "rules").write_text("".join(f"^{k}$={v}\n" for k, v in kinds.items()))
    flags = ["--quant", "q4_0", "--tensor-type-file", rules]
    weigh("convert", tmp_path / "a.safetensors", tmp_path / "a.gguf", *flags)
    found = tensors_of(tmp_path / "a.gguf")
    assert {name: tensor.tensor_type.name.lower() for name, tensor in found.items()} == kinds


def test_a_gguf_with_five_axes_is_read_and_copied(weigh, tmp_path):
    kernel = np.arange(64, dtype="f4").reshape(4, 2, 2, 2, 2)
    source = write_gguf(tmp_path / "a.gguf", {"patch.weight": kernel}, "wan")
    assert b"llama.cpp will refuse" in weigh("verify", source, "--json").stdout
    weigh("convert", source, tmp_path / "a.safetensors")
    assert np.array_equal(load_file(tmp_path / "a.safetensors")["patch.weight"], kernel)
    weigh("meta", source, "--set", "general.name=x", "--in-place")
    assert np.array_equal(tensors_of(source)["patch.weight"].data, kernel)


def test_a_first_part_with_only_keys_stays_so(weigh, tmp_path):
    tensors = {f"blk.{n}.ffn_up.weight": np.ones((2, 32), "f4") for n in range(2)}
    write_gguf(tmp_path / "a.gguf", tensors, split_max_tensors=1, small_first_shard=True)
    flags = ["--quant", "q8_0", "--keep-split"]
    weigh("convert", tmp_path / "a-00001-of-00003.gguf", tmp_path / "b.gguf", *flags)
    assert [len(tensors_of(part)) for part in sorted(tmp_path.glob("b-*"))] == [0, 1, 1]


def test_a_second_finish_says_that_all_is_published(weigh, model, tmp_path):
    job = ["convert", model, tmp_path / "a.gguf", "--max-shard-size", "300KB", "--force"]
    weigh(*job, "--worker", "1/1")
    weigh(*job, "--finish")
    assert b"published already" in weigh(*job, "--finish", code=2).stderr


def test_the_manuals_slurm_script_finishes_after_any_task(tmp_path, request):
    manual = (request.config.rootpath / "docs/remote.md").read_text()
    (script,) = (block for block in manual.split("```") if "sbatch --parsable" in block)
    stand_in = 'sbatch() { echo "$@" >> calls; echo "77;cluster"; }\n'
    subprocess.run(["bash", "-c", stand_in + script.split("\n", 1)[1]], cwd=tmp_path, check=True)
    assert "afterany:77 " in (tmp_path / "calls").read_text()


def test_weights_beside_the_model_are_kept_or_given_up(weigh, model, tmp_path):
    save_file({"v_head.weight": np.ones(96, "f4")}, head := model / "value_head.safetensors")
    assert "output.extra_weights" in refusal(weigh, model, f"{tmp_path}/out/")
    weigh("convert", model, f"{tmp_path}/with/", "--side-file", head.name)
    assert (tmp_path / "with" / head.name).read_bytes() == head.read_bytes()
    weigh("convert", model, f"{tmp_path}/without/", "--allow-loss", "extra_weights")
    for flags in [], ["--side-file", head.name]:
        weigh("diff", model, tmp_path / "with", *flags)
        weigh("diff", model, tmp_path / "without", *flags, code=1)
    weigh("convert", model, tmp_path / "a.gguf")
    adapter(model)
    assert "lora.beside" in refusal(weigh, model / "model.safetensors", tmp_path / "out.gguf")


def test_one_option_names_the_folder_with_the_config(weigh, model, tmp_path):
    weigh("convert", model, tmp_path / "a.gguf")
    (tmp_path / "bare").mkdir()
    weights = (model / "model.safetensors").rename(tmp_path / "bare/weights.safetensors")
    weigh("convert", weights, tmp_path / "b.gguf", "--config", model)
    assert weigh("id", tmp_path / "a.gguf").stdout == weigh("id", tmp_path / "b.gguf").stdout


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_concatenated_shards_are_named_as_the_cause(weigh, tmp_path, small_first_shard):
    tensors = {f"blk.{n}.ffn_up.weight": np.ones((2, 32), "f4") for n in range(2)}
    options = {"split_max_tensors": 1, "small_first_shard": small_first_shard}
    write_gguf(tmp_path / "a.gguf", tensors, **options)
    parts = [part.read_bytes() for part in sorted(tmp_path.iterdir())]
    for content, rule in (b"".join(parts), b"gguf.concatenated"), (parts[0], b"gguf.split"):
        (tmp_path / "joined.gguf").write_bytes(content)
        assert rule in weigh("ls", tmp_path / "joined.gguf", code=2).stderr
