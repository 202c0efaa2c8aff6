"""zTensor: converting, verifying and identifying the 1B model, and listing many tensors."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from bench.common import THREADS, Command, llama_1b, scratch, synced_copy, table, timed, weigh

UPSTREAM_CONVERT = "ztensor.convert(a[0], a[1]); os.fsync(os.open(a[1], os.O_RDONLY))"
UPSTREAM_VERIFY = "ztensor.verify(a[0])"


def upstream(statement: str, *paths: Path) -> Command:
    return [sys.executable, "-c", f"import os, sys, ztensor; a = sys.argv[1:]; {statement}", *paths]


def large_model(folder: Path) -> Iterator[list[str]]:
    source, output = llama_1b() / "model.safetensors", folder / "model.zt"
    copy = synced_copy(source, folder / "copy")
    # The interpreter's start is not upstream's work.
    start = timed(upstream("pass")).seconds
    threads: Command = ["--threads", THREADS]

    def row(job: str, command: Command, written: Path | None = None, less: float = 0) -> list[str]:
        timing = timed(command, written)
        seconds = timing.seconds - less
        return [job, f"{seconds:.2f}", f"{seconds / copy.seconds:.2f}", f"{timing.peak_mib:.0f}"]

    yield ["synced copy", f"{copy.seconds:.2f}", "1.00", f"{copy.peak_mib:.0f}"]
    yield row(
        "upstream's convert, synced", upstream(UPSTREAM_CONVERT, source, output), output, start
    )
    yield row("`weigh convert`", weigh("convert", source, output, *threads), output)
    yield row("upstream's verify", upstream(UPSTREAM_VERIFY, output), less=start)
    yield row("`weigh verify`", weigh("verify", output, *threads))
    yield row("`weigh id` of the `.zt`", weigh("id", output, *threads))
    yield row("`weigh id` of the safetensors", weigh("id", source, *threads))
    yield row("`weigh id --parts sha256`", weigh("id", source, "--parts", "sha256", *threads))


def many_tensors(folder: Path) -> Iterator[list[str]]:
    source, output = folder / "many.safetensors", folder / "many.zt"
    for count in [10_000, 30_000, 100_000]:
        tensors = {f"model.layers.{n}.weight": np.array([n], np.int32) for n in range(count)}
        save_file(tensors, source)
        timed(weigh("convert", source, output, "--align", 4096), output, runs=1)
        timing = timed(weigh("ls", output), runs=5)
        each = timing.seconds / count * 1e6
        yield [f"{count:,}", f"{timing.seconds * 1e3:.0f}", f"{each:.1f}", f"{timing.peak_mib:.0f}"]


def run() -> None:
    with scratch() as folder:
        table(["The 1B model", "Seconds", "Times a synced copy", "Peak MiB"], large_model(folder))
    with scratch() as folder:
        table(["`weigh ls`: tensors", "ms", "µs a tensor", "Peak MiB"], many_tensors(folder))
