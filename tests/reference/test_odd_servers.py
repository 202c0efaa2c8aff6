"""Web servers that bend the rules of ranges or serve few at once, and addresses with secrets."""

import base64
import os
import socket
import subprocess
import threading
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

from bench.range_server import Answer, Handler, RangeServer

SECRET = "made-up-secret"


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    root = tmp_path / "served"
    root.mkdir()
    save_file({"w": np.arange(50_000, dtype=np.float32)}, root / "model.safetensors")
    (root / "merges.txt").write_text("a b\n" * 40_000)
    with RangeServer(root) as server:
        yield server


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_stated_range_under_status_200_loses_nothing(weigh, server, tmp_path, is_whole):
    def mislabel(request, answer):
        if answer.status == 206:
            answer.status = 200
            answer.span = range(answer.file.stat().st_size) if is_whole else answer.span

    server.fault = mislabel
    weigh("convert", f"{server.url}/", f"{tmp_path}/out/")
    weigh("diff", server.root, tmp_path / "out")
    assert (tmp_path / "out/merges.txt").read_bytes() == (server.root / "merges.txt").read_bytes()


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("sound", [0, 1])
def test_a_body_longer_than_its_range_is_refused(weigh, server, tmp_path, sound, is_chunked):
    def from_the_start(request, answer):
        if len(server.requests) < sound:
            return None
        body = answer.file.read_bytes()
        if is_chunked:
            answer.headers["Transfer-Encoding"] = "chunked"
            send = request.send_header
            request.send_header = lambda name, value: name == "Content-Length" or send(name, value)
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        return Answer(206, answer.headers, body)

    server.fault = from_the_start
    run = weigh("convert", f"{server.url}/model.safetensors", tmp_path / "a.zt", code=2)
    assert b"not the range" in run.stderr and not (tmp_path / "a.zt").exists()


def test_a_refused_range_is_no_empty_file(weigh, server, tmp_path):
    refusal = Answer(416, {"Content-Range": "bytes */160000"})
    server.fault = lambda request, answer: refusal if "merges" in request.path else None
    run = weigh("convert", f"{server.url}/", f"{tmp_path}/out/", code=2)
    assert b"merges.txt" in run.stderr and b"remote.answer" in run.stderr


def test_replies_that_wait_for_room_give_up_the_only_turn(weigh, server, tmp_path):
    source = server.root / "large.safetensors"
    save_file({"w": np.arange(3 << 20, dtype=np.int32)}, source)
    turn = threading.Lock()

    class OneAtATime(Handler):
        def do_GET(self):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            if self.headers["Range"].startswith(f"bytes={512 << 10}-"):
                time.sleep(0.5)
            with turn:
                super().do_GET()

    server.RequestHandlerClass = OneAtATime
    # A connection that is used again has grown its buffer to hold a whole reply.
    server.fault = lambda request, answer: answer.headers.update(Connection="close")
    command = [weigh.path, "convert", f"{server.url}/{source.name}", tmp_path / "a.safetensors"]
    patient = os.environ | {"WEIGHBRIDGE_TIMEOUT": "600"}
    subprocess.run([*command, "--memory", "8MiB"], env=patient, check=True, timeout=60)
    weigh("diff", source, tmp_path / "a.safetensors")


def test_workers_tell_apart_the_files_that_a_query_chooses(weigh, server, tmp_path):
    for value in [1, 2]:
        save_file({n: np.float32([value] * 99) for n in "ab"}, server.root / f"{value}.safetensors")

    def choose(request, answer):
        answer.file = server.root / f"{request.path[-1]}.safetensors"

    server.fault = choose
    address = f"{server.url}/1.safetensors?"
    rest = [f"{tmp_path}/out/", "--max-shard-size", "500", "--worker"]
    for signature, worker in [("a", "1/2"), ("b", "2/2")]:
        weigh("convert", f"{address}signature={signature}&id=1", *rest, worker)
    assert b"shard.other_plan" in weigh("convert", f"{address}id=2", *rest, "2/2", code=2).stderr


def test_a_redirect_may_lead_up_the_path(weigh, server):
    moved = Answer(302, {"Location": "../../x/../model.safetensors"})
    server.fault = lambda request, answer: moved if request.path == "/a/b/m.safetensors" else None
    weigh("diff", f"{server.url}/a/b/m.safetensors", server.root / "model.safetensors")


def test_a_password_is_sent_without_its_escapes(weigh, server):
    expected = "Basic " + base64.b64encode(b"me@home:a/b:c").decode()
    server.fault = lambda r, answer: None if r.headers["Authorization"] == expected else Answer(401)
    weigh("ls", f"{server.url}/model.safetensors".replace("//", "//me%40home:a%2Fb:c@"))


def test_a_misplaced_address_is_shown_without_its_secrets(weigh, server, tmp_path):
    source = server.root / "model.safetensors"
    address = f"{server.url}/a?Signature={SECRET}".replace("//", f"//me:{SECRET}@")
    for flags in [["--tokenizer", address], ["--quant", "q4_k_m", "--imatrix", address]]:
        message = weigh("convert", source, tmp_path / "a.gguf", *flags, code=2).stderr.decode()
        assert f"{server.url}/a:" in message and SECRET not in message
    unescaped = f"{server.url}x/{SECRET}@127.0.0.1/a.gguf"
    # As the proxy, this server would get a request for any port.
    message = weigh("ls", unescaped, env={"ALL_PROXY": server.url}, code=2).stderr.decode()
    assert "remote.address" in message and SECRET not in message
