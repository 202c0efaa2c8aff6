"""A model of transformers or peft, converted from memory, and GGUFs loaded into one."""

import copy
import json
import random

import gguf_file
import numpy as np
import peft
import pytest
import tiny_models as tiny
import torch
import transformers

import weighbridge as wb
import weighbridge.numpy as wn
import weighbridge.torch as wt
from weighbridge._live import deferred

IDS = torch.arange(5, 17)[None]
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.write_tokenizer("llama-bpe", folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def new(family="llama", **settings):
    return tiny.new_model(family, **ONE_LAYER | settings).eval()


def lora(*modules, **settings):
    settings = {"r": 2, "lora_alpha": 3, "init_lora_weights": False} | settings
    return peft.LoraConfig(target_modules=list(modules), **settings)


def shaken(model):
    """Changes what training would."""
    with torch.no_grad():
        for parameter in (it for it in model.parameters() if it.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def adapted(config, family="llama", **settings):
    torch.manual_seed(0)
    return shaken(peft.get_peft_model(new(family, **settings), config))


def snapshot(model):
    tensors = {k: (v.data_ptr(), v.stride(), v._version) for k, v in model.state_dict().items()}
    configs = {name: it.to_dict() for name, it in getattr(model, "peft_config", {}).items()}
    return tensors, model.config.to_dict(), configs, str(model)


def assert_computes_the_same(model, tokenizer, tmp_path):
    before = snapshot(model)
    wb.convert(model, tmp_path / "m.gguf", tokenizer=tokenizer, dtype="f32", force=True)
    assert snapshot(model) == before
    state = wt.load_file(tmp_path / "m.gguf", names="hf")
    config = copy.deepcopy(model.config)
    config.tie_word_embeddings = False
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    plain.load_state_dict(state)
    with torch.no_grad():
        torch.testing.assert_close(plain(IDS).logits, model(IDS).logits, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_one_call_gives_the_quantized_gguf_of_the_saved_folders(tokenizer, tmp_path, has_adapter):
    model = new(tie_word_embeddings=True).to(torch.bfloat16)
    model.generation_config.update(do_sample=True, temperature=0.25)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<|mine|>"], special_tokens=True)
    tokenizer.chat_template = {"default": "{{ messages }}!", "tool_use": "{{ tools }}"}
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "saved")
    if has_adapter:
        model = shaken(peft.get_peft_model(model, lora("q_proj", "up_proj", use_rslora=True)))
        model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    adapters = [tmp_path / "adapter"] * has_adapter
    wb.convert(tmp_path / "saved", tmp_path / "saved.gguf", lora=adapters, quant="q4_0")
    wb.convert(model, tmp_path / "live.gguf", tokenizer=tokenizer, quant="q4_0")
    wt.save_model(model, tmp_path / "model.gguf", tokenizer=tokenizer, quant="q4_0")
    assert (tmp_path / "live.gguf").read_bytes() == (tmp_path / "model.gguf").read_bytes()
    (keys, tensors), expected = (gguf_file.read(tmp_path / f"{n}.gguf") for n in ("live", "saved"))
    assert tensors == expected[1] and "output.weight" not in tensors
    for key in keys.keys() | expected[0].keys():
        assert key.startswith("general.") or keys[key] == expected[0][key], key
    assert keys["general.sampling.temp"][1] == 0.25
    assert keys["tokenizer.chat_template"][1] == "{{ messages }}!"
    assert keys["tokenizer.chat_template.tool_use"][1] == "{{ tools }}"
    assert "<|mine|>" in keys["tokenizer.ggml.tokens"][1]


TIED = {"tie_word_embeddings": True}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
KINDS = {
    "dora": (lora("q_proj", use_dora=True), {}),
    "patterns": (lora("q_proj", "v_proj", rank_pattern={"v_proj": 4}, bias="all"), {}),
    "pissa": (lora("q_proj", init_lora_weights="pissa"), {}),
    "tied embedding": (lora("embed_tokens"), TIED),
    "tied head": (lora("lm_head"), TIED),
    "tie kept": (lora("embed_tokens", ensure_weight_tying=True), TIED),
    "copy of the head": (lora("q_proj", modules_to_save=["lm_head", "norm"]), TIED),
    "copy of the embedding": (lora("q_proj", modules_to_save=["embed_tokens"]), TIED),
    "tokens": (lora("q_proj", trainable_token_indices=[5, 9]), TIED),
    "experts": (lora("q_proj", target_parameters=STACKS), {"family": "mixtral"}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_adapters_act_as_in_the_forward_pass(tokenizer, tmp_path, kind):
    config, settings = KINDS[kind]
    model = adapted(copy.deepcopy(config), **settings)
    assert_computes_the_same(model, tokenizer, tmp_path)
    with model.disable_adapter():
        assert_computes_the_same(model, tokenizer, tmp_path)
    model.merge_adapter()
    assert_computes_the_same(model, tokenizer, tmp_path)


def test_several_adapters_and_changed_scales(tokenizer, tmp_path):
    model = adapted(lora("q_proj", "k_proj"))
    model.add_adapter("second", lora("q_proj", "down_proj", r=3))
    model.add_adapter("idle", lora("v_proj", modules_to_save=["lm_head"]))
    model.base_model.set_adapter(["default", "second"])
    model.get_base_model().model.layers[0].self_attn.q_proj.set_scale("second", 0.25)
    assert_computes_the_same(model.eval(), tokenizer, tmp_path)
    model.base_model.merge_adapter(["default"])
    assert_computes_the_same(model, tokenizer, tmp_path)


def test_wrappers_and_transformers_own_adapters(tokenizer, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = new()
    model.add_adapter(lora("q_proj"))
    assert_computes_the_same(model.eval(), tokenizer, tmp_path)
    layers = model.model.layers
    layers[0].mlp = torch.compile(layers[0].mlp, backend="eager")
    layers[0] = checkpoint_wrapper(layers[0])
    wrapped = torch.nn.DataParallel(torch.compile(model, backend="eager"))
    wb.convert(wrapped, tmp_path / "wrapped.gguf", tokenizer=tokenizer, dtype="f32")
    assert not wb.diff(tmp_path / "m.gguf", tmp_path / "wrapped.gguf")


def test_strided_and_offloaded_tensors(tokenizer, tmp_path):
    model = new("mixtral")
    model.save_pretrained(tmp_path / "saved")
    wb.convert(model, tmp_path / "plain.gguf", tokenizer=tokenizer)
    for parameter in (it for it in model.parameters() if it.ndim > 1):
        parameter.data = parameter.data.mT.contiguous().mT
    places = {"model.layers": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    offloaded = type(model).from_pretrained(
        tmp_path / "saved", device_map=places, offload_folder=tmp_path / "offload"
    )
    assert offloaded.model.layers[0].mlp.experts.down_proj.is_meta
    for source in model, offloaded:
        wb.convert(source, tmp_path / "m.gguf", tokenizer=tokenizer, force=True)
        assert wb.id(tmp_path / "m.gguf") == wb.id(tmp_path / "plain.gguf")


def test_experts_are_not_copied():
    model = new("mixtral")
    state = model.state_dict()
    stacks = {it.untyped_storage().data_ptr() for it in model.parameters()}
    with deferred.Deferral():
        state = transformers.core_model_loading.revert_weight_conversion(model, state)
    assert any(".experts.1." in name for name in state)
    assert {it.untyped_storage().data_ptr() for it in state.values()} == stacks


def test_deferred_operations_give_torchs_values(monkeypatch):
    monkeypatch.setattr(deferred, "_BLOCK_BYTES", 24)
    chance = random.Random(0)
    steps = [
        lambda it: it.transpose(0, -1).contiguous(),
        lambda it: it.chunk(2, -1)[-1].clone(),
        lambda it: torch.cat([it, it + 1], -1),
        lambda it: it.contiguous().view(-1, it.shape[0]),
        lambda it: it[::2],
    ]
    for _ in range(40):
        shape = [chance.randint(1, 7) for _ in range(chance.randint(1, 4))]
        expected = lazy = torch.arange(np.prod(shape), dtype=torch.float32).reshape(shape)
        deferral = deferred.Deferral()
        for step in chance.choices(steps, k=3):
            expected = step(expected)
            with deferral:
                lazy = step(lazy)
        assert torch.equal(deferral.lend("w", lazy).torch(), expected)
    with pytest.raises(wb.Error, match="in place"), deferred.Deferral():
        expected.add_(1)


def test_what_cannot_be_right_is_refused(tokenizer, tmp_path):
    ia3 = adapted(peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]))
    prompted = adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    adapted(lora("q_proj")).save_pretrained(tmp_path / "expert", save_embedding_layers=False)
    experts = {"0": str(tmp_path / "expert")}
    mixture = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=64, adapters=experts)
    undecided = adapted(lora("q_proj"))
    undecided.merge_adapter()
    undecided.base_model.disable_adapter_layers()
    for model, given, words in [
        (new(), None, "needs the tokenizer"),
        (new(), 3, "not int"),
        (new().to("meta"), tokenizer, "meta tensor"),
        (torch.nn.Linear(2, 2), tokenizer, "no model of transformers"),
        (ia3, tokenizer, "merge_adapter"),
        (prompted, tokenizer, "PROMPT_TUNING"),
        (adapted(mixture, use_cache=False), tokenizer, "X-LoRA"),
        (undecided, tokenizer, "merged and disabled"),
        (
            adapted(lora("q_proj", alora_invocation_tokens=[5], task_type="CAUSAL_LM")),
            tokenizer,
            "certain tokens",
        ),
    ]:
        with pytest.raises(wb.Error, match=words):
            wb.convert(model, tmp_path / "m.gguf", tokenizer=given)
        assert not (tmp_path / "m.gguf").exists()
    ia3.merge_adapter()
    assert_computes_the_same(ia3, tokenizer, tmp_path)


def test_a_live_model_becomes_a_folder_too(tokenizer, tmp_path):
    model = adapted(lora("q_proj", modules_to_save=["lm_head"]), **TIED)
    wb.convert(model, f"{tmp_path}/out/", tokenizer=tokenizer)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, atol=2e-4, rtol=2e-4)


def test_hf_names_of_a_quantized_gguf(tokenizer, tmp_path):
    model, path = new("mixtral", **TIED), tmp_path / "m.gguf"
    wb.convert(model, path, tokenizer=tokenizer, quant="q8_0")
    with pytest.raises(wb.Error, match="dtype="):
        wt.load_file(path, names="hf")
    with pytest.raises(wb.Error, match="names takes"):
        wt.load_file(path, names="gguf")
    state, arrays = (it.load_file(path, names="hf", dtype="bf16") for it in (wt, wn))
    assert list(state) == list(arrays) == list(model.state_dict())
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    for name, expected in model.state_dict().items():
        assert state[name].dtype == torch.bfloat16
        assert tiny.relative_error(state[name].float(), expected) < 0.01
        assert np.array_equal(arrays[name].astype(np.float32), state[name].float().numpy())
    other = new("mixtral", seed=1, **TIED)
    assert wt.load_model(other, path, names="hf", dtype="bf16") == ([], [])
    assert all(torch.equal(it, state[name].float()) for name, it in other.state_dict().items())

    wn.save_file({"w": np.ones(2)}, tmp_path / "bare.gguf")
    with pytest.raises(wb.Error, match="config.json"):
        wt.load_file(tmp_path / "bare.gguf", names="hf")
