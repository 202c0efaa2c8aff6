"""What trainers and other ecosystems leave behind: opened, or named for what it is."""

import hashlib
import json
import resource
import shutil
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors
import torch
from safetensors.numpy import load_file, save, save_file

W = np.arange(64, dtype="f4").reshape(2, 32)


@pytest.fixture(scope="module")
def tiny(fixtures):
    return fixtures / "tiny/tiny-mistral"


def names(weigh, source, **options):
    return sorted(row["name"] for row in weigh.json("ls", source, **options)["tensors"])


def refusal(weigh, *arguments):
    return weigh(*arguments, code=2).stderr.decode()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def test_a_run_and_a_pipeline_list_their_folders(weigh, tmp_path):
    for folder in ["run/checkpoint-900", "run/checkpoint-1000", "pipe/unet", "pipe/vae"]:
        put(tmp_path / folder / "model.safetensors", save({"w": W}))
    torch.save({"rate": 1}, tmp_path / "run/training_args.bin")
    assert "the latest is checkpoint-1000" in refusal(weigh, "ls", tmp_path / "run")
    put(tmp_path / "pipe/model_index.json", {})
    said = refusal(weigh, "ls", tmp_path / "pipe")
    assert "diffusers pipeline" in said and "unet, vae" in said


def test_lightning_gives_its_state_dict(weigh, tmp_path):
    state = torch.nn.Linear(2, 2).state_dict()
    saved = {"epoch": 1, "state_dict": state, "optimizer_states": [{"m": torch.ones(2)}]}
    torch.save(saved | {"ema": {"weight": torch.ones(2)}}, tmp_path / "last.ckpt")
    assert names(weigh, tmp_path / "last.ckpt") == ["bias", "ema.weight", "weight"]
    assert b"optimizer_states" in weigh("ls", tmp_path / "last.ckpt").stderr


class OnTpu:
    def __init__(self, dtype):
        self.dtype = dtype

    def __reduce__(self):
        rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
        return rebuild, (torch.from_numpy(W), self.dtype, "xla:0", False)


def test_a_tensor_from_a_tpu(weigh, tmp_path):
    torch.save({"w": OnTpu(torch.float32), "cast": OnTpu(torch.int8)}, tmp_path / "a.pt")
    assert weigh("cat", tmp_path / "a.pt", "w").stdout == W.tobytes()
    assert "cast to torch.int8" in refusal(weigh, "cat", tmp_path / "a.pt", "cast")


class Packed(torch.Tensor):
    pass


def test_subclassed_and_quantized_tensors_are_not_dropped(weigh, tmp_path):
    quantized = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)
    for cause, odd in {"Packed": torch.ones(4).as_subclass(Packed), "qtensor": quantized}.items():
        torch.save({"odd": odd, "norm": torch.ones(4)}, tmp_path / "a.pt")
        assert names(weigh, tmp_path / "a.pt") == ["norm", "odd"]
        assert cause in refusal(weigh, "convert", tmp_path / "a.pt", tmp_path / "a.safetensors")


@pytest.mark.parametrize("shard", ["m.fp16-0000{}-of-00002", "m-0000{}-of-00002.fp16"])
def test_a_variants_index(weigh, tmp_path, shard):
    files = {f"w{n}": shard.format(n) + ".safetensors" for n in (1, 2)}
    for name, file in files.items():
        save_file({name: W}, tmp_path / file)
    index = put(tmp_path / "m.safetensors.index.fp16.json", {"weight_map": files})
    for source in index, tmp_path, tmp_path / files["w2"]:
        assert names(weigh, source) == ["w1", "w2"]


