"""Older spellings of some decoders' configs, and the settings that llama.cpp cannot run."""

import json

import catalog
import conversions
import pytest
import tiny_models as tiny
import torch
from setting_changes import changed

PLAIN = {"rope_type": "default"}
TWO_BASES = {tiny.FULL: PLAIN | {"rope_theta": 1e3}, tiny.SLIDING: PLAIN | {"rope_theta": 1e4}}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
WITH_OTHER_EPSILONS = """deepseek:v2 deepseek:v3 inkling2:loop kimi_linear:kimi-linear
    minicpm3:minicpm3 qwen35:qwen35 qwen3_next:qwen3_next qwen4_exp:qwen4_exp qwen_vl:qwen2_vl"""
EXPERTS = {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2}


def build(name, tmp_path):
    module, row = name.split(":")
    row = catalog.rows_of(module)[row]
    return row, catalog.build(row, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("falcon:7b", {"alibi": True}, "alibi"),
        ("olmo:olmoe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("olmo:olmo3-own-base", {"rope_parameters": TWO_BASES}, "rope_theta"),
        ("cohere:north", {"sliding_window": None}, "sliding_window"),
        ("cohere:north", {"prefix_dense_sliding_window_pattern": 2}, "prefix_dense_sliding"),
        (
            "cohere:shared-experts-and-mtp",
            {"shared_expert_combination_strategy": "sum"},
            "averages",
        ),
        ("dbrx:dbrx", {"rope_parameters": PLAIN | {"rope_theta": 1e4}}, "rope_theta"),
        (
            "dbrx:dbrx",
            {"ffn_config": EXPERTS | {"moe_normalize_expert_weights": None}},
            "moe_normalize",
        ),
        ("granite:swa", {"layer_types": [tiny.FULL] * 3}, "layer_types"),
        ("gemma3n:gemma3n", {"layer_types": [tiny.FULL] * 2}, "layer_types"),
        ("gemma:embedding", {"layer_types": None, "sliding_window_pattern": 50}, "layer_types"),
        ("t5:encoder", {"is_decoder": True}, "is_decoder"),
        ("hrm:hrm-text", {}, "prefix_lm"),
        ("deepseek_v32:glm5", {"rope_parameters": LINEAR}, "rope_scaling"),
        *((name, {"rms_norm_eps": 0.1}, "rms_norm_eps") for name in WITH_OTHER_EPSILONS.split()),
        ("mamba:mamba", {"use_conv_bias": False}, "use_conv_bias"),
        ("jamba:jamba", {"mamba_conv_bias": False}, "mamba_conv_bias"),
        ("gpt_neox:published", {"attention_bias": False}, "attention_bias"),
        ("gpt_oss:gpt-oss", {"attention_bias": False}, "attention_bias"),
        ("jais2:jais2", {"mlp_bias": False}, "mlp_bias"),
    ],
)
def test_a_setting_that_cannot_cross_is_named(weigh, tmp_path, name, changes, named):
    _, folder = build(name, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(changed(config, changes)))
    assert named in weigh("convert", folder, tmp_path / "model.gguf", code=2).stderr.decode()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bitnet:bitnet", {"rope_parameters": tiny.YARN | {"rope_theta": 1e4}}),
        ("gemma4:gemma4", {"top_k_experts": 2}),
        ("jamba:dense", {"num_experts_per_tok": 2}),
        ("modernbert:masked", {"rope_parameters": None}),
        ("modernbert:modernbert", {"global_attn_every_n_layers": 1}),
    ],
)
def test_an_unusual_setting_runs_as_in_transformers(weigh, tmp_path, name, changes):
    row, folder = build(name, tmp_path)
    tiny.edit_json(folder / "config.json", **changes)
    weigh("convert", folder, path := tmp_path / "model.gguf", "--dtype", "f32")
    expected = catalog.compute(row, catalog.load(row, folder)[0])
    assert tiny.relative_error(conversions.run_text(row, path), expected) < 0.001


@pytest.mark.parametrize("name", ["voxtral:voxtral", "llama4:scout"])
def test_a_projector_that_llama_cpp_runs_wrongly_is_not_written(weigh, tmp_path, name):
    row, folder = build(name, tmp_path)
    said = weigh("convert", folder, tmp_path / "model.gguf").stderr.decode()
    assert (
        f"cannot express {row.flags[1]}" in said and not (tmp_path / "mmproj-model.gguf").exists()
    )


def test_a_bias_that_is_switched_off_is_refused(weigh, tmp_path):
    row = catalog.Row("LlamaForCausalLM", catalog.text(attention_bias=True))
    folder = catalog.build(row, tmp_path / "model")
    tiny.edit_json(folder / "config.json", attention_bias=False)
    said = weigh("convert", folder, tmp_path / "model.gguf", code=2).stderr
    assert b"attention_bias" in said and b"q_proj.bias" in said


def test_an_unknown_pre_tokenizer_is_refused_with_the_familys_name(weigh, tmp_path):
    _, folder = build("afmoe:trinity", tmp_path)
    tiny.edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    said = weigh("convert", folder, tmp_path / "model.gguf", code=2).stderr
    assert b"--pre-tokenizer afmoe" in said


def test_cohere2_with_a_real_bias_is_refused(weigh, tmp_path):
    _, folder = build("cohere:cohere2", tmp_path)
    bias = {"model.layers.1.self_attn.o_proj.bias": torch.ones(64)}
    tiny.edit_weights(folder, lambda weights: weights | bias)
    assert b"attention_bias" in weigh("convert", folder, tmp_path / "model.gguf", code=2).stderr


@pytest.mark.parametrize(
    ("name", "dropped", "older"),
    [
        (
            "falcon:40b",
            [
                "num_attention_heads",
                "num_hidden_layers",
                "num_kv_heads",
                "new_decoder_architecture",
            ],
            {"architectures": ["RWForCausalLM"], "model_type": "RefinedWeb"}
            | {"n_head": 4, "n_layer": 2, "n_head_kv": 2},
        ),
        ("olmo:olmo3-own-base", ["rope_parameters"], {"rope_theta": 500}),
        ("dbrx:dbrx", ["rope_parameters"], {}),
        (
            "stablelm:stablelm",
            ["rope_parameters", "partial_rotary_factor", "layer_norm_eps", "use_qkv_bias"],
            {"architectures": ["StableLMEpochForCausalLM"], "model_type": "stablelm_epoch"}
            | {"rope_theta": 500, "rope_pct": 0.5, "norm_eps": 1e-6},
        ),
    ],
)
def test_an_older_config_gives_the_same_file(weigh, tmp_path, name, dropped, older):
    row, folder = build(name, tmp_path)
    weigh("convert", folder, new := tmp_path / "new.gguf")
    tiny.edit_json(folder / "config.json", dropped, **older)
    weigh("convert", folder, old := tmp_path / "old.gguf")
    assert conversions.contents(row, old, "model") == conversions.contents(row, new, "model")
