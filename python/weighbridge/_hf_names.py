"""A file's tensors as a model of transformers holds them. Importing this imports transformers.

The library gives a checkpoint's names. transformers renames and fuses some of those as it loads,
such as the experts of a layer, and its own rules for that are applied here.
"""

import copy
import json
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ._errors import unsupported, warn
from ._model import Model

_State = dict[str, torch.Tensor]


def class_of(config: dict[str, Any], rule: str) -> Any:
    named = str((config.get("architectures") or [None])[0])
    found = getattr(transformers, named, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise unsupported(rule, f"transformers {transformers.__version__} has no class {named!r}")
    return found


def without_weights(model_class: Any, config: Any, **options: Any) -> Any:
    # Other implementations of experts do not multiply by one matrix at a time.
    config._experts_implementation = "eager"
    with torch.device("meta"):
        model = model_class._from_config(config, dtype=torch.float32, **options)
    return model.eval().requires_grad_(False)


def state_dict(source: Model, load: Callable[[Model], _State]) -> _State:
    """The tensors of `source`, for the class that its config names."""
    checkpoint = Model._of(source._edited().to_checkpoint(), is_decoded=True)
    module = _module_of(checkpoint)
    state, wanted = _converted(load(checkpoint), module), module.state_dict()
    for follower, leader in module.all_tied_weights_keys.items():
        if follower not in state and leader in state:
            state[follower] = state[leader]
    named = type(module).__name__
    for words, names in [
        (f"the file lacks these tensors of {named}", [it for it in wanted if it not in state]),
        (
            f"left out, since {named} has no place for them",
            [it for it in state if it not in wanted],
        ),
    ]:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warn([f"{words}: {', '.join(names[:3])}{more}"] if names else [])
    return {name: state[name] for name in wanted if name in state}


def _module_of(checkpoint: Model) -> Any:
    if "config.json" not in checkpoint.side_files:
        message = 'names="hf" needs a GGUF for llama.cpp, or a folder with its config.json'
        raise unsupported("python.names", message)
    settings = json.loads(checkpoint.side_files["config.json"])
    model_class = class_of(settings, "python.names")
    config = model_class.config_class.from_dict(settings)
    # A config may name attention code to download.
    return without_weights(model_class, config, attn_implementation="eager")


def _converted(stored: _State, module: Any) -> _State:
    """Empties `stored`, so that the pieces of a fused tensor are freed as soon as it is made."""
    transforms = get_model_conversion_mapping(module)
    renamings = [it for it in transforms if isinstance(it, WeightRenaming)]
    converters = [it for it in transforms if isinstance(it, WeightConverter)]
    by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
    wanted, prefix = module.state_dict(), module.base_model_prefix
    state: _State = {}
    groups: dict[str, Any] = {}
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, wanted)
        if target not in wanted:
            target, pattern = rename_source_key(name, [], [], prefix, wanted)
        if pattern is None:
            state[target] = stored.pop(name)
            continue
        if target not in groups:
            groups[target] = copy.deepcopy(by_pattern[pattern])
        groups[target].add_tensor(target, name, pattern, stored.pop(name))
    for target, group in groups.items():
        for name, made in group.convert(target, model=module, config=module.config).items():
            state[name] = (made[0] if isinstance(made, list) else made).contiguous()
    return state
