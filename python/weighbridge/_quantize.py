"""Arrays to and from ggml's blocks, with the bytes that llama.cpp gives."""

import math
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import fault
from ._importing import importing
from ._progress import listening
from ._tensor import borrowed
from ._types import DType, Progress, float_name, type_name

if TYPE_CHECKING:
    from ._arrays import Array


def quantize(
    values: Any,
    qtype: str,
    *,
    importance: Any = None,
    threads: int | None = None,
    progress: Progress = None,
) -> "Array":
    """The blocks of `qtype` for `values`, as `uint8` with a row of bytes for each row.

    `importance` has a number for each column of each matrix, as an importance matrix does.
    """
    with importing:
        import numpy as np

    qtype, source = type_name(qtype), borrowed("values", values)
    block_values, block_bytes = _native.block_of(qtype)
    if not source.shape or source.shape[-1] % block_values:
        raise fault("tensor.blocks", f"{qtype} needs rows of whole blocks of {block_values}")
    weights = None if importance is None else borrowed("importance", importance)
    with listening(progress) as listener:
        (buffer,) = _native.load([source.cast(qtype, weights)], threads, listener)
    *outer, row = source.shape
    return np.frombuffer(buffer, np.uint8).reshape(*outer, row // block_values * block_bytes)


def dequantize(
    blocks: Any,
    qtype: str,
    *,
    dtype: DType = "f32",
    threads: int | None = None,
    progress: Progress = None,
) -> "Array":
    """The values of `blocks`, which are bytes or what `quantize` gives, as floats of `dtype`."""
    with importing:
        import numpy as np

        from . import _arrays

    qtype = type_name(qtype)
    raw = np.ascontiguousarray(memoryview(blocks) if isinstance(blocks, bytes) else blocks)
    block_values, block_bytes = _native.block_of(qtype)
    *outer, row = raw.shape
    if raw.dtype != np.uint8 or row % block_bytes:
        raise fault("tensor.blocks", f"{qtype} needs uint8 rows of whole blocks of {block_bytes}")
    shape = [*outer, row // block_bytes * block_values]
    stored = _native.Tensor("blocks", qtype, shape, raw.reshape(math.prod(raw.shape)))
    return _arrays.load([stored.cast(float_name(dtype) or "f32", None)], None, threads, progress)[0]
