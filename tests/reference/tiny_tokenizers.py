"""Small tokenizers in the styles of the published ones, the same on every machine."""

import functools
import io
import json
import re
import string
from collections import Counter
from pydoc_data.topics import topics

import sentencepiece
import transformers
from conftest import required_path
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

CORPUS = [line for name in sorted(topics)[:40] for line in topics[name].splitlines() if line]
TOKENS = 600

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def plain_pattern(digits):
    return rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def cased_pattern(tail, digits):
    words = f"{LEAD}{UPPER}*{LOWER}+{tail}|{LEAD}{UPPER}+{LOWER}*{tail}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


def patterns_of_llama_cpp(kind):
    """The patterns that llama.cpp splits with, from its source."""
    source = (required_path("LLAMA_CPP_SOURCE") / "src/llama-vocab.cpp").read_text()
    block = source.split(f"case LLAMA_VOCAB_PRE_TYPE_{kind}:")[1].split("};")[0]
    return [json.loads(text) for text in re.findall(r'^ *(".*"),$', block, re.MULTILINE)]


PATTERNS = {
    "gpt-2": None,
    "qwen2": plain_pattern(r"\p{N}"),
    "dbrx": plain_pattern(r"\p{N}{1,3}"),
    "llama-bpe": plain_pattern(r"\p{N}{1,3}"),
    "tekken": cased_pattern("", r"\p{N}"),
    "gpt-4o": cased_pattern(f"{CONTRACTIONS}?", r"\p{N}{1,3}"),
    "qwen35": plain_pattern(r"\p{N}")
    .replace(r"\p{L}+", r"[\p{L}\p{M}]+")
    .replace(r"\s\p{L}", r"\s\p{L}\p{M}"),
}
# The styles that a structure alone identifies, and those that a family names.
SPLITTERS = [*PATTERNS, "deepseek-llm", "deepseek-v3"]
BYTE_LEVEL = [*SPLITTERS, "glm4", "refact"]


def splitting_steps(style):
    digits = [splitters.Digits(individual_digits=True)] * (style in ("refact", "deepseek-llm"))
    if style == "deepseek-llm":
        patterns = patterns_of_llama_cpp("DEEPSEEK_LLM")[:-1]
    elif style == "deepseek-v3":
        patterns = patterns_of_llama_cpp("DEEPSEEK3_LLM")
    else:
        patterns = [PATTERNS.get("llama-bpe" if style == "glm4" else style)]
    steps = [splitters.Split(Regex(pattern), "isolated") for pattern in patterns if pattern]
    return [*steps, *digits, splitters.ByteLevel(add_prefix_space=False, use_regex=not steps)]


def byte_level_files(style):
    ignore_merges = style in ("llama-bpe", "tekken", "gpt-4o", "glm4")
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = splitters.Sequence(splitting_steps(style))
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=["<|endoftext|>", "<|start|>", "<|end|>"],
        initial_alphabet=splitters.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS + ["12345 678 2024"] * 300, trainer)
    tokenizer.add_tokens(["<think>", "<|tool|>"])
    if style == "glm4":
        tokenizer.add_special_tokens(["[gMASK]", "<|user|>", "<|observation|>"])
    frame = [processors.ByteLevel(trim_offsets=False)]
    if style in ("llama-bpe", "tekken"):
        frame.append(
            processors.TemplateProcessing(
                "<|start|> $A", "<|start|> $A <|start|> $B", [("<|start|>", 1)]
            )
        )
    tokenizer.post_processor = processors.Sequence(frame)
    if style == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|start|>",
        "eos_token": {"__type": "AddedToken", "content": "<|end|>"},
        "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
    }
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}


def sentencepiece_files(style):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=TOKENS,
        byte_fallback=True,
        add_dummy_prefix=style != "gemma",
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    added = {0: "<unk>", 1: "<s>", 2: "</s>", TOKENS: "<|endoftext|>", TOKENS + 1: "<think>"}
    settings = {
        "tokenizer_class": "GemmaTokenizer" if style == "gemma" else "TokenizersBackend",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_bos_token": True,
        "add_eos_token": False,
        "added_tokens_decoder": {
            str(id): {"content": text, "special": text != "<think>", "normalized": False}
            for id, text in added.items()
        },
    }
    return {"tokenizer.model": model.getvalue(), "tokenizer_config.json": json.dumps(settings)}


