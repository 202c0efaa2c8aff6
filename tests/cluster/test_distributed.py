"""examples/distributed_load.py, alone and with gloo."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import weighbridge as wb
import weighbridge.torch as wt

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed_load.py"
load_slices = runpy.run_path(str(EXAMPLE))["load_slices"]


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    shapes = {"a.weight": (2048, 512), "b.weight": (7, 256), "row": (1, 32), "scale": ()}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("name, options", [("m.safetensors", {}), ("m.gguf", {"quant": "q8_0"})])
def test_a_rank_reads_its_rows_and_no_others(tensors, tmp_path, name, options):
    path = tmp_path / name
    wb.convert(tensors, path, **options)
    whole = wt.load_file(path, dtype="f32")
    ranks = [load_slices(path, rank, 4, "f32") for rank in range(4)]
    for key, tensor in whole.items():
        pieces = [rank[key] for rank in ranks]
        assert torch.equal(torch.cat(pieces) if tensor.ndim else pieces[3], tensor)
        if tensor.ndim:
            assert all(map(torch.equal, pieces, tensor.chunk(4)))
    before = bytes_read()
    load_slices(path, 1, 4, "f32")
    assert 0.2 < (bytes_read() - before) / path.stat().st_size < 0.4


def test_two_ranks_hold_the_model_between_them(tensors, tmp_path):
    wt.save_file(tensors, tmp_path / "m.zt")
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, EXAMPLE, tmp_path / "m.zt", "--dtype", "f32"],
            env={**os.environ, **group, "WORLD_SIZE": "2", "RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        printed = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    norm = torch.cat([tensor.flatten() for tensor in tensors.values()]).double().norm()
    assert printed[0].splitlines() == [
        f"rank 0 holds {1024 * 512 + 4 * 256 + 32 + 1} values",
        f"rank 1 holds {1024 * 512 + 3 * 256} values",
        f"the norm of all is {norm:.4f}",
    ]
