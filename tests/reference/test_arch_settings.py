"""Settings and keys that change a model: each reaches the other side, or stops the conversion."""

import functools
import json
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import tiny_models as tiny
from conftest import Weigh
from test_arch import llama_error, reference_output
from test_arch_published import wrap_mistral
from tiny_models import YARN, edit_json, read_gguf

Folder = Callable[..., Path]
STEEP = YARN | {"rope_theta": 100.0, "beta_fast": 4.0, "beta_slow": 2.0}


@pytest.fixture(scope="module")
def built(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    return functools.cache(lambda family: tiny.build(family, tmp_path_factory.mktemp("m") / "m"))


@pytest.fixture
def folder(built: Callable[[str], Path], tmp_path: Path) -> Folder:
    """A copy of a family's model, with changes to its config."""

    def copy(family: str, name: str = "model", **changes: Any) -> Path:
        shutil.copytree(built(family), tmp_path / name)
        edit_json(tmp_path / name / "config.json", **changes)
        return tmp_path / name

    return copy


def gguf_of(weigh: Weigh, source: Path, *keys: str) -> Path:
    weigh("convert", source, path := source.with_suffix(".gguf"), "--dtype", "f32")
    for key in keys:
        weigh("meta", path, "--set", key, "--in-place", "--allow-loss", "loadable")
    return path


def way_back(weigh: Weigh, path: Path, *flags: str) -> Path:
    weigh("convert", path, f"{path.parent}/back/", *flags)
    return path.parent / "back"


def test_phi3_context_is_capped_at_its_window(weigh: Weigh, folder: Folder) -> None:
    source = folder("phi3", sliding_window=100)
    assert read_gguf(path := gguf_of(weigh, source))[0]["phi3.context_length"][1] == 100
    weigh("convert", source, path, "--force", "--allow-loss", "sliding_window")
    assert read_gguf(path)[0]["phi3.context_length"][1] == 256


@pytest.mark.parametrize(
    ("family", "rope"),
    [("llama", STEEP), ("granite", YARN | {"truncate": False}), ("ministral3", STEEP)],
)
def test_llama_cpp_runs_an_unusual_yarn_ramp(
    weigh: Weigh, folder: Folder, family: str, rope: dict[str, Any]
) -> None:
    if family == "ministral3":
        rope = rope | {"llama_4_scaling_beta": 0.1}
    path = gguf_of(weigh, source := folder(family, rope_parameters=rope))
    assert llama_error(path, source) < 0.001
    assert llama_error(path, way_back(weigh, path)) < 0.001


@pytest.mark.parametrize(
    ("family", "setting", "rope"),
    [
        ("qwen2", "beta_fast", STEEP),
        ("qwen2", "truncate", YARN | {"truncate": False}),
        ("gpt-oss", "beta_fast", STEEP),
        ("gemma3", "attention_factor", {"full_attention": YARN | {"attention_factor": 2.0}}),
    ],
)
def test_a_yarn_that_llama_cpp_would_change_is_refused(
    weigh: Weigh, folder: Folder, family: str, setting: str, rope: dict[str, Any]
) -> None:
    source = folder(family, rope_parameters=rope)
    path = source.with_suffix(".gguf")
    assert f"--allow-loss {setting}" in weigh("convert", source, path, code=2).stderr.decode()
    weigh("convert", source, path, "--allow-loss", setting)


def test_whole_numbers_saved_as_floats_keep_their_keys(weigh: Weigh, folder: Folder) -> None:
    source = folder("smollm3", pad_token_id=0.0, no_rope_layers=[1.0, 1.0, 1.0, 0.0, 1.0])
    assert read_gguf(gguf_of(weigh, source))[0]["tokenizer.ggml.padding_token_id"][1] == 0


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_way_back_applies_an_attention_factor(
    weigh: Weigh, folder: Folder, family: str
) -> None:
    path = gguf_of(weigh, source := folder(family), f"{family}.rope.scaling.attn_factor:f32=1.75")
    assert llama_error(path, way_back(weigh, path)) < 0.001 < llama_error(path, source)


def test_a_factor_that_both_programs_ignore_stays_idle(weigh: Weigh, folder: Folder) -> None:
    path = gguf_of(weigh, folder("qwen2", rope_parameters=YARN | {"attn_factor": 0.5}))
    assert llama_error(path, way_back(weigh, path)) < 0.001


def test_the_way_back_reads_ollamas_rope_bases(weigh: Weigh, folder: Folder) -> None:
    bases = ["gemma3.rope.global.freq_base:f32=5e5", "gemma3.rope.local.freq_base:f32=2e4"]
    path = gguf_of(weigh, folder("gemma3"), *bases)
    for key in ["gemma3.rope.freq_base", "gemma3.rope.freq_base_swa"]:
        weigh("meta", path, "--unset", key, "--in-place")
    config = json.loads((way_back(weigh, path) / "config.json").read_text())
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (5e5, 2e4)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "llama.nextn_predict_layers", "u32=1"),
        ("llama", "llama.key_of_a_fork", "f32=2"),
        ("gemma4", "gemma4.rope.dimension_count_swa", "u32=8"),
        ("deepseek-v3", "deepseek2.attention.temperature_scale", "f32=0.1"),
    ],
)
def test_the_way_back_refuses_a_key_that_it_cannot_apply(
    weigh: Weigh, folder: Folder, family: str, key: str, value: str
) -> None:
    path = gguf_of(weigh, source := folder(family), f"{key}:{value}")
    refusal = weigh("convert", path, f"{path.parent}/back/", code=2).stderr.decode()
    assert f"--allow-loss {key}" in refusal and "--raw" not in refusal
    way_back(weigh, path, "--allow-loss", key)
    assert key in [change["key"] for change in weigh.json("diff", source, path, code=1)["keys"]]


