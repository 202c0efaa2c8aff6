"""Files under 16 KB that claim huge counts or sizes, each with the rule that refuses it.

The reference suite checks the refusals, and the `scaling` section times them.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from bench import wire
from bench.wire import counts, text, words

HUGE = 1 << 40
MOST = (1 << 32) - 1
# Runs the command after it with 200 MB of data, and without the room to fill a disk.
CAPPED = ["sh", "-c", 'ulimit -d 195312 && ulimit -f 65536 && exec "$@"', "sh"]


@dataclass(frozen=True)
class Claim:
    kind: str
    what: str
    rule: str
    files: Mapping[str, bytes]
    # For `weigh convert`, with `@` for the files' folder.
    arguments: str = "@/claim @/out.safetensors"

    def written(self, folder: Path) -> list[str]:
        """Writes the files, and returns the command's arguments."""
        write_files(folder, self.files)
        return [word.replace("@", str(folder)) for word in f"convert {self.arguments}".split()]


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def lone_files() -> Iterator[tuple[str, str, str, bytes]]:
    key = words(1) + b"k"
    yield "GGUF", "tensors", "gguf.count", wire.gguf(HUGE, 0)
    yield "GGUF", "keys", "gguf.count", wire.gguf(0, HUGE)
    yield "GGUF", "a string", "gguf.truncated", wire.gguf(0, 1, key + counts(8) + words(HUGE))
    yield "GGUF", "an array", "gguf.count", wire.gguf(0, 1, key + counts(9, 8) + words(HUGE))
    nested = key + counts(9) + (counts(9) + words(1)) * 1000
    yield "GGUF", "nesting", "gguf.nesting", wire.gguf(0, 1, nested)
    entry = key + counts(1) + words(HUGE) + counts(0) + words(0)
    yield "GGUF", "a shape", "gguf.truncated", wire.gguf(1, 0, entry)

    yield "safetensors", "a header", "safetensors.truncated", words(99_000_000) + b'{"w":'
    header = {"w": {"dtype": "U8", "shape": [HUGE], "data_offsets": [0, HUGE]}}
    yield "safetensors", "a shape", "safetensors.truncated", wire.framed(header, b"")
    deep = b'{"w":' + b"[" * 15_000
    yield "safetensors", "nesting", "safetensors.json", words(len(deep)) + deep

    def dense(size: int, **part: object) -> object:
        parts = {"data": {"dtype": "u8", "blob": [4096, 64]} | part}
        return {"objects": {"w": {"shape": [size], "layout": "dense", "parts": parts}}}

    zstd = "zt.zstd-seekable/1"
    yield "zTensor", "objects", "zt.cbor_syntax", wire.zt({"objects": b"\xbb" + HUGE.to_bytes(8)})
    yield "zTensor", "nesting", "zt.cbor_depth", wire.zt({"objects": b"\x81" * 7000})
    yield "zTensor", "a blob", "zt.blob_bounds", wire.zt(dense(HUGE, blob=[4096, HUGE]))
    yield (
        "zTensor",
        "zstd",
        "open.expansion",
        wire.zt(dense(HUGE, encoding=zstd, decoded_length=HUGE)),
    )
    table = bytes(55) + counts(MOST) + b"\0" + counts(0x8F92EAB1)
    frames = wire.zt(dense(1 << 20, encoding=zstd, decoded_length=1 << 20), table)
    yield "zTensor", "zstd frames", "zt.encoding", frames

    yield "Hurray", "tensors", "hurray.index_length", wire.hurray(words(HUGE))
    yield "Hurray", "keys", "hurray.kv_length", wire.hurray(words(0), counts(MOST) + b"\x01\0k\x01")
    yield "Hurray", "a descriptor", "hurray.descriptor_length", b"HRRY\x01\0" + counts(MOST)
    yield "Hurray", "a buffer", "hurray.truncated", wire.hurray_stream([HUGE], 1, b"", [4 * HUGE])
    yield "Hurray", "a broadcast", "open.expansion", wire.hurray_stream([HUGE], 3, words(0), [4])

    start = b"TRIT" + counts(1, 0) + words(0)
    yield ".trit", "a config", "trit.config_length", start + counts(MOST)
    yield ".trit", "tensors", "trit.tensor_count", start + counts(0, MOST)
    record = b"\x01\0w\0\x01\0\0" + counts(MOST, 0x3F800000, 0) + words(0, 4 * MOST)
    yield ".trit", "a shape", "trit.bounds", start + counts(0, 1) + record + bytes(64)

    doubled = b"}" + b"2\x86" * 40
    ties = b"](" + wire.view([1 << 21], [1], 1 << 21) + b"2" * 1000 + b"e"
    yield "PyTorch", "a string", "pickle.truncated", wire.pytorch(b"\x8d" + words(1 << 22))
    yield "PyTorch", "objects", "pickle.size", wire.pytorch(b"]" * 15_000_000)
    yield "PyTorch", "a memo", "pickle.size", wire.pytorch(b"]" + b"\x94" * 15_000_000)
    yield "PyTorch", "shared containers", "pickle.expansion", wire.pytorch(doubled)
    yield "PyTorch", "a broadcast", "open.expansion", wire.pytorch(wire.view([HUGE], [0]))
    yield "PyTorch", "tied tensors", "open.expansion", wire.pytorch(ties, bytes(4 << 21))

    yield "NumPy", "a header", "npy.header", b"\x93NUMPY\x02\0" + counts(MOST) + bytes(64)
    yield "NumPy", "a shape", "npy.truncated", wire.npy([HUGE])
    npz = bytearray(wire.archive({"w.npy": wire.npy([1 << 29])}))
    at = npz.index(b"PK\x01\x02") + 24
    npz[at : at + 4] = counts(1 << 31)
    yield "NumPy", "deflate", "zip.size", bytes(npz)

    yield "Fucina", "tensors", "fucina.truncated", b"FZT1" + counts(MOST)
    yield "Fucina", "a shape", "fucina.truncated", b"FZT1" + counts(1, 1) + words(HUGE)
    yield "Fucina", "optimizers", "fucina.truncated", b"FZO3" + counts(MOST)
    yield "Fucina", "slots", "fucina.truncated", b"FZA3" + counts(MOST)


