"""Streamed conversions, with 50 ms added to each request, against downloading and converting.

The server shares the machine, and sends from memory with `sendfile`. The download is the faster of
one `curl` and as many as there are threads, each with a range; it is written to memory, as the
conversions are.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from bench.common import THREADS, Timing, llama_1b, remove, scratch, table, timed, weigh
from bench.range_server import RangeServer

LATENCY = 0.05
JOBS = [
    ("To safetensors, a copy", "a.safetensors", []),
    ("To `.zt`", "a.zt", []),
    ("To GGUF, bf16", "a.gguf", []),
    ("To GGUF, Q8_0", "a.gguf", ["--quant", "q8_0"]),
    ("To GGUF, Q4_K_M", "a.gguf", ["--quant", "q4_k_m"]),
]


def download(server: RangeServer, folder: Path) -> Timing:
    size, output = (server.root / "model.safetensors").stat().st_size, folder / "download"
    timings = []
    for count in {1, THREADS}:
        ranges = [f"{size * i // count}-{size * (i + 1) // count - 1}" for i in range(count)]
        fetch = f"curl -fsS --noproxy '*' --create-dirs {server.url}/model.safetensors"
        script = " & ".join(f'{fetch} -r {span} -o "$0/{span}"' for span in ranges)
        timings.append(timed(["sh", "-c", f"{script}; wait", output], output))
        assert sum(part.stat().st_size for part in output.iterdir()) == size
    remove(output)
    return min(timings, key=lambda timing: timing.seconds)


def rows(server: RangeServer, folder: Path) -> Iterator[tuple[str, ...]]:
    plain = download(server, folder).seconds
    for label, name, flags in JOBS:
        output, options = folder / name, [*flags, "--threads", str(THREADS)]
        local = timed(weigh("convert", server.root, output, *options), output).seconds
        ours = timed(weigh("convert", "hf://o/n", output, "--stream", *options), output)
        remove(output)
        streamed = f"{ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB"
        ratio = f"{ours.seconds / max(plain, local):.2f}"
        yield label, streamed, f"{plain:.2f} s", f"{local:.2f} s", ratio


def run() -> None:
    with scratch() as folder, RangeServer(llama_1b(), LATENCY) as server:
        saved = dict(os.environ)
        os.environ.update(server.hub_environment(folder), NO_PROXY="127.0.0.1")
        headings = ["Job", "Streamed", "Download", "Local conversion", "Times the longer"]
        table(headings, rows(server, folder))
        os.environ.clear()
        os.environ.update(saved)
