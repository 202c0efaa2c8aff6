"""Layers that ModelOpt, AutoRound and an older compressed-tensors wrote give those libraries'
values, or AutoAWQ's. `rerun_quantizers.py` makes them."""

import base64
import json

import pytest
import torch
from quantized_sources import PINNED, decoded, digest

CASES = json.loads(PINNED.read_text())


def unpack(case, folder):
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(base64.b64decode(CASES[case]["safetensors"]))
    for name, content in CASES[case]["files"].items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_values(weigh, tmp_path, case):
    [weight] = decoded(weigh, unpack(case, tmp_path / "model")).values()
    assert digest(weight.to(getattr(torch, CASES[case]["dtype"]))) == CASES[case]["sha256"]


def test_nvfp4_without_its_settings_may_be_another_makers(weigh, tmp_path):
    for path in unpack("modelopt-nvfp4", tmp_path / "model").glob("*.json"):
        path.unlink()
    assert "ModelOpt" in weigh("stats", tmp_path / "model", code=2).stderr.decode()
