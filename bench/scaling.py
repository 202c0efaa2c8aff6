"""How soon a small file with huge claims is refused, and what ten times the entries cost."""

import itertools
import statistics
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bench import wire
from bench.claims import CAPPED, claims, write_files
from bench.common import THREADS, Command, remove, scratch, table, timed, weigh

# The smaller size of each pair.
TENSORS, KEYS, TOKENS, LAYERS = 1_000, 3_000, 10_000, 100
ROUNDS = 15
EXPECTING_REFUSAL = ["sh", "-c", '"$@"; test $? = 2', "sh"]

# Of the formats that are written, with their flags. Less padding keeps the data from dominating.
WRITTEN = {
    "safetensors": [],
    "gguf": ["--raw"],
    "zt": ["--align", "4096"],
    "hrry": [],
    "hurray-stream": ["--format", "hurray-stream"],
    "trit": [],
    "npz": [],
}
WITH_KEYS = ["safetensors", "gguf", "zt", "hrry"]


class Job(NamedTuple):
    command: Command
    output: Path | None = None


# Each job has run before the next is asked for, so it can read an earlier one's output.
Jobs = Iterator[tuple[str, Job]]


def refusals() -> Iterator[list[object]]:
    for kind, group in itertools.groupby(claims(), lambda claim: claim.kind):
        timings = []
        for claim in group:
            with scratch() as folder:
                command = [*EXPECTING_REFUSAL, *CAPPED, *weigh(*claim.written(folder))]
                timings.append(timed(command, runs=1))
        slowest, peak = max(t.seconds for t in timings), max(t.peak_mib for t in timings)
        yield [kind, len(timings), f"{slowest * 1000:.0f} ms", f"{peak:.0f} MiB"]


def convert(source: Path, output: Path, *flags: str | Path, slash: str = "") -> Job:
    command = weigh("convert", source, f"{output}{slash}", "--threads", THREADS, *flags)
    return Job(command, output)


def reading(name: str, file: Path, listing: str) -> Jobs:
    yield f"`{name}`, `{listing}`", Job(weigh(listing, file))
    flags = ["--dtype", "f32"] if name == "trit" else []
    yield f"From `{name}`", convert(file, file.with_name("copy.safetensors"), *flags)


def through_formats(source: Path, formats: list[str], listing: str) -> Jobs:
    for name in formats:
        file = source.with_name(f"model.{name}")
        yield f"To `{name}`", convert(source, file, *WRITTEN[name])
        yield from reading(name, file, listing)
        remove(file)


def tensors(folder: Path, count: int) -> Jobs:
    names = [f"layers.{number}.q_proj.weight" for number in range(count)]
    views = (wire.pickled(n) + wire.view([2], [1], 2 * count, 2 * i) for i, n in enumerate(names))
    files = {
        "source": wire.safetensors(dict.fromkeys(names, [2, 4])),
        "pt": wire.pytorch(b"}(" + b"".join(views) + b"u", bytes(8 * count), zipfile.ZIP_STORED),
        "fucina": b"FZT1" + wire.counts(count) + (wire.counts(1) + wire.words(2, 0)) * count,
    }
    write_files(folder, files)
    yield from through_formats(folder / "source", list(WRITTEN), "ls")
    for name in ("pt", "fucina"):
        yield from reading(name, folder / name, "ls")
    sharded = folder / "sharded"
    yield "To shards", convert(folder / "source", sharded, "--max-shard-size", "3200", slash="/")
    yield from reading("model.safetensors.index.json", sharded, "ls")
    flags = ["--align", "4096", "--max-shard-size", "40KB"]
    in_shards = convert(folder / "source", folder / "zt/model.zt", *flags)
    yield "To `.zt` shards", Job(in_shards.command, folder / "zt")
    yield "Their folder, `ls`", Job(weigh("ls", folder / "zt"))
    (folder / "rules").write_text("".join(f"^{name}$=f16\n" for name in names))
    flags = ["--quant", "q8_0", "--tensor-type-file", str(folder / "rules")]
    yield "A rule for each tensor", convert(folder / "source", folder / "ruled.gguf", *flags)


def keys(folder: Path, count: int) -> Jobs:
    """They come from a GGUF, so that the other formats need the envelope for their types."""
    entry = b"key.%07d" + wire.counts(4, 7)
    entries = b"".join(wire.words(11) + entry % number for number in range(count))
    tensor = wire.words(1) + b"w" + wire.counts(1) + wire.words(1) + wire.counts(0) + wire.words(0)
    header = wire.gguf(1, count, entries + tensor)[:-256]
    write_files(folder, {"source": header + bytes(-len(header) % 32 + 32)})
    yield from through_formats(folder / "source", WITH_KEYS, "meta")


