"""mlx-lm's layouts, both ways, on the catalog's small models.

CI checks one model type for each kind of change. `MLX_LAYOUTS=all` checks every one.
"""

import dataclasses
import os
import shutil
from types import SimpleNamespace

import catalog
import gguf_file
import mlx.core as mx
import numpy as np
import pytest
import tiny_models as tiny
from mlx_lm.utils import load_config, load_model, quantize_model, save_config, save_model
from transformers import AutoConfig

# Each compiled function would cost a run of the C++ compiler.
mx.disable_compile()

KINDS = """llama/mixtral qwen/qwen3_moe qwen35/qwen35_moe deepseek/v3 gpt_neox/sequential
    granite/moe lfm/moe nemotron_h/moe gemma4/gemma4 gemma/gemma3-vision gpt2/gpt2
    gpt_oss/gpt-oss"""
OTHERS = """cohere/command-r cohere/cohere2 deepseek/v2 deepseek_v32/v32 deepseek_v32/glm5
    ernie/dense exaone4/exaone4 gemma/gemma gemma/gemma2 gemma/gemma3 gemma4_projector/vision
    gemma4_projector/unified glm4/glm4 glm4/chatglm glm4_moe/glm4.5 glm4_moe/glm4.7-flash
    granite/granite hunyuan/dense lfm/lfm2 llama/llama llama/mistral llama/ministral3
    llama/smollm3 mamba/mamba mamba/falcon_mamba mamba/mamba2 mellum/mellum minimax/m2 olmo/olmo2
    olmo/olmo3 olmo/olmoe phi/phi2 phi/phi3 pixtral/llava pixtral/mistral3 qwen/qwen2
    qwen/qwen2_moe qwen/qwen3 qwen35/qwen35 qwen3_next/qwen3_next qwen_vl/qwen2_vl
    qwen_vl/qwen2_5_vl qwen_vl/qwen3_vl seed_oss/seed-oss stablelm/stablelm starcoder/starcoder2"""
ROWS = KINDS.split() + OTHERS.split() * (os.environ.get("MLX_LAYOUTS") == "all")


# What published configs state, that mlx-lm asks for and transformers does not save.
PUBLISHED = {
    "deepseek/v2": {"rope_scaling": tiny.YARN | {"type": "yarn"}},
    "deepseek_v32/glm5": {"topk_method": "noaux_tc", "moe_layer_freq": 1},
    "exaone4/exaone4": {"head_dim": 16},
    "minimax/m2": {"shared_intermediate_size": 0},
    "mamba/mamba2": {"intermediate_size": 128},
}
# Settings of the catalog's that mlx-lm ignores, or cannot run.
SIMPLER = {
    "gemma/gemma2": {"sliding_window": 256},
    "glm4/chatglm": {"partial_rotary_factor": 1.0},
    "mamba/mamba2": {"n_groups": 1},
    "starcoder/starcoder2": {"sliding_window": None},
    "gpt_neox/sequential": {"intermediate_size": 256},
    "deepseek_v32/glm5": {"indexer_types": None, "index_topk_freq": 1, "index_topk_pattern": None},
}
# mlx-lm cannot load these as transformers saves them, though it loads what we make of them.
NOT_LOADED = ["qwen35/qwen35_moe", "gpt2/gpt2", "gpt_oss/gpt-oss"]


def build(name, folder):
    """The catalog's row `name`, and its checkpoint in a form that mlx-lm can run."""
    module, own = name.split("/")
    row = catalog.rows_of(module)[own]
    row = dataclasses.replace(row, settings=row.settings | SIMPLER.get(name, {}))
    tiny.edit_json(catalog.build(row, folder) / "config.json", **PUBLISHED.get(name, {}))
    return row, folder


