"""A conversion's defaults give a file that its runtime loads as the same model, or a refusal."""

import json
import shutil
import subprocess

import gguf
import ml_dtypes  # noqa: F401  (lets safetensors read bf16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def model(weigh, fixtures, tmp_path):
    """A small Mistral in one file of bf16."""
    weigh("convert", fixtures / "tiny/tiny-mistral", f"{tmp_path}/model/")
    return tmp_path / "model"


def spoil(model, name, value):
    tensors = {key: array.copy() for key, array in load_file(model / "model.safetensors").items()}
    tensors[name].flat[3] = value
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


def adapter(folder):
    folder.mkdir(exist_ok=True)
    shapes = {"lora_A": (2, 96), "lora_B": (192, 2)}
    pair = {f"base_model.model.{QUERY}.{k}.weight": np.ones(s, "f4") / 8 for k, s in shapes.items()}
    save_file(pair, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def refusal(weigh, source, destination, *flags):
    said = weigh("convert", source, destination, *flags, code=2).stderr.decode()
    assert not any(path.name.startswith(("out", ".weigh")) for path in source.parent.iterdir())
    return said


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("out.gguf", ["--dtype", "f16"]),
        ("out.gguf", ["--quant", "f16"]),
        ("out-{quant}.gguf", ["--quant", "bf16,f16"]),
        ("out.zt", ["--dtype", "f8_e4m3"]),
        ("out/", ["--dtype", "f16"]),
    ],
)
def test_an_overflow_is_refused(weigh, model, tmp_path, name, flags):
    spoil(model, f"{QUERY}.weight", 70000)
    said = refusal(weigh, model, f"{tmp_path}/{name}", *flags)
    assert "cast.overflow" in said and "--allow-loss non_finite" in said


def test_an_overflow_can_be_allowed(weigh, model, tmp_path):
    spoil(model, f"{QUERY}.weight", 70000)
    weigh("convert", model, tmp_path / "o.npz", "--dtype", "f16", "--allow-loss", "non_finite")
    assert np.load(tmp_path / "o.npz")[f"{QUERY}.weight"].flat[3] == np.inf


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", ["model.norm.weight", f"{QUERY}.weight"])
def test_a_broken_weight_stops_a_mix_and_not_a_copy(weigh, model, tmp_path, name, value):
    spoil(model, name, value)
    for flags in (["--quant", "q8_0"], ["--quant", "bf16"], ["--dtype", "f16"]):
        assert "non_finite]" in refusal(weigh, model, tmp_path / "out.gguf", *flags)
    weigh("convert", model, tmp_path / "copy.npz", "--dtype", "f32")
    assert np.array_equal(np.load(tmp_path / "copy.npz")[name].flat[3], value, equal_nan=True)


@pytest.mark.parametrize("through", ["a.gguf", "a.zt"])
def test_a_cast_gguf_keeps_its_norms_and_runs(weigh, model, tmp_path, through):
    weigh("convert", model, tmp_path / "direct.gguf", "--dtype", "f16")
    weigh("convert", model, tmp_path / "first.gguf")
    weigh("convert", tmp_path / "first.gguf", tmp_path / through, "--dtype", "f16")
    weigh("convert", tmp_path / through, tmp_path / "last.gguf")
    direct, last = tensors_of(tmp_path / "direct.gguf"), tensors_of(tmp_path / "last.gguf")
    assert {n: t.tensor_type for n, t in last.items()} == {
        n: t.tensor_type for n, t in direct.items()
    }
    assert gguf.GGUFReader(tmp_path / "last.gguf").fields["general.file_type"].contents() == 1
    line = ["llama-completion", "-m", tmp_path / "last.gguf", "-p", "a", "-n", "1", "-no-cnv"]
    subprocess.run(line, check=True, capture_output=True, stdin=subprocess.DEVNULL)


def test_a_named_weights_file_is_mapped_by_the_config_beside_it(weigh, model, tmp_path):
    for source, name in [(model, "folder.gguf"), (model / "model.safetensors", "file.gguf")]:
        weigh("convert", source, tmp_path / name, "--quant", "q8_0")
    assert (tmp_path / "file.gguf").read_bytes() == (tmp_path / "folder.gguf").read_bytes()
    for flag in ["--raw", "--wrap"]:
        done = weigh("convert", model, tmp_path / "own.gguf", flag, "--force")
        assert b"llama.cpp will not load" in done.stderr


def test_only_a_ternary_model_becomes_trit_unasked(weigh, model, tmp_path):
    for source in [model, model / "model.safetensors"]:
        assert "ternary.untrained" in refusal(weigh, source, tmp_path / "out.trit")
    weigh("convert", model, tmp_path / "asked.trit", "--allow-loss", "ternary")


