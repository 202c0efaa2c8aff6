"""Fine-tunes that transformers and peft save in random ways.

For each seed, llama.cpp on our file gives transformers' token ids, logits, chat templates and end
tokens, or the conversion is refused by name. `FINE_TUNES=200` tries more seeds.
"""

import json
import os
import random
import re
import shutil

import peft
import pytest
import tiny_models as tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import edit_json
from tokenizers import AddedToken

# A family, its tokenizer, and the class that its published folders name.
BASES = [
    ("llama", "llama-bpe", None),
    ("llama", "spm", "LlamaTokenizer"),
    ("mistral", "spm+json", "LlamaTokenizer"),
    ("mixtral", "spm", "LlamaTokenizer"),
    ("qwen2", "qwen2", "Qwen2Tokenizer"),
    ("qwen3moe", "qwen2", "Qwen2Tokenizer"),
    ("phi3", "spm", "LlamaTokenizer"),
    ("ministral3", "tekken", None),
]
MARKERS = ["<|im_start|>", "<|im_end|>", "<|done|>", "[STOP]", "<turn>", "<|end_of_turn|>"]
PREFIXES = ["_orig_mod.", "module.", "_fsdp_wrapped_module.", "module._orig_mod."]
TEMPLATE_FORMS = ["file", "files", "named files", "setting", "list", "object"]
SETTINGS, WORD = "tokenizer_config.json", "weighbridge"


def extend(tokenizer, dice):
    """Adds tokens in each way that trainers do, and gives the new markers."""
    markers = dice.sample(MARKERS, dice.randint(1, 4))
    for marker in markers:
        match dice.choice(["eos_token", "pad_token", "listed", "plain", "stripping"]):
            case "listed":
                tokenizer.add_special_tokens({"extra_special_tokens": [marker]}, False)
            case "plain":
                tokenizer.add_tokens([AddedToken(marker, normalized=False)])
            case "stripping":
                tokenizer.add_tokens([AddedToken(marker, rstrip=True, special=True)], True)
            case role:
                tokenizer.add_special_tokens({role: marker})
    tokenizer.add_tokens([AddedToken(WORD, normalized=False, single_word=dice.random() < 0.08)])
    if dice.random() < 0.3:
        tokenizer.add_tokens(["ion"], special_tokens=True)
    return markers


def save_tokenizer(tokenizer, base, folder, dice):
    """Saves it among files that the base left, and perhaps renames a token as by hand."""
    if dice.random() < 0.7:
        for path in base.glob("tokenizer.model"):
            shutil.copy(path, folder)
    tokenizer.save_pretrained(folder)
    if dice.random() < 0.4:
        added = tokenizer.added_tokens_decoder
        listed = {str(id): token.__getstate__() for id, token in added.items()}
        edit_json(folder / SETTINGS, added_tokens_decoder=listed)
    if dice.random() < 0.3:
        (folder / "added_tokens.json").write_text(json.dumps({"<stale>": tiny.TOKENS}))
    if dice.random() < 0.4:
        for name in dice.choice([["tokenizer.json"], ["tokenizer.json", SETTINGS]]):
            text = (folder / name).read_text()
            (folder / name).write_text(text.replace('"<think>"', '"<reason>"'))

    templates = {"default": f"usual {dice.random()}", "tool_use": "tools"}
    form = dice.choice(TEMPLATE_FORMS)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    settings = {"setting": templates["default"], "list": listed, "object": templates}
    edit_json(folder / SETTINGS, chat_template=settings.get(form, "stale"))
    if form in ("file", "files"):
        (folder / "chat_template.jinja").write_text(templates["default"])
    if form in ("files", "named files"):
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])


def wrap(folder, prefix):
    """Gives every tensor the prefix that a training wrapper leaves."""
    for path in folder.glob("*.safetensors"):
        tensors = {prefix + name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors, path, metadata={"format": "pt"})
    for path in folder.glob("*.index.json"):
        files = json.loads(path.read_text())["weight_map"]
        edit_json(path, weight_map={prefix + name: file for name, file in files.items()})


