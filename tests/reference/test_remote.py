"""`http://` and streamed `hf://` sources, against a server on loopback that has faults."""

import base64
import itertools
import os
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from bench.range_server import COMMIT, Answer, RangeServer

SECRET = "made-up-secret"
SMALL = ["--memory", "8MiB"]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def files(weigh, tmp_path_factory):
    """One model as a lone file, and split in each format."""
    root = tmp_path_factory.mktemp("served")
    random = np.random.default_rng(9)
    weights = {f"w{i}": random.standard_normal((400, 1024), np.float32) for i in range(6)}
    save_file(weights, root / "lone.safetensors")
    for name in ["model.safetensors", "split.gguf", "split.zt"]:
        weigh("convert", root / "lone.safetensors", root / name, "--max-shard-size", "4MB")
    weigh("convert", root / "lone.safetensors", root / "packed.zt", "--compress")
    weigh("convert", root / "lone.safetensors", root / "with space.npz")
    (root / "config.json").write_text("{}")
    return root


@pytest.fixture
def server(files):
    with RangeServer(files) as server:
        yield server


@pytest.fixture
def same(weigh, files, server, tmp_path):
    def same(name="lone.safetensors", address=None, *flags, **options):
        local, streamed = tmp_path / "local.zt", tmp_path / "streamed.zt"
        # The folder has the model in several forms, of which only one is read.
        usual = ["--force", "--allow-loss", "extra_weights"]
        weigh("convert", files / name, local, *usual)
        address = address or f"{server.url}/{name}"
        run = weigh("convert", address, streamed, *usual, *SMALL, *flags, **options)
        assert streamed.read_bytes() == local.read_bytes()
        return run.stderr.decode()

    return same


def test_listing_smollm2_moves_under_a_megabyte(weigh, smollm2, tmp_path):
    expected = weigh.json("ls", smollm2)
    with RangeServer(smollm2) as server:
        for address in [f"{server.url}/model.safetensors", f"{server.url}/", "hf://o/n"]:
            server.sent = 0
            assert weigh.json("ls", address, env=server.hub_environment(tmp_path)) == expected
            assert 0 < server.sent < 1_000_000
        server.sent, name = 0, "model.layers.7.mlp.up_proj.weight"
        fetched = weigh("cat", "hf://o/n", name, env=server.hub_environment(tmp_path)).stdout
        assert fetched == weigh("cat", smollm2, name).stdout
        assert server.sent < len(fetched) + 200_000
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("count", "requests"), [(30, 2), (3000, 3)])
def test_a_zt_opens_in_two_or_three_requests(weigh, tmp_path, count, requests):
    save_file({f"t{i}": np.float32([i % 30]) for i in range(count)}, tmp_path / "a.safetensors")
    weigh("convert", tmp_path / "a.safetensors", tmp_path / "a.zt")
    with RangeServer(tmp_path) as server:
        assert len(weigh.json("ls", f"{server.url}/a.zt")["tensors"]) == count
        assert len(server.requests) == requests


@pytest.mark.parametrize(
    "name",
    [
        "",
        "model.safetensors.index.json",
        "model-00002-of-00003.safetensors",
        "split-00002-of-00003.gguf",
        "split.zt",
        "packed.zt",
        "with space.npz",
    ],
)
def test_every_kind_of_source_gives_the_local_output(same, name):
    same(name)


def test_a_streamed_repository_is_read_once_and_fills_no_cache(same, server, files, tmp_path):
    same("", "hf://o/n", "--stream", env=server.hub_environment(tmp_path / "home"))
    assert server.sent < 1.05 * (files / "lone.safetensors").stat().st_size
    assert all(COMMIT in path for path in server.requests[1:])
    assert not (tmp_path / "home").exists()


def test_streaming_uses_what_the_cache_has(weigh, server, tmp_path):
    environment = server.hub_environment(tmp_path)
    weigh("id", "hf://o/n", env=environment)
    server.requests.clear()
    weigh("cat", "hf://o/n", "w3", env=environment)
    assert len(server.requests) == 1


