"""The commands as functions, errors, progress, interrupts and the `weigh` script."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import weighbridge as wb
import weighbridge.numpy as wn

VALUES = np.random.default_rng(0).standard_normal((8, 256), dtype="f4")
WEIGH = Path(sys.executable).with_name("weigh")


@pytest.fixture
def path(tmp_path):
    wn.save_file({"w": VALUES, "n": np.arange(3)}, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def test_convert_equals_the_command(path, tmp_path):
    ours, theirs = tmp_path / "a.zt", tmp_path / "b.zt"
    plan = wb.convert(path, ours, dry_run=True, dtype=np.float16)
    assert not ours.exists() and {row["type"] for row in plan.tensors} == {"f16", "i64"}
    report = wb.convert(wb.open(path), ours, dtype="f16", compress=True, sync=False, raw=False)
    command = [WEIGH, "convert", path, theirs, "--dtype=f16", "--compress", "--json"]
    printed = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert ours.read_bytes() == theirs.read_bytes()
    assert (report.bytes, report.tensors) == (ours.stat().st_size, printed["tensors"])
    assert subprocess.run([WEIGH, "diff", path, ours], capture_output=True).returncode == 1


def test_several_mixes_at_once(path, tmp_path):
    report = wb.convert(path, tmp_path / "{quant}.gguf", quant=["q8_0", "q4_k_m"])
    alone = wb.convert(path, tmp_path / "alone.gguf", quant="q4_k_m")
    assert (tmp_path / "q4_k_m.gguf").read_bytes() == (tmp_path / "alone.gguf").read_bytes()
    fine, coarse = (mix["relative_error"] for mix in report.mixes)
    assert 0 < fine < coarse and len(report.files) == 2 and alone.mixes == []


def test_options_are_checked(path, tmp_path):
    for options, text in [
        ({"quantt": "q8_0"}, "try quant"),
        ({"quant": "q9"}, "q9"),
        ({"force": "no"}, "True or False"),
        ({"pure": True}, "--quant"),
    ]:
        with pytest.raises(wb.InvalidArgumentError, match=text):
            wb.convert(path, tmp_path / "out.gguf", **options)
    assert os.listdir(tmp_path) == [path.name]


def test_verify_diff_stats_and_id(path, tmp_path):
    copy = tmp_path / "-m.zt"
    wb.convert(path, copy)
    assert wb.verify(copy).content_checked and not wb.diff(path, copy)
    assert wb.id(path) == wb.id(copy) == wb.id(wn.load_file(path))
    assert wb.stats(path, "w")["w"]["max"] == VALUES.max()
    changes = wb.diff(path, {"w": VALUES + 1})
    assert changes and [row["name"] for row in changes.removed] == ["n"]
    assert changes.changed[0]["max_error"] == pytest.approx(1)
    copy.write_bytes(copy.read_bytes().replace(VALUES[0].tobytes(), VALUES[1].tobytes()))
    found = wb.verify(copy)
    assert not found and found.faults[0]["tensor"] == "w"


def test_errors_are_one_family_with_their_rule(path, tmp_path):
    cut = tmp_path / "cut.safetensors"
    cut.write_bytes(path.read_bytes()[:-1])
    for attempt, builtin, kind in [
        (lambda: wn.load_file(cut), Exception, "malformed"),
        (lambda: wb.open(tmp_path / "none"), FileNotFoundError, "not_found"),
        (lambda: wb.open(path)["none"], KeyError, "not_found"),
        (lambda: wb.convert(cut.with_name(path.name), cut), FileExistsError, "already_exists"),
        (lambda: wn.save({"w": np.array(["text"])}), ValueError, "invalid_argument"),
    ]:
        with pytest.raises(wb.Error) as caught:
            attempt()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, builtin) and (copy.kind, str(copy)) == (kind, str(caught.value))
        if kind == "malformed":
            assert copy.file == str(cut) and f"[{copy.rule}]" in str(copy)
    assert "none" not in wb.open(path) and "w" in wb.open(path)


def test_progress_reaches_a_callback_or_a_bar(path, tmp_path, capsys):
    calls = []
    wn.load_file(path, progress=lambda *call: calls.append((*call, threading.get_ident())))
    assert calls[-1] == (VALUES.nbytes + 24, VALUES.nbytes + 24, threading.get_ident())
    wb.convert(path, tmp_path / "m.gguf", progress=True)
    assert "100%" in capsys.readouterr().err


def test_an_exception_in_the_callback_stops_the_work_and_keeps_the_old_file(path, tmp_path):
    before = path.read_bytes()
    with pytest.raises(ZeroDivisionError):
        wn.save_file({"w": np.ones(1 << 20)}, path, progress=lambda *_: 1 / 0)
    assert path.read_bytes() == before and os.listdir(tmp_path) == [path.name]


def interrupted(work):
    """Sends Ctrl-C from a Python thread, which can run only if `work` has released the lock."""
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        work()
        time.sleep(5)


def test_ctrl_c_stops_long_work_and_leaves_no_file(tmp_path):
    # A billion values to quantize, over 16 MiB of memory.
    slow = wb.Tensor(np.tile(VALUES, (2048, 1))).cast("iq4_xs")
    model = {f"w{number}": slow for number in range(256)}
    interrupted(lambda: wn.save_file(model, tmp_path / "slow.gguf", threads=2, memory="3MiB"))
    assert os.listdir(tmp_path) == []
    calls = []
    interrupted(
        lambda: wb.Model(model).numpy(
            list(model)[:64], dtype="f16", progress=lambda *c: calls.append(c)
        )
    )
    assert all(done < total for done, total in calls)


def test_ctrl_c_stops_an_open_that_waits(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    interrupted(lambda: wb.open(tmp_path / "pipe"))
    (tmp_path / "pipe").write_bytes(b"")


def test_numpy_is_the_only_hard_need(path):
    script = """
import sys
sys.modules.update(torch=None, scipy=None, ml_dtypes=None)
import weighbridge
assert "numpy" not in sys.modules
from weighbridge.numpy import load_file
assert load_file(sys.argv[1])["n"].tolist() == [0, 1, 2]
load_file(sys.argv[1], dtype="bf16")
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert done.stderr.endswith("pip install ml_dtypes\n")
