"""Qwen3.8-Flash-Next's n-gram table, in the forms that its row in the catalog lacks."""

import catalog
import gguf_file
import numpy as np
import pytest
import torch
from catalog.qwen4_exp import NGRAMS, ROWS, TEXT
from catalog.qwen_retrieval import change_config, change_weights

TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding"


@pytest.fixture
def folder(tmp_path):
    return catalog.build(ROWS["qwen4_exp"], tmp_path / "model")


def convert(weigh, folder):
    weigh("convert", folder, folder.parent / "model.gguf", "--dtype", "f32", "--no-mmproj")
    return gguf_file.read(folder.parent / "model.gguf")


def test_fp8_shards_share_one_scale(weigh, folder):
    names = [f"{TABLE}.shard_{index}.weight" for index in range(NGRAMS["split_ngram_parts"])]
    codes = {}

    def narrow(weights):
        codes.update({name: (weights[name] * 64).to(torch.float8_e4m3fn) for name in names})
        return weights | codes | {f"{TABLE}.weight_scale": torch.tensor([1 / 64])}

    change_weights(folder, narrow)
    change_config(folder, lambda config: config | {"quantization_config": {"quant_method": "fp8"}})
    _, tensors = convert(weigh, folder)
    expected = torch.cat([codes[name].float() / 64 for name in names]).numpy().ravel()
    found = np.frombuffer(tensors["per_layer_token_embd.weight"][2], np.float32)
    np.testing.assert_array_equal(found, expected)


def test_ngrams_end_at_the_text_models_first_end_token(weigh, folder):
    def with_other_ends(config):
        config["text_config"]["eos_token_id"] = [TEXT["eos_token_id"], 4]
        return config | {"eos_token_id": 3}

    change_config(folder, with_other_ends)
    keys, _ = convert(weigh, folder)
    assert keys["qwen4exp.ple.eos_token_id"][1] == TEXT["eos_token_id"]