def test_an_ollama_manifest_opens_its_model(weigh, tiny, tmp_path):
    content = weigh("convert", tiny, "-", "--format", "gguf").stdout
    digest = hashlib.sha256(content).hexdigest()
    layers = [{"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}]
    manifest = put(tmp_path / "manifests/registry/library/tiny/latest", {"layers": layers})
    assert f"blobs/sha256-{digest}" in refusal(weigh, "ls", manifest)
    weigh("diff", manifest, put(tmp_path / f"blobs/sha256-{digest}", content))
    assert "only a single file" in refusal(weigh, "meta", manifest, "--set", "a.b=c", "--in-place")
    layers.append(
        {"mediaType": "application/vnd.ollama.image.adapter", "digest": "sha256:" + "a" * 64}
    )
    put(manifest, {"layers": layers})
    assert "sha256-aaaa" in refusal(weigh, "convert", manifest, tmp_path / "out.gguf")


def test_a_file_cut_into_parts_is_read_as_one(weigh, tiny, tmp_path):
    weigh("convert", tiny, tmp_path / "whole.gguf")
    content = (tmp_path / "whole.gguf").read_bytes()
    pieces = [content[:77], content[77:-1001], content[-1001:]]
    parts = [put(tmp_path / f"cut/m.gguf.part{n + 1}of3", pieces[n]) for n in range(3)]
    for source in parts[0], parts[2], tmp_path / "cut":
        weigh("convert", source, tmp_path / "out.gguf", "--force")
        assert (tmp_path / "out.gguf").read_bytes() == content
    parts[1].unlink()
    assert "part2of3" in refusal(weigh, "ls", parts[0])


def test_any_part_with_padded_numbers_opens_the_file(weigh, tmp_path):
    content = save({"w": W})
    for n in range(10):
        last = put(tmp_path / f"m.safetensors.part{n + 1:02}of10", content[n * 35 :][:35])
    assert names(weigh, last) == ["w"]
    assert "only a single file" in refusal(weigh, "meta", last, "--set", "a=b", "--in-place")


def test_the_parts_of_one_shard_do_not_pass_for_the_model(weigh, tmp_path):
    for shard in 1, 2:
        content = save({f"w{shard}": W})
        for n, piece in enumerate([content[:50], content[50:]], 1):
            part = put(tmp_path / f"m-0000{shard}-of-00002.safetensors.part{n}of2", piece)
    for source in part, tmp_path:
        assert "`cat`" in refusal(weigh, "ls", source)


def test_concatenated_shards_and_older_ztensor_are_named(weigh, tmp_path):
    joined = put(tmp_path / "a.safetensors", save({"a": W}) + save({"b": W}))
    assert "concatenated" in refusal(weigh, "ls", joined)
    assert "version 1" in refusal(weigh, "ls", put(tmp_path / "a.zt", b"ZTEN1000" + bytes(99)))


def test_a_header_padded_with_nul(weigh, tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2, 32], "data_offsets": [0, 256]}})
    content = struct.pack("<Q", 128) + header.encode().ljust(128, b"\0") + W.tobytes()
    path = put(tmp_path / "a.safetensors", content)
    with pytest.raises(safetensors.SafetensorError):
        load_file(path)
    assert b"reference reader" in weigh("verify", path, code=1).stdout
    assert b"NUL" in weigh("convert", path, tmp_path / "b.safetensors").stderr
    assert (load_file(tmp_path / "b.safetensors")["w"] == W).all()


def test_ml_dtypes_arrays(weigh, tmp_path):
    told = {"a": W.astype(ml_dtypes.bfloat16), "b": W.astype(ml_dtypes.float8_e5m2)}
    np.savez(tmp_path / "a.npz", **told, c=W.astype(ml_dtypes.float8_e4m3fn))
    for name, array in told.items():
        found = weigh("cat", tmp_path / "a.npz", name, "--as", "f32").stdout
        assert found == array.astype("f4").tobytes()
    assert "ml_dtypes" in refusal(weigh, "cat", tmp_path / "a.npz", "c")


