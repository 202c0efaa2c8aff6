"""What each element type is called by the library, NumPy, torch, safetensors and DLPack."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Literal, Protocol

from . import _native
from ._errors import fault, unsupported
from ._importing import importing

Path = str | os.PathLike[str]
#: A path, an address, a `Model` or a dict of arrays.
Source = Path | Mapping[str, Any]
#: Whose names and layout the loaded tensors have: the file's, or transformers'.
Names = Literal["stored", "hf"]
#: Bytes, or a string such as `"500MB"` or `"64KiB"`.
Size = int | float | str
Words = str | Sequence[str]
#: One of the library's type names, or a dtype of NumPy or torch, or its name.
DType = Any
#: `True` for a bar on standard error, or a function of the bytes done and the bytes in all.
Progress = bool | Callable[[int, int], object] | None

#: The library's name, then NumPy's and torch's, then DLPack's type code and width.
PLAIN: Final = {
    "bool": ("bool", 6, 8),
    **{f"i{bits}": (f"int{bits}", 0, bits) for bits in (8, 16, 32, 64)},
    **{f"u{bits}": (f"uint{bits}", 1, bits) for bits in (8, 16, 32, 64)},
    **{f"f{bits}": (f"float{bits}", 2, bits) for bits in (16, 32, 64)},
    **{f"c{bits}": (f"complex{bits}", 5, bits) for bits in (64, 128)},
    "bf16": ("bfloat16", 4, 16),
    "f8_e4m3": ("float8_e4m3fn", 10, 8),
    "f8_e4m3fnuz": ("float8_e4m3fnuz", 11, 8),
    "f8_e5m2": ("float8_e5m2", 12, 8),
    "f8_e5m2fnuz": ("float8_e5m2fnuz", 13, 8),
    "f8_e8m0": ("float8_e8m0fnu", 14, 8),
}
#: Types narrower than a byte: `ml_dtypes`' name for one to a byte, the width, and the plain type
#: that they load as, if any.
NARROW: Final = {
    "bit": ("", 1, "bool"),
    "i2": ("int2", 2, "i8"),
    "u2": ("uint2", 2, "u8"),
    "i4": ("int4", 4, "i8"),
    "u4": ("uint4", 4, "u8"),
    "f4_e2m1": ("float4_e2m1fn", 4, None),
    "f6_e2m3": ("float6_e2m3fn", 6, None),
    "f6_e3m2": ("float6_e3m2fn", 6, None),
}
#: torch's element of two `f4_e2m1`, which halves the last axis.
FLOAT4_PAIR: Final = "float4_e2m1fn_x2"
BY_ARRAY_NAME: Final = {
    **{row[0]: name for name, row in PLAIN.items()},
    **{row[0]: name for name, row in NARROW.items() if row[0]},
    FLOAT4_PAIR: "f4_e2m1",
}


def type_name(dtype: DType) -> str:
    """The library's name for `dtype`."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.").lower()
    else:
        with importing:
            import numpy as np

        name = np.dtype(dtype).name
    name = BY_ARRAY_NAME.get(name, name)
    _native.block_of(name)
    return name


def float_name(dtype: DType | None) -> str | None:
    """The type that a `dtype=` of loading asks for."""
    name = None if dtype is None else type_name(dtype)
    if name is not None and not name.startswith(("f", "bf")):
        raise fault("python.dtype", f"dtype= takes a float type, not {name}")
    return name


def header_name(dtype: str) -> str:
    """The type as a safetensors header spells it."""
    return "F4" if dtype == "f4_e2m1" else dtype.upper()


def loadable(tensor: _native.Tensor, dtype: str | None) -> _native.Tensor:
    """`tensor` as one array, with its floats as `dtype`. Scales are applied only when asked."""
    dense = tensor if tensor.is_dense else tensor.dense()
    if dtype is not None and (dense.is_float or dense.is_quantized):
        return dense.cast(dtype, None)
    if dense.dtype != tensor.dtype or not (dense.dtype in PLAIN or dense.dtype in NARROW):
        raise no_array_type(tensor)
    return dense


def no_array_type(tensor: _native.Tensor) -> Exception:
    message = f'no array type here holds {tensor.storage!r}; pass dtype="f32" or "bf16" to decode'
    return unsupported("python.dtype", message, tensor.name)


class TorchModule(Protocol):
    """A model of transformers or peft."""

    def state_dict(self) -> Any: ...


class Tokenizer(Protocol):
    """A tokenizer or a processor of transformers."""

    def save_pretrained(self, folder: str, /) -> Any: ...


def is_for_transformers(names: Names) -> bool:
    if names not in ("stored", "hf"):
        raise fault("python.option", f'names takes "stored" or "hf", not {names!r}')
    return names == "hf"
