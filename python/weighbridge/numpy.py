"""The functions of `safetensors.numpy`, for every format."""

from collections.abc import Mapping
from typing import Any, Unpack

from . import _jobs, _model
from ._arrays import Array
from ._errors import require
from ._importing import importing
from ._options import SaveOptions
from ._safe_open import safe_open
from ._types import DType, Names, Path, Progress, is_for_transformers

__all__ = ["load", "load_file", "save", "save_file"]


def load_file(
    filename: Path,
    *,
    backend: str = "mmap",
    dtype: DType | None = None,
    names: Names = "stored",
    digests: bool = True,
    threads: int | None = None,
    progress: Progress = None,
) -> dict[str, Array]:
    """Loads a file, a split model, a folder or an address into writable arrays.

    `dtype` casts every float, decodes every quantized weight, and leaves integers alone.
    `names="hf"` gives the names and the layout that the model has in transformers.
    """
    if is_for_transformers(names):
        require("torch", 'names="hf"')
        with importing:
            from . import _torch, torch

        state = torch.load_file(
            filename, dtype=dtype, names=names, digests=digests, threads=threads, progress=progress
        )
        return {name: _torch.as_array(name, tensor) for name, tensor in state.items()}
    file = safe_open(
        filename,
        "np",
        backend=backend,
        dtype=dtype,
        digests=digests,
        threads=threads,
        progress=progress,
    )
    with file:
        return file.get_tensors()


def load(data: bytes, *, dtype: DType | None = None, digests: bool = True) -> dict[str, Array]:
    """Like `load_file`, from a file's bytes."""
    return _model.open(memoryview(data), digests=digests).numpy(dtype=dtype)


def save_file(
    tensor_dict: Mapping[str, Any],
    filename: Path,
    metadata: Mapping[str, Any] | None = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Writes or replaces a file, whose extension names the format. `options` are `convert`'s."""
    _jobs.save_file(_model.for_one_call(tensor_dict, metadata), filename, options)


def save(
    tensor_dict: Mapping[str, Any],
    metadata: Mapping[str, Any] | None = None,
    *,
    format: str = "safetensors",
    raw: bool = False,
) -> bytes:
    """The bytes that `save_file` would write."""
    return _jobs.save(_model.for_one_call(tensor_dict, metadata), format, raw)
