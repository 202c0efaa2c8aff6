"""The commands on checkpoint folders that Fucina wrote."""

import json
import shutil

import pytest
import safetensors.torch


@pytest.fixture
def original(fixtures):
    return fixtures / "fucina/checkpoint_full"


@pytest.fixture
def copy(original, tmp_path):
    (tmp_path / "copy").mkdir()
    for file in original.iterdir():
        shutil.copyfile(file, tmp_path / "copy" / file.name)
    return tmp_path / "copy"


def test_ls_shows_all_and_convert_takes_the_weights(weigh, original, tmp_path):
    weights = safetensors.torch.load_file(original / "model.safetensors")
    names = {row["name"] for row in weigh.json("ls", original)["tensors"]}
    assert names > {
        *weights,
        "optimizer.0.slots.tall.weight.m",
        "optimizer.3.slots.half.f16.master",
    }
    assert weigh("meta", original, "trainer.seed").stdout.strip() == b"42"
    assert len(weigh("cat", original, "optimizer.2.slots.tall.bias.m").stdout) == 6
    output = tmp_path / "out.safetensors"
    weigh("convert", original, output)
    assert output.read_bytes() == (original / "model.safetensors").read_bytes()
    weigh("diff", original, output)


def test_diff_sees_the_optimizer_and_the_trainer(weigh, original, copy):
    weigh("diff", original, copy)
    state, frame = copy / "trainer_state.json", copy / "optimizer.fucina"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"step": 5}))
    frame.write_bytes(frame.read_bytes()[:-4] + bytes(4))
    report = weigh("diff", original, copy, code=1).stdout
    assert b"trainer.step" in report and b"optimizer.3.slots.half.f16.master" in report


def test_verify_finds_a_cut_frame_and_an_unfinished_save(weigh, fixtures, copy, tmp_path):
    for folder in [copy, fixtures / "fucina/checkpoint_lora"]:
        assert b"the optimizer's frame" in weigh("verify", folder).stdout
    frame = copy / "optimizer.fucina"
    frame.write_bytes(frame.read_bytes()[:-1])
    assert b"fucina.truncated" in weigh("verify", copy, code=1).stdout
    weigh("convert", copy, tmp_path / "rescued.gguf")
    (copy / "trainer_state.json").unlink()
    assert b"checkpoint.uncommitted" in weigh("verify", copy, code=1).stdout
