"""Merging a LoRA adapter while quantizing, and PTQTP, on the 1B model."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from bench.common import THREADS, Timing, llama_1b, remove, scratch, table, timed, weigh

RANK = 16
MATRIX = "blk.0.ffn_up.weight"


def write_adapter(base: Path, folder: Path) -> Path:
    """A PEFT adapter on every projection."""
    with (base / "model.safetensors").open("rb") as file:
        header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
    random, tensors = np.random.default_rng(0), {}
    for name in (name for name in header if name.endswith("_proj.weight")):
        outputs, inputs = header[name]["shape"]
        for half, shape in [("A", (RANK, inputs)), ("B", (outputs, RANK))]:
            key = f"base_model.model.{name.removesuffix('weight')}lora_{half}.weight"
            tensors[key] = random.normal(0, 0.02, shape).astype("f4")
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def merging() -> None:
    base = llama_1b()
    with scratch() as folder:
        adapter, output = write_adapter(base, folder / "adapter"), folder / "out.gguf"
        job = weigh("convert", base, output, "--quant", "q4_k_m", "--threads", THREADS)
        plain, ours = timed(job, output), timed([*job, "--lora", adapter], output)

        # llama.cpp starts from GGUF files, whose making is not counted.
        files = [folder / f"{name}.gguf" for name in ["base", "adapter", "merged"]]
        base_gguf, adapter_gguf, merged = files
        timed(weigh("convert", base, base_gguf), runs=1)
        timed(weigh("convert", adapter, adapter_gguf, "--base", base), runs=1)
        flags: list[str | Path] = ["-m", base_gguf, "--lora", adapter_gguf, "-o", merged]
        export = timed(["llama-export-lora", *flags, "-t", THREADS], runs=1)
        remove(base_gguf)
        quantize = timed(["llama-quantize", merged, output, "q4_k_m", THREADS], output, runs=1)
    theirs = Timing(export.seconds + quantize.seconds, max(export.peak_mib, quantize.peak_mib))
    rows = {
        "weigh, Q4_K_M": plain,
        f"weigh, Q4_K_M with a rank-{RANK} adapter": ours,
        "llama-export-lora, then llama-quantize": theirs,
    }
    table(
        ["Job", "Seconds", "Against weigh with the adapter", "Peak MiB"],
        (
            [job, f"{t.seconds:.2f}", f"{t.seconds / ours.seconds:.2f}x", f"{t.peak_mib:.0f}"]
            for job, t in rows.items()
        ),
    )


def ptqtp_rows(source: Path, output: Path) -> Iterator[list[str]]:
    for flags in ["--ptqtp=1", "--ptqtp=2", "--ptqtp=3", "--ptqtp-tie", "--ptqtp=3 --ptqtp-tie"]:
        job = weigh("export-gguf", "--from-gguf", source, "--out", output, *flags.split())
        job = [*job, "--threads", THREADS]
        vector = timed(job, output)
        scalar = timed(["env", "WEIGHBRIDGE_SIMD=scalar", *job], output, runs=1)
        speedup = scalar.seconds / vector.seconds
        yield [f"`{flags}`", f"{vector.seconds:.2f}", f"{scalar.seconds:.2f}", f"{speedup:.1f}x"]


def ptqtp() -> None:
    with scratch() as folder:
        source, output = folder / "base.gguf", folder / "out.gguf"
        timed(weigh("convert", llama_1b(), source), runs=1)
        job = weigh("export-gguf", "--from-gguf", source, "--out", output, "--threads", THREADS)
        whole = timed([*job, "--ptqtp"], output, runs=1)
        print(f"`--ptqtp` on the 1B model: {whole.seconds:.1f} s, {whole.peak_mib:.0f} MiB.\n")
        # One matrix of 16.8M weights, since the scalar path would take many minutes for all.
        matrix = weigh("cat", source, MATRIX, "--as", "f32", "-o", folder / "matrix.npy")
        timed(matrix, runs=1)
        save_file({MATRIX: np.load(folder / "matrix.npy")}, folder / "matrix.safetensors")
        timed(weigh("convert", folder / "matrix.safetensors", source), source, runs=1)
        table(
            ["PTQTP on one matrix", "Vector, s", "Scalar, s", "Speedup"], ptqtp_rows(source, output)
        )


def run() -> None:
    merging()
    ptqtp()
