"""Checkpoints as trainers and other makers save them: each gives the GGUF of the clean one."""

import json
import re
import shutil

import numpy as np
import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, edit_weights, read_gguf

HEAD, EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def build(tmp_path):
    return lambda family="llama", **settings: tiny_models.build(
        family, tmp_path / "model", torch.float32, **settings
    )


@pytest.fixture
def convert(weigh, tmp_path):
    """Gives the keys and the tensors of a folder's GGUF, and keeps what was said."""

    def convert(folder, code=0):
        done = weigh("convert", folder, tmp_path / "out.gguf", "--force", "--no-sync", code=code)
        convert.said = done.stderr.decode()
        return None if code else read_gguf(tmp_path / "out.gguf")

    return convert


def rename(folder, change):
    edit_weights(folder, lambda all: {change(name): value for name, value in all.items()})


def in_layers(wrapper):
    return lambda name: re.sub(r"(layers\.\d+\.)", rf"\1{wrapper}", name)


WRAPPED = {
    "compiled": "_orig_mod.module.{}".format,
    "peft": lambda name: "base_model.model." + name.replace("proj.", "proj.base_layer."),
    "trl": "pretrained_model.{}".format,
    "fsdp": in_layers("_fsdp_wrapped_module._checkpoint_wrapped_module."),
    "lightning": "state_dict.model._orig_mod.{}".format,
    "own_attribute": "backbone.{}".format,
}


@pytest.mark.parametrize("kind", WRAPPED)
def test_wrappers_and_nests_are_taken_off(build, convert, kind):
    expected = convert(folder := build())
    rename(folder, WRAPPED[kind])
    assert convert(folder) == expected


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_trainers_pickle_gives_the_model_without_the_optimizer(build, convert, family):
    expected = convert(folder := build(family))
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    moments = {name: value + 1 for name, value in weights.items()}
    state = {"model": weights, "optimizer": {"exp_avg": moments}, "ema": moments}
    torch.save(state, folder / "pytorch_model.bin")
    assert convert(folder) == expected


def test_the_model_type_outranks_a_trainers_class(build, convert):
    expected = convert(folder := build(tie_word_embeddings=True))
    for name in "FSDPLlamaForCausalLM", "OptimizedModule", "PeftModelForCausalLM", "Qwen2Model":
        edit_json(folder / "config.json", architectures=[name])
        assert convert(folder) == expected
    own_code = {"architectures": ["MyForCausalLM"], "auto_map": {"AutoModel": "my.MyForCausalLM"}}
    for settings in {"architectures": ["LlamaForSequenceClassification"]}, own_code:
        edit_json(folder / "config.json", **settings)
        convert(folder, code=2)
        assert "arch.unknown" in convert.said


def test_only_modules_beside_the_model_are_left_out(build, convert):
    expected = convert(folder := build())
    clean = load_file(folder / "model.safetensors")
    edit_weights(folder, lambda _: clean | {"v_head.summary.weight": torch.ones(1, 64)})
    assert convert(folder) == expected and "v_head.summary.weight" in convert.said
    for name in "model.layers.0.self_attn.q_norm.weight", "model.norm.bias", "lm_head.bias":
        save_file(clean | {name: torch.ones(64)}, folder / "model.safetensors")
        convert(folder, code=2)
        assert name in convert.said and "arch.unmapped" in convert.said


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_a_tied_pair_may_be_saved_as_its_head(build, convert, family):
    expected = convert(folder := build(family))
    rename(folder, lambda name: HEAD if name == EMBEDDINGS else name)
    assert convert(folder) == expected
    edit_json(folder / "config.json", tie_word_embeddings=False)
    convert(folder, code=2)
    assert EMBEDDINGS in convert.said


def test_stale_settings(build, convert):
    expected = convert(folder := build())
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    edit_json(folder / "config.json", quantization_config=settings)
    assert convert(folder) == expected and "bitsandbytes" in convert.said
    edit_json(folder / "config.json", vocab_size=630)
    assert convert(folder) == expected and "vocab_size 630" in convert.said
    edit_weights(folder, lambda all: all | {HEAD: all[HEAD][:630]})
    convert(folder, code=2)
    assert EMBEDDINGS in convert.said


def test_a_model_for_another_task_does_not_pass_for_a_language_model(build, convert):
    folder = build(tie_word_embeddings=True)
    edit_weights(folder, lambda all: all | {"score.weight": torch.ones(1, 64)})
    for classes in ["LlamaRewardModel"], ["CriticModel"], None:
        edit_json(folder / "config.json", architectures=classes)
        convert(folder, code=2)
    text = json.loads((folder / "config.json").read_text())
    rename(folder, lambda name: name.replace("model.", "model.language_model."))
    for task, code in ("ConditionalGeneration", 0), ("SequenceClassification", 2):
        config = {"model_type": "llava", "text_config": text, "architectures": [f"LlavaFor{task}"]}
        (folder / "config.json").write_text(json.dumps(config))
        convert(folder, code)


def test_a_mismatch_shows_both_kinds_of_name_in_a_few_lines(build, convert):
    rename(folder := build(), lambda name: name.replace("layers", "blocks"))
    convert(folder, code=2)
    assert "model.layers.0." in convert.said and "model.blocks.0." in convert.said
    assert len(convert.said.splitlines()) <= 8


