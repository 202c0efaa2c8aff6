"""Tokenizer files that disagree: llama.cpp does what transformers does, or the run is refused."""

import base64
import json
import shutil

import pytest
import tiny_models as tiny
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tiny_models import TOKENS, edit_json, llama_ends, llama_tokens, read_gguf
from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import bytes_to_unicode

from bench.range_server import RangeServer

SETTINGS, DECODER = "tokenizer_config.json", "added_tokens_decoder"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return {
        family: tiny.build(family, tmp_path_factory.mktemp(family) / "model")
        for family in ["llama", "mixtral", "qwen3", "phi3", "bert"]
    }


@pytest.fixture
def copy(built, tmp_path):
    return lambda family, name="model": shutil.copytree(built[family], tmp_path / name)


def load(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def change(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def convert(weigh, folder, *flags, code=0):
    """The GGUF, and what was said."""
    output = folder.with_suffix(".gguf")
    done = weigh("convert", folder, output, "--force", "--no-sync", *flags, code=code)
    return output, done.stderr.decode()


def assert_alike(weigh, folder, text):
    output, said = convert(weigh, folder)
    assert llama_tokens(output, f"{text} {tiny.PROMPT}") == load(folder).encode(
        f"{text} {tiny.PROMPT}"
    )
    return output, said


def assert_lost(weigh, folder, name):
    assert f"--allow-loss {name}" in convert(weigh, folder, code=2)[1]
    return convert(weigh, folder, "--allow-loss", name)[0]


def resave(folder, edit=lambda tokenizer: None):
    """Saves as transformers 5 does, which leaves `tokenizer.model` behind."""
    edit(tokenizer := load(folder))
    tokenizer.save_pretrained(folder)
    return folder


def test_a_resaved_tokenizer_keeps_the_scores_of_its_pieces(weigh, copy):
    before = read_gguf(convert(weigh, copy("mixtral", "before"))[0])[0]
    folder = resave(copy("mixtral"), lambda own: own.add_tokens(["ion"], special_tokens=True))
    output, said = assert_alike(weigh, folder, "an ion<think> in motion")
    scores = [keys["tokenizer.ggml.scores"][1] for keys in (before, read_gguf(output)[0])]
    assert "not used" not in said and scores[0][-100:] == scores[1][-100:]


@pytest.mark.parametrize("edit", ["extended", "reordered", "trimmed"])
def test_tokenizer_json_wins_over_stale_pieces(weigh, copy, edit):
    folder = copy("mixtral")
    edit_json(folder / SETTINGS, [DECODER])

    def apply(definition):
        vocab, merges = definition["model"]["vocab"], definition["model"]["merges"]
        if edit == "extended":
            vocab |= {"zz": TOKENS, "zzzz": TOKENS + 1}
            merges += [["z", "z"], ["zz", "zz"]]
        elif edit == "reordered":
            merges.sort(key=lambda pair: -vocab["".join(pair)])
        else:
            del vocab[last := max(vocab, key=vocab.get)]
            merges[:] = [pair for pair in merges if last not in pair]

    change(resave(folder) / "tokenizer.json", apply)
    assert "tokenizer.model is not used" in assert_alike(weigh, folder, "zzzzzz")[1]


def test_a_token_that_no_merge_forms_is_a_loss(weigh, copy):
    folder = resave(copy("mixtral"))
    change(folder / "tokenizer.json", lambda own: own["model"]["vocab"].update(zz=TOKENS))
    assert llama_tokens(assert_lost(weigh, folder, "merges"), "azz")[-1] == TOKENS
    assert TOKENS not in load(folder).encode("azz")


def test_a_step_that_splits_pieces_is_a_loss(weigh, copy):
    folder = resave(copy("mixtral"))
    edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "Punctuation"})
    assert_lost(weigh, folder, "pre_tokenizer")


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_stale_lists_of_added_tokens(weigh, copy, family):
    """The generic class keeps the tokens of tokenizer.json, and Qwen's those of the settings."""
    folder = copy(family)
    edit_json(folder / SETTINGS, tokenizer_class="Qwen2Tokenizer" if family == "qwen3" else None)
    listed = {str(TOKENS): {"content": "<old>", "special": True}, "630": {"content": "<far>"}}
    edit_json(folder / SETTINGS, **{DECODER: listed}, pad_token="<new pad>")
    (folder / "added_tokens.json").write_text('{"<ignored>": 610}')
    _, said = assert_alike(weigh, folder, "<old><think><far><|tool|><ignored><new pad>")
    assert "<far> is 60" in said and ("are not added: " in said) == (family == "qwen3")


