"""Which files of a folder travel with its weights, from a disk and from a web server."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from bench.range_server import Answer, Handler, RangeServer

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 14851\n"
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
    {"path": "3_Dense", "type": "sentence_transformers.models.Dense"},
    {"path": "4_Router", "type": "sentence_transformers.models.Router"},
    {"path": "extra", "type": "own_module.Extra"},
]
OWN: dict[str, str | bytes] = {
    "config.json": json.dumps(
        {"auto_map": {"AutoModel": "o/n--modeling_x.X"}, "script": "train.py"}
    ),
    "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["tokens_x.T", None]}}),
    "modeling_x.py": "import secrets\nfrom .layers import A\nfrom . import (\n  ops as o,\n)\n",
    "layers.py": "from .modeling_x import X\nfrom .kernels.fast import f\n",
    "kernels/fast.py": "",
    "ops.py": "",
    "own_module.py": "",
    "tokens_x.py": 'VOCAB_FILES_NAMES = {"vocab_file": "words_v2.txt"}\n',
    "words_v2.txt": "a\n",
    "vocab.txt": "a\n" * 40_000,
    "README.md": "# X\n",
    "LICENSE": "",
    "modules.json": json.dumps(MODULES),
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": save({"linear.weight": np.float32([[1, 2]])}),
    "3_Dense/pytorch_model.bin": "only copy",
    "4_Router/router_config.json": json.dumps({"types": {"query_0_Dense": "Dense"}}),
    "4_Router/query_0_Dense/model.safetensors": "nested",
    "extra/config.json": "{}",
}
UNRELATED = [
    "hf_token.txt",
    "kaggle.json",
    "wandb_config.json",
    "license_key.txt",
    "secrets.py",
    "train.py",
    "2_Dense/notes.txt",
    "2_Dense/pytorch_model.bin",
]


def files_in(folder: Path) -> dict[str, bytes]:
    files = (file for file in folder.rglob("*") if file.is_file())
    found = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
    assert found.pop("model.safetensors")
    return found


@pytest.fixture
def folder(tmp_path):
    weights = {"model.safetensors": save({"w": np.float32([1])})}
    for name, content in (weights | OWN | dict.fromkeys(UNRELATED, "made-up")).items():
        path = tmp_path / "m" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / "m"


@pytest.fixture
def server(folder, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with RangeServer(folder) as server:
        yield server


@pytest.mark.parametrize("archive", ["a.zt", "a.safetensors"])
def test_only_the_models_own_files_travel(weigh, folder, tmp_path, archive):
    notes = weigh("convert", folder, tmp_path / archive).stderr.decode()
    assert all(name in notes for name in UNRELATED)
    weigh("convert", tmp_path / archive, f"{tmp_path}/out/")
    assert files_in(tmp_path / "out") == {name: (folder / name).read_bytes() for name in OWN}


def test_other_files_travel_when_asked_for(weigh, folder, tmp_path):
    weigh("convert", folder, tmp_path / "a.zt", "--side-file", "k*.json", "--side-file", "train.py")
    weigh("convert", tmp_path / "a.zt", f"{tmp_path}/out/")
    assert files_in(tmp_path / "out").keys() == {*OWN, "kaggle.json", "train.py"}


def test_a_named_file_is_copied_alone_whatever_lies_beside_it(weigh, folder, tmp_path):
    (folder / "tokenizer.json").symlink_to("nowhere")
    weigh("convert", folder / "model.safetensors", tmp_path / "out.zt")
    weigh("convert", tmp_path / "out.zt", f"{tmp_path}/out/")
    assert not files_in(tmp_path / "out")


@pytest.mark.parametrize(
    ("link", "target", "is_followed"),
    [
        ("README.md", "home/.token", False),
        ("README.md", "m/hf_token.txt", False),
        ("README.md", "home/blobs/token", False),
        ("extra", "home/.docker", False),
        ("README.md", "home/README.md", True),
        ("README.md", f"home/blobs/{'a' * 40}", True),
    ],
)
def test_a_link_is_followed_only_to_its_own_name_or_a_blob(
    weigh, folder, tmp_path, link, target, is_followed
):
    name = "extra/config.json" if link == "extra" else link
    secret = tmp_path / target / "config.json" if link == "extra" else tmp_path / target
    secret.parent.mkdir(parents=True, exist_ok=True)
    secret.write_text("made-up")
    (folder / link).rename(tmp_path / "moved")
    (folder / link).symlink_to(tmp_path / target)
    command = ["convert", folder, f"{tmp_path}/out/"]
    if not is_followed:
        assert b"side_file.link" in weigh(*command, code=2).stderr
        assert not list(tmp_path.glob("out/*"))
        command += ["--side-file", name]
    weigh(*command)
    assert files_in(tmp_path / "out")[name] == b"made-up"


@pytest.mark.parametrize("destination", ["a.zt", "out/"])
def test_an_lfs_pointer_is_not_copied(weigh, folder, server, tmp_path, destination):
    (folder / "tokenizer.model").write_text(POINTER)
    for source in [folder, f"{server.url}/"]:
        run = weigh("convert", source, f"{tmp_path}/{destination}", code=2)
        assert b"tokenizer.model" in run.stderr and b"git lfs pull" in run.stderr


def test_a_config_too_large_for_memory_is_refused(weigh, folder, tmp_path):
    (folder / "config.json").write_text('{"z": [' + "{}," * 500_000 + "0]}")
    assert b"side_file.json_size" in weigh("convert", folder, tmp_path / "a.gguf", code=2).stderr


@pytest.mark.parametrize("absent", [403, 404])
def test_a_web_folder_gives_what_a_local_one_does(weigh, folder, server, tmp_path, absent):
    server.fault = lambda request, answer: Answer(absent) if answer.status == 404 else None
    notes = weigh("convert", f"{server.url}/", f"{tmp_path}/out/").stderr
    assert files_in(tmp_path / "out") == {name: (folder / name).read_bytes() for name in OWN}
    assert (b"count as absent" in notes) == (absent == 403)


def test_a_server_that_answers_any_address_has_no_side_files(weigh, server, tmp_path):
    page = Answer(200, body=b"<html>")
    server.fault = lambda request, answer: None if request.path == "/model.safetensors" else page
    weigh("convert", f"{server.url}/model.safetensors", tmp_path / "a.gguf")
    assert [tensor["name"] for tensor in weigh.json("ls", tmp_path / "a.gguf")["tensors"]] == ["w"]


@pytest.mark.parametrize("name", ["/vocab.txt", "/layers.py", "/2_Dense/model.safetensors"])
def test_a_side_file_that_is_denied_is_not_taken_for_absent(weigh, server, tmp_path, name):
    server.fault = lambda request, answer: Answer(403) if request.path == name else None
    run = weigh("convert", f"{server.url}/", f"{tmp_path}/out/", code=2)
    assert name.encode() in run.stderr and b"remote.forbidden" in run.stderr


def test_a_side_file_of_no_stated_length_is_refused(weigh, server, tmp_path):
    class Unmeasured(Handler):
        def do_GET(self):
            if self.path != "/vocab.txt":
                return super().do_GET()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\na\n")
            self.close_connection = True

    server.RequestHandlerClass = Unmeasured
    assert (
        b"may be cut short" in weigh("convert", f"{server.url}/", tmp_path / "a.zt", code=2).stderr
    )


@pytest.mark.parametrize("habit", ["no total", "range as whole"])
def test_a_range_without_the_files_length_cuts_nothing(weigh, folder, server, tmp_path, habit):
    def answer_so(request, answer):
        if answer.status == 206 and habit == "no total":
            answer.headers["Content-Range"] = answer.headers["Content-Range"].split("/")[0] + "/*"
        elif answer.status == 206:
            answer.status = 200
            del answer.headers["Content-Range"]

    server.fault = answer_so
    weigh("convert", f"{server.url}/", f"{tmp_path}/out/")
    assert files_in(tmp_path / "out") == {name: (folder / name).read_bytes() for name in OWN}
