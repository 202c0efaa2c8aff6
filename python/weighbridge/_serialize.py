"""safetensors' functions for raw memory, on which other packages build their own."""

from collections.abc import Mapping, Sequence
from typing import Any

from . import _jobs, _model, _native
from ._importing import importing
from ._tensor import Tensor
from ._types import FLOAT4_PAIR, Path, header_name, type_name


class TensorSpec:
    """A tensor at a raw address. The caller keeps that memory alive while it is being written."""

    __module__ = "weighbridge"

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        self._type = type_name(dtype)
        self.dtype, self.shape = header_name(self._type), list(shape)
        self.data_ptr, self.data_len = data_ptr, data_len
        if dtype == FLOAT4_PAIR and self.shape:
            self.shape[-1] *= 2


def _model_of(specs: Mapping[str, TensorSpec], metadata: Mapping[str, Any] | None) -> _model.Model:
    with importing:
        from ._arrays import at_address

    def tensor(name: str, spec: TensorSpec) -> Tensor:
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"{name!r} must be a TensorSpec, not {type(spec).__name__}")
        raw = at_address(spec.data_ptr, spec.data_len, spec)
        return Tensor._of(_native.Tensor(name, spec._type, spec.shape, raw))

    return _model.Model({name: tensor(name, spec) for name, spec in specs.items()}, metadata)


def serialize(
    tensor_dict: Mapping[str, TensorSpec], metadata: Mapping[str, Any] | None = None
) -> bytes:
    """The bytes of a safetensors file."""
    return _jobs.save(_model_of(tensor_dict, metadata), "safetensors")


def serialize_file(
    tensor_dict: Mapping[str, TensorSpec], filename: Path, metadata: Mapping[str, Any] | None = None
) -> None:
    """Writes a file, whose extension names the format."""
    _jobs.save_file(_model_of(tensor_dict, metadata), filename, {})


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Each tensor's name, with its `shape`, `dtype` and `data`."""

    def entry(tensor: Tensor) -> dict[str, Any]:
        data = bytearray(_native.load([tensor._native], None, None)[0])
        return {"shape": list(tensor.shape), "dtype": header_name(tensor.dtype), "data": data}

    return [(name, entry(tensor)) for name, tensor in _model.open(bytes).items()]
