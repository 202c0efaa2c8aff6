"""Streamed conversions, with 50 ms added to each request, against downloading and converting.

The server shares the machine, and sends from memory with `sendfile`. The plain download is one
`curl`. A split one has a `curl` and a range for each thread. Both write to memory, as the
conversions do.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from bench.common import THREADS, llama_1b, remove, scratch, table, timed, weigh
from bench.range_server import RangeServer

LATENCY = 0.05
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
    timing = timed(["sh", "-c", f"{script}; wait", output], output)
    assert sum(part.stat().st_size for part in output.iterdir()) == size
    remove(output)
    return timing.seconds


def rows(server: RangeServer, folder: Path) -> Iterator[tuple[str, ...]]:
    downloads = [download(server, folder, count) for count in (1, THREADS)]
    yield "Download", "", "", *(f"{seconds:.2f} s" for seconds in downloads)
    for label, name, flags in JOBS:
        output, options = folder / name, [*flags, "--threads", str(THREADS)]
        local = timed(weigh("convert", server.root, output, *options), output).seconds
        ours = timed(weigh("convert", "hf://o/n", output, "--stream", *options), output)
        remove(output)
        streamed = f"{ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB"
        ratios = (f"{ours.seconds / max(seconds, local):.2f}" for seconds in downloads)
        yield label, streamed, f"{local:.2f} s", *ratios


def run() -> None:
    with scratch() as folder, RangeServer(llama_1b(), LATENCY) as server:
        saved = dict(os.environ)
        os.environ.update(server.hub_environment(folder), NO_PROXY="127.0.0.1")
        headings = ["Job", "Streamed", "Local", "Times the longer of that and a plain download"]
        headings.append("The same, with a split download")
        table(headings, rows(server, folder))
        os.environ.clear()
        os.environ.update(saved)
