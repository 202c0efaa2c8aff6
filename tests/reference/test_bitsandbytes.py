"""bitsandbytes' checkpoints give the values that it dequantizes them to, bit for bit."""

import json

import bitsandbytes as bnb
import pytest
import tiny_models as tiny
import torch
from peft import LoraConfig, get_peft_model
from quantized_sources import assert_same_bits, decoded, write
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.bitsandbytes import dequantize_bnb_weight

DOUBLE_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture(autouse=True)
def eager():
    """bitsandbytes would spend half a minute compiling its kernels."""
    with torch.compiler.set_stance("force_eager"):
        yield


def four_bits(name, weight, **settings):
    codes, state = bnb.functional.quantize_4bit(weight, **settings)
    tensors = {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    # fp4's negative zero has either sign, by which of the library's kernels runs.
    return tensors | {name: codes}, bnb.functional.dequantize_4bit(codes, state) + 0.0


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_four_bits(weigh, tmp_path, quant_type, dtype):
    torch.manual_seed(0)
    cases = [
        ((48, 128), {}),
        ((136, 256), {"compress_statistics": True}),
        ((7, 33), {"compress_statistics": True}),
        ((3, 8, 96), {"blocksize": 128}),
        ((16, 64), {"quant_storage": torch.bfloat16}),
        ((16, 64), {"quant_storage": torch.float32, "compress_statistics": True}),
    ]
    stored, expected = {}, {}
    for number, (shape, settings) in enumerate(cases):
        name, weight = f"l{number}.weight", torch.randn(shape).to(dtype)
        tensors, expected[name] = four_bits(name, weight, quant_type=quant_type, **settings)
        stored |= tensors
    assert_same_bits(decoded(weigh, write(tmp_path / "model", stored)), expected)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"shape": [48, 256]}, "decoded.shape"),
        ({"shape": [2**40, 2**40]}, "decoded.shape"),
        ({"blocksize": 0}, "decoded.shape"),
        ({"quant_type": "fp4"}, "decoded.shape"),
        ({"nested_blocksize": 256, "nested_offset": 0.0}, "decoded.shape"),
        ({"rotation": 1}, "rotation"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(weigh, tmp_path, change, word):
    stored, _ = four_bits("l.weight", torch.randn(48, 128), quant_type="nf4")
    name = "l.weight.quant_state.bitsandbytes__nf4"
    text = json.dumps(json.loads(bytes(stored[name].tolist())) | change).encode()
    stored[name] = torch.tensor(list(text), dtype=torch.uint8)
    assert word in weigh("stats", write(tmp_path / "model", stored), code=2).stderr.decode()


def quantized(family, tmp_path, settings, **sizes):
    """Saves a model as transformers quantizes it. Gives the folder, the model and its weights."""
    source, folder = tiny.build(family, tmp_path / "source", **sizes), tmp_path / "quantized"
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu"
    )
    model.save_pretrained(folder)
    tiny.write_tokenizer(tiny.FAMILIES[family][1], folder)
    weights = load_file(source / "model.safetensors")
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt):
            weight = dequantize_bnb_weight(module.weight, getattr(module, "state", None))
            weights[f"{name}.weight"] = weight.T if family == "gpt2" else weight
    return folder, model, weights


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("settings", [DOUBLE_NF4, {"load_in_8bit": True}])
def test_what_transformers_saves(weigh, tmp_path, family, settings):
    folder, _, weights = quantized(family, tmp_path, settings)
    assert_same_bits(decoded(weigh, folder), weights)

    outputs = [tmp_path / "direct.gguf", tmp_path / "plain.gguf"]
    for source, output in zip([folder, tmp_path / "quantized-decoded"], outputs, strict=True):
        weigh("convert", source, output, "--dtype", "f32", "--no-sync")
    assert tiny.read_gguf(outputs[0])[1] == tiny.read_gguf(outputs[1])[1]


def test_a_qlora_merge_runs_in_llama_cpp(weigh, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    folder, model, weights = quantized("llama", tmp_path, DOUBLE_NF4, **sizes)
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(adapter := tmp_path / "adapter")
    tiny.edit_weights(tmp_path / "source", lambda _: weights)

    outputs = [tmp_path / "merged.gguf", tmp_path / "plain.gguf"]
    for base, output in zip([folder, tmp_path / "source"], outputs, strict=True):
        weigh("convert", base, output, "--lora", adapter, "--quant", "q4_k_m")
    assert tiny.read_gguf(outputs[0])[1] == tiny.read_gguf(outputs[1])[1]

    ids, logits = tiny.llama_logits(outputs[0])
    with torch.inference_mode():
        expected = model(torch.tensor([ids])).logits[0].float().numpy()
    unadapted = tiny.transformers_output(tmp_path / "source", ids)
    assert tiny.relative_error(logits, expected) < tiny.relative_error(logits, unadapted) / 3
