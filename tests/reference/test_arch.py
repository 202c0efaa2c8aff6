"""Small models of each architecture against the reference converter, llama.cpp and transformers."""

import numpy as np
import pytest
import tiny_models as tiny
import torch
import transformers
from tiny_models import (
    FAMILIES,
    YARN,
    all_weights,
    build,
    edit_json,
    edit_weights,
    read_gguf,
    relative_error,
)

# Keys that the reference converter leaves to llama.cpp's defaults, or drops.
OUR_OWN_KEYS = {
    "tokenizer.ggml.add_bos_token",
    "tokenizer.ggml.add_eos_token",
    "tokenizer.ggml.add_space_prefix",
    "tokenizer.ggml.unknown_token_id",
    "gemma2.rope.freq_base",
    "deepseek2.attention.q_lora_rank",
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def longrope(count):
    return {
        "rope_type": "longrope",
        "short_factor": [1 + index / 4 for index in range(count)],
        "long_factor": [1.5 + index for index in range(count)],
        "original_max_position_embeddings": 16,
    }


# A family, and what sets the case apart from its usual model.
VARIANTS = {
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE, "head_dim": 64}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama-shards": ("llama", {"tokenizer": "spm", "save": {"max_shard_size": "40KB"}}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3moe-fused": ("qwen3moe", {"save": {"save_original_format": False}}),
    # As the large published models: experts, and keys that serve as values.
    "gemma4-experts": (
        "gemma4",
        {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_double_wide_mlp": False}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "phi3-longrope": (
        "phi3",
        {
            "rope_parameters": longrope(6) | {"partial_rotary_factor": 0.75},
            "original_max_position_embeddings": 16,
        },
    ),
}
# The reference converter fails on these, or drops the setting without a word.
BEYOND_THE_REFERENCE = {
    "llama-longrope": ("llama", {"rope_parameters": longrope(8)}),
    "llama3-odd-bands": ("llama", {"rope_parameters": LLAMA3_ROPE | {"high_freq_factor": 16.0}}),
    "qwen2-yarn-gain": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    "mixtral-fused": ("mixtral", {"save": {"save_original_format": False}}),
    "gemma2-theta": ("gemma2", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
    "gemma3-period": ("gemma3", {"sliding_window_pattern": 3}),
    "gemma3-no-window": ("gemma3", {"sliding_window_pattern": 1}),
    "deepseek-v3-fused": ("deepseek-v3", {"save": {"save_original_format": False}}),
    "glm4moe-saved-without-its-draft": ("glm4moe", {"num_mtp_layers": 1}),
    "gemma4-uncapped": ("gemma4", {"final_logit_softcapping": None}),
    "gpt2-narrow": ("gpt2", {"n_inner": 96}),
    "gpt-oss-tied": (
        "gpt-oss",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default"}},
    ),
}
COMPARED = {family: (family, {}) for family in FAMILIES} | VARIANTS
CASES = COMPARED | BEYOND_THE_REFERENCE


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    built = {}

    def get(case):
        if case not in built:
            family, settings = CASES[case]
            built[case] = build(family, tmp_path_factory.mktemp("case") / "model", **settings)
        return built[case]

    return get


def reference_output(family, folder, output, outtype):
    return tiny.reference_convert(
        folder, output, outtype, FAMILIES[family][1].replace("wordpiece", "jina-v2-en")
    )


def assert_same_file(ours, theirs):
    (our_keys, our_tensors), (their_keys, their_tensors) = read_gguf(ours), read_gguf(theirs)
    assert list(our_tensors) == list(their_tensors)
    for name in [name for name in our_tensors if our_tensors[name] != their_tensors[name]]:
        # torch's exp is not always rounded correctly, and depends on the processor.
        assert name.endswith(".ssm_a")
        rates = [np.frombuffer(side[name][2], np.float32) for side in (our_tensors, their_tensors)]
        np.testing.assert_array_max_ulp(*rates)
    assert our_keys.keys() - their_keys.keys() <= OUR_OWN_KEYS
    for name in their_keys:
        assert our_keys.get(name) == their_keys[name], name


def older_bitnet(folder):
    """BitNet's first release, the only one whose names the reference converter knows."""
    build("bitnet", folder)

    def rename(name):
        return name.replace("attn_sub_norm", "inner_attn_ln").replace(
            "ffn_sub_norm", "ffn_layernorm"
        )

    edit_weights(folder, lambda weights: {rename(name): weights[name] for name in weights})
    return folder


@pytest.mark.parametrize("case", COMPARED)
def test_equals_the_reference_converter(weigh, checkpoint, tmp_path, case):
    folder = older_bitnet(tmp_path / "model") if case == "bitnet" else checkpoint(case)
    weigh("convert", folder, ours := tmp_path / "ours.gguf")
    assert_same_file(ours, reference_output(CASES[case][0], folder, tmp_path / "ref.gguf", "bf16"))


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_dtype_rounds_once_as_the_reference_does(weigh, tmp_path, dtype):
    folder = build("gemma3", tmp_path / "model", torch.float32)
    weigh("convert", folder, ours := tmp_path / "ours.gguf", "--dtype", dtype)
    assert_same_file(ours, reference_output("gemma3", folder, tmp_path / "ref.gguf", dtype))


def test_older_config_layout_and_class_defaults(weigh, tmp_path):
    folder = build("llama", tmp_path / "model", num_key_value_heads=4)
    scaling = LLAMA3_ROPE | {"original_max_position_embeddings": 8192}
    dropped = ["rope_parameters", "head_dim", "num_key_value_heads", "rms_norm_eps"]
    edit_json(
        folder / "config.json", dropped, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling
    )
    weigh("convert", folder, ours := tmp_path / "ours.gguf")
    assert_same_file(ours, reference_output("llama", folder, tmp_path / "ref.gguf", "bf16"))


def test_a_wrapper_gives_its_text_model(weigh, tmp_path):
    text = tiny.new_model("gemma3").config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = tiny.randomize(transformers.Gemma3ForConditionalGeneration(config))
    model.to(torch.bfloat16).save_pretrained(folder := tmp_path / "model")
    tiny.write_tokenizer("gemma", folder)
    done = weigh("convert", folder, ours := tmp_path / "ours.gguf")
    assert b"vision tower" in done.stderr
    assert_same_file(ours, reference_output("gemma3", folder, tmp_path / "ref.gguf", "bf16"))


def pack_experts(weights):
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        options = {"generator": generator, "dtype": torch.uint8}
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
        weights[f"{name}_scales"] = torch.randint(120, 124, shape, **options)
    return weights


def test_mxfp4_experts_keep_their_bits(weigh, tmp_path):
    folder = build("gpt-oss", tmp_path / "model")
    edit_weights(folder, pack_experts)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    weigh("convert", folder, ours := tmp_path / "ours.gguf")
    assert_same_file(ours, reference_output("gpt-oss", folder, tmp_path / "ref.gguf", "bf16"))

    weigh("convert", ours, f"{tmp_path}/back/", "--dtype", "bf16")
    weigh("convert", folder, f"{tmp_path}/decoded/", "--dtype", "bf16")
    assert_same_weights(tmp_path / "back", tmp_path / "decoded")


def ternarize(weights):
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scale = weights[name].float().abs().mean()
        weights[name] = ((weights[name].float() / scale).round().clamp(-1, 1) * scale).bfloat16()
    return weights


@pytest.fixture
def runnable(checkpoint, tmp_path):
    """A case's checkpoint, as transformers runs it without a quantizer."""

    def get(case):
        if case != "bitnet":
            return checkpoint(case)
        edit_weights(folder := build(case, tmp_path / "model"), ternarize)
        return folder

    return get


def llama_error(path, folder):
    is_encoder = "bert" in read_gguf(path)[0]["general.architecture"]
    ids, values = (tiny.llama_embeddings if is_encoder else tiny.llama_logits)(path)
    assert len(ids) > 16, "the prompt must be longer than any window or original context"
    return relative_error(values, tiny.transformers_output(folder, ids))


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_computes_what_transformers_does(weigh, runnable, tmp_path, case):
    folder = runnable(case)
    weigh("convert", folder, ours := tmp_path / "ours.gguf", "--dtype", "f32")
    error = llama_error(ours, folder)
    print(f"{case}: {error:.5%}")
    if error >= 0.001:
        assert case in COMPARED
        theirs = reference_output(CASES[case][0], folder, tmp_path / "ref.gguf", "f32")
        assert error <= min(llama_error(theirs, folder) * 1.001, 0.1)


def assert_same_weights(folder, original):
    ours, theirs = all_weights(folder), all_weights(original)
    assert ours.keys() == {name for name in theirs if not name.startswith("pooler.")}
    for name in ours:
        assert ours[name].dtype == theirs[name].dtype, name
        assert torch.equal(ours[name], theirs[name]), name


@pytest.mark.parametrize("case", CASES)
def test_the_way_back(weigh, runnable, tmp_path, case):
    folder, back = runnable(case), tmp_path / "back"
    weigh("convert", folder, middle := tmp_path / "model.gguf")
    weigh("convert", middle, f"{back}/", "--dtype", "bf16")

    original, rebuilt = map(transformers.AutoTokenizer.from_pretrained, [folder, back])
    assert rebuilt(tiny.TEXTS).input_ids == original(tiny.TEXTS).input_ids
    assert rebuilt.chat_template == original.chat_template
    ids = rebuilt.encode(tiny.PROMPT)
    expected = tiny.transformers_output(folder, ids)
    np.testing.assert_allclose(tiny.transformers_output(back, ids), expected, atol=1e-4)
    if not case.endswith(("fused", "tied")):
        assert_same_weights(back, folder)
        # BERT's pooler is left out on the way there.
        assert (weigh("id", back).stdout == weigh("id", folder).stdout) == (case != "bert")


def test_a_quantized_file_comes_back_decoded(weigh, tmp_path):
    folder = build("qwen3moe", tmp_path / "model")
    weigh("convert", folder, middle := tmp_path / "model.gguf", "--quant", "q8_0")
    assert b"--dtype" in weigh("convert", middle, f"{tmp_path}/back/", code=2).stderr
    weigh("convert", middle, f"{tmp_path}/back/", "--dtype", "f32")
    ours, theirs = all_weights(tmp_path / "back"), all_weights(folder)
    assert ours.keys() == theirs.keys()
    errors = [relative_error(ours[name].numpy(), theirs[name].float().numpy()) for name in ours]
    assert 0 < max(errors) < 0.01


@pytest.mark.parametrize(("size", "stored"), [(256, "TQ2_0"), (64, "F32")])
def test_bitnet_from_a_trit_file(weigh, tmp_path, size, stored):
    folder = build("bitnet", tmp_path / "model", hidden_size=size, intermediate_size=2 * size)
    weigh("convert", folder, trit := tmp_path / "model.trit")
    ours = tmp_path / "ours.gguf"
    assert b"--tokenizer" in weigh("convert", trit, ours, code=2).stderr
    weigh("convert", trit, ours, "--tokenizer", folder)
    assert read_gguf(ours)[1]["blk.0.ffn_up.weight"][0] == stored

    edit_weights(folder, ternarize)
    # Beside TQ2_0, llama.cpp rounds activations to eight bits.
    assert llama_error(ours, folder) < 0.03
    weigh("convert", ours, f"{tmp_path}/back/", "--dtype", "f32")
    back, expected = all_weights(tmp_path / "back"), all_weights(folder)
    for name in expected:
        torch.testing.assert_close(back[name], expected[name].float(), rtol=2**-7, atol=0)
