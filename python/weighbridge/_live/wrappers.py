"""A model without the wrappers of peft and torch, and the adapters that act in its forward pass.

The state of each layer decides, and not the adapter's config: a layer may be merged, disabled or
rescaled. Nothing here imports peft, since only a program that has done so can have its layers.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from .._errors import Error, unsupported

_PREFIX = "base_model.model."
#: This wrapper of torch leaves itself out of a state dict's names.
_UNNAMED = "_checkpoint_wrapped_module"


def _is_a(module: Any, package: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(package), name, ()))


def _refusal(message: str) -> Error:
    return unsupported("python.adapter", message)


class Adapter:
    """What peft would save of one adapter, with each layer's present scale."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        #: The rank and the scale, by the path of what is adapted.
        self.sizes: dict[str, tuple[int, float]] = {}

    def config_file(self, config: Any) -> bytes:
        rank, scale = usual = next(iter(self.sizes.values()), (1, 1.0))
        others = {re.escape(path): size for path, size in self.sizes.items() if size != usual}
        settings = config.to_dict() | {
            "r": rank,
            "lora_alpha": rank * scale,
            "rank_pattern": {path: r for path, (r, _) in others.items()},
            "alpha_pattern": {path: r * factor for path, (r, factor) in others.items()},
            "use_rslora": False,
            # The base has these copies already, and whatever PiSSA and its like did to it.
            "modules_to_save": None,
            "init_lora_weights": True,
        }
        return json.dumps(settings, default=_as_json).encode()


def _as_json(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


class Unwrapped:
    def __init__(self, outermost: torch.nn.Module) -> None:
        #: The transformers model, which still has peft's layers in it.
        self.model: Any = outermost
        #: The adapters that are active and not merged, in their order.
        self.adapters: dict[str, Adapter] = defaultdict(Adapter)
        self._configs: Mapping[str, Any] = {}
        #: The plain path of each module. That of a wrapper is `None`.
        self._paths: dict[str, str | None] = {}
        self._in_layers: set[str] = set()
        expected: list[str] = []
        while not _is_a(self.model, "transformers.modeling_utils", "PreTrainedModel"):
            self.model, active = self._inside(self.model)
            expected += active
        self._configs = self._configs or getattr(self.model, "peft_config", {})
        self._visit(self.model, "", "")
        for name in expected:
            if name not in self._in_layers and self._kind(name) != "LORA":
                raise _refusal(f"adapter {name!r} is {self._kind(name)}, which no weights can hold")

    def _inside(self, wrapper: Any) -> tuple[Any, list[str]]:
        """What `wrapper` wraps, and the adapters that it says are active."""
        if _is_a(wrapper, "peft", "PeftModel") or _is_a(wrapper, "peft", "PeftMixedModel"):
            self._configs, inner = wrapper.peft_config, wrapper.base_model
            if _is_a(inner, "peft", "XLoraModel"):
                raise _refusal("X-LoRA mixes adapters for each token, which no weights can hold")
            is_tuner = not _is_a(inner, "transformers.modeling_utils", "PreTrainedModel")
            return inner.model if is_tuner else inner, list(wrapper.active_adapters)
        if _is_a(wrapper, "peft.tuners.tuners_utils", "BaseTuner"):
            self._configs = wrapper.peft_config
            return wrapper.model, []
        if isinstance(wrapper, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            return wrapper.module, []
        if "_orig_mod" in wrapper._modules:
            return wrapper._orig_mod, []
        message = f"{type(wrapper).__name__} is no model of transformers or peft"
        raise unsupported("python.live", f"{message}; pass the model inside it, or a state dict")

    def _kind(self, adapter: str) -> str:
        kind = getattr(self._configs.get(adapter), "peft_type", "of an unknown kind")
        return str(getattr(kind, "value", kind))

    def config_file(self, adapter: str) -> bytes:
        return self.adapters[adapter].config_file(self._configs[adapter])

    def plain_name(self, name: str) -> str | None:
        """The name without wrappers of a state dict's entry, or `None` if it is an adapter's."""
        owner = name
        while owner not in self._paths:
            owner = owner[: owner.rstrip(".").rfind(".") + 1]
        plain = self._paths[owner]
        return None if plain is None else plain + name[len(owner) :]

    def _visit(self, module: Any, path: str, plain: str, adapted: str | None = None) -> None:
        """Paths end in a dot. `adapted` is `plain` as an adapter's file spells it."""
        adapted = plain if adapted is None else adapted
        if _is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
            self._take_adapters(module, plain, adapted)
            inner, adapted = "base_layer", f"{adapted}base_layer."
        elif _is_a(module, "peft.utils.other", "TrainableTokensWrapper"):
            inner, adapted = "token_adapter", f"{adapted}token_adapter."
        elif _is_a(module, "peft.utils.other", "ModulesToSaveWrapper"):
            active = [] if module.disable_adapters else module.active_adapters
            has_copy = active and all(name in module.modules_to_save for name in active)
            inner = f"modules_to_save.{active[0]}" if has_copy else "original_module"
        elif "_orig_mod" in module._modules:
            inner = "_orig_mod"
        elif _UNNAMED in module._modules:
            return self._visit(module._modules[_UNNAMED], path, plain, adapted)
        else:
            self._paths[path] = plain
            # `named_children` would skip the second name of a shared module.
            for name, child in module._modules.items():
                if child is not None:
                    self._visit(child, f"{path}{name}.", f"{plain}{name}.")
            return None
        self._paths[path] = None
        return self._visit(module.get_submodule(inner), f"{path}{inner}.", plain, adapted)

    def _take_adapters(self, layer: Any, plain: str, adapted: str) -> None:
        own = layer._all_available_adapter_names()
        self._in_layers.update(own)
        if layer.disable_adapters and layer.merged:
            raise _refusal("an adapter is both merged and disabled; call unmerge_adapter() first")
        # A merged layer ignores even those of its active adapters that are not merged.
        if layer.disable_adapters or layer.merged:
            return
        for name in (name for name in layer.active_adapters if name in own):
            if self._kind(name) != "LORA":
                message = f"adapter {name!r} is {self._kind(name)}, and only LoRA is merged here"
                raise _refusal(f"{message}; call merge_adapter() first")
            if getattr(layer, "tied_adapter", None):
                continue
            adapter = self.adapters[name]
            for key, tensor in layer.state_dict().items():
                piece, *rest = key.split(".")
                if piece in layer.adapter_layer_names or piece == "lora_magnitude_vector":
                    if rest[0] == name:
                        adapter.tensors[_PREFIX + adapted + ".".join([piece, *rest[1:]])] = tensor
            if name in getattr(layer, "scaling", ()):
                target = plain + getattr(layer, "parameter_name", "")
                adapter.sizes[target.rstrip(".")] = layer.r[name], float(layer.scaling[name])
