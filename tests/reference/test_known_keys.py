"""Edited and descriptive keys: llama.cpp loads them, and they say nothing private."""

import json
import resource
import shutil
import struct

import gguf
import pytest
from test_tokenizer_kinds import llama_tokens


def keys(weigh, path):
    return {row["key"]: (row["type"], row["value"]) for row in weigh.json("meta", path)["keys"]}


@pytest.fixture
def model(weigh, fixtures, tmp_path):
    weigh("convert", fixtures / "tiny/tiny-mistral", path := tmp_path / "model.gguf")
    return path


def test_a_known_key_gets_the_type_that_llama_cpp_reads(weigh, model):
    edits = {
        "tokenizer.ggml.eot_token_id=2": ("u32", 2),
        "tokenizer.ggml.eom_token_id:i64=2": ("u32", 2),
        "tokenizer.ggml.add_sep_token=false": ("bool", False),
        "tokenizer.ggml.suppress_tokens=[3,4]": ("[i32]", [3, 4]),
        "llama.rope.scaling.factor:u8=2": ("f32", 2.0),
        "other.block_count=2": ("string", "2"),
    }
    weigh("meta", model, *(f"--set={edit}" for edit in edits), "--in-place")
    found = keys(weigh, model)
    assert [found[edit.split("=")[0].split(":")[0]] for edit in edits] == list(edits.values())
    assert llama_tokens(model, "") == [1]


@pytest.mark.parametrize(
    "edit",
    [
        "tokenizer.ggml.eot_token_id=two",
        "tokenizer.ggml.eot_token_id:i32=-1",
        "llama.expert_count:f32=1.5",
        "tokenizer.ggml.model=lama",
        "llama.rope.scaling.type=dynamic",
    ],
)
def test_an_edit_that_llama_cpp_would_refuse_is_refused(weigh, model, edit):
    before = model.read_bytes()
    weigh("meta", model, "--set", edit, "--in-place", code=2)
    assert model.read_bytes() == before


def test_an_override_gets_its_type_too(weigh, model, tmp_path):
    convert = ["convert", model, out := tmp_path / "out.gguf", "--quant", "q8_0", "--override-kv"]
    weigh(*convert, "llama.block_count=str:two", code=2)
    weigh(*convert, "llama.context_length=int:64", "--override-kv", "llama.rope.freq_base=int:500")
    found = keys(weigh, out)
    assert found["llama.context_length"] == ("u32", 64)
    assert found["llama.rope.freq_base"] == ("f32", 500.0)


def test_a_source_keeps_its_own_faults_until_they_are_set(weigh, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "llama")
    writer.add_string("llama.block_count", "2")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("later")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    weigh("meta", path, "--set", "general.name=x", "--in-place")
    assert keys(weigh, path)["llama.block_count"] == ("string", "2")
    weigh("meta", path, "--set", "llama.block_count=2", "--in-place")
    assert keys(weigh, path)["llama.block_count"] == ("u32", 2)

    pre = "tokenizer.ggml.pre"
    assert b"latest" in weigh("meta", path, "--set", f"{pre}=latest", "--in-place", code=2).stderr
    weigh("meta", path, "--set", f"{pre}=latest", "--in-place", "--allow-loss", pre)
    assert keys(weigh, path)[pre] == ("string", "latest")
    weigh("meta", path, "--set", f"{pre}=GPT-2", "--in-place")
    assert keys(weigh, path)[pre] == ("string", "gpt-2")


def test_an_edited_shard_comes_with_its_set(weigh, model, tmp_path):
    weigh("convert", model, tmp_path / "a.gguf", "--max-shard-size", "300KB")
    shards = sorted(tmp_path.glob("a-*.gguf"))
    (new := tmp_path / "new").mkdir()
    weigh("meta", shards[0], "--set", "general.name=x", "-o", new / shards[0].name)
    assert sorted(path.name for path in new.iterdir()) == [shard.name for shard in shards]
    assert keys(weigh, new / shards[0].name)["general.name"] == ("string", "x")
    assert llama_tokens(new / shards[0].name, "a cat") == llama_tokens(model, "a cat")


def test_the_file_of_a_key_is_bounded_and_is_not_replaced(weigh, model, tmp_path):
    (text := tmp_path / "text.gguf").write_text("a template")
    weigh("meta", model, "--set-file", f"k={text}", "-o", text, "--force", code=2)
    assert text.read_text() == "a template"
    with text.open("ab") as file:
        file.truncate((256 << 20) + 1)
    assert b"limit" in weigh("meta", model, "--set-file", f"k={text}", "--in-place", code=2).stderr


def test_a_long_array_is_printed_without_a_tree(weigh, tmp_path):
    count = 2_000_000
    header = struct.pack("<4sIQQQ1sIIQ", b"GGUF", 3, 0, 1, 1, b"k", 9, 0, count)
    (path := tmp_path / "a.gguf").write_bytes(header + bytes([7]) * count)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (64 << 20, 64 << 20))

    assert weigh.json("meta", path, preexec_fn=cap)["keys"][0]["value"] == [7] * count


def test_descriptive_keys_name_no_home_folder_login_or_query(weigh, fixtures, tmp_path):
    folder = shutil.copytree(fixtures / "tiny/tiny-mistral", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | {"_name_or_path": r"D:\bob\tuned"}))
    (folder / "README.md").write_text(
        "---\n"
        "base_model: [/home/bob/my base, {name: a, url: 'ssh://bob@example.org/a'}]\n"
        "datasets: https://bob:secret@example.org/d?signature=bob\n"
        "description: Made from (/home/bob/base) with /think and/or lr=1e-4\n"
        "license_link: docs/legal/LICENSE\n"
        "tags: [~bob/data.json, 3.5, no]\n"
        "version: 1.10\n"
        "---\n"
    )
    weigh("convert", folder, path := tmp_path / "a.gguf")
    found = {key.removeprefix("general."): row[1] for key, row in keys(weigh, path).items()}
    expected = {
        "name": "Tuned",
        "base_model.0.name": "My Base",
        "base_model.1.url": "ssh://example.org/a",
        "dataset.0.repo_url": "https://example.org/d",
        "description": "Made from (base) with /think and/or lr=1e-4",
        "license.link": "docs/legal/LICENSE",
        "tags": ["data.json", "3.5", "no"],
        "version": "1.10",
    }
    assert {key: found[key] for key in expected} == expected
