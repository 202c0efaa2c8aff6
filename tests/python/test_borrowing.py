"""Memory and streams that belong to the caller."""

import errno
import io
import os
import pickle
import signal
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import weighbridge as wb
import weighbridge.numpy as wn
import weighbridge.torch as wt
from weighbridge import checkpoint
from weighbridge.checkpoint import Checkpoint

STATE = {"step": 1, "seed": 1}


@pytest.mark.parametrize(("start", "left"), [(0, 0), (5, 0), (0, 399)])
def test_a_tensor_without_its_storage_is_refused(start, left):
    tensor, frame = torch.ones(100)[start:], wn.save({"w": np.ones(100 - start, "f4")})
    tensor.untyped_storage().resize_(left)
    for attempt in (
        lambda: wt.save({"w": tensor}),
        lambda: wb.Tensor(tensor),
        lambda: checkpoint.load_state_dict(io.BytesIO(frame), {"w": tensor}),
    ):
        with pytest.raises(wb.InvalidArgumentError) as caught:
            attempt()
        assert caught.value.rule == "python.address"


def test_a_meta_tensor_is_named():
    with pytest.raises(wb.MismatchError, match="'w'.*meta"):
        wt.save({"w": torch.ones(2, device="meta")})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64])
def test_a_kept_tensor_follows_its_storage(tmp_path, dtype):
    for keep in wb.Tensor, lambda tensor: wb.Model({"w": tensor})["w"]:
        tensor = torch.ones(3, 2, dtype=dtype)
        wt.save({"w": tensor})
        wt.save_file({"w": tensor}, tmp_path / "m.zt")
        wb.id({"w": tensor})
        kept = keep(tensor[1:])
        tensor.resize_(1000, 2)
        tensor[2] = 0
        assert kept.torch().tolist() == [[1, 1], [0, 0]]
        tensor.untyped_storage().resize_(0)
        with pytest.raises(wb.IoError, match="freed or shortened"):
            kept.torch()


def run(program):
    """In a process of its own, where a crash or a hang fails only this test."""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_torch_may_move_a_kept_tensor_to_shared_memory():
    run("""
import torch, torch.multiprocessing, weighbridge
# So large that freeing it unmaps it.
values = torch.arange(10_000_000, dtype=torch.int32)
moved, queued = values.clone(), values.clone()
model = weighbridge.Model({"moved": moved, "queued": queued})
earlier = model["moved"].bytes()
moved.share_memory_()
assert torch.equal(model["moved"].torch(), values) and earlier == values.numpy().tobytes()
# The queue's own thread moves the tensor while it is being read.
queue = torch.multiprocessing.Queue()
queue.put(queued)
while True:
    is_moved = queued.is_shared()
    assert torch.equal(model["queued"].torch(), values)
    if is_moved:
        break
""")


def test_a_child_forked_during_the_first_load_can_load():
    run("""
import os, signal, sys, threading, time, weighbridge
tensor, has_begun = weighbridge.Tensor.from_bytes(bytes(4), "f32", [1]), threading.Event()

class SlowImport:
    def find_spec(self, name, *_):
        if name == "numpy":
            has_begun.set()
            time.sleep(0.2)

sys.meta_path.insert(0, SlowImport())
threading.Thread(target=tensor.numpy).start()
assert has_begun.wait(60)
if os.fork() == 0:
    signal.alarm(20)
    os._exit(int(tensor.numpy()[0]))
assert os.wait()[1] == 0
""")


def test_weights_may_be_loaded_over_themselves():
    arrays = {"a": np.zeros(2, "f4"), "b": np.ones(2, "f4")}
    Checkpoint(STATE, arrays).load_weights(arrays, aliases={"a": "b", "b": "a"})
    assert (arrays["a"].tolist(), arrays["b"].tolist()) == ([1, 1], [0, 0])


def test_autograd_hears_of_a_load():
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    Checkpoint(STATE, {"w": torch.zeros(2)}).load_weights({"w": weight.detach()})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("is_reading", [True, False])
def test_ctrl_c_wakes_a_stalled_stream(is_reading):
    class Stalled:
        def read(self, _):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            waits.append(threading.Event().wait(10))

        write = read

    waits = []
    with pytest.raises(KeyboardInterrupt):
        if is_reading:
            checkpoint.read_state_dict(Stalled())
        else:
            checkpoint.save_state_dict(Stalled(), {"w": np.ones(2, "f4")})
    assert waits == []


def test_a_stream_that_would_block_loses_nothing_silently():
    ends = os.pipe2(os.O_NONBLOCK)
    with io.FileIO(ends[0]) as reader, io.FileIO(ends[1], "w") as writer:
        with pytest.raises(wb.IoError, match="blocking"):
            checkpoint.read_state_dict(reader)
        with pytest.raises(wb.IoError, match="blocking"):
            checkpoint.save_state_dict(writer, {"w": np.ones(1 << 19, "f4")})


def test_a_frame_can_be_saved_at_exit():
    program = (
        "import atexit, sys, numpy, weighbridge.checkpoint as c\n"
        "atexit.register(c.save_state_dict, sys.stdout.buffer, {'w': numpy.ones(2, 'f4')})"
    )
    assert wn.load(subprocess.check_output([sys.executable, "-c", program]))["w"].tolist() == [1, 1]


def test_bytes_are_not_spelled_out_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, destination in ({}, b"m.zt"), (wn.save({}), "m.zt"), (None, "m.zt"):
        with pytest.raises(wb.InvalidArgumentError, match="expected a path"):
            wb.convert(source, destination, format="zt")
    assert not list(tmp_path.iterdir())


def test_big_endian_bytes_are_refused():
    with pytest.raises(wb.InvalidArgumentError, match="little-endian"):
        wb.Tensor.from_bytes(bytes(4), np.dtype(">f4"), [1])


def test_bools_load_where_numpy_has_no_attribute_for_them(monkeypatch):
    data = wn.save({"w": np.array([True, False])})
    monkeypatch.delattr(np, "bool", raising=False)
    assert wn.load(data)["w"].tolist() == [True, False]


@pytest.mark.filterwarnings("ignore::weighbridge.Note")
@pytest.mark.parametrize("framework", ["np", "pt"])
@pytest.mark.parametrize("dtype", [bool, ml_dtypes.int4])
def test_a_slice_may_cut_through_packed_bytes(tmp_path, framework, dtype):
    array = (np.arange(18).reshape(3, 6) % 5).astype(dtype)
    wn.save_file({"w": array}, tmp_path / "m.hrry")
    lazy = wb.safe_open(tmp_path / "m.hrry", framework).get_slice("w")
    for index in np.s_[1], np.s_[:, 1:4], np.s_[1:, ::2], np.s_[..., None, -1], np.s_[2, 3]:
        assert lazy[index].tolist() == array[index].tolist()


def test_a_model_is_asked_for_any_key_as_a_dict_is():
    assert 5 not in wb.Model({}) and wb.Model({}).get(None) is None


def test_an_error_keeps_its_number_between_processes(tmp_path):
    with pytest.raises(wb.NotFoundError) as caught:
        wb.open(tmp_path / "none")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.errno, copy.kind, str(copy)) == (errno.ENOENT, "not_found", str(caught.value))
