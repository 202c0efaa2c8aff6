"""Giving Python's values the widths that stored metadata has.

A number gets the narrowest of the 32- and 64-bit types that holds it exactly, which is what
llama.cpp expects of nearly every key. A NumPy scalar or array keeps its own width.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._errors import fault
from ._types import BY_ARRAY_NAME, PLAIN

_RANGES = {
    "u32": range(2**32),
    "i32": range(-(2**31), 2**31),
    "u64": range(2**64),
    "i64": range(-(2**63), 2**63),
}
_NUMBERS = {"f32", "f64", *(f"{sign}{bits}" for sign in "iu" for bits in (8, 16, 32, 64))}
_DEEPEST = 32


def typed(key: str, value: Any, depth: int = 0) -> tuple[str, Any]:
    """The name of the type to store `value` as, and the value as the native module takes it."""
    if not isinstance(key, str):
        raise fault("python.metadata", f"a key must be a string, not {key!r}")
    if depth > _DEEPEST:
        raise fault("python.metadata", f"key {key!r} is nested too deeply")
    if value is None or isinstance(value, bytes):
        return "null" if value is None else "bytes", value
    if isinstance(value, np.ndarray | np.generic) and value.ndim < 2:
        if name := BY_ARRAY_NAME.get(value.dtype.name):
            return name + "[]" * value.ndim, value.tolist()
    if isinstance(value, Mapping):
        pairs = value.items()
        return "map", [(typed(key, k, depth + 1), typed(key, v, depth + 1)) for k, v in pairs]
    if isinstance(value, list | tuple | np.ndarray):
        items = list(value)
        if name := _common_type(items, ("i32", "i64", "u64")):
            return f"{name}[]", items
        return "list", [typed(key, item, depth + 1) for item in items]
    if name := _common_type([value], tuple(_RANGES)):
        return name, value
    raise fault("python.metadata", f"key {key!r}: no format can store this {type(value).__name__}")


def retyped(key: str, value: Any, stored_type: str | None) -> tuple[str, Any]:
    """Like `typed`, but Python's numbers take the width that the key is stored in."""
    name, plain = typed(key, value)
    stored, given = (stored_type or "").strip("[]"), name.removesuffix("[]")
    if isinstance(value, np.ndarray | np.generic) or not {stored, given} <= _NUMBERS:
        return name, plain
    try:
        with np.errstate(over="raise", invalid="raise"):
            array = np.array(value, PLAIN[stored][0])
        if stored.startswith("f") or array.tolist() == plain:
            return typed(key, array)
    except (ArithmeticError, ValueError):
        pass
    message = f"key {key!r} is stored as {stored_type}, which cannot hold this value"
    raise fault("python.metadata", f"{message}; for another type, assign a NumPy value")


def _common_type(values: Sequence[Any], integers: Sequence[str]) -> str | None:
    if all(isinstance(value, str) for value in values):
        return "string"
    if all(isinstance(value, bool) for value in values):
        return "bool"
    if all(type(value) is float for value in values):
        with np.errstate(over="ignore"):
            is_narrow = np.array_equal(np.array(values, np.float32), values, equal_nan=True)
        return "f32" if is_narrow else "f64"
    if all(isinstance(value, int) and not isinstance(value, bool) for value in values):
        ends = int(min(values)), int(max(values))
        return next((name for name in integers if all(end in _RANGES[name] for end in ends)), None)
    return None
