"""The commands as functions, errors, progress, interrupts and the `weigh` script."""

import inspect
import json
import os
import pickle
import re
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
from weighbridge import _options, _reports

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
    assert alone.relative_error == coarse and alone.tensors == report.mixes[1]["tensors"]


def test_options_are_checked(path, tmp_path):
    for options, text in [
        ({"quant": "q9"}, "q9"),
        ({"force": "no"}, "True or False"),
        ({"pure": True}, "^pure needs quant$"),
        ({"sync": "no"}, "True or False"),
        ({"max_shard_size": "big"}, "^max_shard_size .* such as 4096"),
        ({"append": True, "resume": True}, "^append cannot be used with resume$"),
        ({"allow_requantize": True}, "needs quant or lora"),
    ]:
        with pytest.raises(wb.InvalidArgumentError, match=text):
            wb.convert(path, tmp_path / "out.gguf", **options)
    assert os.listdir(tmp_path) == [path.name]


def test_hints_name_keywords(path):
    with pytest.raises(wb.ExistsError, match="to replace it, pass force=True$"):
        wb.convert({"w": VALUES}, path)


@pytest.mark.parametrize("job", [wb.convert, wb.verify, wb.diff, wb.stats, wb.id])
def test_every_flag_is_a_keyword(job):
    text = subprocess.check_output([WEIGH, job.__name__, "-h"], text=True)
    flags = {flag.replace("-", "_") for flag in re.findall(r"^ {2,6}(?:-\w, )?--(\S+)", text, re.M)}
    opposites = {flag[3:] for flag in flags if flag.startswith("no_")}
    parameters = inspect.signature(job).parameters.values()
    keywords = {p.name: p.annotation for p in parameters if p.kind == p.KEYWORD_ONLY}
    assert set(keywords) == flags - {"json", "quiet", "help"} | opposites | {"progress"}
    if job is wb.convert:
        assert keywords == _options.SaveOptions.__annotations__
        assert [name for name in keywords if name not in job.__doc__] == []


def test_keywords_take_lists_dicts_and_the_flags_own_text(path, tmp_path):
    def written(**options):
        wb.convert(path, tmp_path / "m.gguf", force=True, quant="q4_0", **options)
        return (tmp_path / "m.gguf").read_bytes()

    typed = written(tensor_type={"w": "q8_0"}, override_kv={"k": "int:3"}, align=64, sync=False)
    assert typed != written()
    assert typed == written(
        tensor_type=["w=q8_0"], override_kv="k=int:3", align="64", no_sync=True, raw=None
    )


def test_rows_have_the_fields_of_their_types(path, tmp_path):
    def fits(row, kind):
        return kind.__required_keys__ <= set(row) <= set(kind.__annotations__)

    (mix,) = wb.convert(path, tmp_path / "{quant}.gguf", quant="q8_0").mixes
    changes = wb.diff(path, wb.Model({"w": VALUES + np.inf, "n": np.arange(3)}, {"k": "v"}))
    assert changes.changed[0]["max_error"] == np.inf
    assert fits(mix, _reports.MixRow) and fits(mix["types"][0], _reports.TypeRow)
    assert fits(mix["files"][0], _reports.FileRow) and fits(mix["tensors"][0], _reports.TensorRow)
    assert fits(changes.changed[0], _reports.ChangedTensor)
    assert fits(changes.keys[0], _reports.ChangedKey)
    assert fits(wb.stats(path)["w"], _reports.TensorStats)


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
