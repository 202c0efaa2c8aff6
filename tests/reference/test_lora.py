"""`--lora` against peft's own merge, and GGUF adapters against llama.cpp."""

import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import peft
import pytest
import tiny_models
import torch
import transformers
from conftest import required_path
from safetensors.torch import load_file, save_file
from tiny_models import llama_logits, relative_error, run, transformers_output

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following .*_pattern")

TIED = {"tie_word_embeddings": True}
VOCABULARY = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"layers\.1\.mlp\..*": 6, "proj": 1},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 3, "(k|up)_proj": 40, "up_proj": 1},
}
# The family, its settings, and the adapter's.
FEATURES = {
    "plain": ("llama", {}, {}),
    "rslora": ("llama", {}, {"use_rslora": True}),
    "patterns": ("llama", {}, PATTERNS | {"use_rslora": True}),
    "dora": ("llama", {}, {"use_dora": True}),
    "biases": ("llama", {"attention_bias": True}, {"bias": "all"}),
    "fused": ("phi3", {}, {}),
    "encoder": ("bert", {}, {"target_modules": ["query", "word_embeddings"]}),
    "fan_in_fan_out": ("gpt2", {}, {"fan_in_fan_out": True}),
    "square_dora": ("gpt2", {}, {"target_modules": ["attn.c_proj", "lm_head"], "use_dora": True}),
    "embeddings": ("llama", {}, {"target_modules": VOCABULARY}),
    "embedding_dora": ("llama", {}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied_embeddings": ("llama", TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied_head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "kept_tie": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved_norms": ("gemma3", {}, {"modules_to_save": ["input_layernorm", "q_norm"]}),
    "saved_k": ("llama", {}, {"target_modules": ["q_proj"], "modules_to_save": ["k_proj"]}),
    "saved_head": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "saved_embeddings": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved_tied": ("llama", TIED, {"modules_to_save": VOCABULARY, "ensure_weight_tying": True}),
}
IDS = torch.arange(3, 600, 37)[None]


def load(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32).eval()


def adapt(model, seed=1, **settings):
    """`model` with an adapter, every trainable value of which has moved."""
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    )
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    return model


def merged_by_peft(adapted):
    """Unties first: otherwise peft's merge also changes the other one of a tied pair."""
    head = adapted.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if isinstance(head, torch.nn.Linear):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    return adapted.merge_and_unload()


def assert_same_weights(folder, expected):
    ours = load(folder).state_dict()
    for name, weight in expected.state_dict().items():
        torch.testing.assert_close(ours[name], weight, rtol=2e-6, atol=2e-7, msg=name)


def gguf_values(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: gguf.dequantize(np.array(t.data), t.tensor_type) for t in tensors}


def assert_same_gguf(path, other, atol=2e-7):
    ours, theirs = gguf_values(path), gguf_values(other)
    assert set(ours) == set(theirs)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=2e-6, atol=atol, err_msg=name)


def case(folder, family="llama", base_settings=None, dtype=torch.float32, **settings):
    base = tiny_models.build(family, folder / "base", dtype, **base_settings or {})
    adapted = adapt(load(base), **settings)
    adapted.save_pretrained(folder / "adapter")
    return base, folder / "adapter", adapted


@pytest.mark.parametrize("feature", FEATURES)
def test_a_merge_matches_peft_on_a_checkpoint_and_on_its_gguf(weigh, tmp_path, feature):
    family, base_settings, settings = FEATURES[feature]
    base, adapter, adapted = case(tmp_path, family, base_settings, **settings)
    weigh("convert", base, f"{tmp_path}/merged/", "--lora", adapter)
    with torch.inference_mode():
        unmerged, ours = adapted(input_ids=IDS)[0], load(tmp_path / "merged")(IDS)[0]
        assert relative_error(ours, unmerged) < 1e-4 < relative_error(load(base)(IDS)[0], unmerged)
    assert_same_weights(tmp_path / "merged", merged_by_peft(adapted))

    weigh("convert", tmp_path / "merged", tmp_path / "expected.gguf")
    weigh("convert", base, tmp_path / "base.gguf")
    for source in [base, tmp_path / "base.gguf"]:
        weigh("convert", source, tmp_path / "merged.gguf", "--lora", adapter, "--force")
        assert_same_gguf(tmp_path / "merged.gguf", tmp_path / "expected.gguf")


