"""Installs each package into an empty environment outside the checkout, and quantizes a model.

    python3 packaging/check.py [wheel] [binary] [pip] [cargo]    (default: all)

`wheel` and `binary` are taken from dist/. `pip` and `cargo` build the checkout's last commit from
its git URL. Every package must write the same tensors, on every platform.
"""

import hashlib
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: What `weigh id` gives for the quantized model.
EXPECTED = "sha256:87d8148db23073c9439724be6e8783f8928de2d1e315d28fb73d8a3527bbb7d8"
WIDTH, TOKENS = 256, 258
#: Windows starts no program without the first of these. No other variable reaches a job.
BARE = {name: os.environ[name] for name in ("SYSTEMROOT", "TEMP") if name in os.environ}

Command = list[str | Path]


def run(command: Command, folder: Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        sys.exit(f"exit code {done.returncode} from {' '.join(map(str, command))}")
    return done.stdout


def write_model(folder: Path) -> None:
    """A Llama of one layer, whose weights are the same on every machine."""
    folder.mkdir()
    layer = "model.layers.0"
    matrices = [*(f"self_attn.{it}" for it in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    shapes = {f"{layer}.{name}_proj": (WIDTH, WIDTH) for name in matrices}
    shapes |= {"model.embed_tokens": (TOKENS, WIDTH), "lm_head": (TOKENS, WIDTH)}
    header, data = {}, b""
    for name, shape in [*shapes.items(), *((norm, (WIDTH,)) for norm in norms)]:
        noise = hashlib.shake_128(name.encode()).digest(WIDTH * (shape[0] if shape[1:] else 1))
        values = struct.pack(f"<{len(noise)}f", *((byte - 128) / 512 for byte in noise))
        offsets = [len(data), len(data) + len(values)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)

    # GPT-2's alphabet, which has a printable character for each byte.
    alphabet = [*range(33, 127), *range(161, 173), *range(174, 324)]
    tokens = [*map(chr, alphabet), "ab", "</s>"]
    end = {"id": TOKENS - 1, "content": "</s>", "special": True}
    vocabulary = {token: number for number, token in enumerate(tokens)}
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": TOKENS}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "eos_token_id": end["id"]}
    files = {
        "config": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes, **counts},
        "tokenizer": {
            "model": {"type": "BPE", "vocab": vocabulary, "merges": ["a b"]},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
            "decoder": {"type": "ByteLevel"},
            "added_tokens": [end],
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def expect(identity: str) -> None:
    if identity.split()[0] != EXPECTED:
        sys.exit(f"the tensors are {identity.strip()}, and should be {EXPECTED}")


def check_command(weigh: Command, folder: Path) -> None:
    run([*weigh, "convert", "model/", "model.gguf", "--quant", "q4_k_m"], folder, BARE)
    run([*weigh, "verify", "model.gguf"], folder, BARE)
    expect(run([*weigh, "id", "model.gguf"], folder, BARE))


def check_python(requirement: str | Path, folder: Path) -> None:
    venv.create(folder / "venv", with_pip=True)
    programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
    run([programs / "python", "-I", "-m", "pip", "install", "-q", requirement], folder)
    check_command([programs / "weigh"], folder)
    script = (
        "import weighbridge as wb, weighbridge.numpy as wn;"
        "wb.convert('model/', 'python.gguf', quant='q4_k_m');"
        "assert wn.load_file('python.gguf', dtype='f32')['output_norm.weight'].any();"
        "print(wb.id('python.gguf'))"
    )
    expect(run([programs / "python", "-I", "-c", script], folder, BARE))


def built(pattern: str) -> Path:
    found = sorted((ROOT / "dist").glob(pattern))
    if len(found) != 1:
        sys.exit(f"dist/ should have one {pattern}, and has {len(found)}")
    return found[0]


def wheel(folder: Path) -> None:
    is_linux = sys.platform == "linux"
    check_python(built("*-abi3-*manylinux2014*.whl" if is_linux else "*-abi3-*.whl"), folder)


def binary(folder: Path) -> None:
    shutil.unpack_archive(built("weigh-*.tar.gz"), folder)
    if sys.platform != "linux":
        return check_command([folder / "weigh"], folder)
    sys.path.insert(0, str(ROOT))
    from bench.range_server import RangeServer

    # The binary sees only this folder: no loader, no libraries and no NSS modules.
    unshare = shutil.which("unshare") or "unshare"
    weigh: Command = [unshare, "--map-root-user", f"--root={folder}", "/weigh"]
    check_command(weigh, folder)
    (folder / "etc").mkdir()
    (folder / "etc/hosts").write_text("127.0.0.1 models.test\n")
    (folder / "etc/nsswitch.conf").write_text("hosts: absent\n")
    with RangeServer(folder) as server:
        address = f"http://models.test:{server.server_port}/model.gguf"
        expect(run([*weigh, "id", address], folder, BARE))


def pip(folder: Path) -> None:
    check_python(f"git+{ROOT.as_uri()}@{commit()}", folder)


def cargo(folder: Path) -> None:
    source: Command = ["--git", ROOT.as_uri(), "--rev", commit(), "weighbridge-cli"]
    run(["cargo", "install", "-q", "--locked", "--root", folder, *source], folder)
    check_command([folder / "bin/weigh"], folder)


def commit() -> str:
    return run(["git", "rev-parse", "HEAD"], ROOT).strip()


def main(names: list[str]) -> None:
    checks: dict[str, Callable[[Path], None]] = {
        check.__name__: check for check in (wheel, binary, pip, cargo)
    }
    if not set(names) <= set(checks):
        sys.exit(__doc__)
    for name in names or checks:
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder) / "model")
            checks[name](Path(folder))
        print(f"{name}: ok", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
