"""Quantizes a small model with the libraries that CI lacks, and holds `weigh` to their values.

One layer of each checkpoint goes into `quantizers.json`, with its settings and the digest of the
library's values, for `test_quantizers.py`. On top of CI's environment, without CUDA:

    python -m venv --system-site-packages env && . env/bin/activate
    pip install datasets scipy omegaconf 'pulp<4' py-cpuinfo nvidia-ml-py pillow
    pip install --no-deps nvidia-modelopt==0.49.0 auto-round==0.16.1 autoawq==0.2.9
    pip install --no-deps --target old compressed-tensors==0.12.2
    PYTHONPATH=tests WEIGH=target/debug/weigh python tests/reference/rerun_quantizers.py CASE...

Run `activation-order` on its own, with `old` in `PYTHONPATH`: later releases dropped it.
"""

import base64
import copy
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tiny_models as tiny
import torch
from quantized_sources import PINNED, assert_same_bits, decoded, digest, write
from safetensors.torch import save
from transformers import AutoModelForCausalLM, AutoTokenizer

LAYER = "model.layers.0.self_attn.k_proj"
SIZES = {"num_hidden_layers": 1, "intermediate_size": 128}


def modules_with(leaf, weights):
    return [name.removesuffix(f".{leaf}") for name in weights if name.endswith(f".{leaf}")]


def modelopt(preset, source, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source)
    config = copy.deepcopy(getattr(mtq, preset))
    mtq.quantize(model, config, lambda model: model(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    weights, values = tiny.all_weights(folder), {}
    for module in modules_with("weight_scale", weights):
        codes, scale = weights[f"{module}.weight"], weights[f"{module}.weight_scale"]
        if codes.dtype == torch.uint8:
            shape = torch.Size([len(codes), 2 * codes.shape[1]])
            values[f"{module}.weight"] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=weights[f"{module}.weight_scale_2"], block_sizes={-1: 16}
            )
        else:
            values[f"{module}.weight"] = from_quantized_weight(codes, scale, "fp8", torch.float32)
    return values


def autoawq_values(weights, module, group_size):
    # Importing the whole package needs an older transformers.
    path = Path(importlib.util.find_spec("awq").origin).parent / "utils/packing_utils.py"
    spec = importlib.util.spec_from_file_location("packing_utils", path)
    spec.loader.exec_module(packing := importlib.util.module_from_spec(spec))
    stored = [weights[f"{module}.{leaf}"] for leaf in ["qweight", "qzeros", "scales"]]
    return packing.dequantize_gemm(*stored, 4, group_size).T


def auto_round(form, bits, sym, source, folder):
    from auto_round import AutoRound
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    tokenizer = AutoTokenizer.from_pretrained(source)
    settings = {"bits": bits, "sym": sym, "group_size": 32, "iters": 0, "disable_opt_rtn": True}
    AutoRound(model, tokenizer, device_map="cpu", **settings).quantize_and_save(folder, format=form)
    saved = next(folder.rglob("config.json")).parent
    for path in list(saved.iterdir()):
        path.rename(folder / path.name)
    packing = json.loads((folder / "config.json").read_text())["quantization_config"]
    packing = packing.get("packing_format", form)
    weights, values = tiny.all_weights(folder), {}
    for module in modules_with("qweight", weights):
        if "awq" in packing:
            values[f"{module}.weight"] = autoawq_values(weights, module, 32)
            continue
        groups, outputs = weights[f"{module}.scales"].shape
        kernel = qlinear_torch_zp if packing.endswith("auto_gptq") else qlinear_torch
        layer = kernel.QuantLinear(bits, 32, 32 * groups, outputs, bias=False)
        layer.load_state_dict({name: weights[f"{module}.{name}"] for name in layer.state_dict()})
        # The product with the identity, without losing the signs of zeros.
        with mock.patch("torch.matmul", lambda _, weight: weight):
            values[f"{module}.weight"] = layer(torch.eye(32 * groups, dtype=torch.float16)).T
    return values


def activation_order(source, folder):
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.compressors import unpack_from_int32
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, dequantize
    from compressed_tensors.quantization.utils import calculate_qparams

    settings = {"num_bits": 4, "group_size": 16, "symmetric": False, "actorder": "group"}
    scheme = QuantizationScheme(targets=["Linear"], weights=settings)
    weight, order = tiny.all_weights(source)[f"{LAYER}.weight"], torch.randperm(64)
    groups = weight[:, order].unflatten(1, (-1, 16))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    given = {"scale": scale, "zero_point": zero, "g_idx": (order.argsort() // 16).int()}
    compressor = PackedQuantizationCompressor()
    stored = compressor.compress_weight(weight, quantization_args=scheme.weights, **given)
    stored |= {"weight_scale": scale, "weight_g_idx": given["g_idx"]}
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    tensors = {f"{LAYER}.{leaf}": tensor for leaf, tensor in stored.items()}
    write(folder, tensors, quantization_config=config.model_dump(mode="json"))
    # The steps of `decompress_weight`, which itself refuses packed zero points.
    zero = unpack_from_int32(stored["weight_zero_point"], 4, scale.shape, packed_dim=0)
    codes = unpack_from_int32(stored["weight_packed"], 4, weight.shape)
    return {f"{LAYER}.weight": dequantize(codes, scale, zero, g_idx=given["g_idx"])}


CASES = {
    "modelopt-fp8": functools.partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": functools.partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "gptq-2": functools.partial(auto_round, "auto_gptq", 2, True),
    "gptq-3": functools.partial(auto_round, "auto_gptq", 3, True),
    "gptq-4": functools.partial(auto_round, "auto_gptq", 4, False),
    "gptq-8": functools.partial(auto_round, "auto_gptq", 8, True),
    "awq": functools.partial(auto_round, "auto_awq", 4, False),
    "auto-round-symmetric": functools.partial(auto_round, "auto_round", 4, True),
    "auto-round-asymmetric": functools.partial(auto_round, "auto_round", 4, False),
    "auto-round-asymmetric-2": functools.partial(auto_round, "auto_round", 2, False),
    "activation-order": activation_order,
}


def rerun(case, scratch):
    torch.manual_seed(0)
    source, folder = tiny.build("llama", scratch / "source", **SIZES), scratch / "quantized"
    values = {name: weight.detach() for name, weight in CASES[case](source, folder).items()}
    layer = {k: v for k, v in tiny.all_weights(folder).items() if k.startswith(f"{LAYER}.")}
    files = {path.name: json.loads(path.read_text()) for path in folder.glob("*quant*.json")}
    config = json.loads((folder / "config.json").read_text())
    own = values[f"{LAYER}.weight"]
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    pinned[case] = {
        "files": files | {"config.json": {"quantization_config": config["quantization_config"]}},
        "safetensors": base64.b64encode(save(layer)).decode(),
        "dtype": str(own.dtype).removeprefix("torch."),
        "sha256": digest(own),
    }
    lines = [f"{json.dumps(name)}: {json.dumps(pinned[name])}" for name in sorted(pinned)]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def weigh(*arguments):
        subprocess.run([os.environ["WEIGH"], *map(str, arguments)], check=True)

    ours = decoded(weigh, folder)
    assert_same_bits({name: ours[name] for name in values}, values, rounds=True)


if __name__ == "__main__":
    for case in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            rerun(case, Path(scratch))
        print(case, "agrees")
