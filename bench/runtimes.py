"""The folders for MLX and vLLM, against a synced copy and the reference tools.

The references take minutes each, so they run only if a variable asks for them.

| Variable | Names |
|---|---|
| `BENCH_MLX_LM` | A Python that has mlx-lm |
| `BENCH_LLMCOMPRESSOR` | A Python that has llmcompressor |
| `BENCH_REFERENCES` | The mixes to run them for, separated by commas; the default is all |
"""

import os
from collections.abc import Iterator
from pathlib import Path

from bench.common import (
    THREADS,
    Command,
    Timing,
    llama_1b,
    scratch,
    synced_copy,
    table,
    timed,
    weigh,
)

MIXES = [f"mlx_{bits}bit" for bits in [2, 3, 4, 5, 6, 8]]
MIXES += ["mlx_mxfp4", "fp8_dynamic", "fp8_block", "w4a16", "nvfp4a16", "mxfp4a16"]
MODEL_FREE_PTQ = """
import sys, llmcompressor
llmcompressor.model_free_ptq(*sys.argv[1:], ignore=["lm_head", "model.embed_tokens"], device="cpu")
"""


def reference(mix: str, model: Path, output: Path) -> Command | None:
    is_mlx = mix.startswith("mlx")
    python = os.environ.get("BENCH_MLX_LM" if is_mlx else "BENCH_LLMCOMPRESSOR")
    if not python or mix not in os.environ.get("BENCH_REFERENCES", mix).split(","):
        return None
    start = ["env", f"OMP_NUM_THREADS={THREADS}", python]
    if not is_mlx:
        return [*start, "-c", MODEL_FREE_PTQ, model, output, mix.upper()]
    mode = ["--q-mode", "mxfp4"] if mix == "mlx_mxfp4" else ["--q-bits", mix[4]]
    return [
        *start,
        "-m",
        "mlx_lm",
        "convert",
        "--hf-path",
        model,
        "--mlx-path",
        output,
        "-q",
        *mode,
    ]


def described(timing: Timing) -> str:
    return f"{timing.seconds:.2f} s, {timing.peak_mib:.0f} MiB"


def rows(model: Path, folder: Path) -> Iterator[list[str]]:
    copy, output = synced_copy(model / "model.safetensors", folder / "copy"), folder / "out"
    for mix in MIXES:
        ours = timed(
            weigh("convert", model, f"{output}/", "--quant", mix, "--threads", THREADS), output
        )
        row = [f"`{mix}`", described(ours), f"{ours.seconds / copy.seconds:.2f}"]
        if command := reference(mix, model, output):
            theirs = timed(command, output, runs=1)
            yield [*row, described(theirs), f"{theirs.seconds / ours.seconds:.1f}"]
        else:
            yield [*row, "not run", ""]


def run() -> None:
    headings = ["Mix", "weigh", "Times a synced copy", "Reference", "Times as fast"]
    with scratch() as folder:
        table(headings, rows(llama_1b(), folder))