def test_four_bit_codes_are_not_rounded_again_unasked(weigh, tmp_path):
    (source := tmp_path / "gptq").mkdir()
    words = np.random.default_rng(1).integers(0, 2**31, (32, 8), "i4")
    stored = {"m.qweight": words, "m.qzeros": np.full((2, 1), 0x77777777, "i4")}
    save_file(stored | {"m.scales": np.ones((2, 8), "f2")}, source / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    (source / "config.json").write_text(json.dumps({"quantization_config": settings}))
    for mix in ["q4_1", "q4_k_m", "q3_k_m"]:
        assert "mix.requantize" in refusal(weigh, source, tmp_path / "out.zt", "--quant", mix)
    weigh("convert", source, tmp_path / "wider.zt", "--quant", "q5_0")
    weigh("convert", source, tmp_path / "asked.zt", "--quant", "q4_0", "--allow-requantize")


def test_an_option_acts_or_is_refused(weigh, model, tmp_path):
    weigh("convert", model, source := tmp_path / "a.gguf")
    idle = [
        (source, "out.gguf", ["--tokenizer", model]),
        (source, "out.gguf", ["--pre-tokenizer", "gpt-2"]),
        (model, "out.zt", ["--pre-tokenizer", "gpt-2"]),
        (model, "out.npz", ["--tokenizer", model]),
        (model, "out.gguf", ["--embed-dtype", "bf16"]),
        (model, "out.gguf", ["--compress"]),
    ]
    for start, name, flags in idle:
        assert f"error: {flags[0]}: " in refusal(weigh, start, tmp_path / name, *flags)
    misspelt = ["--quant", "q4_0", "--tensor-type", "atn_v=q8_0"]
    assert "mix.pattern" in refusal(weigh, source, tmp_path / "out.gguf", *misspelt)
    weigh("convert", source, tmp_path / "b.gguf", *misspelt, "--allow-loss", "unmatched_patterns")
    (model / "chat_template.jinja").write_text("new")
    weigh("convert", source, f"{tmp_path}/back/", "--tokenizer", model)
    assert (tmp_path / "back/chat_template.jinja").read_text() == "new"


def test_the_config_names_the_type_that_was_written(weigh, model, tmp_path):
    text = (model / "config.json").read_text()
    weigh("convert", model, f"{tmp_path}/half/", "--dtype", "f16")
    assert (tmp_path / "half/config.json").read_text() == text.replace("bfloat16", "float16")
    weigh("convert", model, tmp_path / "a.gguf", "--quant", "q8_0")
    weigh("convert", tmp_path / "a.gguf", f"{tmp_path}/back/", "--dtype", "bf16")
    assert json.loads((tmp_path / "back/config.json").read_text())["dtype"] == "bfloat16"
    assert "does not run" in refusal(weigh, model, f"{tmp_path}/out/", "--dtype", "f8_e4m3")


def test_weights_get_the_name_that_their_library_looks_for(weigh, tmp_path):
    (unet := tmp_path / "unet").mkdir()
    save_file({"conv.weight": np.ones((2, 2), "f4")}, unet / "diffusion_pytorch_model.safetensors")
    (unet / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    for source in [unet, adapter(tmp_path / "adapter")]:
        weigh("convert", source, archive := source.with_suffix(".zt"))
        weigh("convert", archive, f"{source}-copy/")
        copied = {path.name for path in tmp_path.glob(f"{source.name}-copy/*")}
        assert copied == {path.name for path in source.iterdir()}


def test_an_adapter_beside_the_weights_is_merged_once(weigh, model, tmp_path):
    weigh("convert", model, f"{tmp_path}/expected/", "--lora", adapter(tmp_path / "adapter"))
    expected = {path.name: path.read_bytes() for path in (tmp_path / "expected").iterdir()}
    # Only an adapter from elsewhere gives the model a new name.
    expected["config.json"] = (model / "config.json").read_bytes()
    assert expected["model.safetensors"] != (model / "model.safetensors").read_bytes()
    adapter(model)
    for name, flags in [("unasked", []), ("named", ["--lora", model])]:
        weigh("convert", model, f"{tmp_path}/{name}/", *flags)
        assert {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} == expected


def test_a_replaced_folder_keeps_nothing_that_would_change_the_new_model(weigh, model, tmp_path):
    shutil.copytree(model, old := tmp_path / "old")
    (old / "additional_chat_templates").mkdir()
    stale = ["tokenizer.json", "generation_config.json", "additional_chat_templates/a.jinja"]
    for name in [*stale, "notes.txt"]:
        (old / name).write_text("{}")
    save_file({"w": np.ones(1, "f4")}, bare := tmp_path / "bare.safetensors")
    assert b"output.stale" in weigh("convert", bare, f"{old}/", "--force", code=2).stderr
    assert all((old / name).exists() for name in stale)
    weigh("convert", model, f"{old}/", "--force")
    left = {path.name for path in old.rglob("*") if path.is_file()}
    assert left == {path.name for path in model.iterdir()} | {"notes.txt"}


def test_a_shard_s_name_stands_for_the_whole_set(weigh, model, tmp_path):
    weigh("convert", model, tmp_path / "a/m.gguf", "--max-shard-size", "200KB")
    first = min((tmp_path / "a").iterdir())
    weigh("meta", first, "--set", "general.name=x", "-o", tmp_path / "b" / first.name)
    for part in (tmp_path / "a").iterdir():
        assert list(tensors_of(tmp_path / "b" / part.name)) == list(tensors_of(part))
    assert "output.shard_name" in refusal(weigh, model, tmp_path / "out-00001-of-00002.gguf")
