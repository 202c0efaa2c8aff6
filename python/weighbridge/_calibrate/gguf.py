"""The statistics under GGUF's names, as an importance matrix with further tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._errors import fault
from .._model import Model
from .watch import Watcher

#: A GGUF matrix's name and shape, its sources in the checkpoint, and their columns in its order.
Matrix = tuple[str, list[int], list[str], list[int] | None]


def file(
    watcher: Watcher,
    matrices: Sequence[Matrix],
    parameter_of: Callable[[str], str],
    chunks: torch.Tensor,
    dataset: str,
) -> Model:
    tensors: dict[str, Any] = {}
    for name, shape, sources, order in matrices:
        parameters = list(dict.fromkeys(map(parameter_of, sources)))
        entry = _entry(watcher, parameters, shape, is_head=name == "output.weight")
        for suffix, values in entry.items():
            if not values.isfinite().all():
                raise fault("calibrate.non_finite", "its statistics are not finite", name)
            if order and suffix != "counts":
                values = values[order] if suffix == "in_factor" else values[:, order]
            tensors[f"{name}.{suffix}"] = values.cpu().contiguous().numpy()
    keys = {
        "general.type": "imatrix",
        "imatrix.datasets": [dataset],
        "imatrix.chunk_count": np.uint32(len(chunks)),
        "imatrix.chunk_size": np.uint32(chunks.shape[1]),
    }
    return Model(tensors, keys)


def _entry(
    watcher: Watcher, parameters: list[str], shape: list[int], is_head: bool
) -> dict[str, torch.Tensor]:
    """Nothing, for a matrix that no token has met in the way that llama.cpp will use it."""
    matrices, columns, tokens = math.prod(shape[:-2]), shape[-1], watcher.gradient_tokens
    lookups = None if is_head else watcher.lookups.get(parameters[0])
    seen = [watcher.products.get(name) for name in parameters]
    first = next((it for it in seen if it), None)
    if first is None and lookups is not None and len(lookups) == columns:
        sums = lookups[None]
        return {
            "in_sum2": sums,
            "counts": torch.tensor([[float(tokens)]]),
            "sensitivity": sums / tokens,
        }
    if first is None or first.columns != columns:
        return {}

    def gathered(field: str) -> torch.Tensor:
        own = getattr(first, field)
        # One module for each expert, some of which no token may have reached.
        if len(seen) == matrices > 1 and first.matrices == 1:
            return torch.cat([getattr(it, field) if it else torch.zeros_like(own) for it in seen])
        return own if len(own) == matrices else own.sum(0, keepdim=True).expand(matrices, -1)

    # A fused weight's rows go to several matrices, and each gets its share of the sensitivity.
    share = min(1.0, math.prod(shape) / (first.elements * len(seen)))
    share /= matrices if first.matrices == len(seen) == 1 else 1
    squares, weighted = gathered("squares"), gathered("weighted") * share
    factor = first.sketch.factor() if first.sketch else None
    if lookups is not None:
        # Tied embeddings are looked up too, and no other column makes up for that error.
        growth = 1 + lookups / weighted.clamp_min(1e-30)
        squares, weighted = squares * growth, weighted + lookups
        factor = None if factor is None else (factor / growth.T.sqrt().cpu()).half()
    entry = {"in_sum2": squares, "counts": gathered("counts")}
    if weighted.any():
        entry["sensitivity"] = weighted / tokens
    return entry if factor is None else entry | {"in_factor": factor}
