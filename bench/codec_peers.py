"""Both sides of the codec checks: libggml through ctypes, and our `transcode` example."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.common import weigh

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

# The types that libggml both encodes and decodes, by ggml's numbers.
GGML_TYPES = {
    "f16": 1, "bf16": 30, "q1_0": 41, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8,
    "q2_k": 10, "q3_k": 11, "q4_k": 12, "q5_k": 13, "q6_k": 14, "iq4_nl": 20, "iq4_xs": 23,
    "tq1_0": 34, "tq2_0": 35, "mxfp4": 39, "nvfp4": 40, "q2_0": 42,
    "iq3_s": 21, "iq3_xxs": 18, "iq2_s": 22, "iq2_xs": 17, "iq2_xxs": 16, "iq1_m": 29, "iq1_s": 19,
}  # fmt: skip
DECODE_ONLY = {"q8_k": 15}
LATTICE = ["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"]
NEED_IMPORTANCE = ["iq2_xs", "iq2_xxs", "iq1_s"]
USE_IMPORTANCE = [
    "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs",
    *LATTICE,
]  # fmt: skip
# Each encoder: its type, and whether it is given importances.
ENCODERS = [(name, False) for name in GGML_TYPES if name not in NEED_IMPORTANCE] + [
    (name, True) for name in USE_IMPORTANCE
]


@functools.cache
def libggml() -> ctypes.CDLL:
    """The current reference's libggml-base, which `.ci/install` builds."""
    library = ctypes.CDLL(str(Path(os.environ["LLAMA_CPP_BUILD"]) / "libggml-base.so"))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, *[pointer] * 2, *[count] * 3, pointer]
    library.ggml_row_size.argtypes = [ctypes.c_int, count]
    library.ggml_row_size.restype = ctypes.c_size_t
    return library


def byte_len(name: str, values: int) -> int:
    return int(libggml().ggml_row_size((GGML_TYPES | DECODE_ONLY)[name], values))


def ggml_encoder(name: str, rows: Floats, importance: Floats | None) -> Callable[[], Bytes]:
    """A call that encodes `rows`, with its buffer made beforehand."""
    out = np.zeros(byte_len(name, rows.size), np.uint8)
    arguments = (GGML_TYPES[name], rows.ctypes, out.ctypes, 0, *rows.shape)
    weights = None if importance is None else importance.ctypes
    quantize = libggml().ggml_quantize_chunk

    def call() -> Bytes:
        quantize(*arguments, weights)
        return out

    return call


def ggml_decoder(name: str, data: Bytes) -> Callable[[], Floats]:
    """A call that decodes `data`, with its buffer made beforehand."""
    plain = {"f16": "ggml_fp16_to_fp32_row", "bf16": "ggml_bf16_to_fp32_row"}
    dequantize = libggml()[plain.get(name, "dequantize_row_" + name.replace("_k", "_K"))]
    out = np.zeros(data.size * 256 // byte_len(name, 256), np.float32)
    arguments = (data.ctypes, out.ctypes, ctypes.c_int64(out.size))

    def call() -> Floats:
        dequantize(*arguments)
        return out

    return call


def transcode(
    direction: str,
    name: str,
    data: Floats | Bytes,
    importance: Floats | None = None,
    *,
    path: str = "",
    repeat: int | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Runs the example, which `cargo build --example transcode` puts beside $WEIGH."""
    command = [str(Path(str(weigh()[0])).parent / "examples" / "transcode"), direction, name]
    if repeat is not None:
        command += ["--repeat", str(repeat)]
    environment = os.environ | ({"WEIGHBRIDGE_SIMD": path} if path else {})
    with tempfile.NamedTemporaryFile() as file:
        if importance is not None:
            importance.tofile(file.name)
            command += ["--importance", file.name]
        done = subprocess.run(
            command, input=data.tobytes(), capture_output=True, env=environment, check=False
        )
    if done.returncode != 0:
        raise RuntimeError(done.stderr.decode())
    return done


@functools.cache
def simd_paths() -> list[str]:
    """The code paths that this CPU can run, slowest first."""
    paths = []
    for path in ["scalar", "neon", "avx2", "avx512"]:
        try:
            transcode("decode", "f32", np.zeros(4, np.uint8), path=path)
            paths.append(path)
        except RuntimeError as error:
            if "this CPU does not have" not in str(error):
                raise
    return paths