NATIVE = {
    "token_embd": "tok_embeddings",
    "output_norm": "norm",
    "blk": "layers",
    "attn_norm": "attention_norm",
    "attn_output": "attention.wo",
    "ffn_gate_inp": "feed_forward.gate",
    **{f"attn_{name}": f"attention.w{name}" for name in "qkv"},
    **{f"ffn_{name}": f"feed_forward.w{n}" for n, name in enumerate(["gate", "down", "up"], 1)},
}
PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "max_seq_len": 256}
MISTRAL = {"hidden_dim": 96, "head_dim": 32, "rope_theta": 1e4, "vocab_size": 640}
ORIGINAL = {"original_max_position_embeddings": 8}
SCALED = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
SCALED |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
# The settings for transformers, and those of params.json.
LAYOUTS = {
    "llama": (
        {"rope_parameters": SCALED},
        {"multiple_of": 32, "vocab_size": -1, "rope_theta": 5e5, "use_scaled_rope": True},
    ),
    "mistral": ({}, MISTRAL),
    "mixtral": ({}, {"hidden_dim": 96, "moe": {"num_experts": 12, "num_experts_per_tok": 3}}),
    "ministral3": (
        {},
        MISTRAL
        | {"yarn": ORIGINAL | {"factor": 32, "apply_scale": False, "beta": 32, "alpha": 1}}
        | {"llama_4_scaling": ORIGINAL | {"beta": 0.1}},
    ),
}


def native_weights(tensors):
    """Meta and Mistral have llama.cpp's row order."""
    for name, (_, shape, data) in tensors.items():
        value = torch.from_numpy(np.frombuffer(data, "f4").reshape(shape[::-1]).copy())
        own = ".".join(NATIVE.get(word, word) for word in name.replace("_exps", "").split("."))
        if value.ndim == 3:
            yield from ((own.replace(".w", f".experts.{n}.w", 1), v) for n, v in enumerate(value))
        elif name != "rope_freqs.weight":
            yield own, value


@pytest.mark.parametrize("family", LAYOUTS)
def test_metas_and_mistrals_layout(build, convert, family):
    settings, params = LAYOUTS[family]
    keys, tensors = convert(folder := build(family, **settings))
    (folder / "model.safetensors").unlink()
    weights = {name: value.clone() for name, value in native_weights(tensors)}
    save_file(weights, folder / "consolidated.safetensors")
    epsilon = json.loads((folder / "config.json").read_text())["rms_norm_eps"]
    (folder / "params.json").write_text(json.dumps(PARAMS | params | {"norm_eps": epsilon}))
    assert convert(folder) == (keys, tensors)

    edit_json(folder / "params.json", n_heads=8)
    convert(folder, code=2)
    assert "n_heads" in convert.said
    edit_json(folder / "params.json", n_heads=4)
    (folder / "config.json").unlink()
    own_keys, own_tensors = convert(folder)
    settings = {key: keys[key] for key in keys if not key.startswith(("general", "tokenizer"))}
    assert own_tensors == tensors and settings.items() <= own_keys.items()
    edit_json(folder / "params.json", use_qk_norm=True)
    convert(folder, code=2)
    assert "use_qk_norm" in convert.said


def as_mlx_saves(model):
    """The weights of a model of transformers, after what mlx-lm's `sanitize` does to them."""
    kind = model.config.model_type
    stack = {"gpt_oss": "experts", "gemma4_text": "experts.switch_glu"}.get(kind, "switch_mlp")
    for name, value in model.state_dict().items():
        name = name.replace(".mlp.", ".block_sparse_moe.") if kind == "mixtral" else name
        if name == HEAD and model.config.tie_word_embeddings:
            continue
        if kind.startswith("qwen3_5"):
            name = f"language_model.{name}"
            value = value + 1 if re.search(r"(?<!attn\.)norm\.weight", name) else value
            value = value.transpose(1, 2) if "conv1d" in name else value
        if found := re.fullmatch(r"(.*)experts\.(gate_up|down)_proj(_bias)?", name):
            block, projections, is_bias = found.groups()
            value = value.mT if kind == "gpt_oss" and not is_bias else value
            halves = [value[:, ::2], value[:, 1::2]] if kind == "gpt_oss" else value.chunk(2, 1)
            halves = [value] if projections == "down" else halves
            for own, half in zip(projections.split("_"), halves, strict=True):
                yield f"{block}{stack}.{own}_proj.{'bias' if is_bias else 'weight'}", half
        elif "kv_b_proj" in name:
            keys, values = value.view(4, -1, value.shape[1]).split([24, 16], 1)
            yield name.replace("kv_b_proj", "embed_q"), keys.mT
            yield name.replace("kv_b_proj", "unembed_out"), values
        elif kind == "gpt2":
            is_turned = ".c_" in name and value.ndim == 2
            yield name.replace("transformer.", "model."), value.T if is_turned else value
        else:
            yield name, value


GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen35moe", "deepseek-v3", "gpt-oss", "gpt2", "gemma4"]
)
def test_what_mlx_changes_is_undone(build, convert, family):
    settings = GEMMA_EXPERTS | {"moe_intermediate_size": 32} if family == "gemma4" else {}
    keys, tensors = convert(folder := build(family, **settings))
    weights = as_mlx_saves(tiny_models.new_model(family, **settings))
    weights = {name: value.contiguous().clone() for name, value in weights}
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})
    assert convert(folder) == (keys, tensors)


def test_a_trainers_save_is_named_after_its_run(build, convert, tmp_path):
    folder = shutil.move(build(), tmp_path / "checkpoint-4")
    (tmp_path / "pirate-7b").mkdir()
    folder = shutil.move(folder, tmp_path / "pirate-7b")
    card = "---\ntags: ['base_model:adapter:/home/zork/base', 'base_model:owner/name']\n---\n"
    (tmp_path / "pirate-7b/checkpoint-4/README.md").write_text(card)
    keys = convert(folder)[0]
    assert keys["general.name"][1] == "Pirate 7b"
    assert keys["general.tags"][1] == ["base_model:adapter:base", "base_model:owner/name"]
