"""The main job against `llama-quantize`, plain copies against `cp`, and peak memory."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

from bench.common import (
    DISK,
    THREADS,
    Timing,
    llama_1b,
    remove,
    scratch,
    synced_copy,
    table,
    timed,
    weigh,
)

Row = tuple[str, ...]


def convert(source: Path, output: Path, *flags: str, runs: int = 3) -> Timing:
    return timed(weigh("convert", source, output, "--threads", THREADS, *flags), output, runs)


def quantize(source: Path, output: Path, mix: str) -> Timing:
    script = 'llama-quantize "$0" "$1" "$2" "$3" && sync "$1"'
    return timed(["sh", "-c", script, source, output, mix, THREADS], output, runs=1)


def row(job: str, ours: Timing, peer_name: str, peer: Timing) -> Row:
    ratio = peer.seconds / ours.seconds
    verdict = f"{1 / ratio:.2f} of its time" if "copy" in peer_name else f"{ratio:.1f}× faster"
    return (
        job,
        f"{ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB",
        f"{peer_name}: {peer.seconds:.2f} s, {peer.peak_mib:.0f} MiB",
        verdict,
    )


def in_memory(layers: int) -> Iterator[Row]:
    model, label = llama_1b(layers), f"{layers} layers"
    with scratch() as folder:
        ready, output = folder / "bf16.gguf", folder / "out.gguf"
        copy = synced_copy(model / "model.safetensors", output)
        yield row(f"{label} to bf16 GGUF", convert(model, ready), "synced copy", copy)
        yield row(f"{label}, GGUF to GGUF", convert(ready, output), "synced copy", copy)
        for mix in ("Q4_K_M", "Q8_0"):
            peer = quantize(ready, output, mix)
            ours = convert(model, output, "--quant", mix)
            yield row(f"{label} to {mix}", ours, "llama-quantize", peer)


def on_disk() -> Row:
    with scratch(DISK) as folder:
        model, ready, output = folder / "model", folder / "bf16.gguf", folder / "out.gguf"
        shutil.copytree(llama_1b(), model)
        timed(["sync", "--file-system", model], runs=1)
        convert(model, ready, runs=1)
        peer = quantize(ready, output, "Q4_K_M")
        ours = convert(model, output, "--quant", "Q4_K_M")
        return row("16 layers to Q4_K_M, on disk", ours, "llama-quantize", peer)


def write_sparse(folder: Path, layers: int, vocabulary: int) -> Path:
    """A model of zeros with the 1B model's layer shapes, which takes no room."""
    original = llama_1b()
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "vocab_size": vocabulary}
    (folder / "config.json").write_text(json.dumps(config))

    with (original / "model.safetensors").open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    hidden = config["hidden_size"]
    shapes = {"model.embed_tokens.weight": [vocabulary, hidden], "model.norm.weight": [hidden]}
    for name in (name for name in entries if ".0." in name):
        shapes |= {name.replace(".0.", f".{n}."): entries[name]["shape"] for n in range(layers)}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return folder


def peaks() -> Iterator[Row]:
    cases = [("One 2 GB tensor", 1, 500_000), ("160 layers, 20 GB", 160, 49152)]
    for label, layers, vocabulary in cases:
        with scratch(DISK) as folder:
            model, output = write_sparse(folder / "model", layers, vocabulary), folder / "out.gguf"
            timing = convert(model, output, "--quant", "Q4_K_M", "--no-sync", runs=1)
            remove(output)
            yield label, f"{timing.peak_mib:.0f} MiB"


def run() -> None:
    rows = [*in_memory(16), *in_memory(4), on_disk()]
    table(["Job", "weigh", "Peer", "Ratio"], rows)
    table(["To Q4_K_M, from a sparse file on disk", "Peak memory"], peaks())
