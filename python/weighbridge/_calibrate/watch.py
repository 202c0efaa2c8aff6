"""Gathers statistics wherever torch multiplies by a weight, so that no family needs code here."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .statistics import Sketch, Statistics

_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.mm, torch.bmm)
_ONE_EXPERT = re.compile(r"experts\.\d+\.")


class _Gradient(torch.autograd.Function):  # type: ignore[misc]
    """Passes a product on, and shows its inputs and its gradient to `record` on the way back."""

    @staticmethod
    def forward(context: Any, output: Any, inputs: Any, record: Callable[..., None]) -> Any:
        context.save_for_backward(inputs)
        context.record = record
        # Another tensor on the same memory, since a view could not be changed in place.
        return output.detach()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        context.record(context.saved_tensors[0], gradient)
        return gradient, None, None


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        #: By the names of weights.
        self.products: dict[str, Statistics] = {}
        #: For a table of embeddings, the squared gradients of each column.
        self.lookups: dict[str, torch.Tensor] = {}
        self.gradient_tokens = 0
        #: Each weight's name and number of elements, by the address of its memory.
        self._weights: dict[int, tuple[str, int]] = {}
        self._is_repeat = self._is_on = False
        #: The latest inputs and their sketch, which the next weight may share.
        self._latest: tuple[Any, Sketch | None] = (None, None)

    @contextmanager
    def watching(self, weights: dict[str, Any], is_repeat: bool = False) -> Iterator[None]:
        """With `is_repeat`, the inputs have been counted already."""
        before = self._weights, self._is_repeat, self._is_on
        loaded = {name: it for name, it in weights.items() if it.ndim > 1 and not it.is_meta}
        own = {_address(it): (name, it.numel()) for name, it in loaded.items()}
        self._weights, self._is_repeat, self._is_on = self._weights | own, is_repeat, True
        try:
            if before[2]:
                yield
            else:
                with self:
                    yield
        finally:
            self._weights, self._is_repeat, self._is_on = before
            self._latest = (None, None)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        output = function(*arguments, **keywords or {})
        if function is functional.embedding:
            return self._lookup(output, arguments[1])
        if function is functional.linear and len(arguments) > 1:
            return self._product(output, arguments[0], arguments[1])
        if function is torch.addmm and len(arguments) > 2:
            return self._product(output, arguments[1], arguments[2])
        if function in _PRODUCTS and len(arguments) > 1:
            return self._product(output, arguments[0], arguments[1])
        return output

    def _lookup(self, output: Any, table: Any) -> Any:
        known = self._weights.get(_address(table))
        if known is None or not torch.is_grad_enabled():
            return output

        def record(_: Any, gradient: Any) -> None:
            squares = gradient.flatten(0, -2).square().sum(0)
            self.lookups[known[0]] = self.lookups.get(known[0], 0) + squares

        # Nothing before this has a gradient.
        return _Gradient.apply(output.requires_grad_(), output.new_empty(0), record)

    def _product(self, output: Any, inputs: Any, weight: Any) -> Any:
        known = self._weights.get(_address(weight))
        if known is None or weight.ndim < 2 or inputs.ndim < 2 or not inputs.numel():
            return output
        name, elements = known
        # The weight may be one of a stack of matrices, or all of them.
        size, count = weight.shape[-2:].numel(), weight.shape[:-2].numel()
        first, columns = weight.storage_offset() // size, inputs.shape[-1]
        if elements % size or (count > 1 and (inputs.ndim != 3 or len(inputs) != count)):
            return output
        if name not in self.products:
            sketch = self._sketch_for(name, inputs, is_stack=elements > size)
            self.products[name] = Statistics(
                elements, elements // size, columns, sketch, inputs.device
            )
        statistics, pieces = self.products[name], slice(first, first + count)
        if (statistics.matrices, statistics.columns) != (elements // size, columns):
            return output
        if not self._is_repeat:
            statistics.add_inputs(pieces, inputs.detach().reshape(count, -1, columns))
            if statistics.sketch and self._latest[0] is not inputs:
                statistics.sketch.add(inputs.detach().reshape(-1, columns))
        if statistics.sketch:
            self._latest = (inputs, statistics.sketch)
        if not output.requires_grad:
            return output

        def record(inputs: Any, gradient: Any) -> None:
            weights = torch.linalg.vector_norm(gradient, dim=-1).square().reshape(count, 1, -1)
            statistics.add_gradients(pieces, inputs.reshape(count, -1, columns), weights)

        return _Gradient.apply(output, inputs.detach(), record)

    def _sketch_for(self, name: str, inputs: Any, is_stack: bool) -> Sketch | None:
        """Experts see too few tokens for one each. They share that of the hidden state."""
        reads_hidden_state = inputs.shape[-1] == self.hidden_size and "down" not in name
        if _ONE_EXPERT.search(name) or (is_stack and not reads_hidden_state):
            return None
        return self._latest[1] if self._latest[0] is inputs else Sketch()


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())
