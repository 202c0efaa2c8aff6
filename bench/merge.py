"""Merging 1B models while quantizing, against converting one."""

import shutil
from pathlib import Path

import numpy as np

from bench.common import THREADS, llama_1b, scratch, table, timed, weigh

STEP = 1 << 24


def write_fine_tune(base: Path, folder: Path) -> Path:
    """A copy of a bf16 model, with noise in the low five bits of each weight."""
    shutil.copytree(base, folder)
    data = np.memmap(folder / "model.safetensors", np.uint8, "r+")
    weights = data[8 + int(data[:8].view("<u8")[0]) :].view("<u2")
    noise = np.random.default_rng(0).integers(32, size=STEP, dtype=np.uint16)
    for start in range(0, len(weights), STEP):
        piece = weights[start : start + STEP]
        piece ^= noise[: len(piece)]
    return folder


def run() -> None:
    base = llama_1b()
    with scratch() as folder:
        tuned, output = write_fine_tune(base, folder / "tuned"), folder / "out.gguf"
        flags = ("--quant", "q4_k_m", "--threads", THREADS)
        jobs = {"Convert one": weigh("convert", base, output, *flags)}
        merge = weigh("merge", tuned, base, "-o", output, *flags, "--method")
        jobs |= {f"Merge two, `{method}`": [*merge, method] for method in ["linear", "slerp"]}
        jobs["Merge two on a base, `task_arithmetic`"] = [*merge, "task_arithmetic", "--base", base]
        timings = {name: timed(job, output) for name, job in jobs.items()}
    one = timings["Convert one"].seconds
    table(
        ["To Q4_K_M", "Seconds", "Against converting one", "Peak MiB"],
        (
            [name, f"{t.seconds:.2f}", f"{t.seconds / one:.2f}x", f"{t.peak_mib:.0f}"]
            for name, t in timings.items()
        ),
    )
