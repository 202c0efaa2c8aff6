"""Each codec against libggml's, on one core and on data that fits its cache.

Set-up is left out, which flatters libggml: its lattice tables take seconds to build.
Name types on the command line (`python -m bench.codecs q4_k q6_k`) to measure only those.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from bench import codec_peers as peers

SHAPE = (16, 2048)
ROUNDS = 5


def seconds(call: Callable[[], object]) -> list[float]:
    """The times of as many calls as fill 30 ms."""
    times: list[float] = []
    while sum(times) < 0.03:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def compare(
    direction: str,
    name: str,
    data: peers.Floats | peers.Bytes,
    importance: peers.Floats | None,
    theirs: Callable[[], peers.Floats | peers.Bytes],
) -> str:
    """A table cell: our speed, and its ratio to libggml's."""
    expected = theirs().tobytes()
    our_best = their_best = math.inf
    # Taking turns gives both sides the same share of a busy machine's quiet moments.
    for _ in range(ROUNDS):
        their_times = seconds(theirs)
        done = peers.transcode(direction, name, data, importance, repeat=4 * len(their_times))
        if done.stdout != expected:
            raise AssertionError(f"{direction} {name}: the output differs from libggml's")
        our_best = min(our_best, *map(float, done.stderr.split()))
        their_best = min(their_best, *their_times)
    return f"{math.prod(SHAPE) / our_best / 1e6:,.0f} ({their_best / our_best:.1f}x)"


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
