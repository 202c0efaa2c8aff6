"""The `progress=` argument, and the bar that `True` asks for."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ._types import Progress

_WIDTH = 30


@contextmanager
def listening(
    progress: Progress, unit: str = "MB"
) -> Iterator[Callable[[int, int], object] | None]:
    if callable(progress) or not progress:
        yield progress or None
        return
    started, is_drawn = time.monotonic(), False

    def draw(done: int, total: int) -> None:
        nonlocal is_drawn
        is_drawn, share = True, done / total if total else 1.0
        bar = ("#" * int(share * _WIDTH)).ljust(_WIDTH)
        scale = 1e6 if unit == "MB" else 1
        sizes = f"{done / scale:,.0f}/{total / scale:,.0f} {unit}"
        line = f"{share:4.0%} [{bar}] {sizes}, {time.monotonic() - started:.1f} s"
        print(f"\r{line:<70}", end="", file=sys.stderr, flush=True)

    try:
        yield draw
    finally:
        if is_drawn:
            print(file=sys.stderr)
