"""Quantizes the tests' models with llmcompressor, and pins the digests of what it wrote.

llmcompressor needs an older transformers, so CI does not run it. After `. .ci/install`:

    python -m venv --system-site-packages ENV && ENV/bin/pip install llmcompressor==0.15.0
    WEIGH=... ENV/bin/python tests/reference/runtime_references.py [SMOLLM2_FOLDER]

It is told to ignore the modules that `weigh` leaves as floats. Without a folder, the digests of
SmolLM2-135M-Instruct stay as they are.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

PINNED = Path(__file__).with_suffix(".json")
SCHEMES = ["fp8_dynamic", "fp8_block", "w4a16", "nvfp4a16", "mxfp4a16"]
TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def noise(seed, *shape):
    """Bell-shaped. Whole numbers make it the same on every processor."""
    steps = np.random.RandomState(seed).randint(-(2**20), 2**20, (3, *shape)).sum(0)
    return torch.from_numpy((steps / 2**24).astype(np.float32))


def save(folder, config, weights, dtype):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: value.to(dtype).contiguous() for name, value in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def awkward(folder, dtype):
    """Matrices with zeros, ties, rows of every magnitude, a ragged band and very wide rows."""
    scaled = noise(1, 200, 256) * 2.0 ** (torch.arange(200)[:, None] % 36 - 26)
    ties = (noise(2, 64, 128) * 256).round() / 4
    ties[:, ::16], ties[0], ties[1], ties[2], ties[3, 1:] = 6, 0.0, -0.0, -3.0, 0.0
    offset = noise(3, 32, 128) * 2.0 ** -torch.arange(32)[:, None] + 1
    matrices = {"o_proj": scaled, "dense": ties, "fc1": offset, "fc2": noise(4, 3, 8192 + 256)}
    weights = {f"model.layers.0.{name}.weight": value for name, value in matrices.items()}
    return save(folder, {"model_type": "llama"}, weights, dtype)


def experts(folder):
    """A Qwen3 MoE of one layer."""
    shapes = {"model.embed_tokens": (96, 128), "lm_head": (96, 128), "model.norm": (128,)}
    layer = {"input_layernorm": (128,), "post_attention_layernorm": (128,), "mlp.gate": (4, 128)}
    layer |= {f"self_attn.{own}_proj": (128, 128) for own in "qkvo"}
    layer |= {f"self_attn.{own}_norm": (32,) for own in "qk"}
    for expert in range(4):
        layer |= {f"mlp.experts.{expert}.{own}_proj": (256, 128) for own in ["gate", "up"]}
        layer[f"mlp.experts.{expert}.down_proj"] = (128, 256)
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    weights = {
        f"{name}.weight": noise(seed, *shape) + (len(shape) == 1)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    config |= {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "head_dim": 32}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 256}
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    config |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    config |= {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 64}
    config |= {"tie_word_embeddings": False, "torch_dtype": "bfloat16"}
    return save(folder, config, weights, torch.bfloat16)


def tensors(folder):
    """Each tensor's type, shape and bytes."""
    found = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    return {
        name: (str(value.dtype), list(value.shape), value.flatten().view(torch.uint8).numpy())
        for name, value in sorted(found.items())
    }


def digest(folder):
    """Of all tensors, and of the description of their scheme."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    stated = [config[key] for key in ["config_groups", "format", "quantization_status"]]
    hashed = hashlib.sha256(json.dumps(stated, sort_keys=True).encode())
    for name, (dtype, shape, data) in tensors(folder).items():
        hashed.update(f"{name} {dtype} {shape}".encode())
        hashed.update(data)
    return hashed.hexdigest()[:32]


def reference(source, scheme, output):
    from llmcompressor import model_free_ptq

    command = [os.environ["WEIGH"], "convert", source, f"{output}-ours/", "--quant", scheme]
    plan = subprocess.run([*command, "--dry-run", "--json"], check=True, capture_output=True)
    names = {tensor["name"] for tensor in json.loads(plan.stdout)["tensors"]}
    floats = {name for name in names if name.endswith(".weight") and f"{name}_scale" not in names}
    ignore = sorted({"lm_head"} | {name.removesuffix(".weight") for name in floats})
    model_free_ptq(source, output, scheme=scheme.upper(), ignore=ignore, device="cpu")
    return digest(output)


def main():
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    with tempfile.TemporaryDirectory() as home:
        home = Path(home)
        sources = {name: awkward(home / name, dtype) for name, dtype in TYPES.items()}
        sources["experts"] = experts(home / "experts")
        if len(sys.argv) > 1:
            sources["smollm2"] = Path(sys.argv[1])
        for name, source in sources.items():
            pinned[name] = {
                scheme: reference(source, scheme, home / f"{name}-{scheme}") for scheme in SCHEMES
            }
    PINNED.write_text(json.dumps(pinned, indent=1) + "\n")


if __name__ == "__main__":
    main()
