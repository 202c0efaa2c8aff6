"""What the jobs give. The fields are those of the command's JSON."""

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict


class FileRow(TypedDict):
    path: str
    bytes: int


class TensorRow(TypedDict):
    name: str
    type: str
    shape: list[int]
    bytes: int
    #: The type with its layout and quantization scheme, if it has either.
    storage: NotRequired[str]
    #: What a mix cost this tensor.
    relative_error: NotRequired[float]


class FallbackRow(TypedDict):
    """A tensor whose rows could not take the type that its mix wanted."""

    tensor: str
    wanted: str
    given: str


class TypeRow(TypedDict):
    type: str
    tensor_count: int
    weights: int
    tensor_bytes: int
    bits_per_weight: float


class MixRow(TypedDict):
    """The report of one mix of a set."""

    quant: str
    relative_error: float | None
    format: str
    dry_run: bool
    files: list[FileRow]
    bytes: int
    exact: bool
    tensor_count: int
    weights: int
    tensor_bytes: int
    bits_per_weight: float
    types: list[TypeRow]
    tensors: list[TensorRow]
    fallbacks: list[FallbackRow]
    notes: list[str]


class FaultRow(TypedDict):
    rule: str | None
    file: str | None
    tensor: str | None
    message: str


class ChangedTensor(TypedDict):
    """The figures are `None` where the values cannot be compared."""

    name: str
    before: TensorRow
    after: TensorRow
    values_changed: int | None
    max_error: float | None
    relative_error: float | None


class LayerChange(TypedDict):
    """The tensors of one layer whose values differ. One outside the layers stands for itself."""

    name: str
    tensor_count: int
    relative_error: float
    worst_tensor: str


class TypedValue(TypedDict):
    type: str
    value: Any


class ChangedKey(TypedDict):
    key: str
    #: Whose attribute it is, unless it is the model's.
    tensor: str | None
    before: TypedValue | None
    after: TypedValue | None


class TensorStats(TypedDict):
    """The range, mean, deviation and histogram are those of the finite values."""

    name: str
    type: str
    shape: list[int]
    min: float | None
    max: float | None
    mean: float | None
    deviation: float | None
    zeros: int
    nans: int
    infinities: int
    histogram: list[int]


@dataclass(frozen=True)
class Report:
    """What `convert` wrote, or with `dry_run=True` would write."""

    format: str
    files: list[FileRow]
    bytes: int
    #: Otherwise the sizes are upper bounds.
    exact: bool
    notes: list[str]
    tensors: list[TensorRow] = field(default_factory=list, repr=False)
    fallbacks: list[FallbackRow] = field(default_factory=list, repr=False)
    #: What a lone mix cost, unless this is a dry run.
    relative_error: float | None = None
    #: With `release=True`, the files that accompany the model. They are not among `files`.
    release: list[FileRow] = field(default_factory=list)
    #: With `{quant}` in the destination, each mix's own report. The tensors, fallbacks and errors
    #: are then found there.
    mixes: list[MixRow] = field(default_factory=list, repr=False)
    #: The same fields for a multimodal model's projector, whose file is not among `files`.
    mmproj: dict[str, Any] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Verification:
    """What `verify` checked and found. It is true if nothing is wrong."""

    ok: bool
    #: Whether a digest vouches for every tensor's bytes.
    content_checked: bool
    #: Whether a `.zt` is in canonical form.
    canonical: bool | None
    checks: list[str]
    warnings: list[str]
    faults: list[FaultRow]

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class Diff:
    """How two models differ. It is true if they do."""

    same: bool
    #: Of all tensors whose values differ, taken as one, or `None` if there are none.
    relative_error: float | None
    layers: list[LayerChange]
    #: How many tensors have equal values, and how many of those are stored differently.
    equal: int
    retyped: int
    #: How many differ by no more than the tolerance. They are not in `changed`.
    within_tolerance: int
    added: list[TensorRow]
    removed: list[TensorRow]
    changed: list[ChangedTensor]
    keys: list[ChangedKey]
    side_files: list[str]
    notes: list[str]

    def __bool__(self) -> bool:
        return not self.same
