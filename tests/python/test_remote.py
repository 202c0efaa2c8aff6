"""Addresses in the Python package, against a server on loopback."""

import numpy as np
import pytest

import weighbridge as wb
import weighbridge.numpy as wn
from bench.range_server import RangeServer

VALUES = np.random.default_rng(0).standard_normal((600, 1024), dtype="f4")


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    wn.save_file({"a": VALUES, "b": -VALUES}, tmp_path / "in/model.safetensors")
    with RangeServer(tmp_path / "in") as server:
        for name, value in {**server.hub_environment(tmp_path / "hf"), "NO_PROXY": "*"}.items():
            monkeypatch.setenv(name, value)
        yield server


def test_a_web_address_loads_and_slices(server):
    address = f"{server.url}/model.safetensors"
    with wb.safe_open(address, "np") as file:
        assert np.array_equal(file.get_slice("b")[7:9], -VALUES[7:9])
    assert server.sent < 200_000
    assert np.array_equal(wn.load_file(address)["a"], VALUES)
    with pytest.raises(FileNotFoundError):
        wb.open(f"{server.url}/absent.gguf")


def test_streaming_leaves_the_cache_empty(server, tmp_path):
    assert np.array_equal(wb.open("hf://o/n", stream=True)["a"].numpy(), VALUES)
    wb.convert("hf://o/n", tmp_path / "a.zt", stream=True)
    assert wb.diff(tmp_path / "in", tmp_path / "a.zt").same
    assert not (tmp_path / "hf").exists()
