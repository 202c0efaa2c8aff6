"""What the tests of other runtimes' quantized checkpoints share."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

PINNED = Path(__file__).with_name("quantizers.json")


def digest(values):
    return hashlib.sha256(values.float().contiguous().numpy().tobytes()).hexdigest()


def write(folder, tensors, **config):
    folder.mkdir()
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def decoded(weigh, folder):
    """The weights of `folder` as `f32`. The config that goes with them states no quantization."""
    target = folder.with_name(f"{folder.name}-decoded")
    weigh("convert", folder, f"{target}/", "--dtype", "f32", "--force", "--no-sync")
    assert "quantization" not in (target / "config.json").read_text()
    return load_file(target / "model.safetensors")


def assert_same_bits(ours, theirs, rounds=False):
    """If `rounds`, ours are first rounded to the type of theirs."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        values = ours[name].to(expected.dtype) if rounds else ours[name]
        bits = [tensor.float().contiguous().view(torch.int32) for tensor in (values, expected)]
        assert torch.equal(*bits), name
