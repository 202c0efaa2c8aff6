"""Sets of mixes in one run, against a run of `llama-quantize` for each. Those take minutes.

`python -m bench.sets` runs only the publisher's set, and can give the peer a smaller model.
"""

import argparse
import filecmp
import json
import subprocess
from pathlib import Path

import gguf
import numpy as np

from bench.common import THREADS, Timing, llama_1b, remove, scratch, table, timed, weigh
from bench.convert import Row, convert, quantize, row

MIXES = ["Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S"]
PUBLISHED = [
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_M"),
    *("Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", *reversed(MIXES)),
]
PEER_LAYERS = 4
HEADINGS = ["Job", "weigh", "Peer", "Ratio"]


def in_turn(timings: list[Timing]) -> Timing:
    return Timing(sum(t.seconds for t in timings), max(t.peak_mib for t in timings))


def six_mixes() -> list[Row]:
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
    return [
        row(job, ours, "six runs of llama-quantize", in_turn(theirs)),
        row(job, ours, "six runs of weigh", in_turn(alone)),
    ]


def output_of(*arguments: str | Path) -> str:
    return subprocess.check_output(list(map(str, weigh(*arguments))), text=True)


def write_imatrix(model: Path, path: Path) -> Path:
    """Made-up importances, spread over two orders of magnitude, for each matrix of the layers."""
    plan = json.loads(output_of("convert", model, path, "--dry-run", "--json"))
    writer, random = gguf.GGUFWriter(path, "imatrix"), np.random.default_rng(0)
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for tensor in plan["tensors"]:
        if tensor["name"].startswith("blk.") and len(tensor["shape"]) == 2:
            sums = random.lognormal(size=(1, tensor["shape"][1])).astype(np.float32)
            writer.add_tensor(f"{tensor['name']}.in_sum2", sums)
            writer.add_tensor(f"{tensor['name']}.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def publish(model: Path, folder: Path) -> Timing:
    """Writes `imatrix.gguf` and, with it, a file for each of the publisher's mixes."""
    imatrix = write_imatrix(model, folder / "imatrix.gguf")
    flags = ["--quant", ",".join(PUBLISHED), "--imatrix", str(imatrix)]
    return convert(model, folder / "{QUANT}.gguf", *flags, runs=1)


def against_the_peer(layers: int) -> Row:
    model, theirs = llama_1b(layers), []
    with scratch() as folder:
        ours, ready, single = publish(model, folder), folder / "bf16.gguf", folder / "single.gguf"
        convert(model, ready, runs=1)
        for mix in PUBLISHED:
            start = ("llama-quantize", "--imatrix", folder / "imatrix.gguf")
            theirs.append(timed([*start, ready, single, mix, THREADS], single, runs=1))
            if output_of("id", single) != output_of("id", folder / f"{mix}.gguf"):
                raise AssertionError(f"the tensors of {mix} differ from llama-quantize's")
    return row(f"20 mixes, {layers} layers", ours, "20 runs of llama-quantize", in_turn(theirs))


def whole_model() -> Row:
    with scratch() as folder:
        ours = publish(llama_1b(), folder)
    return "20 mixes, 16 layers", f"{ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB", "", ""


def run() -> None:
    table(HEADINGS, [*six_mixes(), whole_model(), against_the_peer(PEER_LAYERS)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sets", description=__doc__)
    parser.add_argument("--peer-layers", type=int, default=PEER_LAYERS, help="0 skips the peer")
    layers = parser.parse_args().peer_layers
    table(HEADINGS, [whole_model(), *([against_the_peer(layers)] if layers else [])])


if __name__ == "__main__":
    main()
