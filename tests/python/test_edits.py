"""Changes to a model's keys and side files, and GGUFs of a transformers model in memory."""

import json

import gguf
import numpy as np
import pytest
import tiny_models
import torch
import transformers

import weighbridge as wb
import weighbridge.numpy as wn
import weighbridge.torch as wt

VALUES = np.ones((2, 32), "f4")
pytestmark = pytest.mark.filterwarnings("ignore::weighbridge.Note")


@pytest.fixture
def model():
    keys = {"layers": np.uint16(2), "eps": np.float32(0.5), "ids": np.arange(2, dtype="u1")}
    return wb.open(wn.save({"w": VALUES}, keys | {"old": "x", "nan": np.nan}, format="gguf"))


def test_changed_keys_are_written_in_their_stored_types(model, tmp_path):
    model.metadata.update(layers=3, eps=1e-5, new="text")
    model.metadata["ids"].append(7)
    del model.metadata["old"]
    wb.convert(model, tmp_path / "m.gguf")
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    found = {key: (field.types[-1].name, field.contents()) for key, field in fields.items()}
    assert found["layers"] == ("UINT16", 3) and found["eps"] == ("FLOAT32", np.float32(1e-5))
    assert found["ids"] == ("UINT8", [0, 1, 7]) and found["new"] == ("STRING", "text")
    assert "old" not in found and not wb.diff(model, tmp_path / "m.gguf")


@pytest.mark.parametrize("change", [{"layers": 1 << 16}, {"layers": 2.5}, {"eps": 1e39}])
def test_a_value_that_its_key_cannot_hold_is_refused(model, tmp_path, change):
    model.metadata.update(change)
    with pytest.raises(wb.InvalidArgumentError, match="cannot hold"):
        wb.convert(model, tmp_path / "m.gguf")


def test_changed_side_files_are_written(model, tmp_path):
    model.side_files.update({"config.json": b"{}", "README.md": b"old"})
    wb.convert(model, tmp_path / "m.zt")
    stored = wb.open(tmp_path / "m.zt")
    stored.side_files["README.md"] = b"new"
    del stored.side_files["config.json"]
    wb.convert(stored, f"{tmp_path}/out/")
    assert wb.open(tmp_path / "out").side_files == {"README.md": b"new"}
    stored.side_files["../outside.json"] = b"{}"
    with pytest.raises(wb.InvalidArgumentError, match="no side file can have this name"):
        wb.convert(stored, f"{tmp_path}/other/")


def test_a_change_to_attributes_is_refused(model):
    with pytest.raises(wb.InvalidArgumentError, match="cannot be changed"):
        model["w"].attributes["k"] = 1
    assert json.dumps(model["w"].attributes) == "{}"


@pytest.mark.parametrize("is_tied", [False, True])
def test_save_model_gives_the_gguf_of_its_folder(tmp_path, is_tied):
    folder, ours, theirs = tmp_path / "model", tmp_path / "a.gguf", tmp_path / "b.gguf"
    tiny_models.build("llama", folder, tie_word_embeddings=is_tied)
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for attempt in (
        lambda: wt.save_model(module, ours),
        lambda: wt.save_file(module.state_dict(), ours),
        lambda: wt.save(module.state_dict(), format="gguf"),
        lambda: wb.convert(module.state_dict(), ours, quant="q8_0"),
    ):
        with pytest.raises(wb.Error, match="raw=True") as caught:
            attempt()
        assert caught.value.rule == "python.unmapped" and not ours.exists()

    wt.save_model(module, ours, tokenizer=folder)
    wb.convert(folder, theirs)
    changes = wb.diff(ours, theirs)
    assert changes.equal and not (changes.changed or changes.added or changes.removed)
    assert [row["key"] for row in changes.keys if not row["key"].startswith("general.")] == []
    assert wb.open(ours).architecture == "llama"

    wt.save_model(module, ours, raw=True)
    assert "model.norm.weight" in wb.open(ours)
    wt.save_model(torch.nn.Linear(2, 2), ours)
    assert list(wb.open(ours)) == ["weight", "bias"]


def test_other_files_of_a_folder_come_when_asked_for(tmp_path):
    wn.save_file({"w": VALUES}, tmp_path / "in/model.safetensors")
    (tmp_path / "in/notes.txt").write_text("mine")
    assert wb.open(tmp_path / "in").side_files == {}
    assert wb.open(tmp_path / "in", side_file="*.txt").side_files == {"notes.txt": b"mine"}
    wb.convert(tmp_path / "in", tmp_path / "m.zt", side_file=["notes.*"])
    assert wb.open(tmp_path / "m.zt").side_files == {"notes.txt": b"mine"}


def test_one_tensor_is_decoded_with_the_scales_beside_it(tmp_path):
    codes, scales = torch.arange(6.0).reshape(2, 3), torch.tensor([[0.5], [4.0]])
    stored = {"l.weight": codes.to(torch.float8_e4m3fn), "l.weight_scale": scales}
    wb.convert(stored, tmp_path / "m.safetensors")
    for model in wb.open(tmp_path / "m.safetensors"), wb.Model(stored):
        weight = model["l.weight"]
        for values in weight.torch("f32"), weight.cast("f32").torch(), weight.numpy("f32"):
            assert values.tolist() == (codes * scales).tolist()
        assert weight.torch().dtype == torch.float8_e4m3fn
        assert model["l.weight_scale"].numpy("f32").tolist() == scales.tolist()
