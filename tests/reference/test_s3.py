"""`s3://` sources and destinations, against SeaweedFS on loopback, with boto3 as the witness."""

import hashlib
import http.client
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import boto3
import botocore.config
import botocore.exceptions
import numpy as np
import pytest
from safetensors.numpy import save_file

from bench.range_server import Answer, RangeServer

KEY, SECRET = "made-up-key", "made-up-secret"
PORTS = [
    f"{name}.port{end}" for name in ["master", "volume", "filer", "s3"] for end in ["", ".grpc"]
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    home = tmp_path_factory.mktemp("weed")
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (home / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    with ExitStack() as held:
        free = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
        ports = {name: taken.getsockname()[1] for name, taken in zip(PORTS, free, strict=True)}
    command = "weed server -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -dir=. -s3"
    command += " -s3.config=s3.json -s3.port.iceberg=0 -master.peers=none -volume.max=100"
    command += " -volume.minFreeSpace=0"
    command += " -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
    arguments = [*command.split(), *(f"-{name}={port}" for name, port in ports.items())]
    client = boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=botocore.config.Config(
            signature_version="s3v4", proxies={}, retries={"max_attempts": 0}
        ),
    )
    environment = {"PATH": os.environ["PATH"]}
    with (
        open(home / "log", "w") as log,
        subprocess.Popen(arguments, cwd=home, stderr=log, env=environment) as weed,
    ):
        try:
            wait_for_a_bucket(client, weed, home / "log")
            yield client
        finally:
            weed.kill()
    for name, port in ports.items():
        Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)
    shutil.rmtree(home)


def wait_for_a_bucket(client, weed, log):
    deadline = time.monotonic() + 120
    while True:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="models")
            return client.put_object(Bucket="models", Key="ready", Body=b"yes")
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            assert weed.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.1)


class Prefix:
    def __init__(self, client, name):
        self.client, self.name, self.address = client, f"{name}/", f"s3://models/{name}"

    def put(self, name, content):
        self.client.put_object(Bucket="models", Key=self.name + name, Body=content)

    def contents(self):
        listed = self.client.list_objects_v2(Bucket="models", Prefix=self.name).get("Contents", [])
        objects = {f["Key"]: self.client.get_object(Bucket="models", Key=f["Key"]) for f in listed}
        return {
            key.removeprefix(self.name): hashlib.md5(found["Body"].read()).hexdigest()
            for key, found in objects.items()
        }

    def open_uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket="models").get("Uploads", [])
        return [upload for upload in uploads if upload["Key"].startswith(self.name)]


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(f.relative_to(folder)): hashlib.md5(f.read_bytes()).hexdigest() for f in files}


@pytest.fixture
def prefix(store, monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "WEIGHBRIDGE_INSTANCE")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.meta.endpoint_url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return Prefix(store, f"{tmp_path.name} é+")


