"""Tensors to and from torch's, on any device. No value changes on the way."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from . import _arrays, _native, _sharing
from ._errors import MismatchError, fault, unsupported
from ._progress import listening
from ._types import BY_ARRAY_NAME, FLOAT4_PAIR, NARROW, PLAIN, Progress, loadable, no_array_type

Device: TypeAlias = str | int | torch.device


def resolve(device: Device) -> torch.device:
    """The device that `device` names. A bare number is a GPU."""
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise fault("python.device", f"there is no device {device!r}") from None
    if found.type != "cuda":
        return found
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (found.index or 0) >= count:
        message = f"no GPU is available as {found}: torch {torch.__version__} finds {count}"
        raise unsupported("cuda.no_gpu", f'{message}; pass device="cpu"')
    return found if found.index is not None else torch.device("cuda", torch.cuda.current_device())


def load(
    tensors: Sequence[_native.Tensor],
    device: Device = "cpu",
    dtype: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> list[torch.Tensor]:
    place = resolve(device)
    pieces = [tensor.entries() or (tensor,) for tensor in tensors]
    dense = [loadable(piece, dtype) for group in pieces for piece in group]
    for tensor in dense:
        _form(tensor)
    # ROCm's devices are called cuda too, and narrow integers are unpacked on the host.
    uses_ring = place.type == "cuda" and torch.version.hip is None
    with listening(progress) as listener:
        if uses_ring and not any(map(_is_unpacked, dense)):
            loaded = _onto_gpu(dense, place, threads, listener)
        else:
            buffers = _native.load(dense, threads, listener)[::-1]
            loaded = [over(buffers.pop(), tensor).to(place) for tensor in dense]
    arrays = iter(loaded)
    return [
        next(arrays) if len(group) == 1 else _sparse(tensor, next(arrays), next(arrays))
        for tensor, group in zip(tensors, pieces, strict=True)
    ]


@functools.cache
def _ring(ordinal: int) -> _native.Cuda:
    return _native.Cuda(ordinal)


def _onto_gpu(
    tensors: Sequence[_native.Tensor], device: torch.device, threads: int | None, listener: Any
) -> list[torch.Tensor]:
    ring = _ring(device.index)
    forms = map(_form, tensors)
    targets = [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in forms]
    if [target.nbytes for target in targets] != [tensor.nbytes for tensor in tensors]:
        raise unsupported("python.shape", "torch gave a tensor another size than it has")
    # Kernels that are still queued may use the memory that torch has just handed out again.
    torch.cuda.current_stream(device).synchronize()
    ring.load(tensors, [target.data_ptr() for target in targets], threads, listener)
    return targets


def _is_unpacked(tensor: _native.Tensor) -> bool:
    return tensor.dtype in NARROW and NARROW[tensor.dtype][2] is not None


def _form(tensor: _native.Tensor) -> tuple[torch.dtype, list[int]]:
    """The type and the shape that `tensor` has in torch."""
    name, shape = tensor.dtype, tensor.shape
    if any(axis >= 2**63 for axis in shape):
        raise unsupported("python.shape", "torch cannot have this shape", tensor.name)
    if name == "f4_e2m1" and shape and shape[-1] % 2 == 0 and hasattr(torch, FLOAT4_PAIR):
        return getattr(torch, FLOAT4_PAIR), [*shape[:-1], shape[-1] // 2]
    plain = NARROW[name][2] if name in NARROW else name
    if plain is None or not hasattr(torch, PLAIN[plain][0]):
        raise no_array_type(tensor)
    return getattr(torch, PLAIN[plain][0]), shape


def over(buffer: _native.Buffer, tensor: _native.Tensor) -> torch.Tensor:
    """The tensor whose elements the writable `buffer` holds."""
    dtype, shape = _form(tensor)
    if len(buffer) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    raw: object = buffer
    if _is_unpacked(tensor):
        raw = _arrays.unpacked(np.frombuffer(buffer, np.uint8), tensor)
    return torch.frombuffer(raw, dtype=dtype).reshape(shape)


def _sparse(tensor: _native.Tensor, values: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
    where = where.view(torch.int64)
    if len(values) != where.shape[1] or any(axis >= 2**63 for axis in tensor.shape):
        raise no_array_type(tensor)
    # The library has checked the indices, and gives them sorted and distinct.
    coo = torch.sparse_coo_tensor(
        where, values, tensor.shape, device=values.device, is_coalesced=True, check_invariants=False
    )
    layout = _arrays.sparse_layout(tensor)
    return coo if layout == "coo" else coo.to_sparse(layout=getattr(torch, f"sparse_{layout}"))


def check_memory(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose elements are not where its address and strides say."""
    if tensor.is_meta:
        # safetensors' tests expect these words, in a `RuntimeError`.
        raise fault("python.address", "Cannot copy out of meta tensor", name, MismatchError)
    if tensor.is_nested or tensor.is_mkldnn:
        raise fault("python.type", "no format has nested or MKL-DNN tensors", name)
    # Sharded training frees a parameter by resizing its storage, and leaves its shape.
    if tensor.layout == torch.strided and not _sharing.fits_storage(tensor):
        raise fault("python.address", "its storage has been freed or shortened", name)


def stored_form(name: str, tensor: torch.Tensor) -> tuple[str, list[int]]:
    """The type and the shape that `tensor` has in a file."""
    array_name = str(tensor.dtype).removeprefix("torch.")
    dtype, shape = BY_ARRAY_NAME.get(array_name), list(tensor.shape)
    if dtype is None or (dtype in NARROW and not (array_name == FLOAT4_PAIR and shape)):
        raise fault("python.dtype", f"no format has the type {tensor.dtype}", name)
    if array_name == FLOAT4_PAIR:
        shape[-1] *= 2
    return dtype, shape


def as_array(name: str, tensor: torch.Tensor) -> _arrays.Array:
    """NumPy's view of a contiguous tensor on the CPU, in types such as `bf16` too."""
    raw = _arrays.at_address(tensor.data_ptr(), tensor.nbytes, tensor)
    dtype, shape = stored_form(name, tensor)
    return raw.view(_arrays.numpy_type(dtype)).reshape(shape)


def borrowed(name: str, tensor: torch.Tensor, is_kept: bool) -> _native.Tensor:
    """A tensor over `tensor`'s memory, or over a copy if that is not row-major on the host."""
    check_memory(name, tensor)
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        return _borrowed_sparse(name, tensor, is_kept)
    dtype, shape = stored_form(name, tensor)
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    if is_kept and tensor.nbytes:
        span = tensor.storage_offset() * tensor.element_size(), tensor.nbytes
        return _native.Tensor.in_storage(name, dtype, shape, tensor.untyped_storage(), span)
    raw = _arrays.at_address(tensor.data_ptr(), tensor.nbytes, tensor)
    return _native.Tensor(name, dtype, shape, raw)


def _borrowed_sparse(name: str, tensor: torch.Tensor, is_kept: bool) -> _native.Tensor:
    if tensor.dense_dim() > 0:
        raise fault("python.type", "no format has sparse tensors with dense axes", name)
    coo = tensor.to_sparse(layout=torch.sparse_coo).coalesce()
    values, where = borrowed(name, coo.values(), is_kept), coo.indices().clone().numpy()
    if tensor.layout not in (torch.sparse_csr, torch.sparse_csc) or tensor.ndim != 2:
        return _arrays.sparse(tensor.shape, values, where)
    starts = np.searchsorted(where[0], np.arange(tensor.shape[0] + 1))
    return _arrays.sparse(tensor.shape, values, where[1], starts)
