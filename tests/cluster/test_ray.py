"""`weighbridge.ray.convert` on a local cluster."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import weighbridge as wb
import weighbridge.numpy as wn
import weighbridge.ray

OPTIONS = {"dtype": "bf16", "raw": True, "max_shard_size": "1MB"}


@pytest.fixture(scope="module", autouse=True)
def cluster(only_loopback, tmp_path_factory):
    # Without this file, Ray asks the clouds' metadata addresses where it is, even with its
    # statistics off. With clusters off, it asks no public address for its own.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray

        ray.init(
            address="local",
            num_cpus=2,
            include_dashboard=False,
            object_store_memory=80 << 20,
            _node_ip_address="127.0.0.1",
        )
        yield
        ray.shutdown()


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """Six shards' worth, in the current folder, which is not the one that Ray started in."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    tensors = {f"w{n}": random.standard_normal((1024, 256), dtype="f4") for n in range(6)}
    wn.save_file(tensors, "source.safetensors")


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def stop_a_writer(running):
    """Stops a Ray worker that has a shard half written, after another shard has been finished."""
    while not running.done():
        if any(Path("out").glob("**/.weigh-shards-*/*/receipt")):
            for process in descendants(os.getpid()):
                if has_shard_open(process):
                    os.kill(process, signal.SIGSTOP)
                    time.sleep(0.02)
                    if has_shard_open(process):
                        return process
                    os.kill(process, signal.SIGCONT)
    return None


def descendants(process):
    try:
        lists = [path.read_text() for path in Path(f"/proc/{process}/task").glob("*/children")]
    except OSError:
        return []
    children = [int(word) for text in lists for word in text.split()]
    return children + [later for child in children for later in descendants(child)]


def has_shard_open(process):
    try:
        links = [os.readlink(path) for path in Path(f"/proc/{process}/fd").iterdir()]
    except OSError:
        return False
    return any(link.startswith(os.getcwd()) and link.endswith("/new/data") for link in links)


@pytest.mark.parametrize("name", ["m/", "m.gguf", "m.zt"])
def test_a_worker_killed_midway_changes_no_byte(name):
    expected = wb.convert("source.safetensors", f"one/{name}", **OPTIONS)
    # All shards may be finished before one is caught half written.
    for _ in range(5):
        with ThreadPoolExecutor() as pool:
            arguments = "source.safetensors", f"out/{name}"
            running = pool.submit(weighbridge.ray.convert, *arguments, force=True, **OPTIONS)
            if writer := stop_a_writer(running):
                os.kill(writer, signal.SIGKILL)
            report = running.result(timeout=120)
        assert contents("out") == contents("one")
        assert (report.bytes, report.tensors) == (expected.bytes, expected.tensors)
        if writer:
            return
    pytest.fail("no worker was killed")


def test_finished_shards_are_kept_and_progress_ends_at_the_total():
    wb.convert("source.safetensors", "out/m.gguf", worker="1/2", **OPTIONS)
    finished = {path.stat().st_ino for path in Path("out").glob(".weigh-shards-*/*/data")}
    seen = []
    report = weighbridge.ray.convert(
        Path("source.safetensors"),
        "out/m.gguf",
        progress=lambda *pair: seen.append(pair),
        **OPTIONS,
    )
    assert len(finished) == 3 and finished < {path.stat().st_ino for path in Path("out").iterdir()}
    assert seen == sorted(seen) and seen[-1] == (report.bytes, report.bytes)


def test_errors_are_those_of_convert():
    with pytest.raises(wb.NotFoundError) as caught:
        weighbridge.ray.convert("absent.gguf", "m.zt", task_options={"max_retries": 0})
    assert type(caught.value) is wb.NotFoundError and caught.value.file == "absent.gguf"
    wb.convert("source.safetensors", "m.zt", worker="1/2", max_shard_size="1MB")
    with pytest.raises(wb.Error) as caught:
        weighbridge.ray.convert("source.safetensors", "m.zt", **OPTIONS)
    assert caught.value.rule == "shard.other_plan" and not Path("m.zt").exists()
    with pytest.raises(wb.InvalidArgumentError, match="must be paths"):
        weighbridge.ray.convert(wb.open("source.safetensors"), "m.zt")
    plan = weighbridge.ray.convert("source.safetensors", "out/m.gguf", dry_run=True, **OPTIONS)
    assert len(plan.files) == 6 and not Path("out").exists()


def test_a_failure_cancels_only_the_tasks_that_have_not_ended(monkeypatch):
    import ray

    cancel, cancelled = ray.cancel, []
    monkeypatch.setattr(ray, "cancel", lambda task: (cancelled.append(task), cancel(task)))
    failing = ray.remote(lambda: 1 / 0).remote()
    slow = ray.remote(lambda: time.sleep(600)).remote()
    with pytest.raises(ZeroDivisionError), weighbridge.ray._tasks(ray, [failing, slow]):
        ray.get(failing)
    assert cancelled == [slow]
