"""Quantized checkpoints of the 1B model as sources, against the same job from its bf16 weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from bitsandbytes.functional import QuantState, create_dynamic_map, get_4bit_type
from safetensors.torch import load_file, save_file

from bench.common import llama_1b, remove, scratch, table, timed, weigh
from bench.convert import convert

SCHEMES = ["mlx_4bit", "mlx_3bit", "mlx_mxfp4", "fp8_dynamic", "fp8_block", "w4a16", "nvfp4a16"]


def write_nf4(model: Path, folder: Path) -> None:
    """With double quantization. The codes are random, since quantizing on a CPU takes minutes."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    random, tensors = np.random.default_rng(0), load_file(model / "model.safetensors")

    def codes(count: int) -> torch.Tensor:
        return torch.from_numpy(random.integers(0, 256, count, np.uint8))

    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        shape, count = tensors[name].shape, tensors[name].numel()
        outer = torch.full([count // 64 // 256], 0.01)
        state = QuantState(
            codes(count // 64),
            shape,
            get_4bit_type("nf4", "cpu"),
            blocksize=64,
            quant_type="nf4",
            dtype=torch.bfloat16,
            offset=torch.tensor(0.05),
            state2=QuantState(outer, None, create_dynamic_map(), 256, dtype=torch.float32),
        )
        tensors |= {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
        tensors[name] = codes(count // 2)[:, None]
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (folder / "config.json").write_text(json.dumps(config))


def run() -> None:
    model, rows = llama_1b(), []
    with scratch() as folder:
        source, output = folder / "source", folder / "out.gguf"
        plain = convert(model, output, "--quant", "q8_0")
        for scheme in ["bitsandbytes nf4", *SCHEMES]:
            remove(source)
            if scheme in SCHEMES:
                timed(weigh("convert", model, f"{source}/", "--quant", scheme), runs=1)
            else:
                write_nf4(model, source)
            ours = convert(source, output, "--quant", "q8_0")
            figures = f"{ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB"
            rows.append((scheme, figures, f"{ours.seconds / plain.seconds:.2f}"))
    table(["Source of a Q8_0 GGUF", "weigh", f"Against {plain.seconds:.2f} s from bf16"], rows)