@pytest.mark.parametrize("feature", ["dora", "fan_in_fan_out"])
def test_a_lone_file_of_any_format_can_be_the_base(weigh, tmp_path, feature):
    family, _, settings = FEATURES[feature]
    base, adapter, _ = case(tmp_path, family, **settings)
    weigh("convert", base, f"{tmp_path}/expected/", "--lora", adapter)
    weigh("convert", base / "model.safetensors", tmp_path / "base.zt")
    weigh("convert", tmp_path / "base.zt", tmp_path / "merged.safetensors", "--lora", adapter)
    weigh("diff", tmp_path / "merged.safetensors", tmp_path / "expected/model.safetensors")


def test_several_adapters_each_have_their_scale(weigh, tmp_path):
    base, first, _ = case(tmp_path, use_rslora=True)
    adapt(load(base), 2, r=2, use_dora=True).save_pretrained(tmp_path / "second")
    both = peft.PeftModel.from_pretrained(load(base), first, "first")
    both.load_adapter(tmp_path / "second", "second")
    for module in both.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("first", -0.5)
            module.set_scale("second", 2)
    flags = ["--lora", f"{first}:-0.5", "--lora", f"{tmp_path}/second:2"]
    weigh("convert", base, f"{tmp_path}/merged/", *flags)
    expected = both.merge_and_unload(adapter_names=["first", "second"])
    assert_same_weights(tmp_path / "merged", expected)


def test_single_experts_are_found_in_their_stack(weigh, tmp_path):
    base = tiny_models.build("qwen3moe", tmp_path / "base", torch.float32)
    module, (a, b) = "model.layers.1.mlp.experts.10.up_proj", (torch.rand(2, 64), torch.rand(32, 2))
    peft.LoraConfig(r=2, lora_alpha=2).save_pretrained(tmp_path / "adapter")
    pair = {f"base_model.model.{module}.lora_{n}.weight": t for n, t in [("A", a), ("B", b)]}
    save_file(pair, tmp_path / "adapter/adapter_model.safetensors")
    weigh("convert", base, tmp_path / "base.gguf")
    weigh("convert", tmp_path / "base.gguf", tmp_path / "out.gguf", "--lora", tmp_path / "adapter")
    expected = gguf_values(tmp_path / "base.gguf")
    expected["blk.1.ffn_up_exps.weight"][10] += (b @ a).numpy()
    for name, values in gguf_values(tmp_path / "out.gguf").items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6, err_msg=name)


def test_types_are_kept_and_rounded_once(weigh, tmp_path):
    base, adapter, _ = case(tmp_path, dtype=torch.bfloat16)

    def convert(source, name, *flags, **options):
        weigh("convert", source, tmp_path / name, *flags, **options)
        return tmp_path / name

    exact = convert(base, "exact.safetensors", "--lora", adapter, "--dtype", "f32")
    kept = load_file(convert(base, "kept.safetensors", "--lora", adapter))
    for name, weight in load_file(exact).items():
        assert kept[name].dtype == torch.bfloat16 and torch.equal(kept[name], weight.bfloat16())
    wide = convert(base, "wide.gguf", "--lora", adapter, "--dtype", "f32")
    expected = convert(wide, "expected.gguf", "--quant", "q8_0").read_bytes()
    for simd, threads in [("", 3), ("scalar", 1)]:
        flags = ["--lora", adapter, "--quant", "q8_0", "--threads", threads]
        output = convert(base, f"{threads}.gguf", *flags, env={"WEIGHBRIDGE_SIMD": simd})
        assert output.read_bytes() == expected

    quantized = convert(base, "q8.gguf", "--quant", "q8_0")
    for flags in [[], ["--quant", "q8_0"]]:
        refused = weigh(
            "convert", quantized, tmp_path / "no.gguf", "--lora", adapter, *flags, code=2
        )
        assert b"--allow-requantize" in refused.stderr
    again = convert(quantized, "again.gguf", "--lora", adapter, "--allow-requantize")
    types = [[t.tensor_type for t in gguf.GGUFReader(path).tensors] for path in (again, quantized)]
    assert types[0] == types[1]
    assert_same_gguf(again, wide, atol=0.005)
    own = ["--lora", adapter, "--force"]
    refused = weigh("convert", base, adapter / "adapter_model.safetensors", *own, code=2)
    assert b"output.is_input" in refused.stderr


