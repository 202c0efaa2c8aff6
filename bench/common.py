"""Timing, peak memory, inputs and tables for the benchmark's sections.

| Variable | Names |
|---|---|
| `WEIGH` | A release build of the command |
| `BENCH_MEMORY` | A memory-backed folder; the default is /dev/shm |
| `BENCH_DISK` | A folder on a disk; the default is the current one |
| `MAKE_LLAMA` | The script that writes the 1B model, if `BENCH_MEMORY` lacks it |
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

THREADS = 2
MEMORY = Path(os.environ.get("BENCH_MEMORY", "/dev/shm"))
DISK = Path(os.environ.get("BENCH_DISK", "."))
Command = Sequence[str | int | Path]


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mib: float
    processor_seconds: float = 0.0


def weigh(*arguments: str | int | Path) -> Command:
    return [Path(os.environ.get("WEIGH", "target/release/weigh")).resolve(), *arguments]


def timed(command: Command, output: Path | None = None, runs: int = 3) -> Timing:
    """The best time and the worst peak of `runs`. `output` is removed, untimed, before each."""
    times, peaks, busy = [], [], []
    for _ in range(runs):
        if output:
            remove(output)
        with tempfile.NamedTemporaryFile("r") as peak:
            # A child inherits its parent's peak, so a small program has to stand between.
            wrapped = ["time", "--format=%M %U %S", f"--output={peak.name}", *map(str, command)]
            started = time.perf_counter()
            done = subprocess.run(wrapped, capture_output=True, check=False)
            times.append(time.perf_counter() - started)
            if done.returncode != 0:
                sys.exit(f"{command} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
            kib, user, system = map(float, peak.read().split())
            peaks.append(kib / 1024)
            busy.append(user + system)
    return Timing(min(times), max(peaks), min(busy))


def synced_copy(source: Path, output: Path, runs: int = 3) -> Timing:
    """`cp`, then `sync` of the copy, which is removed afterwards."""
    script = 'cp --reflink=never --sparse=never "$0" "$1" && sync "$1"'
    timing = timed(["sh", "-c", script, source, output], output, runs)
    remove(output)
    return timing


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def scratch(home: Path = MEMORY) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=home.resolve()) as folder:
        yield Path(folder)


def llama_1b(layers: int = 16) -> Path:
    """The 1B model's folder, in memory. It is written once and kept."""
    folder = MEMORY / ("1b" if layers == 16 else f"1b-{layers}")
    if not (folder / "model.safetensors").exists():
        script = os.environ.get("MAKE_LLAMA", "../shared/tools/make_llama.py")
        subprocess.run([sys.executable, script, folder, "--layers", str(layers)], check=True)
    return folder


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table, each row as soon as it is known."""
    print("| " + " | ".join(headings) + " |")
    print("|" + "---|" * len(headings))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def machine() -> str:
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in fields}
    flags = cpu.get("flags", "").split()
    vectors = "AVX-512" if "avx512bw" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    name = cpu.get("model name", platform.machine())
    return f"{name}, {os.cpu_count()} cores, {vectors}; {THREADS} threads unless a table says."
