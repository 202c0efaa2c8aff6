"""Streamed conversions, with 50 ms added to each request, against downloading and converting.

The server shares the machine, and sends from memory with `sendfile`. The plain download is one
`curl`. A split one has a `curl` and a range for each thread. Both write to memory, as the
conversions do. Each job takes turns with its peers, since this depends much on how quickly the
system hands out memory at the moment.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from bench.common import THREADS, llama_1b, remove, scratch, table, timed, weigh
from bench.range_server import RangeServer

LATENCY = 0.05
ROUNDS = 3
JOBS = [
    ("To safetensors, a copy", "a.safetensors", []),
    ("To `.zt`", "a.zt", []),
    ("To GGUF, bf16", "a.gguf", []),
    ("To GGUF, Q8_0", "a.gguf", ["--quant", "q8_0"]),
    ("To GGUF, Q4_K_M", "a.gguf", ["--quant", "q4_k_m"]),
]


def download(server: RangeServer, folder: Path, count: int) -> float:
    size, output = (server.root / "model.safetensors").stat().st_size, folder / "download"
    ranges = [f"{size * i // count}-{size * (i + 1) // count - 1}" for i in range(count)]
    fetch = f"curl -fsS --noproxy '*' --create-dirs {server.url}/model.safetensors"
    script = " & ".join(f'{fetch} -r {span} -o "$0/{span}"' for span in ranges)
    timing = timed(["sh", "-c", f"{script}; wait", output], output, runs=1)
    assert sum(part.stat().st_size for part in output.iterdir()) == size
    remove(output)
    return timing.seconds


def rows(server: RangeServer, folder: Path) -> Iterator[tuple[str, ...]]:
    for label, name, flags in JOBS:
        output, options = folder / name, [*flags, "--threads", str(THREADS)]
        rounds, peak = [], 0.0
        for _ in range(ROUNDS):
            downloads = [download(server, folder, count) for count in (1, THREADS)]
            local = timed(weigh("convert", server.root, output, *options), output, runs=1)
            ours = timed(weigh("convert", "hf://o/n", output, "--stream", *options), output, runs=1)
            remove(output)
            rounds.append((ours.seconds, local.seconds, *downloads))
            peak = max(peak, ours.peak_mib)
        streamed, alone, *downloads = map(min, zip(*rounds, strict=True))
        times = (f"{seconds:.2f} s" for seconds in [alone, downloads[0]])
        ratios = (f"{streamed / max(seconds, alone):.2f}" for seconds in downloads)
        yield label, f"{streamed:.2f} s, {peak:.0f} MiB", *times, *ratios


def run() -> None:
    with scratch() as folder, RangeServer(llama_1b(), LATENCY) as server:
        saved = dict(os.environ)
        os.environ.update(server.hub_environment(folder), NO_PROXY="127.0.0.1")
        headings = ["Job", "Streamed", "Local", "Plain download", "Times the longer of those"]
        headings.append("The same, with a split download")
        table(headings, rows(server, folder))
        os.environ.clear()
        os.environ.update(saved)
