"""Has torch save a model from several processes, in each way that trainers do.

Run as `python save_in_pieces.py MODEL.safetensors FOLDER`. Each checkpoint goes to
FOLDER/KIND-RANKS. The processes are forked, so torch is imported once.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.placement_types import _StridedShard


def save(rank, ranks, weights, out):
    dist.init_process_group(
        "gloo", init_method=f"file://{out}/meet-{ranks}", rank=rank, world_size=ranks
    )

    def spread(mesh, placements):
        """Vectors are cut on their one axis, and scalars stay as they are."""

        def cut(value):
            fit = [Shard(0) if p.is_shard() and value.ndim == 1 else p for p in placements]
            return distribute_tensor(value, mesh, fit, src_data_rank=None)

        return {name: cut(value) if value.ndim else value for name, value in weights.items()}

    def save_rank(kind, state):
        (folder := out / f"{kind}-{ranks}").mkdir(exist_ok=True)
        torch.save(state, folder / f"model_world_size_{ranks}_rank_{rank}.pt")
        torch.save({"exp_avg": torch.ones(2)}, folder / f"optim_world_size_{ranks}_rank_{rank}.pt")

    def save_distributed(kind, state):
        dcp.save(
            state, storage_writer=dcp.FileSystemWriter(out / f"{kind}-{ranks}", sync_files=False)
        )

    def sharded_tensor(value):
        step = -(-len(value) // ranks)
        piece = value[rank * step : (rank + 1) * step].clone()
        place = ShardMetadata(
            [rank * step] + [0] * (value.ndim - 1), list(piece.shape), f"rank:{rank}/cpu"
        )
        return init_from_local_shards([LocalShard(piece, place)], *value.shape)

    if ranks == 4:
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for kind, placements in dict(
            grid=[Shard(0), Shard(1)], hybrid=[Replicate(), Shard(0)]
        ).items():
            save_rank(f"fsdp-{kind}", spread(grid, placements))
            save_distributed(f"dcp-{kind}", spread(grid, placements))
        # FSDP2 over tensor parallelism: the second axis of the mesh cuts first.
        piece = torch.arange(30.0).view(10, 3).chunk(2)[rank % 2].chunk(2)[rank // 2].clone()
        placements = [_StridedShard(0, split_factor=2), Shard(0)]
        strided = DTensor.from_local(
            piece, grid, placements, shape=torch.Size([10, 3]), stride=(3, 1)
        )
        save_rank("fsdp-strided", {"w": strided})
        return
    mesh = init_device_mesh("cpu", (ranks,))
    rows, columns = spread(mesh, [Shard(0)]), spread(mesh, [Shard(1)])
    optimizer = {
        "state": {name: {"exp_avg": value} for name, value in rows.items()},
        "param_groups": [{"lr": 1}],
    }
    save_distributed("dcp-rows", {"model": rows, "optimizer": optimizer, "step": 7})
    save_distributed("dcp-columns", {"app": {"model": columns, "optim": optimizer}})
    save_distributed(
        "dcp-flat", {**rows, "optimizer": optimizer, "train_state": {"step": torch.tensor(7)}}
    )
    save_rank("fsdp-rows", rows)
    model = {name: value for name, value in rows.items() if not name.startswith("odd.")}
    save_distributed("dcp-model", {"model": model, "optimizer": optimizer})
    save_rank("fsdp-model", model)
    save_rank("fsdp-columns", columns)
    save_rank(
        "fsdp-sharded",
        {n: sharded_tensor(v) if v.ndim and len(v) > 4 else v for n, v in weights.items()},
    )
    save_rank("fsdp-partial", {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])})
    save_rank("fsdp-local", {"_flat_param": torch.full((4,), float(rank))})


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    weights, out = load_file(sys.argv[1]), Path(sys.argv[2]).absolute()
    fork = multiprocessing.get_context("fork")
    for ranks in (2, 3, 4):
        processes = [
            fork.Process(target=save, args=(rank, ranks, weights, out), daemon=True)
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(60)
            assert process.exitcode == 0
