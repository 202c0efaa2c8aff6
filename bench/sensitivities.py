"""Fits the table in `quant/mix/sensitivity.rs` to calibrations.

    python -m bench.sensitivities MODEL.gguf CALIBRATION.gguf [MODEL.gguf CALIBRATION.gguf ...]

A matrix's sensitivity is the divergence that a relative error of one would cause. Each model's are
scaled so that those of its layers sum to one, and the table has geometric means over the models.
The second table is for errors that are spread evenly, as without an importance matrix.
"""

import sys
from collections import defaultdict

import numpy as np

import weighbridge

DEPTHS = 8


def sensitivities(model_path: str, calibration_path: str, is_even: bool) -> dict[str, float]:
    model, calibration = weighbridge.open(model_path), weighbridge.open(calibration_path)
    found = {}
    for name in model:
        if f"{name}.sensitivity" in calibration and len(model[name].shape) == 2:
            squares = np.square(model[name].numpy("f32")).mean(0)
            squares = np.full_like(squares, squares.mean()) if is_even else squares
            found[name] = float(squares @ calibration[f"{name}.sensitivity"].numpy()[0])
    total = sum(value for name, value in found.items() if name.startswith("blk."))
    return {name: value / total for name, value in found.items()}


def depth_of(layer: int, layers: int) -> int:
    """The first layer and the last have entries of their own."""
    if layer in (0, layers - 1):
        return 0 if layer == 0 else DEPTHS - 1
    return 1 + (layer - 1) * (DEPTHS - 2) // (layers - 2)


def fit(is_even: bool) -> None:
    logs: dict[str, list[float]] = defaultdict(list)
    by_depth: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for paths in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        roles: dict[str, dict[int, float]] = defaultdict(dict)
        for name, value in sensitivities(*paths, is_even).items():
            words = name.split(".")
            roles[words[-2]][int(words[1]) if words[0] == "blk" else 0] = value
        for role, layers in roles.items():
            typical = float(np.log([*layers.values()]).mean())
            logs[role].append(typical + np.log(len(layers)))
            for layer, value in layers.items():
                by_depth[role][depth_of(layer, len(layers))].append(np.log(value) - typical)
    for role, values in logs.items():
        depths = [f"{np.exp(np.mean(own)):.2f}" for _, own in sorted(by_depth[role].items())]
        each = ", ".join(f"{np.exp(value):.3f}" for value in values)
        print(f"{role:12} {np.exp(np.mean(values)):.3f} ({each}), by depth [{', '.join(depths)}]")


if __name__ == "__main__":
    fit(is_even=False)
    print()
    fit(is_even=True)