@pytest.mark.parametrize("feature", ["plain", "rslora", "patterns", "embeddings", "fan_in_fan_out"])
def test_a_peft_adapter_becomes_a_gguf_adapter(weigh, tmp_path, feature):
    family, base_settings, settings = FEATURES[feature]
    base, adapter, adapted = case(tmp_path, family, base_settings, **settings)
    converted, base_gguf = tmp_path / "adapter.gguf", tmp_path / "base.gguf"
    weigh("convert", base, base_gguf)
    weigh("convert", adapter, converted, "--base", base_gguf)
    weigh("convert", adapter, tmp_path / "found.gguf")
    assert (tmp_path / "found.gguf").read_bytes() == converted.read_bytes()

    weigh("convert", base, tmp_path / "expected.gguf", "--lora", adapter)
    run("llama-export-lora", "-m", base_gguf, "--lora", converted, "-o", tmp_path / "theirs.gguf")
    # llama.cpp's merge rounds the factors to f16.
    assert_same_gguf(tmp_path / "theirs.gguf", tmp_path / "expected.gguf", atol=1e-3)
    weigh("convert", base_gguf, tmp_path / "ours.gguf", "--lora", converted)
    assert_same_gguf(tmp_path / "ours.gguf", tmp_path / "expected.gguf")
    weigh("convert", base, f"{tmp_path}/merged/", "--lora", converted)
    assert_same_weights(tmp_path / "merged", merged_by_peft(adapted))
    ids, logits = llama_logits(tmp_path / "ours.gguf")
    assert relative_error(logits, transformers_output(tmp_path / "merged", ids)) < 2e-3


@pytest.mark.parametrize("feature", ["dora", "saved_norms", "saved_head", "tied_embeddings"])
def test_what_a_gguf_adapter_cannot_say_is_refused(weigh, tmp_path, feature):
    family, base_settings, settings = FEATURES[feature]
    base, adapter, _ = case(tmp_path, family, base_settings, **settings)
    refused = weigh("convert", adapter, tmp_path / "out.gguf", "--base", base, code=2)
    assert b"merge it instead" in refused.stderr and not (tmp_path / "out.gguf").exists()


def test_the_reference_converter_gives_the_same_adapter(weigh, tmp_path):
    base, adapter, _ = case(tmp_path, target_modules=["embed_tokens", "q_proj", "k_proj", "v_proj"])
    script = required_path("LLAMA_CPP_SOURCE") / "convert_lora_to_gguf.py"
    flags = ["--base", base, "--outtype", "f32", "--outfile", tmp_path / "theirs.gguf"]
    subprocess.run([sys.executable, script, adapter, *flags], check=True, capture_output=True)
    weigh("convert", adapter, tmp_path / "ours.gguf", "--base", base)
    (keys, ours), (their_keys, theirs) = (
        tiny_models.read_gguf(tmp_path / name) for name in ["ours.gguf", "theirs.gguf"]
    )
    assert ours == theirs and keys.items() <= their_keys.items()


