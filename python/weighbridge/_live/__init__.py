"""A model of transformers or peft, in memory, as the checkpoint that `save_pretrained` would write.

The model is only read, and its tensors are copied piece by piece, if at all. Importing this imports
torch.
"""

import functools
import importlib
import importlib.util
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .._errors import fault, refused, unsupported
from .._model import Model, for_one_call
from .deferred import Deferral
from .wrappers import Unwrapped

_State = dict[str, torch.Tensor]


def as_keywords(
    module: torch.nn.Module,
    keywords: Mapping[str, Any],
    format: str,
    metadata: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The `source`, `lora` and `tokenizer` with which `convert` takes `module`."""
    unwrapped, deferral = Unwrapped(module), Deferral()
    model, tokenizer = unwrapped.model, keywords.get("tokenizer")
    is_for_llama_cpp = format == "gguf" and not (keywords.get("raw") or keywords.get("wrap"))
    if is_for_llama_cpp and tokenizer is None:
        raise refused(
            "python.unmapped",
            "a GGUF for llama.cpp needs the tokenizer: pass it, or its folder, as tokenizer=. "
            "To store the tensors under their own names for another reader, pass raw=True",
        )
    state, is_untied = _state(unwrapped, deferral)
    with deferral:
        state = _in_saved_layout(model, state)
    checkpoint = _lent(state, deferral, metadata)
    files = checkpoint.side_files
    files["config.json"] = _config_file(model, is_untied, is_for_llama_cpp)
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        files["generation_config.json"] = _generation_file(model.generation_config)
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        files |= _files_of(tokenizer)
        tokenizer = None
    adapters: list[Any] = []
    for name, adapter in unwrapped.adapters.items():
        adapters.append(_lent(adapter.tensors, deferral))
        adapters[-1].side_files["adapter_config.json"] = unwrapped.config_file(name)
    named = keywords.get("lora") or []
    adapters += named if isinstance(named, list | tuple) else [named]
    return {"source": checkpoint, "lora": adapters, "tokenizer": tokenizer}


def _state(unwrapped: Unwrapped, deferral: Deferral) -> tuple[_State, bool]:
    """The base's tensors, tied ones once, and whether a tie that the config states is broken."""
    model, entries = unwrapped.model, None
    if quantizer := getattr(model, "hf_quantizer", None):
        if not quantizer.is_serializable():
            raise unsupported("python.live", "transformers cannot save this model's quantization")
        entries = quantizer.get_state_dict_and_metadata(model)[0]
    state, identities = {}, {}
    for name, entry in (entries or model.state_dict(keep_vars=True)).items():
        plain = unwrapped.plain_name(name)
        if plain is None or plain in (model._keys_to_ignore_on_save or ()):
            continue
        tensor = state[plain] = _plain(name, entry)
        is_absent = tensor.is_meta or tensor.layout != torch.strided or not tensor.numel()
        place = id(entry) if is_absent else (tensor.device, tensor.data_ptr(), tensor.stride())
        identities[plain] = place, tensor.shape, tensor.dtype
        if tensor.is_meta and hasattr(model, "hf_device_map"):
            deferral.defer(tensor, functools.partial(_offloaded, model, name))
    is_untied = False
    for follower, leader in getattr(model, "all_tied_weights_keys", {}).items():
        if follower in state and leader in identities:
            if identities[follower] == identities[leader]:
                del state[follower]
            else:
                is_untied = True
    return state, is_untied


def _plain(name: str, entry: Any) -> torch.Tensor:
    if not isinstance(entry, torch.Tensor):
        raise fault("python.type", f"expected a tensor, not {type(entry).__name__}", name)
    if type(entry).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        message = f"a {type(entry).__name__} does not hold its own values; convert the saved folder"
        raise unsupported("python.live", message, name)
    return entry.detach().as_subclass(torch.Tensor)


def _offloaded(model: Any, name: str) -> torch.Tensor:
    accelerate = importlib.import_module("transformers.integrations.accelerate")
    return accelerate.load_offloaded_parameter(model, name).detach()


def _in_saved_layout(model: Any, state: _State) -> _State:
    # Before version 5, transformers saved the tensors as it held them.
    if importlib.util.find_spec("transformers.core_model_loading") is None:
        return state
    loading = importlib.import_module("transformers.core_model_loading")
    return dict(loading.revert_weight_conversion(_WithoutWrappers(model), state))


class _WithoutWrappers:
    """The model as transformers' conversions ask about it: by the plain names of its parameters."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def get_parameter(self, name: str) -> Any:
        owner, _, own = name.rpartition(".")
        module = self._model
        for step in filter(None, owner.split(".")):
            module = getattr(module, step)
            module = module.get_base_layer() if hasattr(module, "get_base_layer") else module
        return getattr(module, own)


def _lent(state: _State, deferral: Deferral, metadata: Mapping[str, Any] | None = None) -> Model:
    # Other threads will read, and they do not wait for this one's stream.
    for device in {tensor.device for tensor in state.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    return for_one_call(
        {name: deferral.lend(name, state[name]) for name in sorted(state)}, metadata
    )


def _config_file(model: Any, is_untied: bool, is_for_llama_cpp: bool) -> bytes:
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    if is_untied:
        for settings in config, config.get("text_config") or {}:
            settings["tie_word_embeddings"] = False
    # A GGUF is otherwise named after its folder. The rest of a path is the user's own business.
    if is_for_llama_cpp and (name := Path(model.name_or_path or "").name):
        config["_name_or_path"] = name
    return json.dumps(config, indent=2).encode()


def _generation_file(generation: Any) -> bytes:
    settings = json.loads(generation.to_json_string())
    settings.pop("compile_config", None)
    return json.dumps(settings, indent=2).encode()


def _files_of(tokenizer: Any) -> dict[str, bytes]:
    """Those of a tokenizer or a processor, which can only be had by saving them."""
    if not hasattr(tokenizer, "save_pretrained"):
        kind = type(tokenizer).__name__
        raise fault("python.option", f"tokenizer takes one of transformers or a folder, not {kind}")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
