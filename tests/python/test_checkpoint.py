"""State dicts and checkpoints, against the files that Fucina wrote."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import weighbridge as wb
from weighbridge import checkpoint
from weighbridge.checkpoint import Checkpoint, Optimizer, Slot


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("name", ["checkpoint_full", "checkpoint_lora"])
def test_fucinas_checkpoints_are_saved_again_to_the_byte(tmp_path, name):
    folder = Path(os.environ["WEIGHBRIDGE_FIXTURES"], "fucina", name)
    Checkpoint.open(folder).save(tmp_path / name)
    assert files(tmp_path / name) == files(folder)


def test_a_checkpoint_of_arrays_comes_back(tmp_path):
    weights, moment = {"w": torch.ones(2, 3)}, np.arange(6, dtype="f4").reshape(2, 3)
    settings = {"momentum": 0.5, "dampening": 0.0, "nesterov": True}
    optimizer = Optimizer("sgd", settings, [Slot("w", 2, 3, step=4, m=moment)])
    state = {"step": 4, "seed": 2**63, "learning_rate": 1e-7}
    Checkpoint(state, weights, optimizer).save(tmp_path / "run")
    for wrong in (
        Checkpoint({**state, "epoch": 1}, weights),
        Checkpoint(state, weights, Optimizer("sgd")),
    ):
        with pytest.raises(wb.InvalidArgumentError):
            wrong.save(tmp_path / "run")

    opened, layer = Checkpoint.open(tmp_path / "run"), torch.nn.Linear(3, 2)
    assert (opened.state, opened.optimizer.settings) == (state, settings)
    np.testing.assert_array_equal(opened.optimizer.slots[0].m.numpy().ravel(), moment.ravel())
    unmatched = opened.load_weights(layer.state_dict(), strict=False, aliases={"w": "weight"})
    assert unmatched == ([], ["bias"]) and torch.equal(layer.weight, weights["w"])


def test_frames_share_a_stream_and_a_load_is_all_or_nothing():
    frames = [{"a": torch.ones(2), "b": torch.arange(3)}, {"c": torch.ones(1).bfloat16()}]
    stream = io.BytesIO()
    for frame in frames:
        checkpoint.save_state_dict(stream, frame)
    assert stream.getvalue() == b"".join(map(safetensors.torch.save, frames))

    a, b = np.zeros(2, "f4"), np.zeros(3, "i8")
    strided = np.zeros(4, "f4")[::2]
    for wrong in (
        {"a": a, "b": b[:2]},
        {"a": a},
        {"a": strided, "b": b},
        {"a": b[:1].view("f4"), "b": b},
    ):
        with pytest.raises(wb.Error):
            checkpoint.load_state_dict(io.BytesIO(stream.getvalue()), wrong)
        assert not a.any() and not b.any()
    stream.seek(0)
    checkpoint.load_state_dict(stream, {"a": a, "b": b})
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 1, 2])
    assert list(checkpoint.read_state_dict(stream)) == ["c"]
    assert checkpoint.read_state_dict(stream) is None
    stream.close()
    with pytest.raises(ValueError, match="closed file"):
        checkpoint.save_state_dict(stream, frames[0])
