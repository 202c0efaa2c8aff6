"""Every option works with every other: a run with many equals its steps taken one at a time."""

import json
import random
import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from test_s3 import contents, prefix, store  # noqa: F401

# ruff: noqa: F811

SOURCES = ["model/", "model.gguf", "model.zt"]
POLICIES = [[], ["--dtype", "f16"], ["--quant", "q4_k_m"], ["--quant", "q8_0,q4_0,f16"]]
DESTINATIONS = ["m.gguf", "m.zt", "m.safetensors", "m/", "m.hrry"]
DIVISIONS = {
    "whole": [[]],
    "resumed": [["--worker", "2/3"], ["--resume"]],
    "workers": [["--worker", "2/2"], ["--worker", "1/2"], ["--finish"]],
}
# safetensors holds no blocks, and Hurray has few kinds of them and no shards.
REASONS_IN_THE_FORMATS = r"\[safetensors\.dtype\]|\[hurray\.type\]|hurray has no shards"


def combinations(count):
    draw = random.Random(17).choice
    for _ in range(count):
        yield {
            "source": draw(SOURCES),
            "merges": draw([False, True]),
            "policy": draw([*POLICIES, POLICIES[-1]]),
            "name": draw(DESTINATIONS[:2] + DESTINATIONS),
            "shards": draw([[], ["--max-shard-size", "200KB"]]),
            "is_remote": draw([False, False, True]),
            "division": draw(list(DIVISIONS)),
            "verify": draw([[], ["--verify"]]),
        }


@pytest.fixture(scope="module")
def inputs(weigh, fixtures, tmp_path_factory):
    """Each source in f32, so that a merge saved on the way is not rounded; and each merged."""
    home = tmp_path_factory.mktemp("inputs")
    weigh("convert", fixtures / "tiny/tiny-mistral", f"{home}/model/", "--dtype", "f32")
    noise, query = np.random.default_rng(0), "base_model.model.model.layers.1.self_attn.q_proj"
    shapes = {f"{query}.lora_A.weight": (2, 96), f"{query}.lora_B.weight": (192, 2)}
    (home / "adapter").mkdir()
    pair = {name: noise.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    save_file(pair, home / "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (home / "adapter/adapter_config.json").write_text(json.dumps(config))
    for name in SOURCES[1:]:
        weigh("convert", home / "model", home / name)
    for name in SOURCES:
        weigh("convert", home / name, f"{home}/merged/{name}", "--lora", home / "adapter")
    return home


def attempt(weigh, *arguments):
    """The reason why a conversion is refused, or None."""
    try:
        weigh("convert", *arguments, "--no-sync")
    except AssertionError as refusal:
        reason = re.search(REASONS_IN_THE_FORMATS, str(refusal))
        assert reason, refusal
        return reason[0]
    return None


@pytest.mark.parametrize("case", list(combinations(70)), ids=lambda case: case["name"])
def test_a_run_equals_its_steps(weigh, inputs, prefix, tmp_path, case):
    policy, name, shards = case["policy"], case["name"], case["shards"]
    mixes = policy[1].split(",") if "--quant" in policy else []
    is_set = len(mixes) > 1
    merged = inputs / ("merged" if case["merges"] else "") / case["source"]
    steps = {f"{mix}-{name}": ["--quant", mix] for mix in mixes} if is_set else {name: policy}
    refusals = {
        attempt(weigh, merged, f"{tmp_path}/steps/{file}", *flags, *shards)
        for file, flags in steps.items()
    } - {None}

    place = prefix.address if case["is_remote"] else tmp_path / "run"
    job = [inputs / case["source"], f"{place}/{'{quant}-' * is_set}{name}", *policy, *shards]
    job += case["verify"] + ["--lora", inputs / "adapter"] * case["merges"]
    refused = {attempt(weigh, *job, *share) for share in DIVISIONS[case["division"]]} - {None}
    written = prefix.contents() if case["is_remote"] else contents(tmp_path / "run")
    if refusals:
        assert refused and refused <= refusals and not written
    else:
        assert not refused and written and written == contents(tmp_path / "steps")
    assert not prefix.open_uploads()


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_set_in_shards_by_workers_has_the_bytes_of_lone_runs(
    weigh,
    inputs,
    prefix,
    tmp_path,
    is_remote,
):
    mixes, flags = ["q8_0", "q4_k_m", "q5_0"], ["--max-shard-size", "60KB", "--no-sync"]
    for mix in mixes:
        weigh("convert", inputs / "model", tmp_path / f"lone/{mix}/m.gguf", "--quant", mix, *flags)
    place = prefix.address if is_remote else tmp_path / "set"
    job = ["convert", inputs / "model", f"{place}/{{quant}}/m.gguf", "--quant", ",".join(mixes)]
    for worker in ["1/3", "3/3"]:
        weigh(*job, *flags, "--worker", worker)
    assert b"shard.unfinished" in weigh(*job, *flags, "--finish", code=2).stderr
    assert b"kept" in weigh(*job, *flags, "--resume", "--verify").stderr
    written = prefix.contents() if is_remote else contents(place)
    assert len(written) > 2 * len(mixes) and written == contents(tmp_path / "lone")


@pytest.mark.parametrize("name", ["m.gguf", "m.zt", "m.hrry"])
def test_a_lone_mix_reports_the_error_that_a_set_does(weigh, inputs, tmp_path, name):
    lone = weigh.json("convert", inputs / "model", tmp_path / name, "--quant", "q4_0")
    pattern = tmp_path / f"{{quant}}-{name}"
    both = weigh.json("convert", inputs / "model", pattern, "--quant", "q8_0,q4_0")["mixes"]
    assert 0 < both[0]["relative_error"] < lone["relative_error"] == both[1]["relative_error"] < 0.1
    assert lone["tensors"] == both[1]["tensors"]
