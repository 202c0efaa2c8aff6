"""Checkpoints that torch saved from several processes, against the unsharded model."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def tiny(fixtures):
    return fixtures / "tiny/tiny-mistral"


@pytest.fixture(scope="module")
def weights(tiny):
    torch.manual_seed(0)
    odd = {
        "odd.matrix": torch.randn(7, 5),
        # Longer than one step of a copy, in rows that do not divide it.
        "odd.long": torch.randn(701, 503),
        "odd.stack": torch.randint(99, (5, 7, 3)),
        "odd.short": torch.randn(2).half(),
        "odd.scalar": torch.tensor(3.0),
    }
    shards = map(load_file, sorted(tiny.glob("*.safetensors")))
    return {name: value for shard in shards for name, value in shard.items()} | odd


@pytest.fixture(scope="module")
def saved(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    save_file(weights, folder / "whole.safetensors")
    script = Path(__file__).with_name("save_in_pieces.py")
    subprocess.run(
        [sys.executable, script, folder / "whole.safetensors", folder], check=True, timeout=200
    )
    return folder


def assert_gives(weigh, source, output, expected):
    weigh("convert", source, output / "out.safetensors", "--force")
    torch.testing.assert_close(load_file(output / "out.safetensors"), expected, rtol=0, atol=0)


def assert_refused(weigh, source, *words):
    said = weigh("ls", source, code=2).stderr.decode()
    assert all(word in said for word in words), said


def contents(path):
    """A GGUF's tensors and keys, but for the keys that its folder's name decides."""
    reader = GGUFReader(path)
    keys = [
        field
        for field in reader.fields.values()
        if not field.name.startswith(("general.", "GGUF."))
    ]
    tensors = {tensor.name: tensor.data.tobytes() for tensor in reader.tensors}
    return tensors | {field.name: field.contents() for field in keys}


KINDS = ["dcp-rows", "dcp-columns", "dcp-flat", "fsdp-rows", "fsdp-columns", "fsdp-sharded"]
MESHES = ["dcp-grid-4", "dcp-hybrid-4", "fsdp-grid-4", "fsdp-hybrid-4"]


@pytest.mark.parametrize("kind", [f"{kind}-{n}" for kind in KINDS for n in (2, 3)] + MESHES)
def test_pieces_give_the_unsharded_model(weigh, saved, weights, tmp_path, kind):
    assert_gives(weigh, saved / kind, tmp_path, weights)
    assert b"unchecked" not in weigh("verify", saved / kind).stdout


def test_a_strided_shard_is_cut_by_the_later_dimension_first(weigh, saved, tmp_path):
    assert_gives(weigh, saved / "fsdp-strided-4", tmp_path, {"w": torch.arange(30.0).view(10, 3)})


@pytest.mark.parametrize(
    "file",
    ["dcp-rows-3/.metadata", "dcp-rows-3/__1_0.distcp", "fsdp-rows-3/model_world_size_3_rank_2.pt"],
)
def test_any_file_stands_for_the_set(weigh, saved, weights, tmp_path, file):
    assert_gives(weigh, saved / file, tmp_path, weights)


def test_the_config_comes_from_an_option_a_subfolder_or_the_folder_above(
    weigh, saved, tiny, tmp_path
):
    def gguf(source, *flags):
        weigh("convert", source, tmp_path / "got.gguf", "--quant", "q4_k_m", "--force", *flags)
        assert contents(tmp_path / "got.gguf") == contents(tmp_path / "want.gguf")

    weigh("convert", tiny, tmp_path / "want.gguf", "--quant", "q4_k_m")
    gguf(saved / "dcp-model-3", "--config", tiny)
    side_files = shutil.ignore_patterns("*.safetensors*")
    verl = shutil.copytree(saved / "fsdp-model-3", tmp_path / "actor")
    shutil.copytree(tiny, verl / "huggingface", ignore=side_files)
    gguf(verl)
    trainer = shutil.copytree(tiny, tmp_path / "checkpoint-9", ignore=side_files)
    shutil.copytree(saved / "dcp-model-2", trainer / "pytorch_model_fsdp_0")
    for name in ["scheduler.pt", "rng_state_0.pth", "training_args.bin"]:
        torch.save({"state": torch.ones(1)}, trainer / name)
    gguf(trainer)
    weigh("convert", saved / "dcp-model-2", f"{tmp_path}/folder/", "--config", tiny)
    weigh("diff", tmp_path / "folder", tiny)


def test_missing_and_overlapping_pieces_of_a_distributed_checkpoint(weigh, saved, tmp_path):
    folder = shutil.copytree(saved / "dcp-rows-3", tmp_path / "step")
    original = (folder / ".metadata").read_bytes()

    def edited(edit):
        metadata = pickle.loads(original)
        edit(metadata.state_dict_metadata["model.odd.matrix"].chunks, metadata.storage_data)
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))
        return folder

    def shift(chunks, places):
        index = next(i for i in places if i.fqn == "model.odd.matrix" and i.offset == (3, 0))
        chunks[1].offsets = torch.Size([2, 0])
        places[type(index)(index.fqn, [2, 0])] = places.pop(index)

    gap = edited(lambda chunks, _: chunks.pop(1))
    assert_refused(weigh, gap, "odd.matrix", "rank 0", "3..6", "pieces.missing")
    assert_refused(weigh, edited(shift), "odd.matrix", "rank 0 and rank 1", "pieces.overlap")
    (folder / ".metadata").write_bytes(original)
    (folder / "__1_0.distcp").write_bytes(b"PK")
    assert_refused(weigh, folder, "tensor '", "rank 1", "pieces.truncated")
    (folder / "__1_0.distcp").unlink()
    assert_refused(weigh, folder, "tensor '", "rank 1", "pieces.missing")
    (folder / ".metadata").unlink()
    assert_refused(weigh, folder, "no .metadata", "hidden")


def test_metadata_that_repeats_one_chunk_costs_no_more_than_its_size(weigh, saved, tmp_path):
    folder = shutil.copytree(saved / "dcp-rows-2", tmp_path / "step")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.state_dict_metadata["model.odd.matrix"].chunks *= 20_000
    metadata.padding = [[] for _ in range(50_000)]
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_refused(weigh, folder, "pieces.metadata")


def test_ranks_that_do_not_make_one_model(weigh, saved, tmp_path):
    folder = shutil.copytree(saved / "fsdp-rows-3", tmp_path / "step")
    files = sorted(folder.glob("model_*"))
    shutil.copy(files[0], files[1])
    assert_refused(weigh, folder, "tensor '", "rank 0 and rank 1", "pieces.overlap")
    files[1].unlink()
    assert_refused(weigh, folder, "tensor '", "rank 1", "pieces.missing")
    files[0].rename(tmp_path / "lone.pt")
    assert_refused(weigh, folder, "tensor '", "rank 0")
    weigh("convert", tmp_path / "lone.pt", tmp_path / "out.safetensors", code=2)
    assert_refused(weigh, saved / "fsdp-partial-2", "partial sum", "pieces.placement")
    assert_refused(weigh, saved / "fsdp-local-2", "_flat_param", "ranks 0 and 1")


@pytest.mark.parametrize("kind", ["dcp-rows-2", "dcp-columns-2", "fsdp-rows-2", "fsdp-columns-2"])
def test_damage_in_a_piece_is_found(weigh, saved, weights, tmp_path, kind):
    folder = shutil.copytree(saved / kind, tmp_path / "step")
    values = weights["odd.long"][-1, -2:].numpy().tobytes()
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes().replace(values, bytes(8)))
    for flags in [], ["--dtype", "f16"]:
        said = weigh("convert", folder, tmp_path / "out.safetensors", *flags, code=2).stderr
        assert b"odd.long" in said and b"zip.crc" in said


@pytest.mark.parametrize(("ranks", "embedding_axis"), [(2, 1), (4, 0)])
def test_metas_ranks_are_joined(weigh, tmp_path, ranks, embedding_axis):
    cut = {"attention.wq": (16, 16, 0), "attention.wk": (8, 16, 0), "attention.wv": (8, 16, 0)}
    cut |= {"attention.wo": (16, 16, 1), "feed_forward.w2": (16, 24, 1)}
    cut |= {"feed_forward.w1": (24, 16, 0), "feed_forward.w3": (24, 16, 0)}
    cut = {f"layers.0.{name}": sizes for name, sizes in cut.items()}
    cut |= {"tok_embeddings": (32, 16, embedding_axis), "output": (32, 16, 0)}
    shared = {"norm.weight": torch.randn(16), "rope.freqs": torch.randn(2)}
    whole, files = dict(shared), [dict(shared) for _ in range(ranks)]
    for name, (rows, columns, axis) in cut.items():
        whole[f"{name}.weight"] = torch.randn(rows, columns)
        # Two key-value heads cannot be cut further, so four ranks hold each twice.
        count = 2 if rows == 8 else ranks
        pieces = whole[f"{name}.weight"].chunk(count, axis)
        for rank, file in enumerate(files):
            file[f"{name}.weight"] = pieces[rank * count // ranks].clone()
    (folder := tmp_path / "llama").mkdir()
    (folder / "params.json").write_text(json.dumps({"dim": 16, "n_heads": 4, "n_kv_heads": 2}))
    paths = [folder / f"consolidated.{rank:02}.pth" for rank in range(ranks)]
    for file, path in zip(files, paths, strict=True):
        torch.save(file, path)
    for source in folder, paths[0], paths[-1]:
        assert_gives(weigh, source, tmp_path, whole)
    weigh("convert", paths[0], f"{tmp_path}/joined/")
    assert (tmp_path / "joined/params.json").exists()
    shutil.copy(paths[0], paths[-1])
    assert_refused(weigh, folder, "wq.weight", f"rank 0 and rank {ranks - 1}", "pieces.overlap")
    paths[-1].unlink()
    for source in folder, paths[0]:
        assert_refused(weigh, source, "wq.weight", f"rank {ranks - 1}", "pieces.missing")


@pytest.mark.parametrize(
    ("file", "tool"),
    [
        ("global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt", "zero_to_fp32.py"),
        ("bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", "zero_to_fp32.py"),
        ("mp_rank_01/model_optim_rng.pt", "checkpoint/convert.py"),
    ],
)
def test_deepspeed_and_megatron_are_named(weigh, tmp_path, file, tool):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    for name in file, "scheduler.pt":
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    for source in tmp_path, tmp_path / file:
        assert_refused(weigh, source, tool, "pieces.foreign")
