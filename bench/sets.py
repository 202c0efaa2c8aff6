"""Six mixes in one run, against six runs of `llama-quantize`. Those take minutes."""

import filecmp

from bench.common import Timing, llama_1b, remove, scratch, table
from bench.convert import convert, quantize, row

MIXES = ["Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S"]


def in_turn(timings: list[Timing]) -> Timing:
    return Timing(sum(t.seconds for t in timings), max(t.peak_mib for t in timings))


def run() -> None:
    model = llama_1b()
    with scratch() as folder:
        ready, single, release = folder / "bf16.gguf", folder / "single.gguf", folder / "set"
        runs = []
        for _ in range(3):
            remove(release)
            pattern = release / "{QUANT}.gguf"
            runs.append(convert(model, pattern, "--quant", ",".join(MIXES), runs=1))
        ours = Timing(min(t.seconds for t in runs), max(t.peak_mib for t in runs))

        convert(model, ready, runs=1)
        alone, theirs = [], []
        for mix in MIXES:
            alone.append(convert(model, single, "--quant", mix, runs=1))
            theirs.append(quantize(ready, single, mix))
            if not filecmp.cmp(single, release / f"{mix}.gguf", shallow=False):
                raise AssertionError(f"{mix} differs from llama-quantize's")
    job = ", ".join(MIXES)
    rows = [
        row(job, ours, "six runs of llama-quantize", in_turn(theirs)),
        row(job, ours, "six runs of weigh", in_turn(alone)),
    ]
    table(["Job", "weigh", "Peer", "Ratio"], rows)
