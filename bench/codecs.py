"""Each codec against libggml's, on one core and on data that fits its cache.

The first table leaves set-up out. The second has the lattice encoders on one matrix, with the time
that each side takes to build its search tables.
Name types on the command line (`python -m bench.codecs q4_k q6_k`) to measure only those.
libggml is that in the folder `LLAMA_CPP_BUILD`; docs/codecs.md says how to build a native one.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from bench import codec_peers as peers
from bench.common import table

SHAPE = (16, 2048)
MATRIX = (1024, 2048)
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


def with_set_up(name: str, rows: peers.Floats, importance: peers.Floats) -> Sequence[str]:
    """A table row: the first call of each side, which finds no tables built."""
    encoder = peers.ggml_encoder(name, rows, importance)
    peers.libggml().ggml_quantize_free()
    start = time.perf_counter()
    expected = encoder()
    theirs = time.perf_counter() - start
    done = peers.transcode("encode", name, rows, importance, repeat=1)
    if done.stdout != expected.tobytes():
        raise AssertionError(f"encode {name}: the output differs from libggml's")
    ours = float(done.stderr)
    return name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}x"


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

    if lattices := [name for name in peers.LATTICE if not only or name in only]:
        matrix = (0.02 * random.standard_t(8, MATRIX)).astype(np.float32)
        print(f"\nOne matrix of {MATRIX[0]} by {MATRIX[1]} with importances, set-up included.\n")
        results = (with_set_up(name, matrix, importance) for name in lattices)
        table(["Type", "Weighbridge", "libggml", "Ratio"], results)


if __name__ == "__main__":
    run(sys.argv[1:])
