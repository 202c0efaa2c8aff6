"""Tensors to and from NumPy's and SciPy's arrays. No value changes on the way."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.ma  # NumPy would import it at first use, outside the lock of `_importing`.
from numpy.typing import NDArray

from . import _native
from ._errors import fault, require, unsupported
from ._progress import listening
from ._types import BY_ARRAY_NAME, NARROW, PLAIN, Progress, loadable

Array = NDArray[Any]


def load(
    tensors: Sequence[_native.Tensor],
    dtype: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> list[Array]:
    dense = [loadable(tensor, dtype) for tensor in tensors]
    # Asked first, so that a missing package is not found out after the whole read.
    for name in {tensor.dtype for tensor in dense}:
        numpy_type(name)
    with listening(progress) as listener:
        buffers = _native.load(dense, threads, listener)
    return [over(buffer, tensor) for buffer, tensor in zip(buffers, dense, strict=True)]


def over(buffer: _native.Buffer, tensor: _native.Tensor) -> Array:
    """The array whose elements `buffer` holds. Only narrow types are copied, one to a byte."""
    raw = np.frombuffer(buffer, np.uint8)
    if tensor.dtype in NARROW:
        raw = unpacked(raw, tensor)
    try:
        return raw.view(numpy_type(tensor.dtype)).reshape(tensor.shape)
    except ValueError as error:
        message = f"NumPy cannot have this shape: {error}"
        raise unsupported("python.shape", message, tensor.name) from None


def numpy_type(name: str) -> np.dtype[Any]:
    if name in NARROW:
        name = NARROW[name][2] or name
    array_name = NARROW[name][0] if name in NARROW else PLAIN[name][0]
    # Not by attribute: NumPy 1 has no `np.bool`.
    kind = np.sctypeDict.get(array_name)
    kind = kind or getattr(require("ml_dtypes", f"{name} in NumPy"), array_name)
    found: np.dtype[Any] = np.dtype(kind)
    return found


def unpacked(packed: Array, tensor: _native.Tensor) -> Array:
    """A byte for each narrow element, with the sign of an integer extended."""
    bits, count = NARROW[tensor.dtype][1], math.prod(tensor.shape)
    codes, group = np.empty(count, np.uint8), math.lcm(bits, 8)
    for place in range(group // bits):
        byte, shift = divmod(place * bits, 8)
        lane = codes[place :: group // bits]
        lane[:] = packed[byte :: group // 8][: len(lane)] >> shift
        if shift + bits > 8:
            lane |= packed[byte + 1 :: group // 8][: len(lane)] << (8 - shift)
    codes <<= 8 - bits
    lowered = codes.view(np.int8 if tensor.dtype.startswith("i") else np.uint8)
    lowered >>= 8 - bits
    return codes


def _packed(codes: Array, bits: int) -> Array:
    spread = np.unpackbits(codes.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(spread, bitorder="little")


def borrowed(name: str, array: Any) -> _native.Tensor:
    """A tensor over `array`'s memory, or over a copy if that is not row-major little-endian."""
    if isinstance(array, np.ma.MaskedArray):
        raise fault("python.type", "a mask cannot be stored; fill it first", name)
    if not isinstance(array, np.ndarray | np.generic):
        raise fault("python.type", f"expected an array, not {type(array).__name__}", name)
    dtype = BY_ARRAY_NAME.get(array.dtype.name)
    if dtype is None:
        raise fault("python.dtype", f"no format has the type {array.dtype}", name)
    native_order = array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else array.dtype
    raw = np.ascontiguousarray(array, native_order).reshape(-1).view(np.uint8)
    if dtype in NARROW:
        raw = _packed(raw, NARROW[dtype][1])
    return _native.Tensor(name, dtype, array.shape, raw)


class _Foreign:
    def __init__(self, address: int, length: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (length,),
            "typestr": "|u1",
            "version": 3,
        }


def at_address(address: int, length: int, owner: object) -> Array:
    """The bytes at `address`, which stay valid while `owner` lives."""
    if length == 0:
        return np.empty(0, np.uint8)
    if address == 0:
        raise fault("python.address", "a tensor that is not empty has no memory")
    return np.asarray(_Foreign(address, length, owner))


def sparse(
    shape: Sequence[int], values: _native.Tensor, indices: Any, pointers: Any = None
) -> _native.Tensor:
    """COO from coordinates by axis, or CSR from columns and pointers."""

    def wide(numbers: Any) -> _native.Tensor:
        return borrowed(values.name, np.asarray(numbers, np.int64).view(np.uint64))

    starts = None if pointers is None else wide(pointers)
    return _native.Tensor.sparse(shape, values, wide(indices), starts)


def from_scipy(name: str, matrix: Any) -> _native.Tensor:
    is_csr = matrix.format in ("csr", "csc") and matrix.ndim == 2
    tidy = matrix.tocsr(copy=True) if is_csr else matrix.tocoo(copy=True)
    tidy.sum_duplicates()
    indices = (tidy.indices, tidy.indptr) if is_csr else (tidy.coords,)
    return sparse(tidy.shape, borrowed(name, tidy.data), *indices)


def to_scipy(tensor: _native.Tensor, dtype: str | None) -> Any:
    module = require("scipy.sparse", "a sparse array")
    entries = tensor.entries()
    listed = load(entries or [tensor], dtype)
    if listed[0].dtype.isbuiltin != 1 or listed[0].dtype == np.float16:
        message = f'SciPy has no {listed[0].dtype}; pass dtype="f32"'
        raise unsupported("python.dtype", message, tensor.name)
    source = (listed[0], tuple(listed[1].view(np.int64))) if entries else listed[0]
    return module.coo_array(source, shape=tuple(tensor.shape)).asformat(sparse_layout(tensor))


def sparse_layout(tensor: _native.Tensor) -> str:
    """The nearest of the layouts that both SciPy and torch have."""
    words = tensor.storage.lower().split()
    return next((layout for layout in ("csr", "csc") if layout in words), "coo")