def test_cuts_refusals_and_stalls_change_nothing(same, server):
    def cut(answer, at, stall=0):
        answer.cut, answer.stall = at, stall

    faults = [
        lambda answer: cut(answer, 1000),
        lambda answer: Answer(503),
        lambda answer: None,
        lambda answer: Answer(429, {"Retry-After": 0}),
        lambda answer: cut(answer, 70_000, stall=30),
        lambda answer: cut(answer, 0),
        lambda answer: None,
        lambda answer: cut(answer, 300_001),
    ]
    turns = itertools.chain(faults * 3, itertools.repeat(lambda answer: None))
    server.fault = lambda request, answer: next(turns)(answer)
    same(env={"WEIGHBRIDGE_TIMEOUT": "0.5"})
    assert len(server.requests) > 3 * len(faults)


def test_retry_after_is_waited_for(weigh, server):
    times = []

    def fault(request, answer):
        times.append(time.monotonic())
        return Answer(429, {"Retry-After": 1}) if len(times) == 1 else None

    server.fault = fault
    weigh("ls", f"{server.url}/lone.safetensors")
    assert times[1] - times[0] >= 1
    server.fault = lambda request, answer: Answer(429, {"Retry-After": 86400})
    assert b"86400 seconds" in weigh("ls", f"{server.url}/lone.safetensors", code=2).stderr


def retagged(answer):
    answer.headers["ETag"] = '"another"'


def grown(answer):
    answer.headers["Content-Range"] += "0"


def shifted(answer):
    answer.headers["Content-Range"] = answer.headers["Content-Range"].replace(" ", " 1")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (retagged, ["changed on the server", "remote.changed"]),
        (grown, ["remote.changed"]),
        (shifted, ["not the range"]),
        (lambda answer: Answer(401), ["needs valid credentials", "remote.unauthorized"]),
        (lambda answer: Answer(403), ["is denied", "remote.forbidden"]),
        (lambda answer: Answer(404), ["does not exist", "remote.missing"]),
    ],
)
def test_a_failure_has_its_own_message_and_leaves_nothing(weigh, server, tmp_path, fault, words):
    address = f"{server.url}/lone.safetensors?Signature={SECRET}".replace("//", f"//me:{SECRET}@")
    for sound in [3] if "remote.changed" in words else [3, 0]:
        server.requests.clear()
        server.fault = lambda request, answer, n=sound: (
            fault(answer)
            if "lone" in request.path and sum("lone" in path for path in server.requests) >= n
            else None
        )
        message = weigh("convert", address, tmp_path / "a.zt", *SMALL, code=2).stderr.decode()
        assert all(word in message for word in [f"{server.url}/lone.safetensors", *words])
        assert SECRET not in message
        assert not list(tmp_path.iterdir())


def test_a_date_pins_where_there_is_no_etag(weigh, same, server, tmp_path):
    dates = itertools.repeat("Wed, 21 Oct 2015 07:28:00 GMT")

    def dated(request, answer):
        del answer.headers["ETag"]
        answer.headers["Last-Modified"] = next(dates)

    server.fault = dated
    assert "note" not in same()
    dates = (f"Wed, 21 Oct 2015 07:28:{second % 60:02} GMT" for second in itertools.count())
    run = weigh("convert", f"{server.url}/lone.safetensors", tmp_path / "a.zt", code=2)
    assert b"remote.changed" in run.stderr
    server.fault = lambda request, answer: answer.headers.pop("ETag") and None
    assert "gives no ETag or date" in same()


@pytest.mark.parametrize("address", [None, "hf://o/n/lone.safetensors"])
def test_a_server_that_ignores_ranges_gets_one_download(same, server, tmp_path, address):
    server.ranges = False
    notes = same("lone.safetensors", address, "--stream", env=server.hub_environment(tmp_path))
    assert "ignores ranges" in notes
    assert sum("lone" in path for path in server.requests) == 1


