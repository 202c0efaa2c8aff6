"""The folders for MLX and vLLM, against mlx-lm and the digests of llmcompressor's output."""

import json

import catalog
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import runtime_families
import runtime_references as references
import tiny_models as tiny
import torch
import transformers
from mlx_lm.utils import load_model
from runtime_references import SCHEMES, TYPES, digest, tensors

from bench.range_server import RangeServer

PINNED = json.loads(references.PINNED.read_text())
AFFINE = [f"mlx_{bits}bit" for bits in [2, 3, 4, 5, 6, 8]]
REFUSED = 2
IDS = [1, 50, 7, 82, 33]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = references.experts(tmp_path_factory.mktemp("experts") / "model")
    tiny.write_tokenizer("qwen2", folder)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    return tiny.build("llama", tmp_path_factory.mktemp("dense"), **sizes)


def convert(weigh, source, home, mixes, *flags, **options):
    """Writes a set, and gives its folders."""
    weigh("convert", source, f"{home}/{{quant}}/", "--quant", ",".join(mixes), *flags, **options)
    return [home / mix for mix in mixes]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_tensors(ours, theirs):
    ours, theirs = tensors(ours), tensors(theirs)
    assert {k: v[:2] for k, v in ours.items()} == {k: v[:2] for k, v in theirs.items()}
    assert [name for name in ours if not np.array_equal(ours[name][2], theirs[name][2])] == []


def mlx_options(mix):
    return {"mode": "mxfp4"} if mix == "mlx_mxfp4" else {"bits": int(mix[4])}


def mlx_tokens(folder):
    model, ids = load_model(folder)[0], list(IDS)
    for _ in range(3):
        ids.append(model(mx.array([ids]))[0, -1].argmax().item())
    return ids


def logits(folder):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits.float()


def distance(values, expected):
    return float((values - expected).norm() / expected.norm())


@pytest.mark.parametrize("dtype", TYPES)
def test_awkward_matrices_get_the_references_bytes(weigh, tmp_path, dtype):
    source = references.awkward(tmp_path / "source", TYPES[dtype])
    folders = convert(weigh, source, tmp_path, SCHEMES)
    assert {folder.name: digest(folder) for folder in folders} == PINNED[dtype]

    weights, ours = mx.load(str(source / "model.safetensors")), []
    for group, mixes in [(32, [*AFFINE, "mlx_mxfp4"]), (128, ["mlx_3bit"])]:
        made = convert(weigh, source, tmp_path / str(group), mixes, "--group-size", group)
        ours += [(group, folder) for folder in made]
    for group, folder in ours:
        found = mx.load(str(folder / "model.safetensors"))
        for name, weight in weights.items():
            expected = mx.quantize(weight, group, **mlx_options(folder.name))
            for own, theirs in zip(["weight", "scales", "biases"], expected, strict=False):
                own = found[name.replace("weight", own)]
                assert own.dtype == theirs.dtype and mx.array_equal(own, theirs), (folder, name)


@pytest.mark.parametrize("mix", ["mlx_4bit", "mlx_mxfp4"])
def test_an_expert_model_is_that_of_mlx_lm(weigh, experts, tmp_path, mix):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    weigh("convert", experts, f"{ours}/", "--quant", mix, "--verify")
    options = {f"q_{name}": value for name, value in mlx_options(mix).items()}
    mlx_lm.convert(str(experts), theirs, quantize=True, **options)
    assert_same_tensors(ours, theirs)
    assert config_of(ours).items() >= config_of(theirs).items()
    assert mlx_tokens(ours) == mlx_tokens(theirs)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_expert_model_is_that_of_llmcompressor(weigh, experts, tmp_path, scheme):
    weigh("convert", experts, f"{tmp_path}/out/", "--quant", scheme, "--verify")
    assert digest(tmp_path / "out") == PINNED["experts"][scheme]


def test_smollm2_is_that_of_both_references(weigh, smollm2, tmp_path):
    """Its rows of 576 divide into groups of 64, and not of 128."""
    *for_vllm, ours = convert(weigh, smollm2, tmp_path, [*SCHEMES, "mlx_4bit"])
    assert {folder.name: digest(folder) for folder in for_vllm} == PINNED["smollm2"]
    mlx_lm.convert(str(smollm2), tmp_path / "theirs", quantize=True)
    assert_same_tensors(ours, tmp_path / "theirs")


