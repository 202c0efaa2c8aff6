"""Loading the 1B model in Python, against safetensors. It needs a release build of the package.

Each load runs in a fresh process, and is timed until every page of every array has been touched.
A virtual machine may hand memory back to its host soon after it is freed, and is then slow to get
it again. So memory is used and freed just before each load, and the warm load is also timed after
pauses instead.
"""

import mmap
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.common import DISK, Timing, llama_1b, scratch, table

RUNS = 5
SLOW_RUNS = 3
PAUSE_SECONDS = 3
PAGE = 4096
DIRECT_THREADS, DIRECT_LEN = 16, 4 << 20


def loader(name: str) -> Callable[[str], Iterable[Any]]:
    """Imports what `name` needs, and gives a function from a path to arrays of bytes."""
    import ml_dtypes  # noqa: F401  safetensors needs NumPy to know bf16.

    way = name.partition(".")[2]
    if way == "views":
        import weighbridge

        return lambda path: [tensor.view().view("u1") for tensor in weighbridge.open(path).values()]
    load_file = __import__(name, fromlist=["load_file"]).load_file
    if way == "numpy":
        return lambda path: [array.view("u1") for array in load_file(path).values()]
    import torch

    return lambda path: [tensor.view(torch.uint8).numpy() for tensor in load_file(path).values()]


def load_here(name: str, path: str) -> None:
    load = loader(name)
    started = time.perf_counter()
    arrays = load(path)
    checksum = sum(int(array.reshape(-1)[::PAGE].sum()) for array in arrays)
    seconds = time.perf_counter() - started
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(seconds, int(status["VmHWM"].split()[0]) / 1024, checksum)


def use_memory(path: Path) -> None:
    with mmap.mmap(-1, path.stat().st_size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, len(memory), PAGE):
            memory[offset] = 1


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(names: list[str], path: Path, runs: int, before: Callable[[], None]) -> list[Timing]:
    """The best time and the worst peak of each loader. They must read the same."""
    results: dict[str, list[list[float]]] = {name: [] for name in names}
    for name in sorted(names * runs):
        before()
        command = [sys.executable, "-m", "bench.loading", name, str(path)]
        results[name].append([*map(float, subprocess.check_output(command).split())])
    if len({run[2] for own in results.values() for run in own}) != 1:
        sys.exit("the loaders read different bytes")
    return [Timing(min(r[0] for r in own), max(r[1] for r in own)) for own in results.values()]


def direct_read_seconds(path: Path) -> float:
    """The disk's own rate: parallel direct reads into buffers that are used again and again."""
    file, size = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size

    def read(lane: int) -> None:
        buffer = mmap.mmap(-1, DIRECT_LEN, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(lane * DIRECT_LEN, size, DIRECT_THREADS * DIRECT_LEN):
            os.preadv(file, [buffer], offset)

    started = time.perf_counter()
    with ThreadPoolExecutor(DIRECT_THREADS) as pool:
        list(pool.map(read, range(DIRECT_THREADS)))
    os.close(file)
    return time.perf_counter() - started


def seconds_to_stop(job: Callable[[], object]) -> float:
    """From a Ctrl-C early in `job` until it has raised."""
    sent = []

    def interrupt() -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    # A shell starts background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.15, interrupt).start()
    try:
        job()
    except KeyboardInterrupt:
        return time.perf_counter() - sent[0]
    sys.exit("a job ended before it could be interrupted")


def report_interrupts(path: Path) -> None:
    import weighbridge as wb
    import weighbridge.numpy

    with scratch() as folder:
        jobs: dict[str, Callable[[], object]] = {
            "load_file to f32": lambda: weighbridge.numpy.load_file(path, dtype="f32"),
            "convert to iq3_m": lambda: wb.convert(path.parent, folder / "a.gguf", quant="iq3_m"),
            "convert to .trit": lambda: wb.convert(
                path.parent, folder / "a.trit", allow_loss="ternary"
            ),
            "stats": lambda: wb.stats(path),
            "id": lambda: wb.id(path, parts="sha256"),
        }
        rows = ((name, f"{seconds_to_stop(job):.3f}") for name, job in jobs.items())
        table(["Ctrl-C during", "seconds to stop"], rows)
        if any(folder.iterdir()):
            sys.exit("an interrupted job left a file")


def report(
    title: str,
    names: list[str],
    path: Path,
    runs: int = RUNS,
    before: Callable[[], None] = lambda: None,
) -> list[Timing]:
    size, timings = path.stat().st_size, compare(names, path, runs, before)
    rows = (
        (
            name,
            f"{timing.seconds:.3f}",
            f"{size / timing.seconds / 1e9:.1f}",
            f"{timings[0].seconds / timing.seconds:.2f}x",
            f"{timing.peak_mib - size / 2**20:+.0f}",
        )
        for name, timing in zip(names, timings, strict=True)
    )
    table([title, "seconds", "GB/s", "speed", "peak MiB over the model"], rows)
    return timings


def run() -> None:
    path, copies = llama_1b() / "model.safetensors", ["safetensors.numpy", "weighbridge.numpy"]
    report("copies, warm", copies, path, RUNS, lambda: use_memory(path))
    report("the same, after pauses", copies, path, SLOW_RUNS, lambda: time.sleep(PAUSE_SECONDS))
    # safetensors' torch tensors are views of a map, so they belong here.
    report("views, warm", ["safetensors.torch", "weighbridge.views"], path)
    with scratch(DISK) as folder:
        on_disk = Path(shutil.copy(path, folder))

        def make_cold() -> None:
            evict(on_disk)
            use_memory(on_disk)

        ours = report("copies, cold", copies, on_disk, RUNS, make_cold)[1]
        evict(on_disk)
        direct = min(direct_read_seconds(on_disk) for _ in range(RUNS))
    rate, share = path.stat().st_size / direct / 1e9, direct / ours.seconds
    print(f"The disk reads {rate:.1f} GB/s directly; the cold load has {share:.0%} of that.\n")
    report_interrupts(path)


if __name__ == "__main__":
    load_here(*sys.argv[1:])
