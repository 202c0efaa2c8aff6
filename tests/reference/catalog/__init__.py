"""A small seeded model of each architecture and projector, and how to judge its conversion.

Each module here has the `ROWS` of one file in `families`. `digests/MODULE.json` has what the
reference programs made of them, and `rerun_references.py` writes it.
"""

import copy
import importlib
import json
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tiny_models as tiny
import torch
import transformers

DIGESTS = Path(__file__).with_name("digests")
PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]}
# Ordinary tokens, more than any row's window or original context.
IDS = [5 + 37 * position % 500 for position in range(24)]


@dataclass(frozen=True)
class Row:
    model_class: str
    # The arguments of its config class. `text` adds the usual sizes.
    settings: dict
    # A style of `tiny_models.write_tokenizer`.
    tokenizer: str = "gpt-2"
    # Changes the saved folder into what its publisher ships.
    prepare: Callable[[Path], None] | None = None
    # Further side files, as JSON by name.
    files: dict = field(default_factory=dict)
    # Changes the seeded model before it is saved, where noise will not do.
    adjust: Callable | None = None
    # The keys and tensors, by pattern, that differ from the reference's on purpose, and why.
    differs: dict[str, str] = field(default_factory=dict)
    # Why the reference converter cannot judge it. transformers then does alone.
    no_reference: str | None = None
    # Attributes of the reference's class, as its flags would set them.
    reference_flags: dict = field(default_factory=dict)
    # What llama.cpp is asked for: "logits", "embeddings" or "pooled".
    output: str = "logits"
    # Gives that in transformers, from the model and a batch of ids, if its first output does not.
    expected: Callable | None = None
    # Why llama.cpp is more than 0.1% from transformers, on the reference's file too.
    inexact: str | None = None
    # The inputs of its projector: "image", "audio" or both, or "stream" for live audio.
    senses: tuple[str, ...] = ()
    # Whether the GGUF converts back.
    back: bool = True
    # Arguments for `weigh convert`.
    flags: tuple[str, ...] = ()


def text(**settings):
    """The settings of a small text model. A value of `...` removes a usual one."""
    whole = tiny.SIZES | {"num_key_value_heads": 2} | settings
    return {name: value for name, value in whole.items() if value is not ...}


def modules():
    return [module.name for module in pkgutil.iter_modules(__path__)]


def rows_of(module):
    return getattr(importlib.import_module(f"{__name__}.{module}"), "ROWS", {})


def digests_of(module):
    path = DIGESTS / f"{module}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def noise(name, shape):
    """Uniform, with a variance of one. Whole numbers make it the same on every processor."""
    steps = np.random.RandomState(zlib.crc32(name.encode())).randint(-1024, 1025, tuple(shape))
    return torch.from_numpy(np.asarray(steps / 591, np.float32))


def seed(model):
    """Gives every saved float a value that matters: no zero biases, no norms of exactly one."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            # A scale starts at one, unless the model adds that itself.
            is_scale = tensor.ndim <= 1 and bool((tensor == 1).all())
            spread = 0.2 if tensor.ndim <= 1 else tensor.shape[1:].numel() ** -0.5
            spread = tensor.shape[-1] ** -0.5 if "expert" in name and tensor.ndim == 3 else spread
            tensor.copy_(noise(name, tensor.shape) * spread + is_scale)
    return model.eval()


def build(row, folder):
    model_class = getattr(transformers, row.model_class)
    model = seed(model_class(model_class.config_class(**copy.deepcopy(row.settings))))
    if row.adjust:
        with torch.no_grad():
            row.adjust(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    tiny.write_tokenizer(row.tokenizer, folder)
    files = {"preprocessor_config.json": PIXELS} if "image" in row.senses else {}
    for name, content in (files | row.files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    if row.prepare:
        row.prepare(folder)
    return folder


def add_tokens(*tokens):
    """A `prepare` that gives the tokenizer these special tokens, as a projector may need."""

    def prepare(folder):
        tokenizer = tiny.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(tokens))
        tokenizer.save(str(folder / "tokenizer.json"))

    return prepare


def load(row, folder, model_class=None):
    """The model in f32, and the names of the weights that the folder lacks."""
    model, loading = getattr(transformers, model_class or row.model_class).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    return model, [name for name in loading["missing_keys"] if "pooler." not in name]


def compute(row, model):
    """What transformers gives for `IDS`, as llama.cpp's probe lays it out."""
    ids = torch.tensor([IDS])
    with torch.inference_mode():
        values = row.expected(model, ids) if row.expected else model(input_ids=ids)[0]
    return values.numpy().ravel()
