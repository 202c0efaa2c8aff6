"""`hf://` sources, against a mock of the Hub on loopback and `huggingface_hub`'s own cache."""

import configparser
import fcntl
import hashlib
import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

import gguf
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save

COMMIT = "c0ffee" * 6 + "0123"
TOKEN = "hf_made_up_for_this_test"
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
WEIGHTS = {name: np.arange(200_000, dtype=np.float32) + ord(name) for name in SHARDS}
NEEDED = {
    "config.json": b"{}",
    "1_Pooling/config.json": b"{}",
    "notes #1.model": b"",
    "model.safetensors.index.json": json.dumps({"weight_map": SHARDS}).encode(),
} | {shard: save({name: WEIGHTS[name]}) for name, shard in SHARDS.items()}
OTHERS = {
    "consolidated.safetensors": save(WEIGHTS),
    "pytorch_model.bin": b"twin",
    "hf_token.txt": b"made-up",
    "onnx/model.onnx": b"graph",
    "onnx/config.json": b"[]",
    "small/deep/model.safetensors": save({"c": WEIGHTS["a"][:4]}),
}


def tag(path, content):
    if path.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """As the Hub does, it redirects large files to a store on another origin."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub, path = self.server.hub, unquote(self.path.partition("?")[0])
        token = self.headers["Authorization"]
        if self.server is hub.store:
            hub.store_tokens.append(token)
            return self.content(path[1:], {})
        if hub.gated and token != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Message": f"{token} may not"})
        if path in [f"/api/models/o/n/revision/{name}" for name in ["main", "refs/pr/1", COMMIT]]:
            siblings = [{"rfilename": name} for name in hub.files][:1000]
            return self.answer(
                200, {}, json.dumps({"sha": hub.commit, "siblings": siblings}).encode()
            )
        if path == f"/api/models/o/n/tree/{COMMIT}":
            start = int(dict(parse_qsl(self.path.partition("?")[2])).get("cursor", 0))
            page = [{"type": "file", "path": name} for name in hub.files][start : start + 400]
            link = f'<{hub.front.url}{path}?recursive=true&cursor={start + 400}>; rel="next"'
            return self.answer(200, {"Link": link} if page else {}, json.dumps(page).encode())
        name = path.split("/", 5)[-1]
        if not path.startswith("/o/n/resolve/") or name not in hub.files:
            return self.answer(404, {})
        content = hub.files[name]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hub.tag(name, content)}"'}
        if not name.endswith(".safetensors"):
            return self.content(name, headers)
        headers |= {"X-Linked-Etag": headers.pop("ETag"), "X-Linked-Size": len(content)}
        self.answer(302, headers | {"Location": f"{hub.store.url}/{name}"})

    do_HEAD = do_GET

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.server.hub.renewals.append((self.path, form["grant_type"], form["refresh_token"]))
        grant = {"access_token": TOKEN, "refresh_token": "next", "expires_in": 30 * 86400}
        self.answer(200, {}, json.dumps(grant).encode())

    def do_CONNECT(self):
        """As a proxy, it answers for whatever lies behind the tunnel."""
        self.server.hub.tunnels.append(self.path)
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

    def content(self, name, headers):
        hub = self.server.hub
        content = hub.files[name]
        if self.command == "HEAD":
            return self.answer(200, headers, content)
        first, last = self.headers.get("Range", "bytes=0-")[6:].split("-")
        if hub.largest_reply and not last:
            return self.answer(400, {})
        start = int(first) if hub.ranges else 0
        hub.fetched.append((name, start))
        content = hub.damage(name, content)
        body = content[start:][: hub.largest_reply]
        if body != content:
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        cut = hub.cuts.pop(0) if hub.cuts and name == SHARDS["a"] else None
        self.answer(200 if body == content else 206, headers, body, cut)

    def answer(self, status, headers, body=b"", cut=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])
        self.close_connection = cut is not None

    def log_message(self, *_):
        pass


class Hub:
    def __init__(self):
        self.files, self.commit, self.tag = NEEDED | OTHERS, COMMIT, tag
        self.gated, self.ranges, self.cuts = False, True, []
        self.largest_reply, self.renewals = None, []
        self.damage = lambda name, content: content
        self.fetched, self.store_tokens, self.tunnels, self.servers = [], [], [], []
        self.front, self.store = self.serve(), self.serve()

    def serve(self, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.url = self, f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.servers.append(server)
        return server

    def names_fetched(self):
        return {name for name, _ in self.fetched}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.front.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    hub.cache = tmp_path / "home" / "hub"
    hub.blobs = hub.cache / "models--o--n" / "blobs"
    yield hub
    for server in hub.servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def fetch(weigh, tmp_path):
    def fetch(address="hf://o/n"):
        run = weigh("convert", address, tmp_path / "out.safetensors", "--force")
        written = load_file(tmp_path / "out.safetensors")
        assert written.keys() == WEIGHTS.keys()
        assert all(np.array_equal(written[name], WEIGHTS[name]) for name in WEIGHTS)
        return run

    return fetch


def test_only_needed_files_are_fetched_once_and_the_library_finds_them(hub, fetch):
    fetch()
    twins = {"config.json", "1_Pooling/config.json"}
    assert hub.names_fetched() | twins | {"notes #1.model"} == NEEDED.keys()
    assert len(hub.names_fetched() & twins) == 1
    hub.fetched.clear()
    fetch()
    assert not hub.fetched

    for name, content in NEEDED.items():
        path = huggingface_hub.hf_hub_download(
            "o/n", name, cache_dir=hub.cache, local_files_only=True
        )
        with open(path, "rb") as file:
            assert file.read() == content
    scan = huggingface_hub.scan_cache_dir(hub.cache)
    assert not scan.warnings
    assert [repo.refs["main"].commit_hash for repo in scan.repos] == [COMMIT]


def test_the_librarys_cache_is_used_online_and_offline(hub, fetch, weigh, monkeypatch):
    for name in NEEDED:
        huggingface_hub.hf_hub_download(
            "o/n", name, cache_dir=hub.cache, endpoint=hub.front.url, token=False
        )
    hub.fetched.clear()
    monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setenv("HF_HOME", str(hub.cache / "unused"))
    fetch()
    assert not hub.fetched

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "using the cached files" in fetch().stderr.decode()
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert "using the cached files" not in fetch(f"hf://o/n@{COMMIT}").stderr.decode()
        for absent in ["hf://o/other", "hf://o/n@v2", "hf://o/n/consolidated.safetensors"]:
            assert "hub.offline" in weigh("ls", absent, code=2).stderr.decode()


def test_a_revision_a_file_and_a_folder(hub, fetch, weigh):
    fetch("hf://o/n@refs/pr/1/consolidated.safetensors")
    assert {n for n in hub.names_fetched() if "safetensors" in n} == {"consolidated.safetensors"}
    assert (hub.blobs.parent / "refs/refs/pr/1").read_text() == COMMIT
    listed = json.loads(weigh("stats", "hf://o/n/small/deep", "--json").stdout)
    assert [tensor["name"] for tensor in listed["tensors"]] == ["c"]
    for absent in ["hf://o/other", "hf://o/n@v2", "hf://o/n/none.gguf"]:
        assert "remote.missing" in weigh("ls", absent, code=2).stderr.decode()


def test_the_token_goes_to_the_endpoint_only(hub, fetch, weigh, monkeypatch):
    hub.gated = True
    assert "HF_TOKEN" in weigh("id", "hf://o/n", code=2).stderr.decode()
    hub.cache.parent.mkdir()
    (hub.cache.parent / "token").write_text(TOKEN + "\n")
    monkeypatch.setenv("HF_TOKEN", "hf_stale")
    refused = weigh("id", "hf://o/n", code=2).stderr.decode()
    assert "may not" in refused and "hf_stale" not in refused
    monkeypatch.delenv("HF_TOKEN")
    run = fetch()
    assert hub.store_tokens == [None, None]
    assert TOKEN not in (run.stdout + run.stderr).decode()


@pytest.mark.parametrize("victim", [SHARDS["b"], "model.safetensors.index.json"])
@pytest.mark.parametrize("damage", [lambda c: c[:-1] + b"?", lambda c: c + b" "])
def test_a_damaged_download_gets_no_name(hub, fetch, weigh, victim, damage):
    hub.damage = lambda name, content: damage(content) if name == victim else content
    assert "hub.digest" in weigh("id", "hf://o/n", code=2).stderr.decode()
    assert not list(hub.blobs.glob(tag(victim, NEEDED[victim]) + "*"))
    assert not (hub.blobs.parent / "refs").exists()
    hub.damage = lambda name, content: content
    fetch()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_connection_resumes(hub, fetch, ranges):
    hub.ranges, hub.cuts = ranges, [1000, 300_000]
    fetch()
    starts = [start for name, start in hub.fetched if name == SHARDS["a"]]
    assert starts == ([0, 1000, 301_000] if ranges else [0, 0, 0])


@pytest.mark.parametrize(("sound", "starts"), [(True, [5000]), (False, [5000, 0])])
def test_an_earlier_run_is_resumed_but_not_trusted(hub, fetch, sound, starts):
    name = SHARDS["a"]
    hub.blobs.mkdir(parents=True)
    left = NEEDED[name][:5000] if sound else bytes(5000)
    (hub.blobs / f"{tag(name, NEEDED[name])}.incomplete").write_bytes(left)
    fetch()
    assert [start for fetched, start in hub.fetched if fetched == name] == starts


def test_a_blob_that_another_process_holds_is_waited_for(hub, fetch):
    name = SHARDS["a"]
    blob = hub.blobs / tag(name, NEEDED[name])
    lock = hub.cache / ".locks" / "models--o--n" / f"{blob.name}.lock"
    lock.parent.mkdir(parents=True)
    asked = threading.Event()
    hub.tag = lambda path, content: (path == name and asked.set()) or tag(path, content)
    with ThreadPoolExecutor() as pool, open(lock, "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        run = pool.submit(fetch)
        assert asked.wait(60)
        with pytest.raises(TimeoutError):
            run.result(0.3)
        blob.write_bytes(NEEDED[name])
    run.result()
    assert name not in hub.names_fetched()


def test_nothing_from_the_server_leaves_the_cache(hub, fetch, weigh, tmp_path):
    hub.commit = "../../../../escaped"
    assert "hub.answer" in weigh("id", "hf://o/n", code=2).stderr.decode()
    hub.commit, hub.tag = COMMIT, lambda *_: "../../../../escaped"
    assert "hub.answer" in weigh("id", "hf://o/n", code=2).stderr.decode()
    hub.tag = tag
    strays = ["1_x/../../../../../../escaped.json", "..\\escaped.json", f"{tmp_path}/escaped.json"]
    hub.files |= dict.fromkeys(strays, b"{}")
    fetch()
    assert not list(tmp_path.rglob("*escaped*"))


def test_a_download_asks_for_bounded_ranges(hub, fetch):
    hub.largest_reply = 300_000
    fetch()
    assert [start for name, start in hub.fetched if name == SHARDS["a"]] == [0, 300_000, 600_000]


def test_an_address_may_name_its_kind(hub, fetch, weigh):
    fetch("hf://models/o/n")
    for kind in ["datasets", "buckets"]:
        assert f"not its {kind}" in weigh("ls", f"hf://{kind}/o/n", code=2).stderr.decode()


def test_a_large_repository_is_listed_page_by_page(hub, fetch):
    hub.files = {f"data/{number}": b"" for number in range(1000)} | hub.files
    fetch()


def test_variables_in_hf_home_are_expanded_and_a_group_can_lock(hub, fetch, monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    monkeypatch.setenv("LEAF", "home")
    monkeypatch.setenv("HF_HOME", "$SCRATCH/${LEAF}")
    monkeypatch.chdir(tmp_path)
    fetch()
    assert {lock.stat().st_mode & 0o777 for lock in hub.cache.rglob("*.lock")} == {0o664}


def test_a_login_that_expires_is_renewed_once(hub, fetch):
    hub.gated, home = True, hub.cache.parent
    home.mkdir()
    (home / "token").write_text("hf_old")
    login = f"hf_token = hf_old\nrefresh_token = a+b\nexpires_at = {int(time.time())}\n"
    (home / "stored_tokens").write_text(f"[other]\nhf_token = hf_other\n\n[me]\n{login}")
    fetch()
    fetch()
    assert hub.renewals == [("/oauth/token", "refresh_token", "a+b")]
    stored = configparser.ConfigParser()
    stored.read(home / "stored_tokens")
    assert (stored["me"]["hf_token"], stored["me"]["refresh_token"]) == (TOKEN, "next")
    assert stored["other"]["hf_token"] == "hf_other" and (home / "token").read_text() == TOKEN
    assert (home / "token").stat().st_mode & 0o777 == 0o600


def test_the_draft_of_another_process_is_never_written_to(hub, fetch):
    name = SHARDS["a"]
    hub.blobs.mkdir(parents=True)
    with open(hub.blobs / f"{tag(name, NEEDED[name])}.weigh00000000.incomplete", "w+b") as theirs:
        theirs.write(NEEDED[name][:5000])
        theirs.flush()
        fetch()
        assert os.fstat(theirs.fileno()).st_size == 5000
    assert (name, 5000) in hub.fetched and not list(hub.blobs.glob("*.incomplete"))


def test_a_draft_that_another_process_removes_still_becomes_the_blob(hub, fetch):
    def remove_drafts(name, content):
        for draft in hub.blobs.glob("*.incomplete"):
            draft.unlink()
        return content

    hub.damage = remove_drafts
    fetch()


def test_a_proxy_is_used(hub, fetch, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", hub.serve().url)
    address = "hf://o/n/consolidated.safetensors"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    fetch(address)
    assert not hub.tunnels
    monkeypatch.delenv("NO_PROXY")
    fetch(address)
    assert hub.tunnels == [hub.front.url.removeprefix("http://")]


def test_ssl_cert_file_decides_whom_to_trust(hub, fetch, weigh, monkeypatch, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    arguments = [*command.split(), "-out", certificate, "-keyout", key]
    subprocess.run(arguments, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("HF_ENDPOINT", hub.serve(tls).url)
    assert "remote.tls" in weigh("id", "hf://o/n", code=2).stderr.decode()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert "not secure" in weigh("id", "hf://o/n", code=2).stderr.decode()
    hub.store = hub.serve(tls)
    fetch()


def test_the_main_job_from_the_real_hub(weigh, fixtures, tmp_path):
    output, cache = tmp_path / "smol.gguf", tmp_path / "cache"
    command = ["convert", "hf://HuggingFaceTB/SmolLM2-135M-Instruct", output, "--quant", "q4_k_m"]
    weigh(*command, env={"HF_HUB_CACHE": str(cache)})
    expected = json.loads((fixtures / "hf/smollm2-135m-q4_k_m.json").read_text())["tensors"]
    digests = {t.name: hashlib.sha256(t.data).hexdigest() for t in gguf.GGUFReader(output).tensors}
    assert digests == {name: digest for name, (*_, digest) in expected.items()}
    shutil.rmtree(tmp_path)
