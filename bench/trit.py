"""The ternary kernel against the specification's method, and converting the 1B model to `.trit`.

The kernel's table comes from the `matvec_bench` example, built in release mode beside `WEIGH`.
"""

import subprocess
from pathlib import Path

from bench.common import THREADS, llama_1b, scratch, synced_copy, table, timed, weigh


def example(name: str) -> Path:
    return Path(str(weigh()[0])).parent / "examples" / name


def conversion(label: str, *flags: str) -> list[str]:
    source = llama_1b()
    with scratch() as folder:
        output = folder / "model.trit"
        # Its weights are random, so it was not trained as ternary.
        flags = (*flags, "--allow-loss", "ternary")
        ours = timed(weigh("convert", source, output, "--threads", THREADS, *flags), output)
        read = timed(["dd", f"if={source / 'model.safetensors'}", "of=/dev/null", "bs=1M"])
        hashed = subprocess.run([example("serial_hash"), output], capture_output=True, check=True)
        copy = synced_copy(output, folder / "copy")
    floors = [2 * read.seconds, float(hashed.stdout.split()[1]), copy.seconds]
    times = [f"{seconds:.2f} s" for seconds in (ours.seconds, *floors)]
    return [label, *times, f"{ours.seconds / sum(floors):.2f}", f"{ours.peak_mib:.0f} MiB"]


def run() -> None:
    subprocess.run([example("matvec_bench")], check=True)
    print("\nThe 1B model to `.trit`, and its time over the sum of three floors.\n")
    headings = ["Dense", "Convert", "Two reads", "Serial hash", "Synced copy", "Ratio", "Peak"]
    table(headings, (conversion(kind, "--embed-dtype", kind) for kind in ("f32", "keep")))
