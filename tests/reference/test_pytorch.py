"""Files that torch.save wrote, against torch's own values."""

import argparse
import collections
import io
import json
import pickle
import zipfile

import gguf
import pytest
import safetensors.torch
import torch

KINDS = {
    "zip": {},
    "zip-protocol-5": {"pickle_protocol": 5},
    "older": {"_use_new_zipfile_serialization": False},
    "older-protocol-1": {"_use_new_zipfile_serialization": False, "pickle_protocol": 1},
    "older-protocol-4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


def noise(dtype, *shape):
    """Every bit pattern, NaNs too."""
    generator = torch.Generator().manual_seed(sum(shape))
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    top = 2 if dtype == torch.bool else 256
    return torch.randint(top, size, dtype=torch.uint8, generator=generator).view(dtype)


def bits(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.reshape(-1).view(torch.uint8).numpy().tobytes()


def flat(value, name=""):
    if isinstance(value, torch.Tensor):
        return {name[1:] or "tensor": value}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    items = value.items() if isinstance(value, dict) else []
    return {k: v for key, inner in items for k, v in flat(inner, f"{name}.{key}").items()}


def views(dtype):
    base = noise(dtype, 4, 6, 8)
    return {
        "base": base,
        "tied": base,
        "row": base[2],
        "turned": base[1].t(),
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1::2, 2:5, ::3],
        "diagonal": base[3].diagonal(1),
        "expanded": base[0, 1].expand(3, 8),
        "windows": base[0, 0].unfold(0, 3, 1),
        "scalar": base[3, 5, 7],
        "empty": base[4:, :, 2],
    }


def assert_converts_exactly(weigh, source, expected, *flags):
    output = source.parent / "out.safetensors"
    done = weigh("convert", source, output, "--force", *flags)
    found = safetensors.torch.load_file(output)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert bits(found[name]) == bits(tensor), name
    return done.stderr.decode()


@each_kind
def test_views_shared_storage_and_nested_dicts(weigh, tmp_path, options):
    types = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64"
    types += " uint16 uint32 uint64 float8_e4m3fn float8_e5m2"
    saved = {name: views(getattr(torch, name)) for name in types.split()}
    marked = torch.ones(2)
    marked.note = "an attribute"
    pairs = torch.randn(3, 2, dtype=torch.complex64)
    saved["rest"] = {
        "parameter": torch.nn.Parameter(torch.randn(3, 2).t()),
        "marked": marked,
        "conjugate": pairs.conj(),
        "negated": pairs.clone().conj().imag,
        7: [collections.OrderedDict(deep=(torch.arange(3),)), "text"],
        "epoch": 3,
    }
    torch.save(saved, tmp_path / "model.pt", **options)
    notes = assert_converts_exactly(weigh, tmp_path / "model.pt", flat(saved))
    assert "rest.7.1, rest.epoch" in notes
    rows = {row["name"]: row for row in weigh.json("ls", tmp_path / "model.pt")["tensors"]}
    assert rows["int8.tied"]["alias_of"] == "int8.base"
    weigh("diff", tmp_path / "model.pt", tmp_path / "out.safetensors")
    weigh("verify", tmp_path / "model.pt")


def test_views_keep_their_type_and_bits_in_gguf(weigh, tmp_path):
    types = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int16: "I16"}
    saved = flat({name: views(dtype) for dtype, name in types.items()})
    saved = {name: tensor for name, tensor in saved.items() if tensor.dim() and tensor.numel()}
    torch.save(saved, tmp_path / "model.pt")
    weigh("convert", tmp_path / "model.pt", tmp_path / "model.gguf")
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert found.keys() == saved.keys()
    for name, tensor in saved.items():
        assert found[name].tensor_type.name == types[tensor.dtype]
        assert list(found[name].shape)[::-1] == list(tensor.shape)
        assert found[name].data.tobytes() == bits(tensor), name


