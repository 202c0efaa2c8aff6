"""`calibrate` against llama-imatrix and plain autograd, and what a conversion makes of its file."""

import os
import re
import subprocess
import sys

import catalog
import gguf_file
import numpy as np
import pytest
import tiny_models as tiny
import torch
from conftest import required_path

import weighbridge as wb
from weighbridge.torch import load_file

WIDE = {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 512}
ROWS = {
    row.model_class: row
    for module in catalog.modules()
    for row in reversed(catalog.rows_of(module).values())
    # They need timm, audio, or a tokenizer that their rows lack.
    if not row.model_class.startswith(("Gemma3n", "VoxtralRealtime", "UMT5"))
}
# One of each way to multiply by a weight. `CALIBRATE_ALL=1` takes every class.
CLASSES = """GPT2LMHeadModel GptOssForCausalLM Llama4ForConditionalGeneration DeepseekV3ForCausalLM
NemotronHForCausalLM HrmTextForCausalLM T5ForConditionalGeneration BertModel
Gemma4ForConditionalGeneration""".split()
# The model never multiplies by MLA's keys as llama.cpp does, and no gradient reaches the others.
UNMEASURED = re.compile(r"attn_k_b|indexer|compressor|^cls|^dense_")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(" ".join(tiny.CORPUS).split()))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def correlate(weights):
        """Embeddings of low rank, as feedback needs, and one matrix that matters far more."""
        table = catalog.noise("a", [640, 16]) @ catalog.noise("b", [16, 256]) / 4
        weights["model.embed_tokens.weight"] += table.bfloat16()
        weights["model.layers.0.mlp.down_proj.weight"] *= 8
        return weights

    folder = tiny.build("llama", tmp_path_factory.mktemp("wide") / "model", **WIDE)
    tiny.edit_weights(folder, correlate)
    return folder


@pytest.fixture(scope="module")
def statistics(model, text):
    wb.calibrate(model, path := model.parent / "statistics.gguf", text=text, tokens=2048)
    return path


def types(path):
    return {name: tensor[0] for name, tensor in gguf_file.read(path)[1].items()}


def ids_of(model, text):
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(model)
    return torch.tensor(tokenizer(text.read_text()[:20_000]).input_ids[:1024]).view(2, -1)


def divergence_between(before, after):
    return (before.softmax(-1) * (before.log_softmax(-1) - after.log_softmax(-1))).sum(-1).mean()


@pytest.mark.parametrize("family", ["llama", "qwen35moe"])
def test_the_importance_matrix_is_llama_imatrixs(tmp_path, text, family):
    folder = tiny.build(family, tmp_path / "model", max_position_embeddings=512)
    wb.convert(folder, base := tmp_path / "base.gguf", dtype="f32")
    wb.calibrate(folder, tmp_path / "ours.gguf", text=text, tokens=1024)
    flags = ["-c", 512, "--chunks", 2, "--no-ppl", "--process-output", *tiny.EXACT]
    tiny.run("llama-imatrix", "-m", base, "-f", text, "-o", tmp_path / "theirs.gguf", *flags)
    ours, theirs = (wb.open(tmp_path / f"{side}.gguf").numpy() for side in ("ours", "theirs"))
    assert len(theirs) > 20
    for name in theirs:
        assert tiny.relative_error(ours[name].ravel(), theirs[name].ravel()) < 0.01, name


def test_llama_quantize_reads_it_as_we_do(model, statistics, tmp_path):
    wb.convert(model, base := tmp_path / "base.gguf")
    quantize = required_path("LLAMA_CPP_BUILD") / "llama-quantize"
    tiny.run(quantize, "--imatrix", statistics, base, theirs := tmp_path / "theirs.gguf", "q3_k_m")
    wb.convert(model, ours := tmp_path / "ours.gguf", quant="q3_k_m", imatrix=statistics)
    assert gguf_file.read(ours)[1] == gguf_file.read(theirs)[1]


def test_sensitivities_predict_the_divergence(model, statistics, text):
    """Noise of variance v on a matrix diverges by v/2 times the sum of its sensitivities."""
    loaded = catalog.load(ROWS["LlamaForCausalLM"], model)[0].requires_grad_(False)
    ids = ids_of(model, text)
    before, found = loaded(ids).logits, wb.open(statistics)
    pairs = {"layers.1.mlp.up_proj": "blk.1.ffn_up", "layers.0.mlp.gate_proj": "blk.0.ffn_gate"}
    for module, name in pairs.items():
        weight = loaded.model.get_submodule(module).weight
        weight += (noise := catalog.noise(name, weight.shape) / 200)
        divergence = divergence_between(before, loaded(ids).logits)
        weight -= noise
        predicted = found[f"{name}.weight.sensitivity"].numpy().sum() / 200**2 / 2
        assert 0.6 < predicted / divergence < 1.6, name


@pytest.mark.parametrize("name", ROWS if os.environ.get("CALIBRATE_ALL") else CLASSES)
def test_a_familys_matrices_get_statistics(tmp_path, text, name):
    folder = catalog.build(ROWS[name], tmp_path / "model")
    wb.calibrate(folder, path := tmp_path / "statistics.gguf", text=text, tokens=96)
    options = {"quant": "q4_0", "calibration": path, "no_mmproj": True, "allow_requantize": True}
    options["allow_loss"] = ["prefix_lm"]
    report, found = wb.convert(folder, tmp_path / "m.gguf", **options), wb.open(path)
    quantized = [row["name"] for row in report.tensors if row["type"].startswith("q")]
    drafts = tuple(
        it["name"].partition("nextn")[0] for it in report.tensors if "nextn" in it["name"]
    )
    lacking = [it for it in quantized if f"{it}.sensitivity" not in found]
    assert quantized
    assert [it for it in lacking if not (UNMEASURED.search(it) or it.startswith(drafts))] == []


