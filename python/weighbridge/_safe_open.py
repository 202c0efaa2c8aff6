"""`safe_open` and its slices.

Messages that safetensors' tests compare are part of its interface, so they are kept to the letter.
"""

import operator
import os
from collections.abc import Sequence
from typing import Any, Self

from . import _model, _native
from ._errors import Error, NotFoundError, fault, warn
from ._importing import importing
from ._types import DType, Path, Progress, float_name, header_name, loadable

_IS_TORCH = {"np": False, "numpy": False, "pt": True, "torch": True, "pytorch": True}


class safe_open:
    """Opens a model of any format, and gives its tensors as `framework` has them.

    `backend` is accepted and ignored: tensors are always read, never mapped. `dtype` opens the
    decoded model, with every float cast to it. `digests=False` lets damaged tensors pass.
    """

    __module__ = "weighbridge"

    def __init__(
        self,
        filename: Path,
        framework: str,
        device: Any = "cpu",
        *,
        backend: str = "mmap",
        dtype: DType | None = None,
        digests: bool = True,
        threads: int | None = None,
        progress: Progress = None,
    ) -> None:
        if framework not in _IS_TORCH:
            raise fault("python.framework", f'the frameworks are "np" and "pt", not {framework!r}')
        if backend not in ("mmap", "pread"):
            raise fault("python.backend", f'the backends are "mmap" and "pread", not {backend!r}')
        self._is_torch, self._device = _IS_TORCH[framework], "cpu" if device is None else device
        if self._is_torch:
            with importing:
                from . import _torch

            self._device = _torch.resolve(self._device)
        elif self._device != "cpu":
            raise fault("python.device", f"NumPy has no device {device!r}")
        self._dtype, self._threads, self._progress = float_name(dtype), threads, progress
        model = self._open(filename, digests)
        warn(model.notes)
        self._model = model if dtype is None else model.decoded()

    def _open(self, filename: Path, digests: bool) -> _model.Model:
        path = os.fsdecode(filename)
        try:
            return _model.open(path, digests=digests, progress=self._progress)
        except NotFoundError as error:
            if error.file == path and "://" not in path and not os.path.exists(path):
                shown = path if path.isprintable() else repr(path)
                error.args = (f"No such file or directory: {shown}",)
            raise

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._model)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in stored order."""
        return list(self._model)

    def metadata(self) -> dict[str, Any] | None:
        """The keys, if there are any. Those of a safetensors file are all strings."""
        return self._model._native.metadata() or None

    def get_tensor(self, name: str) -> Any:
        return self._load([self._model._native.tensor(name)], None)[0]

    def get_tensors(self) -> dict[str, Any]:
        """All tensors, read in one parallel pass."""
        tensors = self._model._native.tensors()
        names = (tensor.name for tensor in tensors)
        return dict(zip(names, self._load(tensors, self._progress), strict=True))

    def get_slice(self, name: str) -> "Slice":
        return Slice(self, self._model._native.tensor(name))

    def _load(self, tensors: Sequence[_native.Tensor], progress: Progress) -> list[Any]:
        if self._is_torch:
            with importing:
                from . import _torch

            return _torch.load(tensors, self._device, self._dtype, self._threads, progress)
        with importing:
            from . import _arrays

        return _arrays.load(tensors, self._dtype, self._threads, progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._model.close()


class Slice:
    """A tensor to index as an array is. Only the box around what is asked for is read."""

    __module__ = "weighbridge"

    def __init__(self, file: safe_open, tensor: _native.Tensor) -> None:
        self._file, self._tensor = file, tensor

    def get_shape(self) -> list[int]:
        return self._tensor.shape

    def get_dtype(self) -> str:
        """The type that indexing gives, as a safetensors header spells it."""
        dtype = self._file._dtype
        return header_name((loadable(self._tensor, dtype) if dtype else self._tensor).dtype)

    def __getitem__(self, index: Any) -> Any:
        tensor, is_torch = loadable(self._tensor, self._file._dtype), self._file._is_torch
        items = [
            slice(0, 0) if isinstance(item, list) and not item else item
            for item in (index if isinstance(index, tuple) else (index,))
        ]
        if not all(map(_is_basic, items)):
            if not is_torch:
                raise fault("slice.index", "Non empty lists are not implemented")
            return self._file._load([tensor], None)[0][index]
        box, within = _cut(items, tensor.shape, is_strict=not is_torch)
        if is_torch and any(isinstance(i, slice) and (i.step or 1) < 0 for i in within):
            raise fault("slice.index", "torch takes no negative step")
        last = next((item for item in reversed(within) if item is not None), slice(None))
        if is_torch and tensor.dtype == "f4_e2m1" and last != slice(None):
            raise fault("slice.alignment", "its last axis is packed in pairs", tensor.name)
        array = self._boxed(tensor, box)[(*within, ...)]
        return (
            array.contiguous() if is_torch else array if array.flags.c_contiguous else array.copy()
        )

    def _boxed(self, tensor: _native.Tensor, box: list[tuple[int, int]]) -> Any:
        try:
            inside = tensor.slice(box)
        except Error as error:
            is_paired = self._file._is_torch and tensor.dtype == "f4_e2m1"
            if error.rule != "slice.alignment" or is_paired:
                raise
            # The box cuts through packed bytes, whose elements load one to a byte.
            whole = self._file._load([tensor], None)[0]
            part = whole[tuple(slice(*ends) for ends in box)]
            return part.clone() if self._file._is_torch else part.copy()
        return self._file._load([inside], None)[0]


def _is_basic(item: Any) -> bool:
    is_number = hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0
    is_bool = isinstance(item, bool) or "bool" in str(getattr(item, "dtype", ""))
    return item is None or item is ... or isinstance(item, slice) or (is_number and not is_bool)


def _cut(
    items: list[Any], shape: list[int], is_strict: bool
) -> tuple[list[tuple[int, int]], list[Any]]:
    """The box that holds what `items` select, and the index that selects it from the box."""
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    dots = [place for place, item in enumerate(items) if item is ...] or [len(items)]
    if spare < 0 or len(dots) > 1:
        raise fault("slice.index", f"too many indices for shape {shape}")
    box: list[tuple[int, int]] = []
    within: list[Any] = []

    def check(last: int, axis: int) -> None:
        if last >= shape[axis]:
            asked = ", ".join(map(_spelled, items))
            where = f"out of bounds for tensor dimension #{axis} of size {shape[axis]}"
            message = f"Error during slicing [{asked}] with shape {shape}: index {last} {where}"
            raise fault("slice.range", message)

    for item in [*items[: dots[0]], *[slice(None)] * spare, *items[dots[0] + 1 :]]:
        axis = len(box)
        if item is None:
            within.append(None)
        elif isinstance(item, slice):
            if item.step == 0:
                raise fault("slice.index", "a step cannot be zero")
            if is_strict and item.stop is not None and (item.step or 1) > 0:
                check(item.stop - 1, axis)
            taken = range(shape[axis])[item]
            low, high = sorted((taken[0], taken[-1])) if taken else (0, -1)
            box.append((low, high + 1))
            within.append(slice(None, None, None if taken.step == 1 else taken.step))
        else:
            place, size = operator.index(item), shape[axis]
            if place < -size:
                message = f"Invalid index {place} for dimension {axis} of size {size}"
                raise fault("slice.range", message)
            check(place, axis)
            box.append((place % size, place % size + 1))
            within.append(0)
    return box, within


def _spelled(item: Any) -> str:
    if not isinstance(item, slice):
        return "..." if item is ... else str(item)
    ends = [item.start, item.stop, *([] if item.step is None else [item.step])]
    return ":".join("" if end is None else str(end) for end in ends)