def test_arrays_that_cannot_be_read_are_not_called_the_same(weigh, tmp_path):
    for n in range(2):
        np.savez(tmp_path / f"{n}.npz", w=W, records=np.full(2, n, "i1,f4"))
    assert "records" in refusal(weigh, "diff", tmp_path / "0.npz", tmp_path / "1.npz")


@pytest.mark.parametrize("name", ["S.ZT", "S.SAFETENSORS", "S.GGUF", "llama3:8b.safetensors"])
def test_shards_with_odd_names_open(weigh, tmp_path, name):
    source = put(tmp_path / "a.safetensors", save({n: np.ones(1 << 15, "f4") for n in "abc"}))
    (folder := tmp_path / "out").mkdir()
    weigh("convert", source, folder / name, "--max-shard-size", "250KB")
    assert len(files := list(folder.iterdir())) > 2
    for source in [folder, *files]:
        assert names(weigh, source) == ["a", "b", "c"]


def test_a_data_shard_alone_is_no_empty_model(weigh, tiny, tmp_path):
    weigh("convert", tiny, tmp_path / "m.zt", "--max-shard-size", "1MB")
    shard = min(tmp_path.glob("m-*.zt")).rename(tmp_path / "part.zt")
    assert "shard" in refusal(weigh, "convert", shard, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


def test_more_shards_than_descriptors(weigh, tmp_path):
    tensors = {f"t{n}": np.full(256, n, "f4") for n in range(300)}
    save_file(tensors, source := tmp_path / "a.safetensors")
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    weigh("convert", source, f"{tmp_path}/out/", "--max-shard-size", "1500", "--no-sync", **few)
    assert len(list(tmp_path.glob("out/*.safetensors"))) == 300
    weigh("convert", tmp_path / "out", tmp_path / "b.safetensors", **few)
    back = load_file(tmp_path / "b.safetensors")
    assert all((back[name] == array).all() for name, array in tensors.items())


def test_weights_that_add_to_a_model_are_told_from_copies(weigh, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "m")
    copies = "pytorch_model.bin optimizer.pt rng_state_0.pth original/consolidated.00.pth"
    for name in [*copies.split(), "checkpoint-5/adapter_model.safetensors"]:
        put(folder / name, b"")
    weigh("diff", folder, tiny)
    for name in ["value_head.safetensors", "sparse_linear.pt", "speech/adapter_model.safetensors"]:
        extra = put(folder / name, b"")
        assert name.encode() in weigh("diff", folder, tiny, code=1).stdout
        extra.unlink()


def test_a_side_file_pattern_must_bring_a_file(weigh, tmp_path):
    source = put(tmp_path / "m/a.safetensors", save({"w": W}))
    put(tmp_path / "m/notes.txt", b"words")
    weigh("convert", source, f"{tmp_path}/out/", "--side-file", "*.txt")
    assert (tmp_path / "out/notes.txt").read_bytes() == b"words"
    weigh("convert", source, gguf := tmp_path / "m/a.gguf")
    for named, pattern in (source, "*.csv"), (gguf, "*.txt"):
        assert pattern in refusal(
            weigh, "convert", named, tmp_path / "b.zt", "--side-file", pattern
        )


def test_a_config_folder_replaces_a_tokenizer_whole(weigh, tmp_path):
    put(tmp_path / "m/model.safetensors", save({"w": W}))
    for name in ["config.json", "tokenizer.model", "added_tokens.json", "chat_template.jinja"]:
        put(tmp_path / "m" / name, {"own": 1})
    put(tmp_path / "base/tokenizer.json", {"own": 0})
    weigh("convert", tmp_path / "m", f"{tmp_path}/out/", "--config", tmp_path / "base")
    written = sorted(file.name for file in (tmp_path / "out").iterdir())
    assert written == ["config.json", "model.safetensors", "tokenizer.json"]
    said = refusal(weigh, "convert", tmp_path / "m", tmp_path / "b.zt", "--config", tmp_path)
    assert "no config" in said
