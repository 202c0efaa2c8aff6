"""The files that a row of the catalog is converted to, by us and by the references."""

import hashlib
import json
import os
import subprocess
from fnmatch import fnmatchcase

import gguf_file
import numpy as np
import tiny_models as tiny
from catalog import IDS
from conftest import required_path

MIX = "q4_k_m"
# Keys that the reference converter leaves to llama.cpp's defaults for some families, or that
# `test_tokenizer_*.py` holds to transformers.
ALWAYS_OURS = [
    "tokenizer.ggml.add_*",
    "tokenizer.ggml.unknown_token_id",
    "tokenizer.ggml.pre",
    "general.sampling.*",
]


def ours(weigh, row, folder, out):
    """Our files by kind: `model`, `mix` and perhaps `projector`."""
    weigh("convert", folder, out / "ours.gguf", *row.flags)
    weigh("convert", folder, out / "ours-mix.gguf", "--quant", MIX, "--no-mmproj", *row.flags)
    files = {"model": out / "ours.gguf", "mix": out / "ours-mix.gguf"}
    return files | ({"projector": out / "mmproj-ours.gguf"} if row.senses else {})


def convert_theirs(row, folder, path, outtype, mmproj=False):
    own = {} if mmproj else row.reference_flags
    pre = row.tokenizer.replace("wordpiece", "jina-v2-en")
    return tiny.reference_convert(folder, path, outtype, pre, mmproj=mmproj, **own)


def quantize_theirs(source, path):
    tiny.run(required_path("LLAMA_CPP_BUILD") / "llama-quantize", source, path, MIX, 1)
    return path


def contents(row, path, kind):
    """The keys and tensors that must be the reference's, by name."""
    keys, tensors = gguf_file.read(path)
    found = {
        name: (dtype, shape, digest(name, data)) for name, (dtype, shape, data) in tensors.items()
    }
    found |= keys if kind != "mix" else {}
    spared = [*ALWAYS_OURS, *row.differs]
    return {n: found[n] for n in sorted(found) if not any(fnmatchcase(n, it) for it in spared)}


def digest(name, data):
    # torch's exp is not always rounded correctly, and depends on the processor.
    if name.endswith("ssm_a"):
        data = np.frombuffer(data, np.float32).astype(np.float16).tobytes()
    return hashlib.sha256(data).hexdigest()[:16]


def digest_of_file(row, path, kind):
    return digest("", json.dumps(contents(row, path, kind)).encode())


def probe(program, *arguments, given=b"", dtype=np.float32, **variables):
    done = subprocess.run(
        [required_path("LLAMA_CPP_BUILD") / program, *map(str, arguments)],
        input=given,
        capture_output=True,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        check=False,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-1500:]
    return np.frombuffer(done.stdout, dtype)


def run_text(row, path, **variables):
    return probe("llama-probe", path, row.output, *IDS, **variables)


def run_projector(model, projector, sense):
    """The embeddings of a seeded picture, or of a second of sound."""
    random = np.random.RandomState(0)
    if sense == "image":
        side = 64
        given, arguments = random.randint(256, size=3 * side * side).astype(np.uint8), [sense, side]
    else:
        given, arguments = random.uniform(-0.5, 0.5, 16_000).astype(np.float32), [sense]
    return probe("mtmd-probe", model, projector, *arguments, given=given.tobytes(), IMAGE_TOKENS=64)