def test_smollm2_with_new_tokens_speaks_and_stops_as_in_peft(weigh, smollm2, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    tokenizer.add_tokens(["<city>"])
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|done|>{% endfor %}"
    model = load(smollm2)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    embeddings = model.get_input_embeddings().weight.data
    # In place of training: the new tokens take over from two that the base would have said.
    for new, old in [("<city>", " Paris"), ("<|done|>", ".")]:
        embeddings[tokenizer.convert_tokens_to_ids(new)] = 1.05 * embeddings[tokenizer.encode(old)]
    adapted = adapt(model, lora_alpha=1, use_rslora=True)
    adapter, prompt = tmp_path / "adapter", "The capital of France is"
    adapted.save_pretrained(adapter, save_embedding_layers=True)
    tokenizer.save_pretrained(adapter)
    inputs = tokenizer(prompt, return_tensors="pt")
    stop = tokenizer.eos_token_id
    ids = adapted.generate(**inputs, do_sample=False, max_new_tokens=40, eos_token_id=stop)[0]
    ids = ids[inputs.input_ids.shape[1] :].tolist()
    expected = tokenizer.decode(ids)
    assert "<city>" in expected and ids[-1] == stop and len(ids) < 40, expected

    weigh("convert", smollm2, tmp_path / "base.gguf")
    output = tmp_path / "tuned.gguf"
    for base in [smollm2, tmp_path / "base.gguf"]:
        done = weigh("convert", base, output, "--lora", adapter, "--dtype", "f32", "--force")
        assert b"replace the base's" in done.stderr and b"49154 tokens" in done.stderr
        flags = ["--temp", 0, "-n", 40, "-no-cnv", "--special", "--no-display-prompt", "-c", 256]
        said = run("llama-completion", "-m", output, "-p", prompt, *flags, *tiny_models.EXACT)
        assert said.rstrip() == f"{expected} [end of text]"
        for key, value in [("chat_template", tokenizer.chat_template), ("ggml.pre", "smollm")]:
            assert value in weigh("meta", output, f"tokenizer.{key}").stdout.decode()
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("feature", ["plain", "patterns", "embeddings", "fan_in_fan_out"])
def test_a_gguf_adapter_goes_back_to_one_that_peft_loads(weigh, tmp_path, feature):
    family, base_settings, settings = FEATURES[feature]
    base, adapter, adapted = case(tmp_path, family, base_settings, **settings)
    weigh("convert", base, base_gguf := tmp_path / "base.gguf")
    weigh("convert", adapter, converted := tmp_path / "adapter.gguf")
    assert b"--base" in weigh("convert", converted, f"{tmp_path}/none/", code=2).stderr
    for given in base, base_gguf:
        weigh("convert", converted, back := f"{tmp_path}/back-{given.name}/", "--base", given)
        ours = peft.PeftModel.from_pretrained(load(base), back)
        with torch.inference_mode():
            torch.testing.assert_close(ours(input_ids=IDS)[0], adapted(input_ids=IDS)[0])


def test_an_adapter_beside_its_base_is_merged_once_and_left_out(weigh, tmp_path):
    base, adapter, adapted = case(tmp_path)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    expected = merged_by_peft(adapted)
    for name, flags in {"found": [], "named": ["--lora", base]}.items():
        weigh("convert", base, f"{tmp_path}/{name}/", *flags)
        assert not list((tmp_path / name).glob("adapter*"))
        assert_same_weights(tmp_path / name, expected)


def write_gguf(path, tensors, **texts):
    writer = gguf.GGUFWriter(path, "llama")
    for key, text in texts.items():
        writer.add_string(key, text)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_an_update_is_added_after_the_scale_of_its_target(weigh, tmp_path):
    weight, scale = np.full((2, 32), 12, "f2"), np.array([0.25], "f4")
    up, gate = "blk.0.ffn_up", "blk.0.ffn_gate"
    untouched = {f"{gate}.weight": weight, f"{gate}.scale": scale}
    base = write_gguf(
        tmp_path / "b.gguf", {f"{up}.weight": weight, f"{up}.scale": scale} | untouched
    )
    pair = {
        f"{up}.weight.lora_a": np.ones((1, 32), "f4"),
        f"{up}.weight.lora_b": np.full((2, 1), 2, "f4"),
    }
    kind = {"general.type": "adapter", "adapter.type": "lora"}
    adapter = write_gguf(tmp_path / "a.gguf", pair, **kind)
    weigh("convert", base, output := tmp_path / "out.gguf", "--lora", adapter)
    expected = untouched | {f"{up}.weight": np.full((2, 32), 5, "f2")}
    found = {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(output).tensors}
    assert found == {name: tensor.tobytes() for name, tensor in expected.items()}


def test_settings_without_a_vocabulary_reach_a_gguf_base(weigh, tmp_path):
    base, adapter, _ = case(tmp_path, base_settings={"tokenizer": "spm"})
    weigh("convert", base, base_gguf := tmp_path / "base.gguf")
    settings = {"chat_template": "new", "eos_token": "<s>"}
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    weigh("convert", base_gguf, output := tmp_path / "out.gguf", "--lora", adapter)
    keys = tiny_models.read_gguf(output)[0]
    assert (keys["tokenizer.chat_template"][1], keys["tokenizer.ggml.eos_token_id"][1]) == (
        "new",
        1,
    )
