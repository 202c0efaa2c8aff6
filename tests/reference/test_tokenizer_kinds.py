"""Unigram vocabularies and normalizers: llama.cpp gives the original ids, or the run is refused."""

import base64
import io
import json
import pydoc_data.topics
import shutil
import subprocess

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer

CORPUS = "\n".join(pydoc_data.topics.topics.values()).splitlines()[:3000]
TEXT = "\n".join(["Ｗide ﬁne  text, ½ of  it   unknown: 猫猫 x", *CORPUS[:200], "End"])


def llama_tokens(path, text):
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return json.loads(done.stdout)


@pytest.fixture
def folder(fixtures, tmp_path):
    """A model without a tokenizer."""
    (folder := tmp_path / "model").mkdir()
    for path in (fixtures / "tiny/tiny-mistral").glob("[cm]*"):
        shutil.copyfile(path, folder / path.name)
    return folder


def train(folder, **settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS[:1000]),
        model_writer=(model := io.BytesIO()),
        vocab_size=500,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    "settings", [{}, {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}]
)
def test_unigram_there_and_back_and_there_again(weigh, folder, tmp_path, settings):
    expected = train(folder, **settings).encode(TEXT, add_bos=True)
    weigh("convert", folder, first := tmp_path / "first.gguf")
    assert llama_tokens(first, TEXT) == expected
    weigh("convert", first, f"{tmp_path}/back/")
    assert Tokenizer.from_file(f"{tmp_path}/back/tokenizer.json").encode(TEXT).ids == expected
    weigh("convert", tmp_path / "back", second := tmp_path / "second.gguf")
    assert llama_tokens(second, TEXT) == expected


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        ({"byte_fallback": True}, "byte_fallback"),
        ({"add_dummy_prefix": False}, "normalizer"),
        ({"treat_whitespace_as_suffix": True}, "normalizer"),
        ({"model_type": "bpe", "byte_fallback": True}, "normalizer"),
        ({"model_type": "bpe", "normalization_rule_name": "identity"}, "byte_fallback"),
    ],
)
def test_what_llama_cpp_would_split_otherwise_is_a_loss(weigh, folder, tmp_path, settings, loss):
    train(folder, **settings)
    refused = weigh("convert", folder, output := tmp_path / "a.gguf", code=2)
    assert f"--allow-loss {loss}".encode() in refused.stderr and not output.exists()
    weigh("convert", folder, output, "--allow-loss", loss)


def test_a_normalizer_in_tokenizer_json_counts_too(weigh, folder, tmp_path):
    pieces = ModelProto.FromString(train(folder).serialized_model_proto())
    charsmap = base64.b64encode(pieces.normalizer_spec.precompiled_charsmap).decode()
    (folder / "tokenizer.model").unlink()
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []}
    for step in [{"type": "NFKC"}, {"type": "Precompiled", "precompiled_charsmap": charsmap}]:
        (folder / "tokenizer.json").write_text(json.dumps({"model": model, "normalizer": step}))
        assert b"normalizer" in weigh("convert", folder, tmp_path / "a.gguf", code=2).stderr


def test_a_cased_wordpiece_vocabulary_is_a_loss(weigh, folder, tmp_path):
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ncat\nCat\n")
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert (
        b"do_lower_case" in weigh("convert", folder, output := tmp_path / "a.gguf", code=2).stderr
    )
    weigh("convert", folder, output, "--allow-loss", "do_lower_case")
    # Once llama.cpp gives 5 here, this is a loss no more.
    assert llama_tokens(output, "Cat")[1:-1] == [4]


def test_a_pre_tokenizer_is_one_that_llama_cpp_knows(weigh, folder, tmp_path):
    (folder / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (folder / "merges.txt").write_text("a b\n")
    convert = ["convert", folder, output := tmp_path / "a.gguf", "--pre-tokenizer"]
    assert b"gpt-3" in weigh(*convert, "gpt-3", code=2).stderr
    weigh(*convert, "GPT-2")
    assert llama_tokens(output, "aba") == [2, 0]


def test_suppressed_tokens_come_back(weigh, fixtures, tmp_path):
    weigh("convert", fixtures / "tiny/tiny-mistral", path := tmp_path / "a.gguf")
    weigh("meta", path, "--set", "tokenizer.ggml.suppress_tokens=[5,7]", "--in-place")
    weigh("convert", path, f"{tmp_path}/back/")
    settings = json.loads((tmp_path / "back/generation_config.json").read_text())
    assert (settings["suppress_tokens"], settings["eos_token_id"]) == ([5, 7], 2)
