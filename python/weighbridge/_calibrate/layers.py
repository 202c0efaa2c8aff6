"""A transformers model whose layers have their weights only while they run."""

import ctypes
import os
import platform
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig

from .._errors import fault
from .._hf_names import without_weights
from .._model import Model
from .._tensor import Tensor
from .watch import Watcher

#: That of `llama-imatrix`.
_CONTEXT = 512
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


class _Lazy:
    """What transformers' loader takes for a tensor in a file."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getitem__(self, _: object) -> torch.Tensor:
        return self.tensor.torch(None if self.tensor.dtype in ("i32", "i64") else "f32")


class LayeredModel:
    def __init__(self, weights: Model, model_class: Any, config: Any, device: torch.device) -> None:
        self.weights, self.device = weights, device
        self.module = without_weights(model_class, config)
        text = config.get_text_config()
        self.hidden_size: int = text.hidden_size
        self.vocabulary: int = text.vocab_size
        self.context: int = min(
            _CONTEXT, getattr(text, "max_position_embeddings", None) or _CONTEXT
        )
        self.has_logits: bool = self.module.can_generate()
        self.has_experts = any("expert" in name for name in weights)
        #: Layers stay loaded while they fit in this many bytes.
        self.room = 0
        self._mapping = get_model_conversion_mapping(self.module)
        self._empty = self.module.state_dict(keep_vars=True)
        self._watcher: Watcher | None = None
        self._after_layer: Callable[[], None] = lambda: None
        self._kept: set[str] = set()

        layers = dict(_layers(self.module, ""))
        self.depth = text.num_hidden_layers
        self._stored: dict[str, list[str]] = defaultdict(list)
        for name in weights:
            self._stored[_within(self.parameter_of(name), layers)].append(name)
        self._names = {
            path: [*layer.state_dict(prefix=f"{path}.")] for path, layer in layers.items()
        }
        self._load("")
        self.module.tie_weights()
        _make_buffers(self.module, device)
        for path, layer in layers.items():
            layer.forward = self._loading(path, layer.forward)

    def parameter_of(self, stored: str) -> str:
        """The name in memory of the weight that a checkpoint's tensor is, or is a piece of."""
        renamings = [it for it in self._mapping if isinstance(it, WeightRenaming)]
        converters = [it for it in self._mapping if isinstance(it, WeightConverter)]
        prefix = self.module.base_model_prefix
        name: str = rename_source_key(stored, renamings, converters, prefix, self._empty)[0]
        return stored if name not in self._empty and stored in self._empty else name

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            return int(torch.cuda.mem_get_info(self.device)[0])
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def keeps_every_layer(self) -> bool:
        return sum(4 * tensor.numel() for tensor in self._empty.values()) <= self.room

    def unload(self) -> None:
        """Gives up the layers that `room` has let stay."""
        self.room = 0
        while self._kept:
            self._unload(self._kept.pop())

    def run(self, ids: torch.Tensor, watcher: Watcher, after_layer: Callable[[], None]) -> Any:
        """Logits, or an encoder's embeddings."""
        self._watcher, self._after_layer = watcher, after_layer
        inputs: dict[str, Any] = {"input_ids": ids.to(self.device), "use_cache": False}
        if self.has_logits and self.module.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"]
        body = self.module if self.has_logits else self.module.base_model
        # Qwen3-Omni's text model is one of several.
        body = getattr(body, "thinker", body)
        with watcher.watching(dict(self.module.named_parameters())):
            return body(**inputs)[0]

    def _loading(self, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def loaded(*arguments: Any, **keywords: Any) -> Any:
            is_repeat = False

            def once(*arguments: Any, **keywords: Any) -> Any:
                nonlocal is_repeat
                if path not in self._kept:
                    self._load(path)
                try:
                    if self._watcher is None:
                        return forward(*arguments, **keywords)
                    own = {name: self._get(name) for name in self._names[path]}
                    with self._watcher.watching(own, is_repeat):
                        return forward(*arguments, **keywords)
                finally:
                    is_repeat = True
                    self._release(path)
                    self._after_layer()

            # The backward pass loads the layer again, instead of holding on to its weights.
            if torch.is_grad_enabled():
                return checkpoint(once, *arguments, use_reentrant=False, **keywords)
            return once(*arguments, **keywords)

        return loaded

    def _get(self, name: str) -> Any:
        owner, _, own = name.rpartition(".")
        return getattr(self.module.get_submodule(owner), own)

    def _load(self, path: str) -> None:
        settings = LoadStateDictConfig(
            device_map={"": self.device}, dtype=torch.float32, weight_mapping=self._mapping
        )
        stored = {name: _Lazy(self.weights[name]) for name in self._stored[path]}
        with torch.no_grad():
            info = convert_and_load_state_dict_in_model(self.module, stored, settings)[0]
        misfits = [*info.conversion_errors, *(row[0] for row in info.mismatched_keys)]
        for name in [*misfits, *(it for it in self._names.get(path, []) if self._get(it).is_meta)]:
            raise fault("calibrate.weights", "transformers cannot load it from this model", name)
        for weight in (self.module.get_submodule(path) if path else self.module).parameters():
            weight.requires_grad_(False)
            # The watcher knows a weight by its memory, so pieces of a fused one need their own.
            if not weight.is_meta and weight.untyped_storage().nbytes() > weight.nbytes:
                weight.data = weight.data.clone()

    def _release(self, path: str) -> None:
        size = sum(4 * self._empty[name].numel() for name in self._names[path])
        if path not in self._kept and size <= self.room:
            self._kept.add(path)
            self.room -= size
        if path not in self._kept:
            self._unload(path)
            _return_free_memory()

    def _unload(self, path: str) -> None:
        for name in self._names[path]:
            owner, _, own = name.rpartition(".")
            setattr(self.module.get_submodule(owner), own, self._empty[name])


def _return_free_memory() -> None:
    """glibc would keep gigabytes of freed tensors between the sums that stay."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _layers(module: Any, path: str) -> list[tuple[str, Any]]:
    """The members of the outermost lists of modules that have modules of their own."""
    found: list[tuple[str, Any]] = []
    for name, child in module.named_children():
        is_layer = isinstance(module, torch.nn.ModuleList) and any(True for _ in child.children())
        is_layer &= not isinstance(child, torch.nn.ModuleList)
        found += [(path + name, child)] if is_layer else _layers(child, f"{path}{name}.")
    return found


def _within(name: str, layers: dict[str, Any]) -> str:
    """The layer that has the weight `name`, or nothing."""
    while name and name not in layers:
        name = name.rpartition(".")[0]
    return name


def _make_buffers(model: Any, device: torch.device) -> None:
    """Computes those that no checkpoint has, such as RoPE's frequencies."""
    for name, buffer in list(model.named_non_persistent_buffers()):
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, torch.empty_like(buffer, device=device))
    # It leaves alone the weights that were loaded.
    model.initialize_weights()
