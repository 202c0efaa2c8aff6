"""Each setting either reaches mlx-lm as transformers understands it, or is a named loss.

CI checks a few model types. `MLX_LAYOUTS=all` checks every one.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess

import catalog
import mlx.core as mx
import numpy as np
import pytest
import tiny_models as tiny
from mlx_lm.utils import load_model
from setting_changes import changed, changes
from test_mlx_layouts import KINDS, OTHERS, build

SOME = "qwen/qwen3_moe gemma/gemma2 gemma/gemma3-vision gpt2/gpt2 llama/mistral mamba/mamba2"
ROWS = (f"{KINDS} {OTHERS}" if os.environ.get("MLX_LAYOUTS") == "all" else SOME).split()
TOLERATED = {
    # The published model has this, and is accepted with the rounding, as it is for llama.cpp.
    "gpt_oss/gpt-oss": ["yarn.truncate"],
    # That takes all experts of the chosen groups, and mlx-lm ranks others above a negative one.
    "deepseek/v3": ["no num_experts_per_tok"],
    "deepseek_v32/glm5": ["no num_experts_per_tok"],
    "deepseek_v32/v32": ["no num_experts_per_tok"],
    # transformers 5 forgets to give an older config's base to the sliding layers.
    "olmo/olmo3": ["rope_theta"],
}


def quantize(weigh, source, out):
    """Returns the losses that had to be allowed."""
    command = ["convert", source, f"{out}/", "--quant", "mlx_8bit", "--dtype", "f32"]
    command += ["--force", "--no-sync"]
    first = subprocess.run([weigh.path, *command], capture_output=True, text=True, check=False)
    losses = re.findall(r"--allow-loss (\w+)", first.stderr)
    assert first.returncode == (2 if losses else 0), first.stderr
    if losses:
        weigh(*command, "--allow-loss", ",".join(losses))
    return losses


def outcomes(weigh, name, root):
    """For each change that both programs can run: its losses, and how far apart the two are."""
    row, source = build(name, root / "source")
    config = json.loads((source / "config.json").read_text())
    if config.get("rope_parameters") and config.get("rope_scaling"):
        config["rope_parameters"] |= config.pop("rope_scaling")
    # Both get the same weights, so that only the settings can part them.
    quantize(weigh, source, root / "mlx")
    weigh("convert", root / "mlx", f"{root}/decoded/", "--dtype", "f32", "--no-sync")
    for label, change in changes(config):
        (root / "decoded/config.json").write_text(json.dumps(changed(config, change)))
        try:
            model, missing = catalog.load(row, root / "decoded")
            expected = catalog.compute(row, model)
        except Exception:
            continue
        if any(not re.search("vis|audio|multi_modal", tensor) for tensor in missing):
            continue
        losses = quantize(weigh, root / "decoded", root / "changed")
        shutil.copy(root / "changed/config.json", root / "mlx")
        # Nobody can miss it if mlx-lm fails.
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, StopIteration):
            logits = np.array(load_model(root / "mlx")[0](mx.array([catalog.IDS]))[0])
            yield label, (losses, tiny.relative_error(logits.ravel(), expected))


@pytest.mark.parametrize("name", ROWS)
def test_mlx_lm_follows_each_setting_or_a_loss_is_named(weigh, name, tmp_path):
    found = dict(outcomes(weigh, name, tmp_path))
    assert found["nothing"][0] == [] and len(found) > 5
    wrong = [label for label, (losses, error) in found.items() if not (losses or error < 1e-3)]
    assert set(wrong) <= set(TOLERATED.get(name, []))
    assert any(losses and error > 0.01 for losses, error in found.values())


def test_a_text_model_without_a_type_goes_by_its_wrappers(weigh, tmp_path):
    source = build("gemma/gemma3-vision", tmp_path / "source")[1]
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(changed(config, {"model_type": ...})))
    assert quantize(weigh, source, tmp_path / "mlx") == []


def test_a_setting_that_transformers_derives_stays_unstated(weigh, tmp_path):
    source = build("minimax/m2", tmp_path / "source")[1]
    tiny.edit_json(source / "config.json", ["rope_parameters", "partial_rotary_factor"])
    assert quantize(weigh, source, tmp_path / "mlx") == []
    assert "partial_rotary_factor" not in (tmp_path / "mlx/config.json").read_text()