@pytest.fixture
def relay(store, prefix, monkeypatch, tmp_path):
    """Stands before the store. `relay.meddle(request, forward)` may answer in its place."""

    def forward(request):
        connection = http.client.HTTPConnection(store.meta.endpoint_url.removeprefix("http://"))
        connection.request(request.command, request.path, request.body, dict(request.headers))
        reply = connection.getresponse()
        del reply.headers["Transfer-Encoding"]
        return Answer(reply.status, dict(reply.headers), reply.read())

    with RangeServer(tmp_path / "nothing") as server:
        server.meddle = lambda request, forward: None
        server.fault = lambda request, _: server.meddle(request, forward) or forward(request)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder of 20 MB, which is three parts. Two tensors are equal, and one nearly so."""
    folder = tmp_path_factory.mktemp("model")
    random = np.random.default_rng(9)
    weights = {f"w{i}": random.standard_normal((600, 1024), np.float32) for i in range(6)}
    weights["w6"], weights["w7"] = weights["w5"].copy(), weights["w5"].copy()
    weights["w7"][300, 0] = 0
    save_file(weights, folder / "model.safetensors")
    (folder / "1_Pooling").mkdir()
    for name, text in [("config.json", "{}"), ("1_Pooling/config.json", "[]"), ("vocab.txt", "")]:
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("a.safetensors", []),
        ("a.zt", ["--dtype", "bf16"]),
        ("a.gguf", ["--raw", "--max-shard-size", "9MB"]),
        ("a.zt", ["--max-shard-size", "9MB"]),
        ("", ["--max-shard-size", "9MB"]),
    ],
)
def test_what_is_uploaded_is_the_local_output(weigh, model, prefix, tmp_path, name, flags):
    no_disk = {"TMPDIR": str(tmp_path / "absent")}
    weigh("convert", model, f"{tmp_path}/out/{name}", *flags)
    weigh("convert", model, f"{prefix.address}/{name}", *flags, env=no_disk, cwd=tmp_path / "out")
    assert prefix.contents() == contents(tmp_path / "out")
    assert not prefix.open_uploads()
    weigh("diff", tmp_path / "out", prefix.address)


def test_a_hash_at_the_start_of_a_file_is_filled_in(weigh, fixtures, prefix, tmp_path):
    source = fixtures / "trit" / "format_example.trit"
    for place in [tmp_path / "out", prefix.address]:
        weigh("convert", source, f"{place}/a.trit")
    assert prefix.contents() == contents(tmp_path / "out")


def test_a_prefix_is_a_folder_however_many_pages_list_it(weigh, model, prefix, relay, tmp_path):
    def in_small_pages(request, forward):
        query = dict(parse_qsl(urlsplit(request.path).query))
        if "list-type" in query and forward(request).status == 200:
            names = {"prefix": "Prefix", "continuation-token": "ContinuationToken"}
            asked = {name: query[key] for key, name in names.items() if key in query}
            asked |= {"Bucket": "models", "Delimiter": "/", "MaxKeys": 2}
            signed = urlsplit(prefix.client.generate_presigned_url("list_objects_v2", asked))
            request.path = f"{signed.path}?{signed.query}"
            request.headers.replace_header("Host", signed.netloc)

    relay.meddle = in_small_pages
    weigh("convert", model, f"{tmp_path}/in/", "--max-shard-size", "9MB")
    for name in contents(tmp_path / "in"):
        prefix.put(name, (tmp_path / "in" / name).read_bytes())
    for source, output in [(model, "local"), (f"{prefix.address}/", "streamed")]:
        weigh("convert", source, f"{tmp_path}/{output}/")
    assert contents(tmp_path / "streamed") == contents(tmp_path / "local")
    assert sum("continuation-token" in p for p in relay.requests) > 1
    weigh("diff", model, f"{prefix.address}/model-00002-of-00003.safetensors")


def test_what_exists_is_kept_unless_forced(weigh, model, prefix, tmp_path):
    prefix.put("a.zt", b"old")
    before = prefix.contents()
    for destination, flags in [("a.zt", []), ("a.zt", ["--max-shard-size", "9MB"]), ("", [])]:
        run = weigh("convert", model, f"{prefix.address}/{destination}", *flags, code=2)
        assert b"output.exists" in run.stderr and prefix.contents() == before
    for place in [tmp_path / "out", prefix.address]:
        for size in ["5MB", "9MB"]:
            weigh("convert", model, f"{place}/a.zt", "--force", "--max-shard-size", size)
    assert prefix.contents() == contents(tmp_path / "out")
    address = f"{prefix.address}/a.zt"
    assert b"output.is_input" in weigh("convert", address, address, "--force", code=2).stderr
    weigh("convert", model, address, "--verify", "--force")
    assert prefix.contents().keys() == {"a.zt"}


@pytest.mark.parametrize("refusal", [None, 501, 400])
def test_an_object_that_appears_meanwhile_is_kept(weigh, model, prefix, relay, refusal):
    def overtake(request, forward):
        if request.command == "PUT":
            prefix.put("a.zt", b"theirs")
        if request.headers["If-None-Match"] and refusal:
            return Answer(refusal, body=b"<Error><Code>NotImplemented</Code></Error>")

    relay.meddle = overtake
    assert b"output.exists" in weigh("convert", model, f"{prefix.address}/a.zt", code=2).stderr
    assert prefix.contents() == {"a.zt": hashlib.md5(b"theirs").hexdigest()}
    assert not prefix.open_uploads()
    weigh("convert", model, f"{prefix.address}/b.zt")


@pytest.fixture
def replace(weigh, model, prefix):
    """Leaves a set of five shards, and gives the command that replaces it by three."""
    command = ["convert", model, f"{prefix.address}/", "--force", "--max-shard-size"]
    weigh(*command, "5MB")
    prefix.put("config.json", b"old")
    return [*command, "9MB"]


def step_of(request):
    if request.headers["x-amz-copy-source"]:
        return "keep" if ".weigh-" in request.path else "restore"
    if request.command == "POST" and "uploadId" in request.path:
        return "complete"
    return "delete" if request.command == "DELETE" and "uploadId" not in request.path else None


@pytest.mark.parametrize(("step", "turn"), [("keep", 3), ("delete", 3), ("complete", 5)])
def test_a_failed_replacement_leaves_the_old_set(weigh, prefix, relay, replace, step, turn):
    before, turns, indexed = prefix.contents(), itertools.count(), []

    def fail(request, forward):
        if step_of(request) in ["delete", "complete", "restore"]:
            listed = prefix.client.list_objects_v2(Bucket="models", Prefix=prefix.name)["Contents"]
            names = {found["Key"].removeprefix(prefix.name) for found in listed}
            if "model.safetensors.index.json" in names:
                indexed.append({name for name in names if not name.startswith(".")})
        return Answer(403) if step_of(request) == step and next(turns) == turn else None

    relay.meddle = fail
    assert b"remote.forbidden" in weigh(*replace, code=2).stderr
    assert prefix.contents() == before and not prefix.open_uploads()
    assert indexed and all(names == before.keys() for names in indexed)


def test_a_replacement_that_cannot_be_undone_says_where_all_is(
    weigh, model, prefix, relay, replace, tmp_path
):
    before, completed = prefix.contents(), []

    def fail(request, forward):
        if step_of(request) == "complete":
            completed.append(request.path)
        return Answer(403) if len(completed) > 1 and step_of(request) else None

    relay.meddle = fail
    message, after = weigh(*replace, code=2).stderr.decode(), prefix.contents()
    (new,) = (name for name in after if not name.startswith("."))
    assert f"{new} is new" in message and all(name in message for name in after)
    assert sorted(after[name] for name in after if name != new) == sorted(before.values())
    relay.meddle = lambda request, forward: None
    weigh(*replace)
    weigh("convert", model, f"{tmp_path}/out/", "--max-shard-size", "9MB")
    assert prefix.contents() == contents(tmp_path / "out")


def test_an_object_past_five_gibibytes_is_kept_in_parts(weigh, prefix, relay, replace):
    ranges, completions = [], []

    def inflate(request, forward):
        if "00001-of" not in request.path:
            return None
        if request.command == "HEAD" and forward(request).status == 200:
            return Answer(200, {"Content-Length": (5 << 30) + 7})
        if copied := request.headers["x-amz-copy-source-range"]:
            ranges.append(copied if forward(request).status != 403 else "badly signed")
            return Answer(200, body=b"<CopyPartResult><ETag>&quot;a&quot;</ETag></CopyPartResult>")
        if step_of(request) == "complete" and ".weigh-" in request.path:
            completions.append(request.body)
            return Answer(403)

    relay.meddle, before = inflate, prefix.contents()
    weigh(*replace, code=2)
    assert sorted(ranges) == ["bytes=0-5368709119", "bytes=5368709120-5368709126"]
    assert [body.count(b"<Part>") for body in completions] == [2]
    assert prefix.contents() == before and not prefix.open_uploads()


@pytest.mark.parametrize("namespace", [b"", b' xmlns="http://doc.s3.amazonaws.com/2006-03-01"'])
def test_any_xml_namespace_is_read(weigh, model, prefix, relay, namespace):
    rewritten = []

    def rename(request, forward):
        answer = forward(request)
        body = answer.body.replace(b' xmlns="http://s3.amazonaws.com/doc/2006-03-01/"', namespace)
        if body != answer.body:
            rewritten.append(request.command)
            answer.body, answer.headers["Content-Length"] = body, len(body)
        return answer

    relay.meddle = rename
    weigh("convert", model, f"{prefix.address}/")
    weigh("diff", model, f"{prefix.address}/")
    assert {"GET", "POST"} <= set(rewritten)


@pytest.mark.parametrize("step", ["start", "complete"])
def test_an_interrupt_ends_a_pause_that_the_store_asks_for(weigh, model, prefix, relay, step):
    reached = threading.Event()

    def postpone(request, forward):
        if request.command == "POST" and (step_of(request) or "start") == step:
            reached.set()
            return Answer(503, {"Retry-After": 500})

    relay.meddle = postpone
    command = [weigh.path, "convert", model, f"{prefix.address}/a.zt"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as run:
        try:
            assert reached.wait(60)
            run.send_signal(signal.SIGINT)
            assert b"interrupted" in run.communicate(timeout=50)[1]
        finally:
            run.kill()
    assert not prefix.open_uploads() and not prefix.contents()


def test_an_upload_outlasts_faults(weigh, model, prefix, relay, tmp_path):
    def garbled(request, forward):
        request.body = b"?" + request.body[1:]

    def unheard(request, forward):
        forward(request)
        return Answer(500)

    def late_error(request, forward):
        return Answer(200, body=b"<Error><Code>InternalError</Code></Error>")

    def nothing(request, forward):
        pass

    faults = {
        "PUT": [garbled, unheard, lambda *_: Answer(503)],
        "POST": [nothing, late_error, unheard],
    }
    turns = {method: iter(listed) for method, listed in faults.items()}
    relay.meddle = lambda r, forward: next(turns.get(r.command, iter([])), nothing)(r, forward)
    for place in [tmp_path / "out", prefix.address]:
        weigh("convert", model, f"{place}/a.safetensors")
    assert prefix.contents() == contents(tmp_path / "out")
    assert not any(list(left) for left in turns.values())


@pytest.mark.parametrize("ending", ["refusal", "interrupt"])
def test_a_failed_run_aborts_all_its_uploads(weigh, model, prefix, relay, ending):
    reached, open_then = threading.Event(), []

    def fail(request, forward):
        if request.command == "PUT" and "00002-of" in request.path:
            open_then.extend(prefix.open_uploads())
            reached.set()
            return Answer(403 if ending == "refusal" else 503)

    relay.meddle = fail
    command = [weigh.path, "convert", model, f"{prefix.address}/", "--max-shard-size", "9MB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as run:
        assert reached.wait(60)
        if ending == "interrupt":
            run.send_signal(signal.SIGINT)
        message = run.communicate(timeout=50)[1].decode()
    assert {"refusal": "remote.forbidden", "interrupt": "interrupted"}[ending] in message
    assert "X-Amz" not in message and KEY not in message
    assert len(open_then) > 2 and not prefix.open_uploads() and not prefix.contents()


def test_an_object_that_is_replaced_midway_is_an_error(weigh, model, prefix, relay, tmp_path):
    content, count = (model / "model.safetensors").read_bytes(), itertools.count()
    prefix.put("model.safetensors", content)

    def replace(request, forward):
        if next(count) == 2:
            prefix.put("model.safetensors", content[:-1] + b"?")

    relay.meddle = replace
    run = weigh("convert", f"{prefix.address}/", tmp_path / "out" / "a.zt", code=2)
    assert b"remote.changed" in run.stderr and not contents(tmp_path / "out")


def test_a_bucket_in_another_region_is_followed(weigh, model, prefix, relay):
    moved = Answer(301, {"x-amz-bucket-region": "eu-north-1"})
    relay.meddle = lambda request, forward: None if "eu-north-1" in request.path else moved
    weigh("convert", model, f"{prefix.address}/a.zt")
    assert sum("eu-north-1" not in path for path in relay.requests) == 1


@pytest.mark.parametrize(("name", "flags"), [("", []), ("a.gguf", ["--raw"]), ("a.zt", [])])
def test_workers_write_to_a_bucket(weigh, model, prefix, tmp_path, name, flags):
    flags = [*flags, "--max-shard-size", "6MB"]
    weigh("convert", model, f"{tmp_path}/out/{name}", *flags)
    command = ["convert", model, f"{prefix.address}/{name}", *flags]
    for worker in ["3/3", "1/3", "1/3"]:
        weigh(*command, "--worker", worker)
    assert all(key.startswith(".") for key in prefix.contents())
    assert b"shard.unfinished" in weigh(*command, "--finish", code=2).stderr
    other = weigh(*command, "--dtype", "f16", "--worker", "1/1", code=2)
    assert b"shard.other_plan" in other.stderr
    weigh(*command, "--worker", "2/3")
    if name == "a.zt":
        lost = prefix.open_uploads()[0]
        prefix.client.abort_multipart_upload(
            Bucket="models", Key=lost["Key"], UploadId=lost["UploadId"]
        )
        assert b"shard.damaged" in weigh(*command, "--finish", code=2).stderr
        assert b"kept 3 of 4 shards" in weigh(*command, "--resume").stderr
    else:
        weigh(*command, "--finish")
    assert prefix.contents() == contents(tmp_path / "out") and not prefix.open_uploads()


@pytest.fixture
def keyless(prefix, monkeypatch, tmp_path):
    """The address of a small model, with no keys in the environment."""
    save_file({"w": np.float32([1])}, tmp_path / "a.safetensors")
    prefix.put("a.safetensors", (tmp_path / "a.safetensors").read_bytes())
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return f"{prefix.address}/a.safetensors"


def test_keys_come_from_the_usual_places_and_are_never_shown(weigh, keyless, tmp_path):
    assert b"set AWS_ACCESS_KEY_ID" in weigh("ls", keyless, code=2).stderr
    (tmp_path / "home/.aws").mkdir(parents=True)
    saved = f"[work]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "home/.aws/credentials").write_text(saved)
    work = {"AWS_PROFILE": "work"}
    weigh("ls", keyless, env=work)
    assert b"remote.missing" in weigh("ls", keyless + "x", env=work, code=2).stderr
    assert b"no AWS profile" in weigh("ls", keyless, env={"AWS_PROFILE": "play"}, code=2).stderr
    wrong = work | {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET + "x"}
    message = weigh("ls", keyless, env=wrong, code=2).stderr.decode()
    assert "SignatureDoesNotMatch" in message and "made-up" not in message


def test_a_profile_is_read_as_the_aws_tools_read_it(weigh, keyless, store, monkeypatch, tmp_path):
    config, credentials = tmp_path / "config", tmp_path / "credentials"
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
    for setting in ["login_session", "credential_process"]:
        config.write_text(f"[default]\n{setting} = x\n")
        assert setting.encode() in weigh("ls", keyless, code=2).stderr
    config.write_text("")
    identity = {"AWS_WEB_IDENTITY_TOKEN_FILE": "token"}
    assert b"web identity" in weigh("ls", keyless, env=identity, code=2).stderr

    monkeypatch.delenv("AWS_ENDPOINT_URL")
    credentials.write_text(f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    with RangeServer(tmp_path) as other:
        config.write_text(
            f"[default]\ncredential_process = x\nendpoint_url = {other.url}\nservices = mine\n"
            f"[services mine]\ns3 =\n  endpoint_url = {store.meta.endpoint_url}\n"
        )
        weigh("ls", keyless)
        assert not other.requests


@pytest.mark.parametrize("lender", ["instance", "container"])
def test_lent_credentials_are_asked_for_only_on_request(weigh, keyless, tmp_path, lender):
    loan = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": ""}
    loan = json.dumps(loan | {"Expiration": "2999-01-01T00:00:00Z"}).encode()

    def lend(request, answer):
        if (request.command, request.path) == ("PUT", "/latest/api/token"):
            return Answer(200, body=b"pass")
        if "pass" not in [
            request.headers[h] for h in ["X-aws-ec2-metadata-token", "Authorization"]
        ]:
            return Answer(401)
        return Answer(200, body=loan if request.path.endswith("/role") else b"role")

    with RangeServer(tmp_path) as mock:
        mock.fault = lend
        environment = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": mock.url}
        environment["AWS_EC2_METADATA_DISABLED"] = "false"
        if lender == "container":
            environment["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{mock.url}/role"
            environment["AWS_CONTAINER_AUTHORIZATION_TOKEN"] = "pass"
        weigh("ls", keyless, env=environment, code=2)
        assert not mock.requests
        weigh("ls", keyless, env=environment | {"WEIGHBRIDGE_INSTANCE_CREDENTIALS": "1"})
        assert len(mock.requests) == {"instance": 3, "container": 1}[lender]


@pytest.mark.parametrize("name", ["a.zt", ""])
def test_a_release_from_workers_is_the_local_one(weigh, model, prefix, tmp_path, name):
    flags = ["--max-shard-size", "9MB", "--release"]
    weigh("convert", model, f"{tmp_path}/local/{name}", *flags)
    command = ["convert", model, f"{prefix.address}/{name}", *flags]
    for share in [["--worker", "1/2"], ["--worker", "2/2"], ["--finish"]]:
        weigh(*command, *share)
    assert prefix.contents() == contents(tmp_path / "local") and not prefix.open_uploads()
    again = weigh("convert", model, f"{prefix.address}/other.zt", *flags, code=2)
    assert b"--force" in again.stderr and prefix.contents() == contents(tmp_path / "local")
