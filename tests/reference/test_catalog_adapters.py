"""An adapter on every module of each model of the catalog: merged, and as a GGUF adapter.

Only a seeded sample of the rows runs, unless `ADAPTER_ROWS=1000` is set.
"""

import json
import os
import random
import re
import shutil
import subprocess

import catalog
import conversions
import gguf_file
import loading_steps
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import relative_error
from transformers.pytorch_utils import Conv1D

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ROWS = {
    f"{module}:{name}": row
    for module in catalog.modules()
    for name, row in catalog.rows_of(module).items()
}
# Modules that transformers splits, renames and reorders, and some that llama.cpp does not adapt.
CLASSES = ["NomicBertModel", "DeepseekV4ForCausalLM", "Step3p7ForConditionalGeneration"]
CLASSES += ["FalconH1ForCausalLM", "MiniCPM3ForCausalLM"]
ALWAYS = {next(name for name in ROWS if ROWS[name].model_class == it) for it in CLASSES}
ALWAYS |= {"gemma4_projector:vision", "qwen_retrieval:reranker"}
COUNT = min(len(ROWS), int(os.environ.get("ADAPTER_ROWS", "20")))
SAMPLE = sorted(ALWAYS.union(random.Random(0).sample(sorted(ROWS), COUNT)))
WEIGHTS = "adapter_model.safetensors"


def adapt(model):
    """Every linear module and stack of experts, and the embeddings of a model with a head."""
    head = model.get_output_embeddings()
    # A checkpoint that is saved as a bare body has no head to merge into.
    is_causal = head is not None and model.config.architectures == [type(model).__name__]
    is_causal &= model.can_generate() and not model.config.is_encoder_decoder
    embeddings = model.get_input_embeddings() if is_causal else None
    tied = []
    if is_causal and head.weight is embeddings.weight:
        # In training, a pair on one of the two does not change the other.
        head.weight, tied = torch.nn.Parameter(head.weight.clone()), [head, embeddings]
    modules = {
        name: module
        for name, module in model.named_modules()
        if module is embeddings
        or (isinstance(module, torch.nn.Linear | Conv1D) and (is_causal or module is not head))
    }
    is_stack = re.compile(r"\.experts\.(gate_up|up|down)_proj$").search
    stacks = [name for name, it in model.named_parameters() if is_stack(name) and it.ndim == 3]
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=list(modules), target_parameters=stacks or None
    )
    with pytest.MonkeyPatch.context() as patch:
        # peft refuses the modules of Mamba that its fused kernels would bypass.
        patch.setattr(peft.tuners.tuners_utils, "_check_lora_target_modules_mamba", lambda *_: None)
        adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if ".lora_" in name:
            parameter.data.copy_(catalog.noise(name, parameter.shape) / 10)
    return adapted, [name for name, module in modules.items() if module in tied]


@pytest.fixture(scope="module", params=SAMPLE)
def case(request, weigh, tmp_path_factory):
    """The row, a folder with its base and adapter, peft's merge, and the tied modules."""
    row, out = ROWS[request.param], tmp_path_factory.mktemp("row")
    adapted, tied = adapt(catalog.load(row, catalog.build(row, out / "base"))[0])
    adapted.save_pretrained(out / "adapter", save_embedding_layers=False)
    weigh("convert", out / "base", out / "base.gguf", *options(row))
    yield row, out, adapted.merge_and_unload().state_dict(), tied
    shutil.rmtree(out)


def options(row):
    return ["--dtype", "f32", "--no-mmproj", *row.flags]


def drop(adapter, modules):
    """Removes the pairs of these modules in every layer, and says whether any pair is left."""
    kinds = {re.sub(r"\d+|\.base_layer", "", module) for module in modules}
    tensors = load_file(adapter / WEIGHTS)
    kind_of = re.compile(r"^base_model\.model\.|\d+|\.base_layer|\.lora_.*")
    kept = {name: it.clone() for name, it in tensors.items() if kind_of.sub("", name) not in kinds}
    save_file(kept, adapter / WEIGHTS)
    return bool(kept)


def accepted_part(weigh, case, name, arguments):
    """Drops the pairs that `weigh` refuses by name, until it takes the adapter that is left."""
    _, out, _, tied = case
    adapter = shutil.copytree(out / "adapter", out / name)
    drop(adapter, tied)
    for _ in range(40):
        command = [weigh.path, "convert", *arguments(adapter)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return adapter
        assert done.returncode == 2, done.stderr
        if "arch.inverse" in done.stderr:
            return None
        refused = re.findall(r"'base_model\.model\.(\S+?)\.lora_", done.stderr)
        assert refused, done.stderr
        print(done.stderr)
        if not drop(adapter, refused):
            return None
    raise AssertionError(done.stderr)


def test_the_table_of_loading_steps_is_current():
    assert json.loads(loading_steps.TABLE.read_text()) == json.loads(loading_steps.table())


def test_a_merge_is_pefts(weigh, case):
    row, out, expected, _ = case
    weigh("convert", out / "base", f"{out}/merged/", "--lora", out / "adapter", "--dtype", "f32")
    merged, missing = catalog.load(row, out / "merged")
    ours = {name: it for name, it in merged.state_dict().items() if "pooler." not in name}
    assert not [name for name in ours if not torch.allclose(ours[name], expected[name], atol=1e-5)]
    assert not missing


def test_llama_cpp_applies_every_pair_that_is_not_refused(weigh, case):
    row, out, _, _ = case
    exported, merged = out / "adapter.gguf", out / "merged.gguf"
    rest = [exported, "--base", out / "base", "--dtype", "f32"]
    adapter = accepted_part(weigh, case, "exportable", lambda adapter: [adapter, *rest])
    if adapter is None:
        assert not exported.exists()
        return
    weigh("convert", out / "base", merged, "--lora", adapter, *options(row))
    applied = conversions.run_text(row, out / "base.gguf", LORA=exported)
    assert relative_error(applied, conversions.run_text(row, merged)) < 2e-3


def test_a_merge_into_the_gguf_is_that_into_the_checkpoint(weigh, case):
    row, out, _, _ = case
    late, early = out / "late.gguf", out / "early.gguf"
    first = [out / "base.gguf", late, "--lora"]
    adapter = accepted_part(weigh, case, "mergeable", lambda adapter: [*first, adapter])
    if adapter is None:
        assert not late.exists()
        return
    weigh("convert", out / "base", early, "--lora", adapter, *options(row))
    ours, expected = gguf_file.read(late)[1], gguf_file.read(early)[1]
    assert ours.keys() == expected.keys()
    for name in (name for name in expected if ours[name] != expected[name]):
        values = [np.frombuffer(tensors[name][2], np.float32) for tensors in (ours, expected)]
        np.testing.assert_allclose(*values, atol=1e-4, rtol=1e-4, err_msg=name)
