"""What the rows of models with lists of layers share. It has none of its own."""

import json

import tiny_models as tiny
import torch

from catalog import noise

FULL, SLIDING = "full_attention", "sliding_attention"
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}


def published(drop=(), **settings):
    """A `prepare` that gives the config its publisher's settings."""
    return lambda folder: tiny.edit_json(folder / "config.json", drop, **settings)


def index_with_published_config(converter, **arguments):
    """The reference needs the settings that transformers renames when it loads a config."""
    converter.hparams = json.loads((converter.dir_model / "config.json").read_text())
    return super(type(converter), converter).index_tensors(**arguments)


def in_turn(*steps):
    def prepare(folder):
        for step in steps:
            step(folder)

    return prepare


def add_mtp(layer, prefix, matrix, norms, renames=()):
    """A `prepare` that adds an MTP layer: a copy of `layer` under `prefix`, and its own weights."""

    def change(weights):
        added = {}
        for name, weight in weights.items():
            if name.startswith(layer):
                name = name.replace(layer, prefix)
                for old, new in renames:
                    name = name.replace(old, new)
                added[name] = weight.clone()
        hidden = len(weights[f"{layer}post_attention_layernorm.weight"])
        shapes = {matrix: (hidden, 2 * hidden)} | dict.fromkeys(norms, (hidden,))
        for name, shape in shapes.items():
            added[f"{name}.weight"] = noise(name, shape).to(torch.bfloat16)
        return weights | added

    return lambda folder: tiny.edit_weights(folder, change)


def add_mtp_within(layer, prefix, final_norm, renames=()):
    """Likewise, where all its weights are under `prefix`."""
    norms = [prefix + name for name in ("enorm", "hnorm", final_norm)]
    return add_mtp(layer, prefix, f"{prefix}eh_proj", norms, renames)
