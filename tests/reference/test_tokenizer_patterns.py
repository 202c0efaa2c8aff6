"""Each pre-tokenizer and older vocabulary file: the current llama.cpp gives the original ids."""

import base64
import json
import re

import numpy as np
import pytest
import tiny_models as tiny
import transformers
from conftest import required_path
from conversions import probe
from gguf_file import read
from tiny_models import build, edit_json
from tiny_tokenizers import splitting_steps
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

TEXT = "\n".join(
    [
        *tiny.TEXTS[:-1],
        "x=f(a1, b22);\n\n  // 1234567 or 12345678, it's HTTPServer/path/\n\tdon't",
        "中文、かな and 한국어。 1, 22, 333, 4444 <sentinel:1> IMGIMGABZ a     b",
        *tiny.CORPUS[:20],
    ]
)
NAMES = """gpt-2 smollm qwen2 qwen35 dbrx llama-bpe tekken tekken-num3 gpt-4o minimax-m2 tiny_aya
    kimi-k2 deepseek-llm deepseek-coder deepseek-v3 flint spark2_5 youtu afmoe falcon bloom viking
    chameleon jais-2 seed-coder exaone-moe laguna ufakzeka minicpm5 k2-horizon superbpe zonos3"""
# What llama.cpp splits otherwise than the published tokenizer: changes of case within a word, runs
# of digits, a space before one, and bytes whose characters count as digits.
DEVIATIONS = dict.fromkeys(["tiny_aya", "kimi-k2", "flint", "youtu"], r"(?<=[a-z])[A-Z]")
DEVIATIONS |= {"deepseek-llm": r"(?<=\d)\d", "falcon": r"[^\0-~]| [^!-~]*(?=\d)"}


def llama_tokens(path, text=TEXT):
    return probe("llama-probe", path, "tokens", given=text.encode(), dtype=np.int32).tolist()


def converted(weigh, folder, *flags):
    weigh("convert", folder, output := folder.with_suffix(".gguf"), "--force", *flags)
    return output


