"""`weigh merge` against mergekit's stored results, across formats, and what it refuses."""

import json
import shutil

import catalog
import conversions
import numpy as np
import peft
import pytest
import rerun_mergekit as mergekit
import tiny_models as tiny
import torch
from catalog.layer_lists import LLAMA3
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def home(weigh, tmp_path_factory):
    home = mergekit.build_models(tmp_path_factory.mktemp("merge"))
    for name in "a", "b":
        weigh("convert", home / name, home / f"{name}.gguf")
    weigh("merge", home / "a", home / "b", "-o", f"{home}/mean/")
    return home


@pytest.fixture
def other(home, tmp_path):
    """A copy of `b` to change."""
    return shutil.copytree(home / "b", tmp_path / "other")


@pytest.mark.parametrize("method", mergekit.CASES)
def test_each_method_gives_mergekits_tensors(weigh, home, method, tmp_path):
    weigh("merge", *mergekit.arguments(method, home), "-o", f"{tmp_path}/out/")
    expected = json.loads(mergekit.RECORD.read_text())[method]
    assert mergekit.products(tmp_path / "out") == pytest.approx(expected, rel=3e-7, abs=3e-5)


@pytest.mark.parametrize("pair", ["a b", "a b.gguf", "a.gguf b", "a.gguf b.gguf"])
def test_a_folder_and_a_gguf_merge_alike(weigh, home, pair, tmp_path):
    weigh("merge", *pair.split(), "-o", out := tmp_path / "out.gguf", cwd=home)
    weigh("diff", home / "mean", out)


def test_a_checkpoint_without_a_tokenizer_takes_the_next_models(weigh, home, other, tmp_path):
    (other / "tokenizer.json").unlink()
    done = weigh("merge", other, home / "a", "-o", f"{tmp_path}/out/")
    assert b"has no tokenizer" in done.stderr and b"merged 2 models: linear" in done.stdout
    assert (tmp_path / "out/tokenizer.json").read_text() == (home / "a/tokenizer.json").read_text()
    weigh("merge", other, home / "a", "-o", tmp_path / "out.gguf")
    weigh("diff", home / "mean", tmp_path / "out.gguf")


def test_quantized_models_merge_into_one_that_runs(weigh, home, tmp_path):
    for name in "a", "b":
        weigh("convert", home / name, tmp_path / f"{name}.gguf", "--quant", "q8_0")
    expected = catalog.compute(mergekit.ROW, catalog.load(mergekit.ROW, home / "mean")[0])
    for flags in [], ["--quant", "q8_0"]:
        weigh("merge", "a.gguf", "b.gguf", "-o", "out.gguf", "--force", *flags, cwd=tmp_path)
        logits = conversions.run_text(mergekit.ROW, tmp_path / "out.gguf")
        assert tiny.relative_error(logits, expected) < 0.05


def test_a_set_and_workers_give_the_bytes_of_one_run(weigh, home, tmp_path):
    def merge(out, *flags, code=0):
        line = [home / "a", home / "b", "--method", "slerp", "--max-shard-size", "60KB", *flags]
        return weigh("merge", *line, "-o", tmp_path / out, code=code)

    merge("set/m-{quant}.gguf", "--quant", "q4_0,q8_0")
    shared = ["shared/m-q8_0.gguf", "--quant", "q8_0"]
    for worker in "1/2", "2/2":
        merge(*shared, "--worker", worker)
    # Other weights make another plan, whose headers are the same.
    merge(*shared, "--weights", "1,2", "--finish", code=2)
    merge(*shared, "--finish")
    shards = sorted((tmp_path / "shared").iterdir())
    assert len(shards) > 1
    assert all(it.read_bytes() == (tmp_path / "set" / it.name).read_bytes() for it in shards)


def test_slerp_rounds_alike_on_any_number_of_threads(weigh, tmp_path):
    for name in "a", "b":
        save_file({"w": catalog.noise(name, [1100, 1001]) + 0.5}, tmp_path / f"{name}.safetensors")
    line = ["merge", "a.safetensors", "b.safetensors", "--method", "slerp", "-o"]
    for threads in 1, 3:
        weigh(*line, f"{threads}.safetensors", "--threads", threads, cwd=tmp_path)
    a, b, one, three = (load_file(tmp_path / f"{name}.safetensors")["w"] for name in "ab13")
    angle = torch.cosine_similarity(a.double().ravel(), b.double().ravel(), dim=0).acos()
    assert torch.equal(one, three)
    torch.testing.assert_close(one, ((a + b) * (angle / 2).sin() / angle.sin()).float())


def test_every_input_is_checked_and_spared_and_a_dry_run_reads_none(weigh, home, tmp_path):
    weigh("convert", home / "b", packed := tmp_path / "b.zt")
    line = ["merge", home / "a", "--method", "task_arithmetic", "--force"]
    for rest in [packed, "--base", home / "base"], ["--base", packed]:
        assert b"output.is_input" in weigh(*line, *rest, "-o", packed, code=2).stderr
    data = bytearray(packed.read_bytes())
    data[data.index(tiny.all_weights(home / "b")["model.norm.weight"].numpy().tobytes())] ^= 1
    packed.write_bytes(data)
    assert b"digest" in weigh(*line, "--base", packed, "-o", tmp_path / "o.zt", code=2).stderr

    save_file({"w": torch.full([4], np.nan)}, broken := tmp_path / "nan.safetensors")
    line = ["merge", broken, broken, "--method", "slerp", "-o", tmp_path / "o.zt"]
    weigh(*line, "--dry-run")
    assert b"merge.non_finite" in weigh(*line, code=2).stderr
    assert not (tmp_path / "o.zt").exists()


