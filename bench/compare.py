"""`diff` and `stats` against a plain read of their inputs."""

from collections.abc import Iterator
from pathlib import Path

from bench.common import THREADS, llama_1b, scratch, table, timed, weigh


def rows(folder: Path) -> Iterator[tuple[str, ...]]:
    model = llama_1b()
    weights, same, quantized = model / "model.safetensors", folder / "a.zt", folder / "a.gguf"
    timed(weigh("convert", model, same), runs=1)
    timed(weigh("convert", model, quantized, "--quant", "q4_k_m"), runs=1)
    jobs = [
        ("`stats`, bf16", "stats", [model], [weights], 0),
        ("`diff`, equal models", "diff", [model, same], [weights, same], 0),
        ("`diff`, a folder and its Q4_K_M", "diff", [model, quantized], [weights, quantized], 1),
    ]
    for label, command, sources, files, code in jobs:
        read = timed(["sh", "-c", 'cat "$@" > /dev/null', "sh", *files], runs=5)
        line = weigh(command, *sources, "--threads", THREADS)
        ours = timed(["sh", "-c", f'"$@"; [ $? = {code} ]', "sh", *line], runs=5)
        share = f"{read.seconds / ours.seconds:.2f}"
        yield (
            label,
            f"{ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB",
            f"{read.seconds:.2f} s",
            share,
        )


def run() -> None:
    with scratch() as folder:
        table(["Job", "weigh", "`cat` of its inputs", "Share of that speed"], rows(folder))