def adapt(model, family, dice):
    targets = ["qkv_proj", "down_proj"] if family == "phi3" else ["q_proj", "v_proj"]
    settings = {"target_modules": targets}
    if family in ("mixtral", "qwen3moe"):
        settings["target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=dice.choice([1, 4]), **settings)
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    return adapted.eval()


def fine_tune(seed, home):
    """Its arguments for `convert`, the folder with its tokenizer, its model and its end tokens."""
    dice, base, folder = random.Random(seed), home / "base", home / "tuned"
    torch.manual_seed(seed)
    family, style, named_class = BASES[seed % len(BASES)]
    tied = dice.random() < 0.5
    model = tiny.new_model(family, seed, vocab_size=tiny.TOKENS + 2, tie_word_embeddings=tied)
    model.save_pretrained(base)
    tiny.write_tokenizer(style, base)
    if named_class:
        edit_json(base / SETTINGS, tokenizer_class=named_class, legacy=dice.random() < 0.5)

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    markers = extend(tokenizer, dice)
    model.resize_token_embeddings(len(tokenizer), dice.choice([None, 32]), mean_resizing=False)
    ends = [
        2,
        *tokenizer.convert_tokens_to_ids(dice.sample(markers, dice.randint(0, len(markers)))),
    ]
    model.generation_config.eos_token_id = ends
    # Two of every three rounds of the bases have an adapter.
    if seed // len(BASES) % 3 or dice.random() < 0.2:
        model = adapt(model, family, dice)
        model.save_pretrained(folder, save_embedding_layers=True)
        model.generation_config.save_pretrained(folder)
        arguments = [base, "--lora", folder]
    else:
        model.save_pretrained(folder, max_shard_size=dice.choice(["100KB", "1GB"]))
        if dice.random() < 0.3:
            (folder / "generation_config.json").unlink()
            edit_json(folder / "config.json", eos_token_id=ends)
        if dice.random() < 0.5:
            wrap(folder, dice.choice(PREFIXES))
        arguments = [folder]
    save_tokenizer(tokenizer, base, folder, dice)
    return arguments, folder, model, ends


@pytest.mark.parametrize("seed", range(int(os.environ.get("FINE_TUNES", "32"))))
def test_llama_cpp_runs_the_fine_tune_as_transformers_does(weigh, tmp_path, seed):
    (source, *flags), folder, model, ends = fine_tune(seed, tmp_path)
    if flags and seed // len(BASES) % 3 == 2:
        weigh("convert", source, source := tmp_path / "base.gguf", "--no-sync")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=model.config)
    rows = model.get_input_embeddings().weight.shape[0]
    added = [token for id, token in tokenizer.added_tokens_decoder.items() if id < rows]
    ends = {*ends, tokenizer.eos_token_id}

    # Only what llama.cpp cannot do may be refused. Two keys and its spellings hold further ends.
    others = set(tokenizer.convert_ids_to_tokens(list(ends))) - {tokenizer.eos_token}
    losses = {"single_word"} if any(token.single_word for token in added) else set()
    losses |= {"eos_token_id"} if len(others - {"<|im_end|>", "<|end|>", "</s>"}) > 2 else set()
    output = tmp_path / "tuned.gguf"
    done = weigh("convert", source, output, *flags, "--no-sync", code=2 if losses else 0)
    said = done.stderr.decode()
    assert set(re.findall(r"--allow-loss (\w+)", said)) == losses, said
    if losses:
        assert not output.exists()
        return

    # Text follows a token wherever no note has said that the spaces there differ.
    def followed(token):
        if "transformers puts none after" in said or (token.rstrip and "does not strip" in said):
            return token.content
        return token.content + ("a b" if "transformers puts none" in said else " a b")

    text = tiny.PROMPT + "".join(map(followed, added))
    assert tiny.llama_tokens(output, text) == tokenizer.encode(text)

    # llama-results aborts unless its arrays fill whole blocks of 16 bytes.
    prompt = tiny.PROMPT + WORD * (4 - len(tokenizer.encode(tiny.PROMPT)) % 4)
    ids, logits = tiny.llama_logits(output, prompt)
    with torch.inference_mode():
        expected = model(torch.tensor([ids])).logits[0].numpy()
    assert tokenizer.convert_tokens_to_ids(WORD) in ids
    assert tiny.relative_error(logits, expected) < 0.001
    assert ends <= tiny.llama_ends(output)

    templates, keys = tokenizer.chat_template, tiny.read_gguf(output)[0]
    found = {
        name[1] or "default": keys[key][1]
        for key in keys
        if (name := re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key))
    }
    assert found == (templates if isinstance(templates, dict) else {"default": templates})