def add_modules(source: Path, *classes: str) -> None:
    modules = [
        {"path": f"{index}_{name}" if index else "", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(classes)
    ]
    (source / "modules.json").write_text(json.dumps(modules))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')


@pytest.mark.parametrize("last", [[], ["Normalize"]])
def test_modules_come_back_as_they_were(weigh: Weigh, folder: Folder, last: list[str]) -> None:
    add_modules(source := folder("bert"), *(classes := ["Transformer", "Pooling", *last]))
    modules = json.loads((way_back(weigh, gguf_of(weigh, source)) / "modules.json").read_text())
    assert [module["type"].split(".")[-1] for module in modules] == classes


def test_a_dense_module_is_refused_and_counts_in_a_diff(weigh: Weigh, folder: Folder) -> None:
    add_modules(source := folder("bert"), "Transformer", "Pooling", "Dense")
    path = source.with_suffix(".gguf")
    assert b"--allow-loss modules" in weigh("convert", source, path, code=2).stderr
    weigh("convert", source, path, "--allow-loss", "modules")
    assert [key["key"] for key in weigh.json("diff", source, path, code=1)["keys"]] == ["modules"]


@pytest.mark.parametrize("family", ["llama", "gemma3", "phi3", "bert", "deepseek-v2", "gpt-oss"])
def test_diff_raises_no_false_alarm(weigh: Weigh, folder: Folder, family: str) -> None:
    source = folder(family, **{"sliding_window": 100} if family == "phi3" else {})
    theirs = reference_output(family, source, source.with_name("ref.gguf"), "bf16")
    weigh("diff", source, theirs)
    weigh("diff", gguf_of(weigh, source), source)
    weigh("convert", source, quantized := source.with_name("q.gguf"), "--quant", "q8_0")
    assert weigh.json("diff", source, quantized, code=1)["keys"] == []


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.rope.freq_base", "f32=5e5"),
        ("llama.attention.layer_norm_rms_epsilon", "f32=0.01"),
        ("tokenizer.ggml.eos_token_id", "u32=0"),
        ("tokenizer.ggml.add_bos_token", "bool=false"),
        ("tokenizer.ggml.pre", "string=qwen2"),
        ("tokenizer.chat_template", "string=other"),
    ],
)
def test_diff_sees_a_wrong_key(weigh: Weigh, folder: Folder, key: str, value: str) -> None:
    path = gguf_of(weigh, source := folder("llama"), f"{key}:{value}")
    [change] = weigh.json("diff", source, path, code=1)["keys"]
    [reverse] = weigh.json("diff", path, source, code=1)["keys"]
    assert change["key"] == key and change["before"] == reverse["after"] != change["after"]


def test_diff_sees_a_tower_that_was_left_out(weigh: Weigh, folder: Folder) -> None:
    wrap_mistral(source := folder("mistral"))
    removed = weigh.json("diff", source, gguf_of(weigh, source), code=1)["removed"]
    assert [tensor["name"] for tensor in removed] == ["vision_tower.ln_pre.weight"]


def test_diff_sees_weights_beside_the_model(weigh: Weigh, folder: Folder) -> None:
    path = gguf_of(weigh, source := folder("llama"))
    shutil.copy(source / "model.safetensors", source / "consolidated.safetensors")
    weigh("diff", source, path)
    shutil.copy(source / "model.safetensors", source / "value_head.safetensors")
    assert weigh.json("diff", source, path, code=1)["side_files"] == ["value_head.safetensors"]


def test_diff_takes_joined_projections_apart(weigh: Weigh, folder: Folder) -> None:
    source = folder("qwen35")
    theirs = tiny.reference_convert(source, source.with_name("r.gguf"), "bf16", "qwen35", True)
    # The rates of decay can differ in their last bit, so the exit code is not known.
    command = [weigh.path, "diff", source, theirs, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    assert found["added"] == found["removed"] == found["keys"] == []
    assert all(change["name"].endswith(".ssm_a") for change in found["changed"])
