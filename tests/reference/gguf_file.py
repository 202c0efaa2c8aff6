"""Reads a GGUF with no help from us. The `gguf` package takes a slice for each token, which is too
slow for some hundred files.
"""

import math
import struct
from pathlib import Path

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

NUMBERS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9


def read(path):
    """Keys as (wire type, value), and tensors as (type, dimensions, bytes)."""
    data, at = Path(path).read_bytes(), 8

    def take(form):
        nonlocal at
        values = struct.unpack_from(f"<{form}", data, at)
        at += struct.calcsize(f"<{form}")
        return values

    def value(kind):
        if kind == STRING:
            return "text", take(f"{take('Q')[0]}s")[0].decode(errors="backslashreplace")
        if kind != ARRAY:
            return NUMBERS[kind], take(NUMBERS[kind])[0]
        element, count = take("IQ")
        return f"[{NUMBERS.get(element, 'text')}]", [value(element)[1] for _ in range(count)]

    tensor_count, key_count = take("QQ")
    keys = {value(STRING)[1]: value(*take("I")) for _ in range(key_count)}
    table = [(value(STRING)[1], take(f"{take('I')[0]}Q"), *take("IQ")) for _ in range(tensor_count)]
    start, tensors = at + -at % keys.get("general.alignment", ("I", 32))[1], {}
    for name, shape, number, offset in table:
        dtype = GGMLQuantizationType(number)
        elements, size = GGML_QUANT_SIZES[dtype]
        end = start + offset + math.prod(shape) // elements * size
        tensors[name] = dtype.name, list(shape), data[start + offset : end]
    return keys, tensors