@pytest.fixture(scope="module", params=ROWS)
def case(request, weigh, tmp_path_factory):
    """A checkpoint, and what each of the two makes of it at 8 bits."""
    root = tmp_path_factory.mktemp("mlx")
    row, source = build(request.param, root / "source")
    ours, theirs = root / "ours", root / "theirs"
    if request.param == "qwen3_next/qwen3_next":
        # Adding one to its norms in bf16 moves these logits by 6%.
        tiny.edit_weights(source, lambda all: {name: it.float() for name, it in all.items()})
    weigh("convert", source, f"{ours}/", "--quant", "mlx_8bit", "--no-sync")
    if request.param in NOT_LOADED:
        model = load_model(ours)[0]
        return SimpleNamespace(row=row, source=source, ours=ours, theirs=ours, model=model)
    # With the older names in the config, without which it fails or takes a wrong default.
    config = load_config(ours)
    del config["quantization"], config["quantization_config"]
    plain, model = (load_model(source, model_config=config)[0] for _ in range(2))
    model, config = quantize_model(model, config, group_size=64, bits=8)
    shutil.copytree(source, theirs, ignore=shutil.ignore_patterns("model*"))
    save_model(theirs, model)
    save_config(config, theirs / "config.json")
    return SimpleNamespace(row=row, source=source, ours=ours, theirs=theirs, model=plain)


def contents(folder):
    weights = mx.load(str(folder / "model.safetensors"))
    tensors = {name: (it.dtype, it.shape, bytes(it)) for name, it in weights.items()}
    return tensors, load_config(folder)["quantization"]


def test_writing_gives_mlx_lms_tensors_and_transformers_logits(case):
    (ours, our_settings), (theirs, their_settings) = contents(case.ours), contents(case.theirs)
    assert ours.keys() == theirs.keys() and our_settings == their_settings
    assert [name for name in ours if ours[name] != theirs[name]] == []

    load_model(case.ours)
    case.model.set_dtype(mx.float32)
    logits = np.array(case.model(mx.array([catalog.IDS]))[0])
    expected = catalog.compute(case.row, catalog.load(case.row, case.source)[0])
    # Rounding may send a token to another expert.
    errors = map(tiny.relative_error, logits, expected.reshape(logits.shape))
    assert np.median(list(errors)) < (0.1 if case.ours == case.theirs else 0.03)


def test_reading_gives_the_gguf_of_the_original(weigh, case, tmp_path):
    models = []
    for number, folder in enumerate([case.source, case.theirs]):
        path = tmp_path / f"{number}.gguf"
        weigh("convert", folder, path, "--dtype", "f32", "--no-sync")
        models.append(gguf_file.read(path)[1])
    original, ours = models
    # mlx-lm leaves out the layers for multi-token prediction.
    layers = {name.split(".")[1] for name in ours}
    assert ours.keys() == {name for name in original if name.split(".")[1] in layers}
    for name, (dtype, shape, data) in ours.items():
        assert (dtype, shape) == original[name][:2], name
        values, expected = (np.frombuffer(it, np.float32) for it in (data, original[name][2]))
        assert tiny.relative_error(values, expected) < 0.015, name


def test_a_gguf_gives_the_model_that_its_checkpoint_gives(weigh, case, tmp_path):
    """A config that is made from a GGUF has the older names, and few of the defaults."""
    if not case.row.back or load_config(case.ours)["model_type"] == "deepseek_v2":
        pytest.skip("it has no way back, or `PUBLISHED` gives it two RoPE scalings")
    weigh("convert", case.source, tmp_path / "m.gguf", "--no-mmproj", "--no-sync")
    weigh("convert", tmp_path / "m.gguf", f"{tmp_path}/mlx/", "--quant", "mlx_8bit", "--no-sync")
    logits = []
    for folder in [tmp_path / "mlx", case.ours]:
        model = load_model(folder)[0]
        model.set_dtype(mx.float32)
        logits.append(np.array(model(mx.array([catalog.IDS]))[0]))
    assert np.median(list(map(tiny.relative_error, *logits))) < 0.003

    weigh("convert", tmp_path / "mlx", f"{tmp_path}/back/", "--dtype", "bf16", "--no-sync")
    assert AutoConfig.from_pretrained(tmp_path / "back").get_text_config().hidden_size < 1024


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_transformers_loads_a_decoded_folder(weigh, tmp_path, family):
    source = tiny.build(family, tmp_path / "source")
    weigh("convert", source, f"{tmp_path}/mlx/", "--quant", "mlx_8bit", "--no-sync")
    weigh("convert", tmp_path / "mlx", f"{tmp_path}/back/", "--dtype", "f32", "--no-sync")
    # Its stacks are compared with the experts that they were made from.
    said = weigh("diff", source, tmp_path / "mlx", code=1).stdout.decode()
    assert "experts" in said and "switch_mlp" not in said and "gate_proj" not in said
    logits = [tiny.transformers_output(it, catalog.IDS) for it in (tmp_path / "back", source)]
    assert np.median(list(map(tiny.relative_error, *logits))) < 0.1