def test_stacked_experts_are_stored_apart(weigh, experts, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(experts)
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in tensors(tmp_path / "stacked")
    [folder] = convert(weigh, tmp_path / "stacked", tmp_path, ["nvfp4a16"])
    assert digest(folder) == PINNED["experts"]["nvfp4a16"]


def test_a_tower_and_the_experts_are_found_again(tmp_path):
    rows = catalog.rows_of("qwen_vl") | catalog.rows_of("llama")
    for name in ["qwen2_5_vl", "mixtral"]:
        source = catalog.build(rows[name], tmp_path / name)
        runtime_families.check(rows[name], source, tmp_path / f"{name}-fp8")


def test_transformers_runs_each_scheme(weigh, dense, tmp_path):
    expected = logits(dense)
    for folder in convert(weigh, dense, tmp_path, SCHEMES):
        most = 0.12 if "fp8" in folder.name else 0.35
        assert 0.005 < distance(logits(folder), expected) < most, folder.name


def test_a_set_reports_the_error_that_reading_it_back_shows(weigh, dense, tmp_path):
    mixes = ["mlx_3bit", "mlx_mxfp4", *SCHEMES]
    report = weigh.json("convert", dense, f"{tmp_path}/{{quant}}/", "--quant", ",".join(mixes))
    before, module = tiny.all_weights(dense), "model.layers.0.mlp.down_proj"
    for mix, own in zip(mixes, report["mixes"], strict=True):
        weigh("convert", tmp_path / mix, f"{tmp_path}/{mix}-back/", "--dtype", "f32")
        after = tiny.all_weights(tmp_path / f"{mix}-back")
        assert after.keys() == before.keys()
        error = distance(after[f"{module}.weight"], before[f"{module}.weight"].float())
        stated = max(t["relative_error"] for t in own["tensors"] if t["name"].startswith(module))
        assert stated == pytest.approx(error, rel=0.02) and 0.01 < error < 0.25, mix
        assert own["weights"] == pytest.approx(sum(map(torch.numel, before.values())), abs=20)


def test_a_sets_table_names_its_folders(weigh, dense, tmp_path):
    done = weigh("convert", dense, "{quant}/", "--quant", "mlx_4bit,w4a16", cwd=tmp_path)
    assert {b"mlx_4bit/", b"w4a16/"} <= set((done.stdout + done.stderr).split())


@pytest.mark.parametrize("mix", ["mlx_5bit", "nvfp4a16", "fp8_block"])
def test_workers_give_the_same_tensors(weigh, experts, tmp_path, mix):
    [whole] = convert(weigh, experts, tmp_path, [mix])
    command = ["convert", experts, f"{tmp_path}/shards/", "--quant", mix]
    command += ["--max-shard-size", "60KB"]
    for flags in [["--worker", "2/2"], ["--worker", "1/2"], ["--finish"]]:
        weigh(*command, *flags)
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert_same_tensors(tmp_path / "shards", whole)


def test_a_streamed_source_gives_the_same_tensors(weigh, experts, tmp_path):
    with RangeServer(experts) as server:
        env = server.hub_environment(tmp_path) | {"NO_PROXY": "127.0.0.1"}
        for folder in convert(weigh, "hf://o/n", tmp_path, SCHEMES, "--stream", env=env):
            assert digest(folder) == PINNED["experts"][folder.name]


def test_a_merge_is_quantized_as_its_checkpoint_would_be(weigh, dense, tmp_path):
    import peft

    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(dense)
    peft.get_peft_model(model, settings).save_pretrained(tmp_path / "adapter")
    lora, mixes = ["--lora", tmp_path / "adapter"], ["mlx_4bit", "nvfp4a16"]
    weigh("convert", dense, f"{tmp_path}/merged/", *lora)
    in_two = convert(weigh, tmp_path / "merged", tmp_path / "two", mixes)
    for ours, theirs in zip(convert(weigh, dense, tmp_path, mixes, *lora), in_two, strict=True):
        assert_same_tensors(ours, theirs)

    for quantized in in_two:
        command = ["convert", quantized, f"{quantized}-tuned/", *lora]
        assert b"lora.quantized_base" in weigh(*command, code=REFUSED).stderr
        weigh(*command, "--dtype", "bf16")


def test_a_gguf_is_a_source_like_any_other(weigh, dense, tmp_path):
    mixes = ["mlx_4bit", "w4a16"]
    weigh("convert", dense, tmp_path / "bf16.gguf")
    direct = convert(weigh, dense, tmp_path / "direct", mixes)
    from_gguf = convert(weigh, tmp_path / "bf16.gguf", tmp_path, mixes)
    for ours, theirs in zip(from_gguf, direct, strict=True):
        assert_same_tensors(ours, theirs)

    weigh("convert", dense, tmp_path / "q8.gguf", "--quant", "q8_0")
    command = ["convert", tmp_path / "q8.gguf", f"{tmp_path}/again/", "--quant", "fp8_dynamic"]
    assert b"--allow-requantize" in weigh(*command, code=REFUSED).stderr
    weigh(*command, "--allow-requantize")
    assert distance(logits(tmp_path / "again"), logits(dense)) < 0.12


def test_what_stays_as_floats_is_loaded_so(weigh, dense, tmp_path):
    flags = ["--tensor-type", r"0\.self_attn\.k_proj=bf16", "--group-size", 32]
    mlx, vllm = convert(weigh, dense, tmp_path, ["mlx_8bit", "w4a16"], *flags)
    attention = {name.split("attn.")[1] for name in tensors(vllm) if "self_attn" in name}
    # vLLM joins q, k and v.
    assert {"q_proj.weight", "v_proj.weight", "o_proj.weight_packed"} < attention
    assert distance(logits(vllm), logits(dense)) < 0.3
    assert tensors(mlx)["model.layers.0.self_attn.k_proj.weight"][0] == "torch.bfloat16"
    assert mlx_tokens(mlx)[:6] == mlx_tokens(dense)[:6]


def test_a_small_f16_matrix_keeps_its_nvfp4_scales(weigh, tmp_path):
    """compressed-tensors' global scale overflows here, and it then loses every weight."""
    weights = {"model.layers.0.o_proj.weight": references.noise(1, 16, 64) / 64}
    source = references.save(tmp_path / "in", {"model_type": "llama"}, weights, torch.float16)
    report = weigh.json("convert", source, f"{tmp_path}/{{quant}}/", "--quant", "nvfp4a16")
    assert report["mixes"][0]["relative_error"] < 0.11


LAYER = "model.layers.0.mlp."
PLAIN = {LAYER + "down_proj.weight": torch.ones(4, 128)}
NAN = {LAYER + "down_proj.weight": torch.ones(4, 128).index_fill(1, torch.tensor(99), torch.nan)}


@pytest.mark.parametrize(
    ("model_type", "weights", "arguments", "words"),
    [
        ("llama", PLAIN, "out.safetensors --quant mlx_4bit", "is a folder"),
        ("llama", PLAIN, "out/ --quant w4a16 --group-size 48", "32, 64 or 128"),
        ("llama", PLAIN, "out/ --quant nvfp4a16 --group-size 32", "offer a choice"),
        ("llama", PLAIN, "out/ --quant w4a16 --pure", "only to llama.cpp's"),
        ("llama", PLAIN, "out/ --quant w4a16 --tensor-type down=q8_0", "not q8_0"),
        ("llama", PLAIN, "out/ --quant w4a16 --tensor-type up=f16", "matches no tensor"),
        ("llama", PLAIN, "out/{quant}/ --quant w4a16,q8_0", "either GGUF files"),
        ("novel", PLAIN, "out/ --quant w4a16", "untested_family"),
        ("novel", PLAIN, "out/ --quant mlx_4bit", "'novel'"),
        ("llama", {LAYER + "up_proj.weight": torch.ones(4, 96)}, "out/ --quant w4a16", "--group"),
        (
            "llama",
            PLAIN | {LAYER + "experts.0.down_proj.weight": torch.ones(4, 96)},
            "out/ --quant w4a16",
            "every expert",
        ),
        (
            "llama",
            PLAIN | {LAYER + "experts.down_proj": torch.ones(2, 4, 128)},
            "out/ --quant w4a16",
            "stacked",
        ),
        *[("llama", NAN, f"out/ --quant {mix}", "NaN") for mix in ["mlx_4bit", *SCHEMES]],
    ],
)
def test_what_would_not_load_is_refused(weigh, tmp_path, model_type, weights, arguments, words):
    source = references.save(tmp_path / "in", {"model_type": model_type}, weights, torch.bfloat16)
    done = weigh("convert", source, *arguments.split(), cwd=tmp_path, code=REFUSED)
    assert words in done.stderr.decode()
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