@each_kind
def test_a_training_checkpoint(weigh, tmp_path, options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    saved = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(rate=0.1),
        "sparse": torch.eye(3).to_sparse(),
    }
    torch.save(saved, tmp_path / "last.ckpt", **options)
    del saved["sparse"]
    refusal = weigh("convert", tmp_path / "last.ckpt", tmp_path / "a.zt", code=2).stderr
    assert b"torch._utils._rebuild_sparse_tensor" in refusal
    allowed = ["--allow-loss", "unreadable_tensors"]
    notes = assert_converts_exactly(weigh, tmp_path / "last.ckpt", flat(saved), *allowed)
    assert "args (argparse.Namespace)" in notes
    assert "left out, as unreadable: sparse" in notes
    assert "optimizer.param_groups" in notes


def test_compressed_big_endian_and_misnamed_archives(weigh, tmp_path):
    saved = views(torch.float32) | {"large": noise(torch.float32, 300, 200).t()}
    written = io.BytesIO()
    torch.save(saved, written)
    path = tmp_path / "model.safetensors"
    with zipfile.ZipFile(written) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            data = old.read(name)
            if "/data/" in name:
                data = b"".join(data[at : at + 4][::-1] for at in range(0, len(data), 4))
            new.writestr(name, b"big" if name.endswith("byteorder") else data)
    with open(path, "rb") as file:
        assert bits(torch.load(file)["large"]) == bits(saved["large"])
    assert "holds pytorch" in assert_converts_exactly(weigh, path, saved)


def test_damage_under_a_view_is_found(weigh, tmp_path):
    base, path = torch.arange(64.0), tmp_path / "model.pt"
    torch.save(base[8:16], path)
    assert_converts_exactly(weigh, path, {"tensor": base[8:16]})
    assert b"unchecked" not in weigh("verify", path).stdout
    path.write_bytes(path.read_bytes().replace(bits(base[9:11]), bytes(8)))
    assert b"zip.crc" in weigh("verify", path, code=1).stdout
    weigh("convert", path, tmp_path / "damaged.gguf", code=2)


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@each_kind
def test_nothing_runs(weigh, tmp_path, options):
    marker, path = tmp_path / "marker", tmp_path / "model.pt"
    torch.save({"w": torch.ones(2), "hook": MakesFile(marker)}, path, **options)
    assert "io.open)" in assert_converts_exactly(weigh, path, {"w": torch.ones(2)})
    torch.save(MakesFile(marker), path, **options)
    assert b"io.open" in weigh("ls", path, code=2).stderr
    torch.save(torch.nn.Linear(2, 2), path, **options)
    assert b"torch.nn.modules.linear.Linear" in weigh("ls", path, code=2).stderr
    path.write_bytes(pickle.dumps(MakesFile(marker)))
    assert b"io.open" in weigh("ls", path, code=2).stderr
    assert not marker.exists()
    pickle.loads(path.read_bytes()).close()
    assert marker.exists()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_sharded_folder_maps_like_its_safetensors(weigh, tmp_path, family):
    from tiny_models import build

    folder = build(family, tmp_path / "model")
    weigh("convert", folder, tmp_path / "expected.gguf")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    weight_map = {}
    for number, options in enumerate([KINDS["zip"], KINDS["older"]]):
        file = f"pytorch_model-0000{number + 1}-of-00002.bin"
        # Column-major, as in checkpoints that came from TensorFlow.
        shard = {name: tensors[name].t().contiguous().t() for name in list(tensors)[number::2]}
        torch.save(shard, folder / file, **options)
        weight_map |= dict.fromkeys(shard, file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    torch.save(argparse.Namespace(), folder / "training_args.bin")
    torch.save({"state": torch.ones(1)}, folder / "optimizer.pt")
    for source in [folder, folder / "pytorch_model.bin.index.json", folder / file]:
        weigh("convert", source, tmp_path / "found.gguf", "--force")
        weigh("diff", tmp_path / "expected.gguf", tmp_path / "found.gguf")
