"""Files put together byte by byte, so that any field can say anything."""

import io
import json
import struct
import zipfile
from collections.abc import Mapping, Sequence

import xxhash

Shape = Sequence[int]


def words(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def counts(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}I", *numbers)


def text(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def safetensors(shapes: Mapping[str, Shape], keys: Mapping[str, str] | None = None) -> bytes:
    """Tensors of `f32`, of which no two in a row are equal."""
    header: dict[str, object] = {"__metadata__": keys} if keys else {}
    data = bytearray()
    for number, (name, shape) in enumerate(shapes.items()):
        start, values = len(data), struct.pack("<f", 1 + number / 4096)
        for axis in shape:
            values *= axis
        data += values
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    return framed(header, bytes(data))


def framed(header: object, data: bytes) -> bytes:
    encoded = text(header)
    return words(len(encoded)) + encoded + data


def gguf(tensors: int, keys: int, rest: bytes = b"") -> bytes:
    return b"GGUF" + counts(3) + words(tensors, keys) + rest + bytes(256)


def cbor(item: object) -> bytes:
    """Bytes pass through as an item that is encoded already."""

    def head(major: int, number: int) -> bytes:
        if number < 24:
            return bytes([major << 5 | number])
        size = next(size for size in range(4) if number < 256 ** (1 << size))
        return bytes([major << 5 | 24 + size]) + number.to_bytes(1 << size)

    match item:
        case bytes():
            return item
        case int():
            return head(0, item)
        case str():
            return head(3, len(item)) + item.encode()
        case list():
            return head(4, len(item)) + b"".join(map(cbor, item))
        case dict():
            return head(5, len(item)) + b"".join(sorted(cbor(k) + cbor(item[k]) for k in item))
    raise TypeError(item)


def zt(manifest: object, blob: bytes = b"") -> bytes:
    """The blob lies at 4096."""
    magic, encoded = b"\x89ZT2\r\n\x1a\n", cbor(manifest)
    footer = words(8192, len(encoded), xxhash.xxh3_64_intdigest(encoded), 2) + magic
    return (magic.ljust(4096, b"\0") + blob).ljust(8192, b"\0") + encoded + footer


def hurray_stream(shape: Shape, layout: int, payload: bytes, buffer_lens: Sequence[int]) -> bytes:
    """One tensor of `f32`, with four bytes of data."""
    handles = bytes([len(buffer_lens)]) + b"".join(words(size, 64) for size in buffer_lens)
    rest = counts(0) + bytes([3, layout]) + counts(len(shape)) + words(*shape, 0)
    rest += payload + handles
    return b"HRRY\x01\0" + counts(len(rest) + 10) + rest + bytes(4)


def hurray(index: bytes, keys: bytes = b"") -> bytes:
    """A file with no descriptors. `keys` is a multiple of eight bytes long."""
    header = b"HRRYFILE" + counts(1, bool(keys), 4096) + words(64, 0) + bytes(28)
    places = words(64 + len(keys), len(index), 64 if keys else 0)
    return header + keys + index + places + counts(len(keys), 0, 0) + b"HRRY"


def npy(shape: Shape, data: bytes = bytes(4)) -> bytes:
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {tuple(shape)}}}\n".encode()
    return b"\x93NUMPY\x02\0" + counts(len(header)) + header + data


def archive(files: Mapping[str, bytes], method: int = zipfile.ZIP_DEFLATED) -> bytes:
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method, compresslevel=9) as writer:
        for name, content in files.items():
            writer.writestr(name, content)
    return out.getvalue()


def pickled(word: str) -> bytes:
    return bytes([0x8C, len(word)]) + word.encode()


def view(shape: Shape, strides: Shape, storage_len: int = 1, offset: int = 0) -> bytes:
    """The pickle of a view of the `f32` storage `0`."""

    def numbers(*items: int) -> bytes:
        return b"".join(b"\x8a\x08" + words(item) for item in items)

    kind = pickled("storage") + b"ctorch\nFloatStorage\n" + pickled("0") + pickled("cpu")
    storage = b"(" + kind + numbers(storage_len) + b"tQ"
    axes = b"(" + numbers(*shape) + b"t(" + numbers(*strides) + b"t"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + numbers(offset) + axes + b"\x89}tR"


def pytorch(pickle: bytes, storage: bytes = bytes(4), method: int = zipfile.ZIP_DEFLATED) -> bytes:
    return archive({"m/data.pkl": b"\x80\x02" + pickle + b".", "m/data/0": storage}, method)


def llama_shapes(layers: int, tokens: int, head: int = 2) -> dict[str, list[int]]:
    shapes = {"model.embed_tokens.weight": [tokens, 2], "model.norm.weight": [2]}
    modules = {f"self_attn.{name}_proj": [head, 2] for name in "qkv"}
    modules |= {"self_attn.o_proj": [2, head]}
    modules |= {f"mlp.{name}_proj": [2, 2] for name in ("gate", "up", "down")}
    modules |= {f"{name}_layernorm": [2] for name in ("input", "post_attention")}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": modules[name] for name in modules}
    return shapes


def llama(layers: int = 1, tokens: int = 4, **settings: object) -> dict[str, bytes]:
    """A checkpoint's files, with a byte-level tokenizer. `settings` change only its config."""
    config = {
        "model_type": "llama",
        "vocab_size": tokens,
        "num_hidden_layers": layers,
        "hidden_size": 2,
        "intermediate_size": 2,
        "num_attention_heads": 1,
        "tie_word_embeddings": True,
    }
    vocabulary = [str(number) for number in range(tokens)]
    algorithm = {
        "vocab": {word: number for number, word in enumerate(vocabulary)},
        "merges": [[word[:-1], word[-1]] for word in vocabulary[10:]],
    }
    return {
        "model.safetensors": safetensors(llama_shapes(layers, tokens)),
        "config.json": text(config | settings),
        "tokenizer.json": text({"pre_tokenizer": {"type": "ByteLevel"}, "model": algorithm}),
    }
