"""The descriptive `general.*` keys against the reference converter's."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import tiny_models as tiny
from huggingface_hub import hf_hub_download

REPOSITORIES = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
]
DESCRIPTIVE = r"general\.(?!architecture|type|file_type|quantization_version)"
CARD = """---
model_name: A name of its own
model_creator: Its maker
description: >
  Two
  lines
license: [mit, apache-2.0]
license_link: LICENSE
url: https://example.org/paper
language:
\t- en
\t- no
tags: merge
pipeline_tag: text-generation
base_model:
- an-owner/base_model-7b-v0.1
- https://huggingface.co/an-owner/other-2.5
- ssh://example.org/third
- {name: Fourth, doi: a/b}
- Just some words
datasets: []
---
"""
SAMPLING = {"temperature": 1, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "min_p": None}
WORDS = """llama Qwen olmo2x wiki_text 3 2.5 v2 V0.1 iter3 q4_k_m bf16 7B 7b1 1_5b 8x7b A3B 135m
    4k 90K 128k 200k 1M mini XL chat Instruct lora 2x it L6 é""".split()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.build("llama", tmp_path_factory.mktemp("case") / "model")


def reference_description(folder, tensors, path):
    """The converter's own steps for these keys, without its pass over the weights."""
    gguf = tiny.reference_converter().base.gguf
    counter, writer = gguf.GGUFWriter(None, "any"), gguf.GGUFWriter(path, "any")
    for row in tensors:
        counter.add_tensor_info(row["name"], row["shape"], np.dtype("f4"), 0)
    counts = counter.get_total_parameter_count()
    metadata = gguf.Metadata.load(None, folder, None, counts[0])
    metadata.size_label = metadata.size_label or gguf.size_label(*counts)
    metadata.set_gguf_meta_model(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.fixture
def compare(weigh, tmp_path):
    def described(path):
        rows = weigh.json("meta", path)["keys"]
        return [row for row in rows if re.match(DESCRIPTIVE, row["key"])]

    def compare(source, folder=None):
        ours = tmp_path / "ours.gguf"
        tensors = weigh.json("convert", source, ours, "--no-sync")["tensors"]
        rows = described(ours)
        ours.unlink()
        theirs = reference_description(folder or source, tensors, tmp_path / "theirs.gguf")
        assert rows == described(theirs), source
        return {row["key"]: row["value"] for row in rows}

    return compare


@pytest.mark.parametrize("repository", REPOSITORIES)
def test_real_cards(compare, tmp_path, repository):
    hf_hub_download(repository, "README.md")
    snapshot = tiny.download(repository)
    # The reference would take the snapshot's commit for the name.
    named = tmp_path / repository.split("/")[1]
    named.symlink_to(snapshot)
    assert {"general.license", "general.languages"} <= compare(snapshot, named).keys()


def test_every_kind_of_field(compare, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "folder-chat-v3")
    (folder / "README.md").write_text(CARD)
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    tiny.edit_json(folder / "config.json", _name_or_path="the-owner/origin-8x7b")
    keys = compare(folder)
    assert (keys["general.base_model.count"], keys["general.sampling.top_k"]) == (5, 20)


def test_seeded_names(compare, llama, tmp_path):
    seeded, folder = random.Random(0), shutil.copytree(llama, tmp_path / "model")
    for _ in range(40):
        folder = folder.rename(tmp_path / "-".join(seeded.choices(WORDS, k=seeded.randint(1, 5))))
        compare(folder)


@pytest.mark.parametrize(
    ("name", "text", "note"),
    [
        ("README.md", "---\ntags: [open\n---\n", "the model card is not used"),
        pytest.param("README.md", f"---\ndatasets: {['a'] * 10_001}\n---\n", "too long", id="long"),
        ("generation_config.json", "{", "dropped generation_config"),
        ("generation_config.json", '{"top_k": 0.5}', "top_k is left out"),
    ],
)
def test_what_cannot_be_read_costs_a_note(weigh, llama, tmp_path, name, text, note):
    folder = shutil.copytree(llama, tmp_path / "model")
    weigh("convert", folder, plain := tmp_path / "plain.gguf")
    (folder / name).write_text(text)
    convert = ["convert", folder, noted := tmp_path / "noted.gguf"]
    if text == "{":
        weigh(*convert, code=2)
        convert += ["--allow-loss", "generation_config"]
    assert note in weigh(*convert).stderr.decode()
    assert noted.read_bytes() == plain.read_bytes()
