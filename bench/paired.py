"""Times this build against another on the benchmark's jobs, in turns, and compares their output.

python -m bench.paired OTHER_WEIGH [GROUP...]
"""

import argparse
import filecmp
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import scaling
from bench.common import THREADS, Command, llama_1b, remove, scratch, table, timed, weigh
from bench.lora import write_adapter
from bench.range_server import RangeServer
from bench.remote import JOBS, LATENCY
from bench.scaling import Job, Jobs, convert
from bench.sets import MIXES, write_imatrix

#: Pairs are run until they have taken this long, and at most this often.
SECONDS, MOST = 15, 9


def large_jobs(folder: Path) -> Jobs:
    model, small = llama_1b(), llama_1b(4)
    weights = model / "model.safetensors"
    gguf, q4, zt, hurray = (folder / name for name in ["a.gguf", "q4.gguf", "a.zt", "a.hrry"])
    output, threads = folder / "out.gguf", ["--threads", str(THREADS)]
    yield "Q4_K_M", convert(model, q4, "--quant", "q4_k_m")
    yield "Q8_0", convert(model, output, "--quant", "q8_0")
    yield "Folder to bf16 GGUF", convert(model, gguf)
    yield "GGUF to GGUF", convert(gguf, output)
    adapter = write_adapter(small, folder / "adapter")
    yield "`--lora`, 4 layers", convert(small, output, "--quant", "q4_k_m", "--lora", adapter)
    a_set = convert(small, folder / "set/{quant}.gguf", "--quant", ",".join(MIXES))
    yield "Six mixes, 4 layers", Job(a_set.command, folder / "set")
    yield "To `.zt`", convert(weights, zt)
    yield "`verify`", Job(weigh("verify", zt, *threads))
    yield "`id`", Job(weigh("id", weights, *threads))
    yield "`stats`", Job(weigh("stats", model, *threads))
    yield "`diff`, equal", Job(weigh("diff", weights, zt, *threads))
    yield "`diff`, Q4_K_M", Job(["sh", "-c", '"$@"; [ $? = 1 ]', "sh", *weigh("diff", model, q4)])
    yield "To Hurray", convert(weights, hurray)
    yield "From Hurray", convert(hurray, folder / "out.safetensors")
    yield "To `.trit`", convert(model, folder / "out.trit", "--allow-loss", "ternary")
    yield "To bf16 GGUF, 4 layers", convert(small, folder / "small.gguf")
    export = weigh("export-gguf", "--from-gguf", folder / "small.gguf", "--out", output, *threads)
    yield "PTQTP, 4 layers", Job([*export, "--ptqtp"], output)


def imatrix_jobs(folder: Path) -> Jobs:
    small = llama_1b(4)
    imatrix = write_imatrix(small, folder / "imatrix.gguf")
    for mix in ["Q4_K_M", "IQ3_M", "IQ3_XXS", "IQ2_M"]:
        job = convert(small, folder / "out.gguf", "--quant", mix, "--imatrix", imatrix)
        yield f"{mix} with importances, 4 layers", job


def remote_jobs(folder: Path) -> Jobs:
    with RangeServer(llama_1b(), LATENCY) as server:
        os.environ.update(server.hub_environment(folder), NO_PROXY="127.0.0.1")
        for label, name, flags in JOBS:
            command = weigh("convert", "hf://o/n", folder / name, "--stream", *flags)
            yield f"Streamed: {label}", Job(command, folder / name)


GROUPS: dict[str, Callable[[Path], Jobs]] = {
    "large": large_jobs,
    "imatrix": imatrix_jobs,
    "remote": remote_jobs,
    "tensors": lambda folder: scaling.tensors(folder, 10 * scaling.TENSORS),
    "keys": lambda folder: scaling.keys(folder, 10 * scaling.KEYS),
    "tokens": lambda folder: scaling.tokens(folder, 10 * scaling.TOKENS),
    "layers": lambda folder: scaling.layers(folder, 10 * scaling.LAYERS),
}


def are_equal(ours: Path, theirs: Path) -> bool:
    if ours.is_dir():
        return subprocess.run(["diff", "-rq", ours, theirs], capture_output=True).returncode == 0
    return filecmp.cmp(ours, theirs, shallow=False)


def compared(job: Job, other: Path) -> list[str]:
    theirs: Command = [other if word == weigh()[0] else word for word in job.command]
    first = timed(theirs, job.output, runs=1)
    kept = job.output and job.output.rename(job.output.with_name("theirs"))
    rounds = [(first, timed(*job, runs=1))]
    verdict = ""
    if job.output and kept:
        verdict = "same" if are_equal(job.output, kept) else "other"
        remove(kept)
    while len(rounds) < MOST and sum(old.seconds + new.seconds for old, new in rounds) < SECONDS:
        rounds.append((timed(theirs, job.output, runs=1), timed(*job, runs=1)))
    time = statistics.median(new.seconds / old.seconds for old, new in rounds)
    busy = [sum(pair[side].processor_seconds for pair in rounds) for side in (1, 0)]
    peaks = [max(pair[side].peak_mib for pair in rounds) for side in (1, 0)]
    best = min(new.seconds for _, new in rounds)
    shares = [f"{share:.2f}" for share in (time, busy[0] / max(busy[1], 0.01))]
    return [f"{best:.3f} s", *shares, *(f"{peak:.0f} MiB" for peak in peaks), verdict]


def rows(other: Path, groups: list[str]) -> Iterator[list[str]]:
    for group in groups:
        with scratch() as folder:
            for label, job in GROUPS[group](folder):
                yield [label, *compared(job, other)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.paired", description=__doc__)
    parser.add_argument("other", type=Path, help="the build to compare with")
    parser.add_argument("group", nargs="*", help=f"any of: {', '.join(GROUPS)}")
    arguments = parser.parse_args()
    headings = ["Job", "Time", "Share of the other's", "In processor time"]
    headings += ["Peak", "The other's", "Bytes"]
    table(headings, rows(arguments.other.resolve(), arguments.group or list(GROUPS)))


if __name__ == "__main__":
    main()
