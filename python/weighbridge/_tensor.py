"""One tensor, which describes its data and reads it when asked."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from . import _native
from ._errors import Error, fault
from ._importing import importing
from ._types import PLAIN, DType, float_name, loadable, no_array_type, type_name

if TYPE_CHECKING:
    import torch as pytorch

    from ._arrays import Array
    from ._torch import Device

_DLPACK_CPU = (1, 0)
#: Gives the decoded view of the model that a tensor is in, if there is anything to decode.
Decoding = Callable[[], _native.Model] | None


class _ReadOnly(dict[str, Any]):
    """A dict, so that `json` takes it. Its copies are plain ones."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise fault("python.read_only", "a tensor's attributes cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Tensor:
    """A tensor of a model, or an array's memory. It stays usable after its model is closed."""

    __module__ = "weighbridge"
    __slots__ = ("_decoded", "_native")

    def __init__(self, array: Any) -> None:
        """Borrows a dense or sparse array of NumPy, SciPy or torch."""
        self._native = borrowed("", array, is_kept=True)
        self._decoded: Decoding = None

    @classmethod
    def _of(cls, native: _native.Tensor, decoded: Decoding = None) -> Self:
        tensor = cls.__new__(cls)
        tensor._native, tensor._decoded = native, decoded
        return tensor

    def _values(self, dtype: DType | None) -> _native.Tensor:
        """What to read as `dtype`: a weight's scales may be other tensors of its model."""
        if dtype is None or self._decoded is None:
            return self._native
        try:
            return self._decoded().tensor(self.name)
        except Error as error:
            # Decoding takes scales away, and a scheme that it does not know leaves floats readable.
            if error.rule == "tensor.missing" and self._native.is_float:
                return self._native
            if self.dtype in ("f16", "bf16", "f32", "f64"):
                return self._native
            raise

    @classmethod
    def from_bytes(cls, data: Any, dtype: DType, shape: Sequence[int]) -> Self:
        """Borrows stored bytes of any type, such as `quantize`'s blocks. `shape` counts values."""
        if getattr(dtype, "byteorder", None) == ">":
            raise fault("python.dtype", "stored bytes are little-endian; pass an array to Tensor()")
        return cls._of(_native.Tensor("", type_name(dtype), shape, as_bytes(data)))

    @property
    def name(self) -> str:
        return self._native.name

    @property
    def shape(self) -> tuple[int, ...]:
        """Outermost axis first, whatever the format."""
        return tuple(self._native.shape)

    @property
    def dtype(self) -> str:
        """The stored type, such as `bf16` or `q4_k`."""
        return self._native.dtype

    @property
    def storage(self) -> str:
        """The type with any layout and quantization scheme, such as `f32 CSR`."""
        return self._native.storage

    @property
    def nbytes(self) -> int:
        """The size of all stored parts."""
        return self._native.nbytes

    @property
    def attributes(self) -> dict[str, Any]:
        """The tensor's own keys, which cannot be changed."""
        return _ReadOnly(self._native.attributes())

    @property
    def members(self) -> list[Self]:
        """The tensors that a composite is merged from."""
        return [self._of(member) for member in self._native.members()]

    def cast(self, dtype: DType) -> Self:
        """The same values as a dense tensor of any type, computed when they are read."""
        return self._of(self._values(dtype).cast(type_name(dtype), None))

    def dense(self) -> Self:
        """The same values in row-major order, computed when they are read."""
        return self._of(self._native.dense())

    def numpy(self, dtype: DType | None = None) -> "Array":
        """A writable dense copy. `dtype` casts floats and decodes quantized values."""
        with importing:
            from . import _arrays

        return _arrays.load([self._values(dtype)], float_name(dtype))[0]

    def torch(self, dtype: DType | None = None, device: "Device" = "cpu") -> "pytorch.Tensor":
        """A copy on `device`. A sparse tensor stays sparse."""
        with importing:
            from . import _torch

        return _torch.load([self._values(dtype)], device, float_name(dtype))[0]

    def scipy(self, dtype: DType | None = None) -> Any:
        """A copy as SciPy's `csr_array` or `csc_array` if it is stored so, or else `coo_array`."""
        with importing:
            from . import _arrays

        return _arrays.to_scipy(self._native, float_name(dtype))

    def bytes(self) -> memoryview:
        """The stored bytes of a dense tensor, read-only. They are borrowed where they can be."""
        try:
            return memoryview(self._native.view())
        except Error as error:
            if error.rule != "part.view":
                raise
        return memoryview(_native.load([self._native], None, None)[0]).toreadonly()

    def view(self) -> "Array":
        """A read-only array over the mapped file, which it keeps alive. Nothing is copied."""
        with importing:
            from . import _arrays

        buffer = self._native.view()
        if self.dtype not in PLAIN:
            raise no_array_type(self._native)
        return _arrays.over(buffer, self._native)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "Array":
        array = self.view() if copy is False else self.numpy()
        if dtype is None or array.dtype == dtype:
            return array
        if copy is False:
            raise fault("python.dtype", f"it cannot become {dtype} without a copy", self.name)
        return array.astype(dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Exports a copy-on-write map, since torch would write to a read-only one and crash."""
        if stream is not None or tuple(dl_device or _DLPACK_CPU) != _DLPACK_CPU:
            raise BufferError("a tensor is exported on the CPU only")
        try:
            dense = loadable(self._native, None)
            if dense.dtype not in PLAIN or any(axis >= 2**63 for axis in dense.shape):
                raise no_array_type(dense)
        except Error as error:
            raise BufferError(f"{error}; export tensor.cast(...) instead") from error
        _, code, bits = PLAIN[dense.dtype]
        mapped = None if copy else _mapped(dense, bits // 8)
        if mapped is None and copy is False:
            raise BufferError(f"tensor {self.name!r} does not lie aligned in a file")
        buffer = _native.load([dense], None, None)[0] if mapped is None else mapped
        is_versioned = max_version is not None and max_version[0] >= 1
        return buffer.dlpack((code, bits), dense.shape, is_versioned, mapped is None)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.storage!r}, {self.shape})"


def _mapped(tensor: _native.Tensor, alignment: int) -> _native.Buffer | None:
    try:
        buffer = tensor.map()
    except Error as error:
        if error.rule != "part.view":
            raise
        return None
    return buffer if buffer.address() % alignment == 0 else None


def as_bytes(data: Any) -> memoryview:
    """Any contiguous buffer, as bytes."""
    view = memoryview(data)
    if not view.c_contiguous:
        raise fault("python.type", "the bytes are not contiguous")
    return view.cast("B") if view.nbytes else memoryview(b"")


def borrowed(name: str, array: Any, is_kept: bool = False) -> _native.Tensor:
    """A tensor called `name` over whatever kind of array this is.

    `is_kept` says that the result outlives the user's call.
    """
    if not isinstance(name, str):
        raise fault("python.type", f"a tensor's name must be a string, not {name!r}")
    if isinstance(array, Tensor):
        return array._native.renamed(name)
    # A package that has not been imported has made no arrays.
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        with importing:
            from . import _torch

        return _torch.borrowed(name, array, is_kept)
    with importing:
        from . import _arrays

    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(array):
        return _arrays.from_scipy(name, array)
    return _arrays.borrowed(name, array)
