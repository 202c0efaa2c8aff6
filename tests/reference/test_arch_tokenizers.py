"""llama.cpp on our keys, and transformers on our rebuilt files, against the original tokenizers."""

import json
import shutil

import pytest
import sentencepiece
import tiny_models as tiny
import transformers
from tiny_models import build, edit_json, llama_tokens, read_gguf
from tokenizers import Tokenizer

TEXT = "\n".join(tiny.TEXTS + tiny.CORPUS[:400])
# Without added tokens: llama.cpp and transformers space the text after one differently.
PLAIN_TEXT = "\n".join(tiny.TEXTS[:-1] + tiny.CORPUS[:400])


def ids_by_definition(folder, text):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer.encode(text).ids


def with_tokenizer_of(source, family, folder, names):
    """A tiny model with a published tokenizer."""
    size = json.loads((source / "config.json").read_text())["vocab_size"]
    build(family, folder, vocab_size=size, hidden_size=32)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    for name in names:
        shutil.copyfile(source / name, folder / name)
    return folder


def converted(weigh, folder, *flags):
    weigh("convert", folder, output := folder.with_suffix(".gguf"), "--force", *flags)
    return output


def rebuilt(weigh, path):
    weigh("convert", path, f"{path.parent}/back/")
    return transformers.AutoTokenizer.from_pretrained(path.parent / "back")


@pytest.mark.parametrize("style", tiny.SPLITTERS)
def test_a_new_vocabulary_with_a_known_splitter(weigh, tmp_path, style):
    folder = build("llama", tmp_path / "model", tokenizer=style)
    output, expected = converted(weigh, folder), ids_by_definition(folder, TEXT)
    assert read_gguf(output)[0]["tokenizer.ggml.pre"] == ("STRING", style)
    assert llama_tokens(output, TEXT) == expected
    assert rebuilt(weigh, output).encode(TEXT) == expected


@pytest.mark.parametrize("family", ["granite", "glm4moe", "gemma4"])
def test_a_tokenizer_that_its_family_names(weigh, tmp_path, family):
    folder, text = build(family, tmp_path / "model"), f"{TEXT}<|channel>a<|user|>"
    output, expected = converted(weigh, folder), ids_by_definition(folder, text)
    assert llama_tokens(output, text) == expected
    assert rebuilt(weigh, output).encode(text) == expected


@pytest.mark.parametrize(
    ("repository", "family"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama"),
        ("openai-community/gpt2", "gpt2"),
        ("sentence-transformers/all-MiniLM-L6-v2", "bert"),
    ],
)
def test_published_tokenizer(weigh, tmp_path, repository, family):
    source = tiny.download(repository)
    names = ["tokenizer.json", "tokenizer_config.json"]
    output = converted(weigh, with_tokenizer_of(source, family, tmp_path / "model", names))
    expected = ids_by_definition(source, TEXT)
    assert llama_tokens(output, TEXT) == expected
    assert rebuilt(weigh, output).encode(TEXT) == expected

    older = ["vocab.txt"] if family == "bert" else ["vocab.json", "merges.txt"]
    folder = with_tokenizer_of(source, family, tmp_path / "older", [*older, names[1]])
    assert llama_tokens(converted(weigh, folder), TEXT) == expected


def test_smollm2_saved_without_its_digits_step(weigh, smollm2, tmp_path):
    folder = with_tokenizer_of(smollm2, "llama", tmp_path / "model", [])
    transformers.AutoTokenizer.from_pretrained(smollm2).save_pretrained(folder)
    assert "Digits" not in (folder / "tokenizer.json").read_text()[:20000]
    assert llama_tokens(converted(weigh, folder), TEXT) == ids_by_definition(smollm2, TEXT)


def test_a_llama_of_49152_tokens_keeps_its_start_token(weigh, tmp_path):
    folder = build("llama", tmp_path / "model", vocab_size=49152, hidden_size=32)
    assert llama_tokens(converted(weigh, folder), "a") == ids_by_definition(folder, "a")


@pytest.mark.parametrize("is_resaved", [False, True])
def test_sentencepiece_keeps_its_merge_order(weigh, tmp_path, is_resaved):
    folder = build("llama", tmp_path / "model", tokenizer="spm")
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    original = transformers.AutoTokenizer.from_pretrained(folder)
    if is_resaved:
        original.save_pretrained(folder)
        (folder / "tokenizer.model").unlink(missing_ok=True)
    output = converted(weigh, folder)
    assert llama_tokens(output, PLAIN_TEXT) == pieces.encode(PLAIN_TEXT, add_bos=True)
    assert rebuilt(weigh, output).encode(TEXT) == original.encode(TEXT)


def test_an_unknown_splitter_needs_its_name(weigh, tmp_path):
    folder = build("llama", tmp_path / "model")
    spaced = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
    edit_json(folder / "tokenizer.json", pre_tokenizer=spaced)
    assert b"--pre-tokenizer" in weigh("convert", folder, tmp_path / "no.gguf", code=2).stderr
    output = converted(weigh, folder, "--pre-tokenizer", "falcon")
    assert read_gguf(output)[0]["tokenizer.ggml.pre"] == ("STRING", "falcon")


def test_a_folder_named_after_phi3_still_loads(weigh, tmp_path):
    folder = build("llama", tmp_path / "Like-Phi-3-and-phi3")
    assert llama_tokens(converted(weigh, folder), TEXT) == ids_by_definition(folder, TEXT)


def test_named_chat_templates(weigh, tmp_path):
    folder = build("llama", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("usual")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    output = converted(weigh, folder)
    theirs = tiny.reference_convert(folder, tmp_path / "ref.gguf", "bf16", "llama-bpe")
    ours, theirs = (
        {key: value for key, value in read_gguf(path)[0].items() if "chat" in key}
        for path in (output, theirs)
    )
    assert ours == theirs and len(ours) == 3
    assert rebuilt(weigh, output).chat_template == {"default": "usual", "tool_use": "tools"}