def test_the_settings_name_a_placeholder_among_the_pieces(weigh, copy):
    folder = copy("mixtral")
    proto = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    proto.pieces.add(piece="<unused0>", type=3)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    edit_json(folder / SETTINGS, **{DECODER: {str(TOKENS): {"content": "<to>", "special": True}}})
    assert TOKENS in llama_tokens(assert_alike(weigh, folder, "a<to>b")[0], "<to>")


def test_user_defined_pieces_stay_whole(weigh, copy):
    folder = copy("llama")
    (folder / "tokenizer.json").unlink()
    tiny.write_tokenizer("spm", folder)
    proto = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    proto.pieces.add(piece="[REF]", type=4)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    edit_json(folder / SETTINGS, [DECODER], tokenizer_class="LlamaTokenizer", legacy=True)
    assert_alike(weigh, folder, "a[REF]b")


def test_an_added_marker_in_wordpiece(weigh, copy):
    folder = resave(copy("bert"), lambda own: own.add_tokens(["<e1>", "weighbridge"]))
    output, _ = assert_alike(weigh, folder, "a <e1> weighbridge")
    weigh("convert", output, f"{folder.parent}/back/")
    assert load(folder.parent / "back").encode("a<e1>") == load(folder).encode("a<e1>")


@pytest.mark.parametrize("has_decoder", [False, True])
def test_special_tokens_map_counts_only_in_older_folders(weigh, copy, has_decoder):
    folder = copy("llama")
    edit_json(folder / SETTINGS, **{DECODER: {}} if has_decoder else {})
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|tool|>"}}')
    keys = read_gguf(convert(weigh, folder)[0])[0]
    assert keys["tokenizer.ggml.eos_token_id"][1] == load(folder).eos_token_id
    assert load(folder).eos_token == ("<|end|>" if has_decoder else "<|tool|>")


@pytest.mark.parametrize(("family", "stated"), [("qwen3", True), ("mixtral", None)])
def test_a_start_token_that_transformers_does_not_add(weigh, copy, family, stated):
    folder = copy(family)
    if stated:
        edit_json(folder / "tokenizer.json", post_processor=None)
    edit_json(folder / SETTINGS, [] if stated else ["add_bos_token"], add_bos_token=stated)
    assert 1 not in llama_tokens(assert_alike(weigh, folder, "a")[0], "a")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_end_tokens_there_and_back(weigh, copy, file):
    folder, ends = copy("llama"), [0, TOKENS, 2, TOKENS + 1]
    edit_json(folder / file, eos_token_id=ends)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    output = convert(weigh, folder)[0]
    assert llama_ends(output) == set(ends)
    weigh("convert", output, f"{folder.parent}/back/")
    back = transformers.GenerationConfig.from_pretrained(folder.parent / "back")
    assert sorted(back.eos_token_id) == sorted(ends)

    edit_json(folder / file, eos_token_id=[*ends, 1])
    assert llama_ends(assert_lost(weigh, folder, "eos_token_id")) == set(ends)


def test_a_stale_end_token_of_the_config_stops_nothing(weigh, copy):
    edit_json((folder := copy("llama")) / "config.json", eos_token_id=50)
    assert llama_ends(convert(weigh, folder)[0]) == {0, 2}


def test_ends_that_no_key_gives(weigh, copy):
    edit_json((folder := copy("llama")) / "generation_config.json", stop_strings=["<|end|>"])
    convert(weigh, folder)
    edit_json(folder / "generation_config.json", stop_strings="User:")
    assert_lost(weigh, folder, "stop_strings")

    folder = resave(
        copy("llama", "harmony"), lambda own: own.add_tokens(["<|return|>", "<|call|>"])
    )
    assert 2 not in llama_ends(assert_lost(weigh, folder, "eos_token_id"))


@pytest.mark.parametrize("flag", ["single_word", "lstrip", "rstrip"])
def test_a_word_that_llama_cpp_would_match_otherwise_is_a_loss(weigh, copy, flag):
    word = AddedToken("weighbridge", **{flag: True})
    assert_lost(weigh, resave(copy("llama"), lambda own: own.add_tokens([word])), flag)


@pytest.mark.parametrize("name", ["Phi-3-mini", "phi3-tuned", "mine"])
@pytest.mark.parametrize("strips", [False, True])
def test_stripping_does_not_depend_on_the_name(weigh, copy, name, strips):
    def strip(settings):
        for token in settings[DECODER].values():
            token["rstrip"] = strips and token["content"] in ("</s>", "<think>")

    change((folder := copy("phi3", name)) / SETTINGS, strip)
    output, _ = assert_alike(weigh, folder, text := "a<think>\n b</s>  c<|endoftext|>\nd")
    weigh("convert", output, f"{folder.parent}/back/")
    assert load(folder.parent / "back").encode(text) == llama_tokens(output, text)


