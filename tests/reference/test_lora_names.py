"""PEFT's features on models whose loaded modules are not those of their checkpoints."""

import catalog
import conversions
import peft
import pytest
import torch
from test_catalog_adapters import ROWS
from tiny_models import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def trained(model_class, out, **settings):
    """The first row of a class, and its model with a seeded adapter, both saved in `out`."""
    row = next(row for row in ROWS.values() if row.model_class == model_class)
    model = catalog.load(row, catalog.build(row, out / "base"))[0]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **settings))
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad:
            parameter.data += catalog.noise(name, parameter.shape) / 10
    adapted.save_pretrained(out / "adapter")
    return row, adapted.eval()


@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        ("Qwen2VLForConditionalGeneration", {"target_modules": ["patch_embed.proj", "q_proj"]}),
        ("MiniMaxM3SparseForConditionalGeneration", {"target_modules": "all-linear"}),
        ("Lfm3ForCausalLM", {"target_modules": ["g_proj"], "use_dora": True}),
        ("GPTNeoXForCausalLM", {"target_modules": ["dense"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_a_merge_is_pefts(weigh, tmp_path, model_class, settings):
    row, adapted = trained(model_class, tmp_path, **settings)
    merged = tmp_path / "merged"
    weigh("convert", tmp_path / "base", f"{merged}/", "--lora", tmp_path / "adapter", "--dtype=f32")
    ours, expected = catalog.load(row, merged)[0], adapted.merge_and_unload()
    torch.testing.assert_close(ours.state_dict(), expected.state_dict())


def test_the_tied_head_of_an_encoder_decoder_is_refused(weigh, tmp_path):
    """Untied, it would lose the scale of the decoder's output."""
    trained("T5ForConditionalGeneration", tmp_path, target_modules=["lm_head"])
    arguments = [tmp_path / "base", f"{tmp_path}/merged/", "--lora", tmp_path / "adapter"]
    assert b"lora.target" in weigh("convert", *arguments, code=2).stderr


@pytest.mark.parametrize("name", ["Bert", "XLMRoberta", "DistilBert", "ModernBert"])
def test_a_trained_classifier_is_merged_and_is_no_gguf_adapter(weigh, tmp_path, name):
    settings = {"task_type": "SEQ_CLS", "target_modules": r".*\.(query|q_lin|Wqkv)"}
    row, adapted = trained(f"{name}ForSequenceClassification", tmp_path, **settings)
    base, adapter, merged = tmp_path / "base", tmp_path / "adapter", tmp_path / "merged.gguf"
    weigh("convert", base, merged, "--lora", adapter, "--dtype", "f32", *row.flags)
    expected = catalog.compute(row, adapted.merge_and_unload())
    assert relative_error(conversions.run_text(row, merged), expected) < 2e-3
    refusal = weigh("convert", adapter, tmp_path / "adapter.gguf", "--base", base, code=2)
    assert b"lora.saved" in refusal.stderr


@pytest.mark.parametrize(
    "model_class",
    [
        "Lfm3ForCausalLM",
        "NemotronHForCausalLM",
        "GPTNeoXForCausalLM",
        "T5ForConditionalGeneration",
        "Qwen2VLForConditionalGeneration",
    ],
)
def test_peft_finds_every_pair_of_a_gguf_adapter(weigh, tmp_path, model_class):
    targets = r"(?!.*visual).*\.(g_proj|q_proj|dense|q)"
    row, adapted = trained(model_class, tmp_path, target_modules=targets)
    base, middle, back = tmp_path / "base", tmp_path / "adapter.gguf", tmp_path / "back"
    weigh("convert", tmp_path / "adapter", middle, "--base", base, "--dtype", "f32")
    weigh("convert", middle, f"{back}/", "--base", base)
    returned = peft.PeftModel.from_pretrained(catalog.load(row, base)[0], back)
    torch.testing.assert_close(returned.state_dict(), adapted.state_dict())
