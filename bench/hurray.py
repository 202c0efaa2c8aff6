"""Hurray: converting the 1B model both ways, and opening one tensor of many.

Needs release builds of the example `borrow`, beside `WEIGH`, and of `tests/peers/hurray`, which
`HURRAY_PEER` may name.
"""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from bench.common import THREADS, Command, llama_1b, scratch, synced_copy, table, timed, weigh

PEER = os.environ.get("HURRAY_PEER", "tests/peers/hurray/target/release/hurray-peer")
RUNS = 20


def conversions(folder: Path) -> Iterator[list[str]]:
    source = llama_1b() / "model.safetensors"
    hurray, back = folder / "m.hrry", folder / "m.safetensors"
    copy = synced_copy(source, folder / "copy")
    for job, start, end in [("safetensors to Hurray", source, hurray), ("and back", hurray, back)]:
        ours = timed(weigh("convert", start, end, "--threads", THREADS), end)
        times = [f"{ours.seconds:.2f} s", f"{copy.seconds:.2f} s"]
        yield [job, *times, f"{ours.seconds / copy.seconds:.2f}", f"{ours.peak_mib:.0f} MiB"]


def seconds(command: Command) -> list[float]:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return list(map(float, done.stdout.split()))


def openings(folder: Path) -> Iterator[list[str]]:
    borrow = Path(str(weigh()[0])).parent / "examples" / "borrow"
    for count in (300, 30_000):
        names = [f"model.layers.{number}.mlp.up_proj.weight" for number in range(count)]
        source, hurray = folder / f"{count}.safetensors", folder / f"{count}.hrry"
        save_file({name: np.ones((32, 32), np.float32) for name in names}, source)
        timed(weigh("convert", source, hurray), hurray, runs=1)
        (theirs,) = seconds([PEER, "time", hurray, names[count // 2], RUNS])
        one, whole = seconds([borrow, hurray, names[count // 2], RUNS])
        times = [f"{value * 1e3:.3f} ms" for value in (one, theirs, whole)]
        yield [f"{count:,}", times[0], times[1], f"{one / theirs:.2f}", times[2]]


def run() -> None:
    with scratch() as folder:
        table(["1B model", "weigh", "synced copy", "ratio", "peak"], conversions(folder))
    with scratch() as folder:
        headings = ["One 4 KiB tensor of", "open_tensor", "hurray-io", "ratio", "open, all tensors"]
        table(headings, openings(folder))
