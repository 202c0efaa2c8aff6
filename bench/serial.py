"""The share of a conversion's processor time that only one thread can do. It needs `perf`.

Every thread's stack is sampled by its processor time. A sample is serial if it falls before or
after the pass, or within it in the ordered commit, a write or a sync. So the share can be measured
on few cores. It depends on how many threads are asked for: from four on, the workers get the
output's pages ahead of the writer.
"""

import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bench.common import DISK, MEMORY, THREADS, Command, llama_1b, scratch, table, weigh

IN_PASS = re.compile(r"weighbridge::exec::(pipeline|commit)")
IN_ORDER = re.compile(r"weighbridge::exec::(commit|sink|blobs)|Meter|ksys_write|_fsync")
HASHING = re.compile(r"sha2::|twox_hash::")
KINDS = ["Planning", "Writes and commit", "Hashing", "Publishing and exit"]


def stacks(folder: Path, flags: list[str]) -> list[str]:
    """Those of one conversion, in the order of time."""
    data = folder / "perf.data"
    record: Command = ["perf", "record", "-q", "-e", "cpu-clock", "-F", "500", "-o", data]
    command = weigh("convert", llama_1b(), folder / "out.gguf", "--quant", "q4_k_m", *flags)
    command = [*record, "--call-graph", "dwarf,4096", "--", *command]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    script = ["perf", "script", "-i", str(data), "-F", "tid,ip,sym", "--no-inline"]
    return subprocess.check_output(script, text=True).strip().split("\n\n")


def serial_shares(samples: list[str]) -> list[float]:
    """One for each of `KINDS`."""
    in_pass = [place for place, stack in enumerate(samples) if IN_PASS.search(stack)]
    assert in_pass, "perf found no names: the program must not be stripped"
    first, last = in_pass[0], in_pass[-1]
    ordered = [stack for stack in samples[first : last + 1] if IN_ORDER.search(stack)]
    is_hashing = Counter(bool(HASHING.search(stack)) for stack in ordered)
    counts = [first, is_hashing[False], is_hashing[True], len(samples) - last - 1]
    return [count / len(samples) for count in counts]


def rows() -> Iterator[list[str]]:
    cases = [
        (f"{THREADS} threads", MEMORY, ["--threads", str(THREADS)]),
        ("16 threads", MEMORY, ["--threads", "16"]),
        ("16 threads, on disk", DISK, ["--threads", "16"]),
        ("16 threads, `--release`", MEMORY, ["--threads", "16", "--release"]),
    ]
    for label, home, flags in cases:
        with scratch(home) as folder:
            shares = serial_shares(stacks(folder, flags))
        yield [label, *(f"{share:.1%}" for share in [*shares, sum(shares)])]


def run() -> None:
    table(["Q4_K_M", *KINDS, "In all"], rows())
