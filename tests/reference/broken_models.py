"""Breaks GGUFs at random, and compares `weigh verify` with llama.cpp's loader on each.

    PYTHONPATH=tests python tests/reference/rerun_references.py --keep FOLDER
    PYTHONPATH=tests python tests/reference/broken_models.py FOLDER/*/ours.gguf [--count N]

It prints each disagreement, and fails if `verify` faults a file that llama.cpp loads.
"""

import argparse
import json
import math
import random
import re
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf_file
from conftest import required_path
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

# As `gguf_file.read` gives them.
Keys = dict[str, tuple[str, Any]]
Tensors = dict[str, tuple[str, list[int], bytes]]

WIRE_TYPES = {form: number for number, form in gguf_file.NUMBERS.items()} | {"text": 8}
# Faults that llama.cpp loads all the same.
BEYOND_THE_LOADER = {"gguf.token_id", "gguf.chat_template"}


def write(path: Path, keys: Keys, tensors: Tensors) -> Path:
    """Every value in the tensors is zero."""

    def packed(form: str, value: Any) -> bytes:
        if form == "text":
            return struct.pack("<Q", len(value.encode())) + value.encode()
        if form.startswith("["):
            head = struct.pack("<IQ", WIRE_TYPES[form[1:-1]], len(value))
            return head + b"".join(packed(form[1:-1], item) for item in value)
        return struct.pack(f"<{form}", value)

    header, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys))], 0
    for name, (form, value) in keys.items():
        header += [packed("text", name), packed("I", WIRE_TYPES.get(form, 9)), packed(form, value)]
    for name, (type_name, shape, _) in tensors.items():
        dtype, rank = GGMLQuantizationType[type_name], len(shape)
        header += [packed("text", name), struct.pack(f"<I{rank}QIQ", rank, *shape, dtype, offset)]
        elements, size = GGML_QUANT_SIZES[dtype]
        offset += math.prod(shape) // elements * size
        offset += -offset % 32
    with path.open("wb") as file:
        end = file.write(b"".join(header))
        file.truncate(end + -end % 32 + offset)
    return path


def llama_refusal(path: Path) -> str | None:
    """Why llama.cpp does not load it. The probe makes a context as soon as it has."""
    command = [required_path("LLAMA_CPP_BUILD") / "llama-probe", path, "logits"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env={"GGML_NO_BACKTRACE": "1"}) as probe:
        said = []
        for line in probe.stderr or []:
            if re.match(rb"llama_context:|llama_init_from_model:|probe: there is no context", line):
                probe.kill()
                return None
            said.append(line.decode(errors="replace").strip())
    return next((line for line in said if re.search("error|ASSERT", line)), "it crashes")


def faults(weigh: Path, path: Path) -> list[dict[str, Any]]:
    done = subprocess.run([weigh, "verify", "--json", path], capture_output=True, check=False)
    assert done.returncode in (0, 1), done.stderr.decode()
    return json.loads(done.stdout)["faults"]


def mutate(keys: Keys, tensors: Tensors, draw: random.Random) -> str:
    """Makes one change, and says which."""
    architecture = keys["general.architecture"][1]
    key = draw.choice([name for name in keys if name.startswith(f"{architecture}.")])
    counts = [name for name in keys if name.startswith(architecture) and keys[name][0] == "I"]
    name = draw.choice(list(tensors))
    (form, value), (dtype, shape, _) = keys[key], tensors[name]
    match draw.choice(["unset", "unset", "set", "set", "set", "type", "drop", "shape", "add"]):
        case "unset":
            del keys[key]
            return f"no {key}"
        case "set":
            key = draw.choice(counts)
            old = keys[key][1]
            keys[key] = "I", draw.choice([0, old + 1, max(old - 1, 0), old * 2, old // 2]) % 2**32
            return f"{key} = {keys[key][1]}, not {old}"
        case "type":
            shorter = (form, value[:-1]) if form.startswith("[") else (f"[{form}]", [value])
            keys[key] = draw.choice([shorter, ("text", "1"), ("q", 1)])
            return f"{key} as {keys[key]}"
        case "drop":
            del tensors[name]
            return f"no {name}"
        case "shape":
            axis = draw.randrange(len(shape))
            tensors[name] = dtype, [*shape[:axis], shape[axis] * 2, *shape[axis + 1 :]], b""
            return f"{name} as {tensors[name][1]}"
    moved = re.sub(r"\d+", lambda number: str(int(number[0]) + draw.choice([1, 2])), name, count=1)
    added = draw.choice([moved, name.replace(".weight", ".bias")])
    tensors.setdefault(added, ("F32", shape[-1:] if added != moved else shape, b""))
    return f"also {added}"


def compare(weigh: Path, model: Path, count: int, seed: int) -> Iterator[tuple[str, str]]:
    """For each of `count` changes: "loads", "refused", "missed" or "wronged", and the details."""
    keys, tensors = gguf_file.read(model)
    draw = random.Random(f"{seed} {sorted(keys)} {sorted(tensors)}")
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(count):
            broken = dict(keys), dict(tensors)
            change = mutate(*broken, draw)
            found = faults(weigh, path := write(Path(folder, "broken.gguf"), *broken))
            ours = [fault["message"] for fault in found if fault["rule"] not in BEYOND_THE_LOADER]
            theirs = llama_refusal(path)
            verdicts = ("refused", "missed") if theirs else ("wronged", "loads")
            yield verdicts[not ours], f"{change}: {theirs or ours[:1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=10, help="changes to each model")
    parser.add_argument("--seed", type=int, default=0)
    arguments, totals = parser.parse_args(), Counter[str]()
    for model in arguments.models:
        for verdict, details in compare(
            required_path("WEIGH"), model, arguments.count, arguments.seed
        ):
            totals[verdict] += 1
            if verdict in ("missed", "wronged"):
                print(verdict, model.parent.name, details, flush=True)
    print(dict(totals))
    sys.exit(totals["wronged"] > 0)


if __name__ == "__main__":
    main()