def gemma4_files():
    """BPE over whole lines, with byte fallback."""
    roles = {"pad": "<pad>", "eos": "<eos>", "bos": "<bos>", "unk": "<unk>", "mask": "<mask>"}
    others = ["<|turn>", "<|channel>", '<|"|>']
    special, single_bytes = [*roles.values(), *others], [f"<0x{n:02X}>" for n in range(256)]
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = splitters.Split(" ", "merged_with_previous")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS, special_tokens=special + single_bytes, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 2)])
    definition = json.loads(tokenizer.to_str())
    del definition["added_tokens"][len(special) :]
    settings = {f"{role}_token": token for role, token in roles.items()}
    settings |= {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": others}
    return {"tokenizer.json": json.dumps(definition), "tokenizer_config.json": json.dumps(settings)}


def wordpiece_files():
    """Characters and the commonest words and endings. The trainer's result varies by run."""
    roles = ["pad", "unk", "cls", "sep", "mask"]
    settings = {f"{role}_token": f"[{role.upper()}]" for role in roles}
    words = Counter(re.findall(r"[a-z]{2,}", "\n".join(CORPUS).lower()))
    endings = Counter(f"##{word[-2:]}" for word in words)
    characters = string.ascii_lowercase + string.digits
    tokens = [*settings.values(), *string.punctuation, *characters, *(f"##{c}" for c in characters)]
    tokens += [token for token, _ in endings.most_common(60) + words.most_common()]
    vocabulary = {token: id for id, token in enumerate(tokens[:TOKENS])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.add_special_tokens(list(settings.values()))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    settings["tokenizer_class"] = "BertTokenizer"
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}


def roberta_files():
    tokenizer = Tokenizer.from_str(tokenizer_files("gpt-2")["tokenizer.json"])
    tokenizer.post_processor = processors.RobertaProcessing(("<|end|>", 2), ("<|start|>", 1))
    settings = {"bos_token": "<|start|>", "eos_token": "<|end|>", "sep_token": "<|end|>"}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}


def unigram_files(style):
    """BPE's pieces, scored by rank: Unigram's own training depends on the processor."""
    model = ModelProto.FromString(tokenizer_files("spm")["tokenizer.model"])
    pieces = [piece.piece for piece in model.pieces if piece.type == piece.NORMAL]
    kinds = ModelProto.SentencePiece
    del model.pieces[:]
    for text in ["<pad>", "</s>", "<unk>"] if style == "t5" else ["<unk>", "<s>", "</s>"]:
        model.pieces.add(piece=text, type=kinds.UNKNOWN if text == "<unk>" else kinds.CONTROL)
    for rank, text in enumerate(pieces):
        model.pieces.add(piece=text, score=-3 - rank**2 / 2**14)
    model.trainer_spec.model_type = model.trainer_spec.UNIGRAM
    model.trainer_spec.byte_fallback = False
    model.normalizer_spec.remove_extra_whitespaces = True
    name, settings = {
        "t5": ("spiece.model", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}),
        "xlm-roberta": ("sentencepiece.bpe.model", {"tokenizer_class": "XLMRobertaTokenizer"}),
        "camembert": ("sentencepiece.bpe.model", {"tokenizer_class": "CamembertTokenizer"}),
    }[style]
    return {name: model.SerializeToString(), "tokenizer_config.json": json.dumps(settings)}


@functools.cache
def tokenizer_files(style):
    if style in BYTE_LEVEL:
        return byte_level_files(style)
    if style in ("t5", "xlm-roberta", "camembert"):
        return unigram_files(style)
    others = {"gemma4": gemma4_files, "wordpiece": wordpiece_files, "roberta-bpe": roberta_files}
    return others[style]() if style in others else sentencepiece_files(style)


def write_tokenizer(style, folder):
    folder.mkdir(exist_ok=True)
    for name, content in tokenizer_files(style).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    if style == "spm+json":
        converted = transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer
        converted.save(str(folder / "tokenizer.json"))