def test_mlx_vlms_towers_are_left_out(weigh, tmp_path):
    source = catalog.build(catalog.rows_of("gemma")["gemma3-vision"], tmp_path / "source")
    weigh("convert", source, f"{tmp_path}/mlx/", "--quant", "mlx_8bit", "--no-sync")
    said = weigh("convert", tmp_path / "mlx", f"{tmp_path}/back/", "--dtype", "bf16", "--no-sync")
    assert b"only the text model" in said.stderr
    towers = {k: v for k, v in tiny.all_weights(source).items() if "language_model" not in k}
    tiny.edit_weights(tmp_path / "mlx", lambda weights: weights | towers)
    tower_config = load_config(source)["vision_config"]
    tiny.edit_json(tmp_path / "mlx/config.json", vision_config=tower_config)
    said = weigh("convert", tmp_path / "mlx", tmp_path / "out.gguf", "--no-sync").stderr.decode()
    assert "left out the towers" in said


def test_a_classifier_is_refused(weigh, tmp_path):
    source = tiny.build("llama", tmp_path / "source")
    tiny.edit_weights(source, lambda all: all | {"score.weight": all.pop("lm_head.weight")})
    done = weigh("convert", source, f"{tmp_path}/mlx/", "--quant", "mlx_8bit", code=2)
    assert "score.weight" in done.stderr.decode()


def with_head(source, head):
    """Stores `head(embeddings)` as the head of `source`."""

    def change(weights):
        embeddings = next(it for name, it in weights.items() if "embed_tokens" in name)
        name = next((name for name in weights if "lm_head" in name), "lm_head.weight")
        return weights | {name: head(embeddings)}

    tiny.edit_weights(source, change)


@pytest.mark.parametrize("row", ["llama/llama", "pixtral/mistral3"])
def test_a_stored_head_is_tied_only_if_it_equals_the_embeddings(weigh, tmp_path, row):
    module, name = row.split("/")
    source = catalog.build(catalog.rows_of(module)[name], tmp_path / "source")
    # transformers 5 saves this for every Mistral 3.
    tiny.edit_json(source / "config.json", tie_word_embeddings=True)
    for is_own, head in [(True, lambda it: -it), (False, lambda it: it.clone())]:
        with_head(source, head)
        weigh("convert", source, f"{tmp_path}/{is_own}/", "--quant", "mlx_8bit", "--no-sync")
        model = load_model(tmp_path / str(is_own))[0]
        assert any("lm_head" in name for name, _ in model.named_modules()) == is_own


def test_a_head_that_mlx_lm_would_replace_by_the_embeddings_is_refused(weigh, tmp_path):
    source = build("gemma/gemma2", tmp_path / "source")[1]
    command = ["convert", source, f"{tmp_path}/mlx/", "--quant", "mlx_8bit", "--no-sync"]
    tiny.edit_json(source / "config.json", tie_word_embeddings=False)
    assert b"it is missing" in weigh(*command, code=2).stderr
    tiny.edit_json(source / "config.json", tie_word_embeddings=True)
    with_head(source, lambda it: -it)
    assert b"a matrix of its own" in weigh(*command, code=2).stderr
    with_head(source, lambda it: it.clone())
    weigh(*command)
    load_model(tmp_path / "mlx")


def test_a_null_does_not_hide_the_rope_scaling(weigh, tmp_path):
    source = tiny.build("llama", tmp_path / "source")
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    tiny.edit_json(source / "config.json", rope_parameters=rope, rope_scaling=None)
    assert AutoConfig.from_pretrained(source).rope_parameters["factor"] == 4
    weigh("convert", source, f"{tmp_path}/mlx/", "--quant", "mlx_8bit", "--no-sync")
    assert load_model(tmp_path / "mlx")[0].layers[0].self_attn.rope.scale == 1 / 4
