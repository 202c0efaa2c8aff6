"""State dicts and training checkpoints, with the bytes that Fucina reads and writes.

A load is all or nothing. A save that fails or is killed leaves the old checkpoint or the new.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, Self

import numpy as np

from . import _arrays, _native
from ._errors import fault
from ._model import Model
from ._relay import relayed
from ._tensor import Tensor, borrowed
from ._types import Path

__all__ = [
    "Checkpoint",
    "Optimizer",
    "Slot",
    "Unmatched",
    "load_state_dict",
    "read_state_dict",
    "save_state_dict",
]

_HEADER = {"format": "fucina.training_checkpoint", "version": 1}


class Unmatched(NamedTuple):
    """What a load that is not strict passed over."""

    stored: list[str]
    targets: list[str]


@dataclass
class Slot:
    """One parameter's state. A buffer is an array of any kind, or a `Tensor` once opened."""

    name: str
    #: The parameter's first axis, and the product of its others.
    rows: int
    cols: int
    step: int = 0
    #: Apollo's projection seed and last norm.
    seed: int = 0
    prev_norm: float = -1.0
    m: Any = None
    v: Any = None
    master: Any = None


@dataclass
class Optimizer:
    """The state of `adam`, `adamw`, `muon`, `sgd` or `apollo`."""

    algorithm: str
    settings: dict[str, Any] = field(default_factory=dict)
    slots: list[Slot] = field(default_factory=list)
    #: The parameters that Muon or Apollo leaves to AdamW.
    fallback: list[Slot] = field(default_factory=list)


@dataclass
class Checkpoint:
    """A checkpoint folder's contents."""

    #: `step`, `seed`, and any other of `trainer_state.json`'s numbers.
    state: dict[str, int | float]
    weights: Mapping[str, Any]
    #: One optimizer, a list of them, or a tuple of `f32` tensors by position.
    optimizer: Optimizer | list[Optimizer] | tuple[Any, ...] | None = None

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Reads headers only. `weights` is a `Model`, and stays readable after a later save."""
        state, weights, frame = _native.open_checkpoint(folder)
        numbers = json.loads(state)
        numbers = {key: value for key, value in numbers.items() if key not in _HEADER}
        return cls(numbers, _model_of(weights), frame and _opened(*frame))

    def save(self, folder: Path) -> None:
        """Writes and syncs the folder, in place of any checkpoint there. Other files are kept."""
        text = json.dumps({**_HEADER, **self.state}, default=lambda number: number.item())
        if unknown := set(self.state) - set(json.loads(_native.trainer_state(text))):
            raise fault("checkpoint.state", f"a trainer's state has no place for {sorted(unknown)}")
        _native.save_checkpoint(folder, text, _natives(self.weights), _frame(self.optimizer))

    def load_weights(
        self,
        targets: Mapping[str, Any],
        *,
        strict: bool = True,
        aliases: Mapping[str, str] | None = None,
    ) -> Unmatched:
        """Copies the weights of an opened checkpoint into `targets`, as `load_state_dict` does."""
        stored = _natives(self.weights)
        if not isinstance(self.weights, _Stored):
            # The caller's arrays may be among the targets.
            copies = zip(stored, _native.load(stored, None, None), strict=True)
            stored = [_native.Tensor(t.name, t.dtype, t.shape, copy) for t, copy in copies]
        return _load(stored, targets, strict, aliases)


def save_state_dict(stream: IO[bytes], tensors: Mapping[str, Any]) -> None:
    """Writes one frame of `f32`, `f16`, `bf16` and `i64` tensors. Frames may share a stream."""
    natives = _natives(tensors)
    relayed(stream, lambda relay: _native.save_state_dict(relay, natives))


def read_state_dict(stream: IO[bytes]) -> Model | None:
    """Reads exactly one frame into memory. Gives `None` if the stream has ended."""
    tensors = relayed(stream, _native.read_state_dict)
    return None if tensors is None else _model_of(tensors)


def load_state_dict(
    stream: IO[bytes],
    targets: Mapping[str, Any],
    *,
    strict: bool = True,
    aliases: Mapping[str, str] | None = None,
) -> Unmatched:
    """Reads one frame into `targets`: contiguous arrays of NumPy, or of torch on the CPU.

    Types and shapes must be equal. `aliases` maps a stored name to a target's. On any error, no
    target has changed.
    """
    stored = relayed(stream, _native.read_state_dict)
    if stored is None:
        raise fault("io.truncated", "the stream has ended")
    return _load(stored, targets, strict, aliases)


def _natives(tensors: Mapping[str, Any]) -> list[_native.Tensor]:
    return [borrowed(name, tensor) for name, tensor in tensors.items()]


class _Stored(Model):
    """A model that came from a file or a stream, and so shares no memory with a target."""


def _model_of(tensors: Sequence[_native.Tensor]) -> Model:
    return _Stored._of(_native.Model(tensors, []))


def _load(
    stored: Sequence[_native.Tensor],
    targets: Mapping[str, Any],
    strict: bool,
    aliases: Mapping[str, str] | None,
) -> Unmatched:
    memories = [_memory(name, target) for name, target in targets.items()]
    pairs = list(zip(_natives(targets), memories, strict=True))
    left = Unmatched(*_native.load_weights(stored, pairs, strict, list((aliases or {}).items())))
    if torch := sys.modules.get("torch"):
        # Unless it is told, autograd would use the new values in a pass begun with the old.
        for name in targets.keys() - left.targets:
            if isinstance(targets[name], torch.Tensor) and not targets[name].is_inference():
                torch.autograd.graph.increment_version(targets[name])
    return left


def _memory(name: str, target: Any) -> _arrays.Array:
    """The target's own bytes. A copy would take the load and lose it."""
    if isinstance(target, np.ndarray):
        if target.flags.c_contiguous and target.flags.writeable and target.dtype.isnative:
            return target.reshape(-1).view(np.uint8)
    elif (torch := sys.modules.get("torch")) and isinstance(target, torch.Tensor):
        is_lazy = target.is_conj() or target.is_neg()
        if (
            target.is_cpu
            and target.layout == torch.strided
            and target.is_contiguous()
            and not is_lazy
        ):
            return _arrays.at_address(target.data_ptr(), target.nbytes, target)
    raise fault("python.target", "a target must be a writable contiguous array on the CPU", name)


def _opened(kind: str, rows: list[Any], tensors: list[_native.Tensor]) -> Any:
    def slots(rows: list[Any]) -> list[Slot]:
        return [Slot(*row[:6], *(b and Tensor._of(b) for b in row[6:])) for row in rows]

    if kind == "tensors":
        return tuple(map(Tensor._of, tensors))
    found = [Optimizer(name, keys, slots(own), slots(rest)) for name, keys, own, rest in rows]
    return found[0] if kind == "one" else found


def _frame(optimizer: Optimizer | list[Optimizer] | tuple[Any, ...] | None) -> Any:
    def row(slot: Slot) -> tuple[Any, ...]:
        buffers = (
            None if b is None else borrowed(slot.name, b) for b in (slot.m, slot.v, slot.master)
        )
        return slot.name, slot.rows, slot.cols, slot.step, slot.seed, slot.prev_norm, *buffers

    if optimizer is None:
        return None
    if isinstance(optimizer, tuple):
        return "tensors", [], [borrowed(str(place), item) for place, item in enumerate(optimizer)]
    kind, members = ("set", optimizer) if isinstance(optimizer, list) else ("one", [optimizer])
    rows = [
        (o.algorithm, o.settings, [*map(row, o.slots)], [*map(row, o.fallback)]) for o in members
    ]
    return kind, rows, []