def sparse_in_envelope() -> bytes:
    parts = [["coords", "u64", 8], ["values", "f32", 4]]
    layout = {"kind": "coo_by_axis"}
    tensor = {"name": "w", "type": "f32", "shape": [HUGE], "layout": layout, "parts": parts}
    envelope = {
        "version": 1,
        "tensors": "sha256:" + hashlib.sha256(b'["w","u8",[12]]\n').hexdigest(),
        "wrapped": [{"stored_as": "w", "tensor": tensor}],
    }
    header = {
        "__metadata__": {"weighbridge.envelope": text(envelope).decode()},
        "w": {"dtype": "U8", "shape": [12], "data_offsets": [0, 12]},
    }
    return wire.framed(header, bytes(12))


def broadcast(files: Mapping[str, bytes], tokens: int = 4, head: int = 2) -> dict[str, bytes]:
    """A checkpoint whose weights have the shapes that its config claims, from one number."""
    shapes = wire.llama_shapes(1, tokens, head).items()
    views = (wire.pickled(name) + wire.view(shape, [0] * len(shape)) for name, shape in shapes)
    others = {name: files[name] for name in ("config.json", "tokenizer.json")}
    return others | {"pytorch_model.bin": wire.pytorch(b"}(" + b"".join(views) + b"u")}


def claims() -> Iterator[Claim]:
    for kind, what, rule, content in lone_files():
        yield Claim(kind, what, rule, {"claim": content})
    dense = "@/claim @/out.safetensors --dtype f32"
    yield Claim(
        "Envelope", "a sparse shape", "tensor.expansion", {"claim": sparse_in_envelope()}, dense
    )
    shard = {"m-000001-of-999999.safetensors": wire.safetensors({"w": [1]})}
    yield Claim("Shards", "files", "open.shard_count", shard, "@ @/out.gguf")

    mapped = "@ @/out.gguf"
    yield Claim("Config", "layers", "arch.layer_count", wire.llama(num_hidden_layers=MOST), mapped)
    yield Claim("Config", "a width", "arch.shape", wire.llama(intermediate_size=MOST), mapped)
    experts = wire.llama(model_type="mixtral", num_local_experts=MOST)
    yield Claim("Config", "experts", "tensor.expert_count", experts, mapped)
    rope = {"rope_type": "llama3"}
    heads = broadcast(wire.llama(head_dim=1 << 24, rope_scaling=rope), head=1 << 24)
    yield Claim("Config", "a broadcast head", "arch.head_size", heads, mapped)
    tokens = broadcast(wire.llama(vocab_size=1 << 22), tokens=1 << 22)
    yield Claim("Config", "broadcast tokens", "tokenizer.size", tokens, mapped)
    far = text({"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": {"a": MOST}}})
    yield Claim("Tokenizer", "an id", "arch.loss", wire.llama() | {"tokenizer.json": far}, mapped)
    pieces = wire.llama() | {"tokenizer.model": b"\x0a" + b"\xff" * 5 + b"\x01"}
    del pieces["tokenizer.json"]
    yield Claim("Tokenizer", "a piece", "tokenizer.sentencepiece", pieces, mapped)

    weighted = f"{mapped} --quant q4_0 --imatrix @/claim"
    for what, content in [("entries", counts(MOST >> 1)), ("numbers", counts(1, 0, 1, MOST >> 1))]:
        files = wire.llama() | {"claim": content}
        yield Claim("Importance matrix", what, "imatrix.truncated", files, weighted)

    patterns = {f"(a{{999}}){{99}}{number}": 1 for number in range(600)}
    adapter = {
        "lora/adapter_config.json": text({"peft_type": "LORA", "rank_pattern": patterns}),
        "lora/adapter_model.safetensors": wire.safetensors({"w.lora_A.weight": [1, 2]}),
    }
    merged = f"{mapped} --lora @/lora"
    yield Claim("Adapter", "patterns", "lora.pattern_size", wire.llama() | adapter, merged)
