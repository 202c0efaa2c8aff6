"""Adapters beyond peft's plain pairs, and what a merge does to a model's name and card."""

import json
import shutil

import numpy as np
import peft
import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_lora import (
    IDS,
    TIED,
    adapt,
    assert_same_gguf,
    assert_same_weights,
    case,
    gguf_values,
    load,
)
from tiny_models import edit_weights, read_gguf, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TOKENS = {"target_modules": ["q_proj"], "trainable_token_indices": [40, 3, 77]}
APART = {"embed_tokens": [3, 40], "lm_head": [5]}
GEMMA = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
FUSED = {"save": {"save_original_format": False}}
# The family, its settings, and the adapter's.
FEATURES = {
    "mixtral": ("mixtral", {}, {}),
    "qwen3moe": ("qwen3moe", {}, {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "fused_base": ("qwen3moe", FUSED, STACKS),
    "one_stack": ("mixtral", {}, {"target_modules": [], "target_parameters": ["down_proj"]}),
    "square_gpt_oss": ("gpt-oss", {"intermediate_size": 64}, STACKS),
    "gemma4": ("gemma4", GEMMA | {"moe_intermediate_size": 32}, STACKS),
    "tokens": ("llama", {}, TOKENS),
    "tied_tokens": ("llama", TIED, TOKENS),
    "tokens_apart": ("llama", TIED, TOKENS | {"trainable_token_indices": APART}),
}


def assert_merges_to(weigh, folder, base, adapter, adapted):
    weigh("convert", base, f"{folder}/merged/", "--lora", adapter)
    with torch.inference_mode():
        unmerged, ours = adapted(input_ids=IDS)[0], load(folder / "merged")(IDS)[0]
    assert relative_error(ours, unmerged) < 1e-4
    weigh("convert", folder / "merged", folder / "expected.gguf")
    weigh("convert", base, folder / "base.gguf")
    weigh("convert", folder / "base.gguf", folder / "merged.gguf", "--lora", adapter)
    assert_same_gguf(folder / "merged.gguf", folder / "expected.gguf")


@pytest.mark.parametrize("feature", FEATURES)
def test_a_merge_computes_what_peft_does(weigh, tmp_path, feature):
    family, base_settings, settings = FEATURES[feature]
    base, adapter, adapted = case(tmp_path, family, base_settings, **settings)
    assert_merges_to(weigh, tmp_path, base, adapter, adapted)
    exported = tmp_path / "adapter.gguf"
    if "tokens" in feature:
        assert b"merge it instead" in weigh("convert", adapter, exported, code=2).stderr
        return
    weigh("convert", adapter, exported)
    weigh("convert", tmp_path / "base.gguf", tmp_path / "again.gguf", "--lora", exported)
    assert_same_gguf(tmp_path / "again.gguf", tmp_path / "expected.gguf", atol=1e-6)
    # These two families join or split their stacks, which a GGUF adapter is not taken back through.
    if family not in ("gemma4", "gpt-oss"):
        weigh("convert", base, tmp_path / "crossed.gguf", "--lora", exported)
        assert_same_gguf(tmp_path / "crossed.gguf", tmp_path / "expected.gguf", atol=1e-6)


def test_a_rank_that_implies_fewer_experts_is_refused(weigh, tmp_path):
    base, adapter, _ = case(tmp_path, "mixtral", **STACKS)
    tiny_models.edit_json(adapter / "adapter_config.json", r=8)
    refused = weigh("convert", base, tmp_path / "out.gguf", "--lora", adapter, code=2)
    assert b"6 experts" in refused.stderr


def test_new_tokens_are_trained_in_resized_embeddings(weigh, tmp_path):
    base = tiny_models.build("llama", tmp_path / "base", torch.float32, **TIED)
    model = load(base)
    model.resize_token_embeddings(642, mean_resizing=False)
    adapted = adapt(model, **TOKENS | {"trainable_token_indices": [641, 3]})
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    tiny_models.write_tokenizer("llama-bpe", adapter)
    assert_merges_to(weigh, tmp_path, base, adapter, adapted)


def test_an_adapter_merges_into_gpt_oss_in_mxfp4(weigh, tmp_path):
    base, adapter, _ = case(tmp_path, "gpt-oss", {"intermediate_size": 64}, **STACKS)

    def packed(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            shape = (12, weights.pop(name).shape[2], 2)
            weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.full(shape, 122, dtype=torch.uint8)
        return weights

    edit_weights(base, packed)
    tiny_models.edit_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    weigh("convert", base, f"{tmp_path}/plain/", "--dtype", "f32")
    for source in base, tmp_path / "plain":
        weigh("convert", source, f"{source}.gguf", "--lora", adapter, "--dtype", "f32")
    assert_same_gguf(f"{base}.gguf", tmp_path / "plain.gguf")


def test_wrappers_and_absent_towers_do_not_stop_a_merge(weigh, tmp_path):
    base, adapter, adapted = case(tmp_path, target_modules=["q_proj"])
    pairs = load_file(path := adapter / "adapter_model.safetensors")
    towers = {name.replace("layers", "vision_tower.layers"): pairs[name] + 1 for name in pairs}
    wrapped = {
        "_orig_mod." + name.replace("self_attn", "_checkpoint_wrapped_module.self_attn"): value
        for name, value in (pairs | towers).items()
    }
    save_file(wrapped, path)
    assert_merges_to(weigh, tmp_path, base, adapter, adapted)
    save_file(towers, path)
    refused = weigh("convert", base, tmp_path / "no.gguf", "--lora", adapter, code=2)
    assert b"only parts that the base lacks" in refused.stderr


def test_a_tower_under_another_name_is_not_left_out(weigh, tmp_path):
    base, adapter, _ = case(tmp_path, target_modules=["q_proj"])
    edit_weights(base, lambda all: all | {"visual.proj.weight": torch.ones(2, 2)})
    pairs = load_file(path := adapter / "adapter_model.safetensors")
    towers = {name.replace("layers", "vision_tower.layers"): pairs[name] + 1 for name in pairs}
    save_file(pairs | towers, path)
    refused = weigh("convert", base, f"{tmp_path}/no/", "--lora", adapter, code=2)
    assert b"vision_tower" in refused.stderr


def test_a_familys_own_prefix_is_no_nest(weigh, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.GPTNeoXConfig(vocab_size=640, num_hidden_layers=1, **sizes)
    transformers.GPTNeoXForCausalLM(config).save_pretrained(base := tmp_path / "base")
    adapted = adapt(load(base))
    adapted.save_pretrained(tmp_path / "adapter")
    weigh("convert", base, f"{tmp_path}/merged/", "--lora", tmp_path / "adapter")
    ours, stored = (load_file(tmp_path / name / "model.safetensors") for name in ("merged", "base"))
    assert ours.keys() == stored.keys()
    assert_same_weights(tmp_path / "merged", adapted.merge_and_unload())


def test_an_adapters_name_and_a_value_head_may_be_in_its_keys(weigh, tmp_path):
    base, adapter, adapted = case(tmp_path, modules_to_save=["lm_head"])
    state = {name.replace(".default", ".mine"): it for name, it in adapted.state_dict().items()}
    state = {name: value for name, value in state.items() if ".mine" in name}
    path = adapter / "adapter_model.safetensors"
    save_file(state | {"v_head.summary.weight": torch.ones(1, 64)}, path)
    assert_merges_to(weigh, tmp_path, base, adapter, adapted)
    save_file(
        {name.replace("mine", "mine" + "s" * (".1." in name)): state[name] for name in state}, path
    )
    refused = weigh("convert", base, tmp_path / "no.gguf", "--lora", adapter, code=2)
    assert b"several" in refused.stderr


@pytest.mark.parametrize("feature", ["saved_head", "tied_tokens", "fused_base"])
def test_the_state_dict_of_a_whole_peft_model_is_merged(weigh, tmp_path, feature):
    saved_head = ("llama", TIED, {"modules_to_save": ["lm_head"], "use_dora": True})
    family, base_settings, settings = FEATURES.get(feature, saved_head)
    base, adapter, adapted = case(tmp_path, family, base_settings, **settings)
    weigh("convert", base, expected := tmp_path / "expected.gguf", "--lora", adapter)
    edit_weights(base, lambda _: {name: it.clone() for name, it in adapted.state_dict().items()})
    output = tmp_path / "whole.gguf"
    assert b"adapter_config.json" in weigh("convert", base, output, code=2).stderr
    shutil.copy(adapter / "adapter_config.json", base)
    weigh("convert", base, output)
    ours, theirs = gguf_values(output), gguf_values(expected)
    # A state dict has a tied head twice.
    for values in ours, theirs:
        values.setdefault("output.weight", values["token_embd.weight"])
    np.testing.assert_equal(ours, theirs)
    assert read_gguf(output)[0]["general.name"][1] == "Base"


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_mlx_adapter_is_the_same_as_pefts(weigh, tmp_path, kind):
    base, adapter, adapted = case(tmp_path, use_dora=kind == "dora")
    ends = {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"}
    tensors = {
        name.removeprefix("base_model.model.").replace(end, own): value.t().contiguous()
        for name, value in load_file(adapter / "adapter_model.safetensors").items()
        for end, own in ends.items()
        if name.endswith(end)
    }
    assert_merges_to(weigh, tmp_path, base, mlx_adapter(tmp_path, tensors, kind), adapted)


def mlx_adapter(home, tensors, kind="lora"):
    (folder := home / "mlx").mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    config = {"fine_tune_type": kind, "lora_parameters": {"rank": 4, "scale": 3.0}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_an_mlx_adapter_on_experts_reaches_half_of_a_fused_stack(weigh, tmp_path):
    base = tiny_models.build("qwen3moe", tmp_path / "base", torch.float32, **FUSED)
    a, b, block = torch.rand(12, 4, 64) / 9, torch.rand(12, 32, 4) / 9, "model.layers.1.mlp"
    pair = {f"{block}.switch_mlp.up_proj.lora_a": a, f"{block}.switch_mlp.up_proj.lora_b": b}
    expected = load(base)
    expected.get_parameter(f"{block}.experts.gate_up_proj").data[:, 32:] += 3 * b @ a
    assert_merges_to(weigh, tmp_path, base, mlx_adapter(tmp_path, pair), expected)


@pytest.mark.parametrize("style", ["kohya", "comfy"])
def test_a_diffusion_models_lora_is_merged(weigh, tmp_path, style):
    root = "model.diffusion_model."
    shapes = {"in_0.to_q.weight": (8, 6), "in_0.conv.weight": (8, 6, 3, 3), "in_0.conv.bias": (8,)}
    expected = {root + name: torch.rand(shape) for name, shape in shapes.items()}
    save_file(expected, base := tmp_path / "base.safetensors")
    adapter = {"diffusion_model.in_0.conv.diff_b": torch.ones(8)}
    expected[f"{root}in_0.conv.bias"] += 0.5
    for module, kernel in ("in_0.to_q", ()), ("in_0.conv", (3, 3)):
        down, up = torch.rand(2, 6, *kernel), torch.rand(8, 2, *[1] * len(kernel))
        if style == "kohya":
            name = "lora_unet_" + module.replace(".", "_")
            pieces = {
                "lora_down.weight": down,
                "lora_up.weight": up * 4,
                "alpha": torch.tensor(0.5),
            }
        else:
            name, pieces = f"diffusion_model.{module}", {"lora_A.weight": down, "lora_B.weight": up}
        adapter |= {f"{name}.{piece}": value for piece, value in pieces.items()}
        expected[f"{root}{module}.weight"] += 0.5 * torch.tensordot(up.view(8, 2), down, 1)
    save_file(adapter, path := tmp_path / "lora.safetensors")
    weigh("convert", base, merged := tmp_path / "merged.safetensors", "--lora", f"{path}:0.5")
    torch.testing.assert_close(load_file(merged), expected)
    save_file(adapter | {"lora_unet_in_0_to_q.dora_scale": torch.ones(8, 1)}, path)
    assert b"dora_scale" in weigh("convert", base, merged, "--force", "--lora", path, code=2).stderr


def test_a_merge_has_its_own_name_card_template_and_sampling(weigh, tmp_path):
    base, adapter, _ = case(tmp_path)
    (base / "README.md").write_text("---\nlicense: mit\nmodel_creator: Maker\n---\nIt scores 99.\n")
    (base / "generation_config.json").write_text('{"top_k": 7}')
    (adapter / "generation_config.json").write_text('{"temperature": 0.5}')
    (adapter / "chat_template.jinja").write_text("new")
    (tmp_path / "pirate").mkdir()
    adapter = shutil.move(adapter, tmp_path / "pirate/checkpoint-4")
    weigh("convert", base, base_gguf := tmp_path / "base.gguf")
    expected = {"name": "Base Pirate", "license": "mit", "base_model.0.name": "Base"}
    expected |= {"sampling.temp": 0.5, "sampling.top_k": None, "author": None}
    for source in base, base_gguf:
        weigh("convert", source, output := tmp_path / "out.gguf", "--lora", adapter, "--force")
        keys = {key: value for key, (_, value) in read_gguf(output)[0].items()}
        assert {key: keys.get(f"general.{key}") for key in expected} == expected
        assert keys["tokenizer.chat_template"] == "new" and str(tmp_path) not in str(keys)
    tiny_models.edit_json(adapter / "adapter_config.json", base_model_name_or_path="/scratch/run-7")
    done = weigh("convert", base, f"{tmp_path}/merged/", "--lora", adapter)
    assert b"merged 1 adapter" in done.stdout
    assert '"base_model": "base"' in (tmp_path / "merged/README.md").read_text()
    weigh("convert", tmp_path / "merged", in_steps := tmp_path / "steps.gguf")
    assert read_gguf(in_steps)[0]["general.name"][1] == "Base Pirate"
    card = (tmp_path / "merged/README.md").read_text()
    assert "mit" in card and "scores" not in card and "peft" not in card

    job = ["convert", adapter, tmp_path / "adapter.gguf", "--base", base]
    assert b"chat_template" in weigh(*job, code=2).stderr
    weigh(*job, "--allow-loss", "chat_template")


def test_values_are_read_with_the_adapter_of_their_folder(weigh, tmp_path):
    base, adapter, _ = case(tmp_path)
    name, expected = "model.layers.0.mlp.up_proj.weight", load(base)
    expected = peft.PeftModel.from_pretrained(expected, adapter).merge_and_unload().state_dict()
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    values = torch.frombuffer(
        bytearray(weigh("cat", base, name, "--as", "f32").stdout), dtype=torch.float32
    )
    torch.testing.assert_close(values, expected[name].flatten())