def swap_two_tokens(folder):
    definition = json.loads((folder / "tokenizer.json").read_text())
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))


def settings(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def weights(changes):
    return lambda folder: tiny.edit_weights(folder, lambda all: all | changes)


@pytest.mark.parametrize("first", ["a", "a.gguf"])
@pytest.mark.parametrize(
    "change, named",
    [
        (swap_two_tokens, "--allow-loss vocabulary"),
        (settings(rope_parameters={"rope_type": "default", "rope_theta": 5e5}), "rope.freq_base"),
        (settings(rope_parameters=LLAMA3 | {"rope_theta": 1e4}), "rope_scaling"),
        (settings(num_attention_heads=8, num_key_value_heads=4, head_dim=8), "head_count is 8"),
        (settings(hidden_act="gelu"), 'hidden_act differs: here it is "gelu"'),
        (weights({"model.norm.weight": torch.ones(32)}), "norm.weight"),
        (weights({"v_head.weight": torch.ones(1, 64)}), "v_head.weight"),
    ],
)
def test_models_that_differ_are_refused_by_name(weigh, home, other, first, change, named):
    change(other)
    done = weigh("merge", home / first, other, "-o", other / "out.gguf", "--dry-run", code=2)
    assert named in done.stderr.decode()


def test_yarn_from_another_length_is_refused(weigh, home, other, tmp_path):
    first = shutil.copytree(home / "a", tmp_path / "first")
    for folder, length in (first, 64), (other, 32):
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": length}
        tiny.edit_json(folder / "config.json", rope_parameters=yarn | {"rope_theta": 1e4})
    done = weigh("merge", first, other, "-o", f"{tmp_path}/out/", code=2)
    assert b"original_context_length is 32 here, and 64" in done.stderr


def test_decoded_mlx_weights_are_written_as_bf16(weigh, home, tmp_path):
    weigh("convert", home / "a", f"{tmp_path}/mlx/", "--quant", "mlx_8bit")
    weigh("merge", tmp_path / "mlx", home / "b", "-o", f"{tmp_path}/out/")
    merged, expected = tiny.all_weights(tmp_path / "out"), tiny.all_weights(home / "mean")
    assert merged["lm_head.weight"].dtype == torch.bfloat16
    assert (merged["lm_head.weight"] - expected["lm_head.weight"]).norm() < (
        0.02 * expected["lm_head.weight"].norm()
    )


def test_the_same_settings_in_other_words_pass(weigh, home, other):
    older = {"rope_theta": 10000, "rope_scaling": None, "max_position_embeddings": 128}
    tiny.edit_json(other / "config.json", ["rope_parameters", "head_dim"], **older)
    tiny.edit_json(other / "tokenizer_config.json", padding_side="left")
    tiny.edit_weights(other, lambda all: all | {"v_head.weight": torch.ones(1, 64)})
    weigh("merge", home / "a", other, "-o", f"{other}-out/", "--exclude", "v_head")
    weigh("diff", home / "mean", f"{other}-out")


def test_a_tied_model_gets_a_head_and_keeps_its_own_adapter(weigh, home, other, tmp_path):
    tiny.edit_weights(other, lambda all: {k: all[k] for k in all if k != "lm_head.weight"})
    tiny.edit_json(other / "config.json", tie_word_embeddings=True)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(catalog.load(mergekit.ROW, other)[0], config)
    adapted.save_pretrained(other)
    ours, theirs = adapted.merge_and_unload().state_dict(), tiny.all_weights(home / "a")
    weigh("merge", other, home / "a", "-o", f"{tmp_path}/out/")
    merged = catalog.load(mergekit.ROW, tmp_path / "out")[0].state_dict()
    torch.testing.assert_close(merged, {name: (ours[name] + theirs[name]) / 2 for name in ours})


@pytest.mark.parametrize(
    "line, message",
    [
        ("a", "two models or more"),
        ("a b --weights 1", "2 models need 2 weights"),
        ("a b --weights -1,1", "sum must not be zero"),
        ("a b --weights nan,1", "finite"),
        ("a b base --method slerp", "slerp takes two"),
        ("a b --method task_arithmetic", "pass --base"),
        ("a b --base base", "only task_arithmetic"),
    ],
)
def test_options_that_do_not_fit_are_refused(weigh, home, line, message):
    done = weigh("merge", *line.split(), "-o", "out.gguf", cwd=home, code=2)
    assert message in done.stderr.decode()


def test_indices_must_agree_and_adapters_are_refused(weigh, tmp_path):
    def merge(first, second, code):
        for name, tensors in ("a", first), ("b", second):
            save_file(tensors, tmp_path / f"{name}.safetensors")
        line = ["merge", "a.safetensors", "b.safetensors", "-o", "out.zt", "--force"]
        return weigh(*line, cwd=tmp_path, code=code).stderr

    ids, factor = torch.arange(5), {"q.lora_A.weight": torch.ones(2, 2)}
    merge({"ids": ids}, {"ids": ids}, 0)
    assert b"merge.not_weights" in merge({"ids": ids}, {"ids": ids + 1}, 2)
    assert b"merge.adapter" in merge(factor, factor, 2)