def trained(steps):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The files of a model without a tokenizer."""
    folder = tmp_path_factory.mktemp("bare")
    build("llama", folder, vocab_size=1400, hidden_size=32, num_hidden_layers=1)
    return {name: (folder / name).read_bytes() for name in ("config.json", "model.safetensors")}


@pytest.fixture
def folder(bare, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name, content in bare.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def unsplit():
    """Its merges cross every boundary, so that a cut in the wrong place changes the ids."""
    tokenizer = trained([pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    return tokenizer.to_str()


@pytest.mark.parametrize("name", NAMES.split())
def test_a_rebuilt_pre_tokenizer_is_recognised_and_splits_as_llama_cpp(
    weigh, folder, unsplit, tmp_path, name
):
    (folder / "tokenizer.json").write_text(unsplit)
    weigh("convert", converted(weigh, folder, "--pre-tokenizer", name), f"{tmp_path}/back/")
    output = converted(weigh, tmp_path / "back")
    assert read(output)[0]["tokenizer.ggml.pre"][1] == name
    rebuilt = Tokenizer.from_file(f"{tmp_path}/back/tokenizer.json")
    text = re.sub(DEVIATIONS[name], "", TEXT) if name in DEVIATIONS else TEXT
    assert list(map(rebuilt.id_to_token, llama_tokens(output, text))) == rebuilt.encode(text).tokens


def test_every_byte_level_name_has_a_way_back(weigh, folder, unsplit, tmp_path):
    source = (required_path("LLAMA_CPP_SOURCE") / "src/llama-vocab.cpp").read_text()
    names = set(re.findall(r'tokenizer_pre == "(.*?)"', source))
    over_characters = (
        "gemma4 granite-embed-multi-311m mmbert sarvam-moe domyn-small soprano whitespace"
    )
    # No tokenizer has the first, and the second also edits the text.
    names -= {"default", "nemotron-3.5-embed", *over_characters.split()}
    assert len(names) > 80
    (folder / "tokenizer.json").write_text(unsplit)
    output = converted(weigh, folder, "--pre-tokenizer", "gpt-2")
    for name in names:
        weigh("convert", output, f"{tmp_path}/back/", "--pre-tokenizer", name, "--dry-run")


@pytest.mark.parametrize(
    ("kind", "name"),
    [("BAILINGMOE", "qwen2"), ("SEED_CODER", "seed-coder"), ("JAIS2", "jais-2")]
    + [("EXAONE_MOE", "exaone-moe"), ("GROK_2", "qwen2")],
)
def test_the_published_spellings_that_llama_cpp_quotes(weigh, folder, unsplit, kind, name):
    source = (required_path("LLAMA_CPP_SOURCE") / "src/llama-vocab.cpp").read_text()
    block = source.split(f"case LLAMA_VOCAB_PRE_TYPE_{kind}:")[1]
    pattern = json.loads(re.search(r'// ?(".*")', block)[1])
    tokenizer = Tokenizer.from_str(unsplit)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, splitting_steps("qwen2")[-1]])
    tokenizer.save(str(folder / "tokenizer.json"))
    output = converted(weigh, folder)
    assert read(output)[0]["tokenizer.ggml.pre"][1] == name
    assert llama_tokens(output) == tokenizer.encode(TEXT).ids


@pytest.mark.parametrize(
    ("file", "settings", "name", "offset"),
    [
        ("tiktoken.model", {"tokenizer_class": "TikTokenTokenizer"}, "kimi-k2", 9),
        ("tokenizer.model", {}, "llama-bpe", 9),
        ("qwen.tiktoken", None, "qwen2", 2),
        ("hy.tiktoken", None, "qwen2", 3),
    ],
)
def test_tiktoken(weigh, folder, tmp_path, file, settings, name, offset):
    tokenizer = trained(splitting_steps("qwen2"))
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    tokens = map(tokenizer.id_to_token, range(size := tokenizer.get_vocab_size()))
    encoded = [base64.b64encode(bytes(map(byte_of.get, token))).decode() for token in tokens]
    (folder / file).write_text("".join(f"{text} {rank}\n" for rank, text in enumerate(encoded)))
    end = "<|eos|>" if file == "hy.tiktoken" else "<|im_end|>"
    if settings is not None:
        assert b"tiktoken" in weigh("convert", folder, tmp_path / "no.gguf", code=2).stderr
        added = {"added_tokens_decoder": {size + offset: {"content": end, "special": True}}}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | added))
    output = converted(weigh, folder)
    assert read(output)[0]["tokenizer.ggml.pre"][1] == name
    # All of these patterns split it alike.
    text = tiny.PROMPT.replace("12345", "1")
    assert llama_tokens(output, text + end) == [*tokenizer.encode(text).ids, size + offset]


@pytest.mark.parametrize("style", ["t5", "xlm-roberta", "camembert"])
def test_an_encoders_pieces_get_the_ids_of_its_class(weigh, folder, style):
    tiny.write_tokenizer(style, folder)
    if style == "t5":
        edit_json(folder / "tokenizer_config.json", extra_ids=5)
    text = f"{tiny.PROMPT} 猫 {'<extra_id_1>' if style == 't5' else '<mask>'}"
    name = json.loads((folder / "tokenizer_config.json").read_text())["tokenizer_class"]
    expected = getattr(transformers, name).from_pretrained(folder).encode(text)
    assert llama_tokens(converted(weigh, folder), text) == expected


def test_mmberts_pieces_are_merged_word_by_word(weigh, tmp_path):
    config = transformers.ModernBertConfig(**tiny.SIZES, cls_token_id=2, sep_token_id=1)
    transformers.ModernBertModel(config).save_pretrained(folder := tmp_path / "model")
    tiny.write_tokenizer("gemma4", folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    text = " ".join([tiny.PROMPT, "猫", *tiny.CORPUS[:50]])
    assert llama_tokens(converted(weigh, folder), text) == tokenizer.encode(text).ids


def test_rwkvs_world_takes_the_longest_token(weigh, folder, tmp_path):
    tokens = [chr(byte) if byte < 128 else bytes([byte]) for byte in range(256)]
    tokens += ["\n\n", "it's", "a \"b' \\", "é\u200b", "\xa0", b"\xe7\x8c", "it", "\U000e0001"]
    values = [token.encode() if isinstance(token, str) else token for token in tokens]
    lines = [f"{at + 1} {token!r} {len(values[at])}\n" for at, token in enumerate(tokens)]
    (path := folder / "rwkv_vocab_v20230424.txt").write_text("".join(lines))
    pieces = [*values[256:261], b"\xe7\x8c", b"\xab", b"it", b"!", values[-1]]
    output = converted(weigh, folder)
    assert llama_tokens(output, b"".join(pieces).decode()) == [values.index(p) + 1 for p in pieces]
    assert read(output)[0]["tokenizer.ggml.eot_token_id"][1] == 257
    path.write_text("1 'a' 2\n")
    refused = weigh("convert", folder, tmp_path / "no.gguf", code=2)
    assert b"entry 1" in refused.stderr


@pytest.mark.parametrize("style", ["roberta-bpe", "wordpiece"])
def test_a_pair_is_framed_alike_after_the_way_back(weigh, tmp_path, style):
    folder = build("bert", tmp_path / "model", tokenizer=style)
    weigh("convert", converted(weigh, folder), f"{tmp_path}/back/")
    files = [place / "tokenizer.json" for place in (folder, tmp_path / "back")]
    original, rebuilt = (Tokenizer.from_file(str(file)).encode("a name", "is") for file in files)
    assert (rebuilt.ids, rebuilt.type_ids) == (original.ids, original.type_ids)