def test_the_command_needs_no_text_and_repeats_itself(model, tmp_path):
    command = [sys.executable, "-m", "weighbridge", "calibrate", model, tmp_path / "a.gguf"]
    done = subprocess.run([*command, "--tokens", "48"], capture_output=True, check=True)
    assert b"100%" in done.stderr
    wb.calibrate(model, tmp_path / "b.gguf", tokens=48)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    assert subprocess.run(command, capture_output=True).returncode == 2


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00"])
def test_a_text_that_is_none_is_refused(model, tmp_path, content):
    (text := tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(wb.Error, match="no text|not UTF-8"):
        wb.calibrate(model, tmp_path / "a.gguf", text=text)
    for destination in text, model / "model.safetensors", model / "config.json":
        with pytest.raises(wb.Error, match="belongs to a model"):
            wb.calibrate(model, destination, text=text, force=True)


def test_each_step_brings_the_model_closer(model, statistics, text, tmp_path):
    loaded = catalog.load(ROWS["LlamaForCausalLM"], model)[0].requires_grad_(False)
    ids = ids_of(model, text)
    before = loaded(ids).logits

    def error(**options):
        report = wb.convert(model, path := tmp_path / "m.gguf", force=True, **options)
        loaded.load_state_dict(load_file(path, names="hf", dtype="f32"))
        return report.bytes, divergence_between(before, loaded(ids).logits)

    size, plain = error(quant="q3_k_m", imatrix=statistics)
    fitted_size, fitted = error(size=size, calibration=statistics)
    assert 0.99 * size <= fitted_size <= size and fitted < plain / 2
    # Feedback passes from block to block of a row, and the embeddings get none.
    spared = {"quant": "q4_0", "token_embedding_type": "f16"}
    size, plain = error(**spared, imatrix=statistics)
    same, fed_back = error(**spared, calibration=statistics)
    assert same == size and fed_back < plain / 2


def test_the_bytes_depend_on_nothing_else(weigh, model, statistics, tmp_path):
    flags = ["--calibration", statistics, "--force", "--no-sync"]
    weigh("convert", model, tmp_path / "m-{quant}.gguf", "--bpw", "2.5,4.25", *flags)
    ways = [
        ({}, ["--threads", 1]),
        ({}, ["--memory", "8MiB"]),
        ({"WEIGHBRIDGE_SIMD": "scalar"}, []),
    ]
    for env, more in ways:
        weigh("convert", model, tmp_path / "m.gguf", "--bpw", 4.25, *flags, *more, env=env)
        assert (tmp_path / "m.gguf").read_bytes() == (tmp_path / "m-4.25bpw.gguf").read_bytes()
    assert any(name.startswith("IQ2") for name in types(tmp_path / "m-2.5bpw.gguf").values())


def test_a_dry_run_gives_a_file_of_types(weigh, model, statistics, tmp_path):
    flags = ["--size", "900KB", "--calibration", statistics, "--tensor-type", "attn_v=q8_0"]
    weigh("convert", model, sized := tmp_path / "sized.gguf", *flags)
    assert types(sized)["blk.1.attn_v.weight"] == "Q8_0"
    (rules := tmp_path / "types.txt").write_bytes(
        weigh("convert", model, "x.gguf", *flags, "--dry-run").stdout
    )
    flags = ["--quant", "q4_k_m", "--calibration", statistics, "--tensor-type-file", rules]
    weigh("convert", model, named := tmp_path / "named.gguf", *flags)
    assert gguf_file.read(named)[1] == gguf_file.read(sized)[1]


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_too_small_a_size_names_the_smallest(model, statistics, tmp_path, is_calibrated):
    options = {"calibration": statistics} if is_calibrated else {}
    with pytest.raises(wb.Error, match="mix.size") as refusal:
        wb.convert(model, tmp_path / "m.gguf", size=1000, **options)
    least = int(re.findall(r"smallest is (\d+)", str(refusal.value))[0])
    assert (
        0.99 * least < wb.convert(model, tmp_path / "m.gguf", size=least, **options).bytes <= least
    )
    with pytest.raises(wb.Error, match="mix.size"):
        wb.convert(model, tmp_path / "n.gguf", size=least - 1, **options)


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 256}]
)
def test_another_models_statistics_are_refused(statistics, tmp_path, change):
    other = tiny.build("llama", tmp_path / "model", **WIDE | change)
    with pytest.raises(wb.Error, match=r"blk\.\d\.\w+\.weight"):
        wb.convert(other, tmp_path / "m.gguf", bpw=4, calibration=statistics)


@pytest.mark.parametrize("suffix", ["in_sum2", "sensitivity", "in_factor"])
def test_statistics_that_are_not_finite_are_refused(model, statistics, tmp_path, suffix):
    found = wb.open(statistics)
    tensors = found.numpy()
    tensors[f"blk.1.ffn_up.weight.{suffix}"].flat[3] = np.nan
    wb.convert(wb.Model(tensors, found.metadata), bad := tmp_path / "bad.gguf", raw=True)
    with pytest.raises(wb.Error, match="blk.1.ffn_up.weight"):
        wb.convert(model, tmp_path / "m.gguf", quant="q4_k_m", calibration=bad)


def test_the_binary_says_what_to_install(weigh):
    done = weigh("calibrate", "model/", "out.gguf", "--text", "a.txt", code=2)
    assert b"pip install '.[calibrate]'" in done.stderr