def tokens(folder: Path, count: int) -> Jobs:
    def piece(number: int) -> bytes:
        text = str(number).encode()
        body = bytes([0x0A, len(text)]) + text + b"\x15" + struct.pack("<f", -number)
        return bytes([0x0A, len(body)]) + body

    pieces = b"".join(map(piece, range(count))) + b"\x12\x02\x18\x02"
    files = wire.llama(tokens=count)
    added = [{"id": id_, "content": f"<|{id_}|>", "special": False} for id_ in range(0, count, 10)]
    special = {
        "added_tokens_decoder": {token["id"]: token for token in added},
        "additional_special_tokens": [token["content"] for token in added],
    }
    bare = {name: content for name, content in files.items() if name != "tokenizer.json"}
    tokenizers = {
        "tokenizer.json": files,
        "tokenizer.model": bare | {"tokenizer.model": pieces},
        "added_tokens_decoder": files | {"tokenizer_config.json": wire.text(special)},
    }
    for name, contents in tokenizers.items():
        write_files(folder / name, contents)
        mapped = folder / "model.gguf"
        # The made-up pieces have no byte tokens.
        yield f"`{name}` to GGUF", convert(folder / name, mapped, "--allow-loss", "byte_fallback")
        yield f"`{name}` from GGUF", convert(mapped, folder / "back", slash="/")
    for name in WITH_KEYS:
        file = folder / f"copy.{name}"
        yield f"GGUF to `{name}`", convert(mapped, file, *WRITTEN[name])
        yield f"`{name}`, `meta`", Job(weigh("meta", file))


def layers(folder: Path, count: int) -> Jobs:
    modules = [f"model.layers.{n}.self_attn.{m}_proj" for n in range(count) for m in "qkvo"]
    halves = {"A": [1, 2], "B": [2, 1]}
    factors = {f"base_model.model.{m}.lora_{h}.weight": halves[h] for m in modules for h in halves}
    config = {"peft_type": "LORA", "r": 1, "rank_pattern": dict.fromkeys(modules, 1)}
    adapter = {
        "adapter_config.json": wire.text(config),
        "adapter_model.safetensors": wire.safetensors(factors),
    }
    write_files(folder / "base", wire.llama(layers=count))
    write_files(folder / "lora", adapter)
    mapped, other = folder / "model.gguf", folder / "other.gguf"
    # llama.cpp loads at most 512 layers.
    deep = ["--allow-loss", "loadable"]
    yield "Checkpoint to GGUF", convert(folder / "base", mapped, *deep)
    yield "GGUF to checkpoint", convert(mapped, folder / "back", slash="/")
    yield "`--quant q4_k_m`", convert(mapped, other, "--quant", "q4_k_m")
    yield "`--lora`", convert(folder / "base", other, "--lora", folder / "lora", *deep)


def growth(measure: Callable[[Path, int], Jobs], count: int) -> Iterator[list[object]]:
    with scratch() as first, scratch() as second:
        pairs = zip(measure(first, count), measure(second, 10 * count), strict=True)
        for (what, small), (_, large) in pairs:
            # A shared host's speed drifts, so each ratio is of two runs that follow one another.
            rounds = [(timed(*small, runs=1), timed(*large, runs=1)) for _ in range(ROUNDS)]
            time = statistics.median(b.seconds / a.seconds for a, b in rounds)
            memory = max(b.peak_mib / a.peak_mib for a, b in rounds)
            best, peak = min(b.seconds for _, b in rounds), max(b.peak_mib for _, b in rounds)
            yield [what, f"{best * 1000:.0f} ms", f"{time:.1f}", f"{peak:.0f} MiB", f"{memory:.1f}"]


def run() -> None:
    print("Files under 16 KB with huge claims, refused with at most 200 MB of data.\n")
    table(["Input", "Claims", "Slowest", "Peak"], refusals())
    for measure, count in [(tensors, TENSORS), (keys, KEYS), (tokens, TOKENS), (layers, LAYERS)]:
        print(f"{10 * count:,} {measure.__name__}, and the ratio to {count:,}.\n")
        table(["Job", "Time", "Ratio", "Peak", "Ratio"], growth(measure, count))
