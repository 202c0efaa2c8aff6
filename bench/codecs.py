"""Each codec against libggml's, on one core and on data that fits its cache.

Name types on the command line (`python -m bench.codecs q4_k q6_k`) to measure only those.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from bench import codec_peers as peers

SHAPE = (16, 2048)


def best_seconds(call: Callable[[], object], budget: float = 0.1) -> float:
    """The fastest of at least three calls."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def compare(
    direction: str,
    name: str,
    data: peers.Floats | peers.Bytes,
    importance: peers.Floats | None,
    theirs: Callable[[], peers.Floats | peers.Bytes],
) -> str:
    """A table cell: our speed, and its ratio to libggml's."""
    their_seconds = best_seconds(theirs)
    repeat = min(2000, max(10, int(0.3 / their_seconds)))
    done = peers.transcode(direction, name, data, importance, repeat=repeat)
    if done.stdout != theirs().tobytes():
        raise AssertionError(f"{direction} {name}: the output differs from libggml's")
    seconds = min(map(float, done.stderr.split()))
    return f"{SHAPE[0] * SHAPE[1] / seconds / 1e6:,.1f} ({their_seconds / seconds:.1f}x)"


def run(only: Sequence[str] = ()) -> None:
    random = np.random.default_rng(0)
    rows = (0.02 * random.standard_t(8, SHAPE)).astype(np.float32)
    importance = random.lognormal(0, 1, SHAPE[1]).astype(np.float32)
    path = os.environ.get("WEIGHBRIDGE_SIMD") or peers.simd_paths()[-1]
    print(f"Million values a second on one core with {path}, and the ratio to libggml.\n")
    print("| Type | Encode | Encode with importance | Decode |\n|---|--:|--:|--:|")
    for name in only or peers.GGML_TYPES:
        cells = []
        for weights in (None, importance):
            if (name, weights is not None) in peers.ENCODERS:
                encoder = peers.ggml_encoder(name, rows, weights)
                cells.append(compare("encode", name, rows, weights, encoder))
            else:
                cells.append("")
        data = encoder()
        cells.append(compare("decode", name, data, None, peers.ggml_decoder(name, data)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    run(sys.argv[1:])
