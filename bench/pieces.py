"""The 1B model as a distributed checkpoint, joined into a folder."""

import multiprocessing
import os
import sys
from pathlib import Path

from bench.common import THREADS, llama_1b, remove, scratch, table, timed, weigh

RANKS = 3
#: PyTorch's own tool. It gives one pickle, with the names still nested, and no config.
TORCH = """
import sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(sys.argv[1], sys.argv[2])
"""


def save_rank(rank: int, model: Path, checkpoint: Path) -> None:
    """Saves this rank's rows of every tensor, as FSDP does."""
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = checkpoint.with_name("rendezvous").as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    state = {
        name: distribute_tensor(value, mesh, [Shard(0)], src_data_rank=None)
        for name, value in load_file(model / "model.safetensors").items()
    }
    dcp.save({"model": state}, checkpoint_id=checkpoint)
    dist.destroy_process_group()


def save_checkpoint(model: Path, checkpoint: Path) -> None:
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=save_rank, args=(n, model, checkpoint)) for n in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        sys.exit("torch could not save the checkpoint")


def compare(model: Path) -> None:
    with scratch() as folder:
        checkpoint, output, pickle = folder / "step-1000", folder / "out", folder / "out.pt"
        save_checkpoint(model, checkpoint)
        job = weigh("convert", checkpoint, f"{output}/", "--config", model, "--threads", THREADS)
        ours = timed(job, output)
        timed(weigh("diff", output / "model.safetensors", model / "model.safetensors"), runs=1)
        remove(output)
        theirs = timed([sys.executable, "-c", TORCH, checkpoint, pickle], pickle)
        imports = timed([sys.executable, "-c", TORCH.rsplit("dcp_to_torch_save(", 1)[0]])
    rows = {
        "weigh, to a folder": ours,
        "torch's `dcp_to_torch_save`": theirs,
        "Of that, importing torch": imports,
    }
    table(
        [f"A checkpoint of {RANKS} ranks", "Seconds", "Against weigh", "Peak MiB"],
        (
            [job, f"{t.seconds:.2f}", f"{t.seconds / ours.seconds:.2f}x", f"{t.peak_mib:.0f}"]
            for job, t in rows.items()
        ),
    )


def run() -> None:
    compare(llama_1b())