def test_what_published_models_live_with_gets_a_note(weigh, copy):
    turn = AddedToken("<|turn|>", rstrip=True, special=True)
    said = convert(weigh, resave(copy("llama"), lambda own: own.add_tokens([turn])))[1]
    assert "does not strip the spaces after <|turn|>" in said
    assert "legacy" not in convert(weigh, folder := copy("mixtral", "pieces"))[1]
    edit_json(folder / SETTINGS, legacy=False)
    assert "`legacy` is off" in convert(weigh, folder)[1]


def test_a_space_before_byte_level_text_is_a_loss(weigh, copy):
    folder = copy("qwen3")
    edit_json(folder / SETTINGS, tokenizer_class="Qwen2Tokenizer", add_prefix_space=True)
    assert_lost(weigh, folder, "add_prefix_space")


def test_an_access_token_in_the_settings_is_not_published(weigh, copy):
    edit_json((folder := copy("llama")) / SETTINGS, use_auth_token=(secret := "hf_notARealOne"))
    output, said = convert(weigh, folder)
    assert secret.encode() not in output.read_bytes() and secret not in said


def test_a_post_processor_that_multiplies_its_tokens_is_not_expanded(weigh, copy):
    single = [{"SpecialToken": {"id": "x"}}] * 50_000 + [{"Sequence": {"id": "A"}}]
    processor = {"single": single, "special_tokens": {"x": {"ids": [1] * 50_000}}}
    path = (folder := copy("llama")) / "tokenizer.json"
    edit_json(path, post_processor={"type": "TemplateProcessing"} | processor)
    assert_lost(weigh, folder, "post_processor")


def test_tekken_alone(weigh, copy):
    folder, byte_of = copy("mixtral"), {char: byte for byte, char in bytes_to_unicode().items()}
    for path in folder.glob("tokenizer*"):
        path.unlink()
    vocab = json.loads(tiny.tokenizer_files("tekken")["tokenizer.json"])["model"]["vocab"]
    tokens = [base64.b64encode(bytes(map(byte_of.get, text))).decode() for text in list(vocab)[3:]]
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    tekken = {
        "config": {"pattern": tiny.PATTERNS["tekken"]}
        | {"default_vocab_size": 620, "default_num_special_tokens": 40},
        "vocab": [{"rank": rank, "token_bytes": text} for rank, text in enumerate(tokens)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(special)],
    }
    (path := folder / "tekken.json").write_text(json.dumps(tekken))
    text = "\n".join(["[INST]<SPECIAL_39></s>", *tiny.TEXTS, *tiny.CORPUS[:100]])
    expected = [1, *load(folder).encode(text, add_special_tokens=False)]
    assert llama_tokens(convert(weigh, folder)[0], text) == expected
    edit_json(path, ["special_tokens"])
    assert llama_tokens(convert(weigh, folder)[0], text) == expected
    edit_json(path, config=tekken["config"] | {"default_num_special_tokens": 2**40})
    assert "default_num_special_tokens" in convert(weigh, folder, code=2)[1]


def test_other_makers_names_for_the_pieces(weigh, copy):
    expected = convert(weigh, folder := copy("mixtral"))[0].read_bytes()
    (folder / "tokenizer.model").rename(folder / "tokenizer.model.v3")
    assert convert(weigh, folder)[0].read_bytes() == expected
    (folder / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    assert "tiktoken" in convert(weigh, folder, code=2)[1]


def test_pieces_take_no_pre_tokenizer(weigh, copy):
    folder, flag = copy("mixtral"), ["--pre-tokenizer", "gpt-2"]
    assert "no pre-tokenizer" in convert(weigh, folder, *flag, code=2)[1]
    back = weigh("convert", convert(weigh, folder)[0], f"{folder.parent}/back/", *flag, code=2)
    assert b"no pre-tokenizer" in back.stderr


def test_a_web_folder_keeps_its_named_templates(weigh, copy, tmp_path):
    names = ["additional_chat_templates/tool_use.jinja", "open_clip_config.json"]
    ((folder := copy("llama")) / "additional_chat_templates").mkdir()
    for name in names:
        (folder / name).write_text("{}")
    with RangeServer(folder) as server:
        weigh("convert", f"{server.url}/", f"{tmp_path}/copy/", env={"NO_PROXY": "127.0.0.1"})
    assert [(tmp_path / "copy" / name).read_text() for name in names] == ["{}"] * 2
