"""Tensors that are computed, or copied to the host, only when their bytes are read.

transformers restores a checkpoint's layout with torch operations that copy every tensor they touch.
Under `Deferral` an operation gives a view where it can. Otherwise it gives a stand-in on the `meta`
device, and runs when that is read. Small caches keep the latest results.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _arrays, _native, _torch
from .._errors import unsupported
from .._tensor import Tensor

_BLOCK_BYTES, _BLOCKS_KEPT, _RESULTS_KEPT = 1 << 20, 64, 4
#: These only choose where the values lie.
_COPIES = {"clone", "contiguous"}
_VIEWS = {"chunk", "narrow", "permute", "split", "squeeze", "t", "transpose", "unbind", "unsqueeze"}

_Value = Callable[[], torch.Tensor]


class Deferral(TorchFunctionMode):  # type: ignore[misc]
    """No step refers back to this, so the model's tensors are let go without a collection."""

    def __init__(self) -> None:
        super().__init__()
        #: Each stand-in and what gives its value, by its `id`.
        self._stand_ins: dict[int, tuple[torch.Tensor, _Value]] = {}
        self._results = functools.lru_cache(_RESULTS_KEPT)(lambda step: tree_leaves(step()))
        self._block = functools.lru_cache(_BLOCKS_KEPT)(_block)
        # Threads that want one tensor at once must not each compute it.
        self._computing = threading.RLock()

    def defer(self, stand_ins: Any, step: Callable[[], Any]) -> Any:
        """Notes that `step` gives the values of `stand_ins`, and returns those."""
        results, computing = self._results, self._computing

        def value(place: int, planned: torch.Tensor) -> torch.Tensor:
            with computing:
                made = results(step)[place]
            if made.is_meta or made.shape != planned.shape:
                raise RuntimeError("torch did not compute the tensor that was planned")
            return made.to(planned.dtype)

        for place, leaf in enumerate(tree_leaves(stand_ins)):
            if isinstance(leaf, torch.Tensor):
                self._stand_ins[id(leaf)] = leaf, functools.partial(value, place, leaf)
        return stand_ins

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name, inputs = function.__name__, (arguments, keywords or {})
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        if name in _COPIES:
            return arguments[0]
        are_present = not any(id(tensor) in self._stand_ins for tensor in tensors)
        if not tensors or (are_present and name in _VIEWS):
            return function(*arguments, **inputs[1])
        if name == "view" and not isinstance(arguments[-1], torch.dtype):
            # The copy that was skipped may have been what made a view possible.
            function = torch.Tensor.reshape

        def call(replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
            positional, named = tree_map_only(torch.Tensor, replace, inputs)
            return function(*positional, **named)

        stand_ins = {id(tensor): torch.empty_like(tensor, device="meta") for tensor in tensors}
        result = call(lambda tensor: stand_ins[id(tensor)])
        if any(stand_in._version for stand_in in stand_ins.values()):
            message = f"transformers saves this model with {name}, which changes a tensor in place"
            raise unsupported("python.live", f"{message}; convert its saved folder instead")
        values = {id(tensor): self._value_of(tensor) for tensor in tensors}
        return self.defer(result, lambda: call(lambda tensor: values[id(tensor)]()))

    def _value_of(self, tensor: torch.Tensor) -> _Value:
        return self._stand_ins.get(id(tensor), (tensor, lambda: tensor))[1]

    def lend(self, name: str, tensor: torch.Tensor) -> Tensor:
        """`tensor` or a stand-in, for one conversion to read."""
        if id(tensor) not in self._stand_ins:
            _torch.check_memory(name, tensor)
            if tensor.layout != torch.strided or (tensor.is_cpu and tensor.is_contiguous()):
                return Tensor._of(_torch.borrowed(name, tensor, is_kept=False))
        dtype, shape = _torch.stored_form(name, tensor)
        fetch = functools.partial(self._block, self._value_of(tensor))
        return Tensor._of(_native.Tensor.in_blocks(name, dtype, shape, fetch, _BLOCK_BYTES))


def _block(value: _Value, index: int) -> _arrays.Array:
    tensor = value()
    count = _BLOCK_BYTES // tensor.element_size()
    elements = _elements(tensor, index * count, min((index + 1) * count, tensor.numel()))
    # A view would keep all of a computed tensor in the cache.
    copy = torch.empty(elements.shape, dtype=elements.dtype, device="cpu").copy_(elements)
    return _arrays.at_address(copy.data_ptr(), copy.nbytes, copy)


def _elements(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """`tensor.flatten()[start:stop]`, without a copy of much more than that."""
    if tensor.ndim <= 1 or tensor.is_contiguous():
        return tensor.reshape(-1)[start:stop]
    row = tensor[0].numel()
    first, end = start // row, -(-stop // row)
    if row <= stop - start:
        return tensor[first:end].reshape(-1)[start - first * row : stop - first * row]
    spans = ((at, max(start - at * row, 0), min(stop - at * row, row)) for at in range(first, end))
    return torch.cat([_elements(tensor[at], *span) for at, *span in spans])