@pytest.mark.parametrize("service", ["hub", "web"])
def test_signed_addresses_expire_and_see_no_credentials(same, server, files, tmp_path, service):
    basic = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
    expected = f"Bearer {SECRET}" if service == "hub" else basic
    with RangeServer(files) as store:
        seen, signatures = [], itertools.count()

        def sign(request, answer):
            if request.headers["Authorization"] != expected:
                return Answer(401)
            signed = f"{store.url}/lone.safetensors?signature={next(signatures)}"
            return Answer(302, {"Location": signed}) if answer.file else None

        def check(request, answer):
            seen.append(request.headers["Authorization"])
            return Answer(403) if store.requests.count(request.path) > 4 else None

        server.fault, store.fault = sign, check
        web = f"{server.url}/lone.safetensors".replace("//", f"//me:{SECRET}@")
        address = "hf://o/n/lone.safetensors" if service == "hub" else web
        environment = {**server.hub_environment(tmp_path), "HF_TOKEN": SECRET}
        assert SECRET not in same("lone.safetensors", address, "--stream", env=environment)
    assert set(seen) == {None}
    assert 2 < sum("lone" in path for path in server.requests) < len(store.requests)


def test_a_gated_model_says_so(weigh, server, tmp_path):
    gate = Answer(403, {"X-Error-Code": "GatedRepo"})
    server.fault = lambda request, answer: gate if answer.file else None
    environment = {**server.hub_environment(tmp_path), "HF_TOKEN": SECRET}
    assert b"accept its terms" in weigh("ls", "hf://o/n", env=environment, code=2).stderr


def test_an_interrupt_ends_the_wait_for_a_silent_server(weigh, server, tmp_path):
    stalled = threading.Event()

    def stall(request, answer):
        if sum("lone" in path for path in server.requests) > 3 and "lone" in request.path:
            answer.cut, answer.stall = 10, 600
            stalled.set()

    server.fault = stall
    command = [weigh.path, "convert", f"{server.url}/lone.safetensors", tmp_path / "a.zt", *SMALL]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as run:
        assert stalled.wait(60)
        run.send_signal(signal.SIGINT)
        assert b"interrupted" in run.communicate(timeout=25)[1]
    assert not list(tmp_path.iterdir())


def test_an_interrupt_ends_the_pause_before_a_side_file(weigh, tmp_path):
    (tmp_path / "in").mkdir()
    save_file({"w": np.float32([1])}, tmp_path / "in/model.safetensors")
    (tmp_path / "in/vocab.txt").write_text("a\n" * 40_000)
    postponed = threading.Event()

    def postpone(request, answer):
        if answer.span and answer.span.stop > 64 << 10:
            postponed.set()
            return Answer(503, {"Retry-After": 500})

    with RangeServer(tmp_path / "in") as server:
        server.fault = postpone
        command = [weigh.path, "convert", f"{server.url}/", f"{tmp_path}/out/"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as run:
            try:
                assert postponed.wait(60)
                run.send_signal(signal.SIGINT)
                assert b"interrupted" in run.communicate(timeout=25)[1]
            finally:
                run.kill()


def test_workers_tell_two_files_of_one_commit_apart(weigh, tmp_path):
    (tmp_path / "in").mkdir()
    for value in [1, 2]:
        save_file({n: np.float32([value] * 99) for n in "ab"}, tmp_path / f"in/{value}.safetensors")
    rest = [f"{tmp_path}/out/", "--stream", "--max-shard-size", "500", "--worker"]
    with RangeServer(tmp_path / "in") as server:
        environment = server.hub_environment(tmp_path)
        for worker in ["1/2", "2/2"]:
            weigh("convert", "hf://o/n/1.safetensors", *rest, worker, env=environment)
        other = weigh("convert", "hf://o/n/2.safetensors", *rest, "2/2", env=environment, code=2)
    assert b"shard.other_plan" in other.stderr


def test_the_web_is_no_destination(weigh, files, server, tmp_path):
    source, address = files / "lone.safetensors", f"{server.url}/a.gguf?{SECRET}"
    message = weigh("convert", source, address, cwd=tmp_path, code=2).stderr.decode()
    assert "output.remote" in message and SECRET not in message
    assert not list(tmp_path.iterdir()) and not server.requests
