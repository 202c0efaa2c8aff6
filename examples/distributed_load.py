"""Each torch.distributed rank loads only its rows of every tensor, from a model of any format.

    torchrun --nproc-per-node 4 examples/distributed_load.py model.gguf

The rows are those of `torch.chunk`, which is how FSDP and DTensor's `Shard(0)` divide a tensor.
"""

import argparse

import torch
import torch.distributed as distributed

import weighbridge


def load_slices(
    path: str, rank: int, ranks: int, dtype: str, device: str = "cpu"
) -> dict[str, torch.Tensor]:
    """Reads, and if need be decodes, nothing but this rank's rows. Every rank gets a scalar."""
    slices = {}
    with weighbridge.safe_open(path, "pt", device, dtype=dtype) as model:
        for name in model.offset_keys():
            tensor = model.get_slice(name)
            if shape := tensor.get_shape():
                rows = -(-shape[0] // ranks)
                slices[name] = tensor[rank * rows : (rank + 1) * rows]
            else:
                slices[name] = model.get_tensor(name)
    return slices


def main() -> None:
    parser = argparse.ArgumentParser(description="Load one slice of a model on each rank.")
    parser.add_argument("model", help="a file, a folder or an address")
    parser.add_argument("--dtype", default="bf16", help="the type that floats are loaded as")
    arguments = parser.parse_args()

    # With GPUs, name "nccl" here and pass the rank's device to load_slices.
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    slices = load_slices(arguments.model, rank, ranks, arguments.dtype)

    own = [tensor for tensor in slices.values() if tensor.ndim or rank == 0]
    count = sum(tensor.numel() for tensor in own)
    squares = sum(tensor.double().square().sum().item() for tensor in own)
    totals = torch.zeros(ranks, 2, dtype=torch.float64)
    totals[rank] = torch.tensor([count, squares], dtype=torch.float64)
    distributed.all_reduce(totals)
    if rank == 0:
        for number, (values, _) in enumerate(totals.tolist()):
            print(f"rank {number} holds {values:.0f} values")
        print(f"the norm of all is {totals[:, 1].sum().sqrt():.4f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
