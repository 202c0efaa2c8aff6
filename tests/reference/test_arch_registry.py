"""The families against transformers' config classes, and against the rows of the other tests."""

import json
from pathlib import Path

import config_fields
import pytest
import transformers
from conftest import Weigh
from tiny_models import FAMILIES

MODEL_TYPES = list(json.loads(config_fields.TABLE.read_text()))


def test_the_table_of_fields_is_current() -> None:
    stale = "run tests/reference/config_fields.py, and classify any new field"
    assert config_fields.TABLE.read_text() == config_fields.table(), stale


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_field_is_classified(weigh: Weigh, tmp_path: Path, model_type: str) -> None:
    """A family with an unclassified field stops at the config, before it counts the tensors."""
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "model.safetensors").write_bytes((8).to_bytes(8, "little") + b"{}      ")
    refusal = weigh("convert", folder, tmp_path / "model.gguf", code=2).stderr.decode()
    assert "0 tensors cannot make up" in refusal


def test_every_family_has_a_tiny_model() -> None:
    built = {getattr(transformers, row[0]).config_class.model_type for row in FAMILIES.values()}
    # test_arch_published.py makes this one from Gemma 4.
    assert built | {"gemma4_unified_text"} == set(MODEL_TYPES)
