"""The jobs of the `weigh` command, as functions.

A keyword option is the command's flag, with `_` for `-`, and goes through the command's parser.
A result has the fields of the command's JSON report.
"""

import dataclasses
import difflib
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from . import _native
from ._errors import fault, warn
from ._model import Model, for_one_call
from ._progress import listening
from ._types import Path, Progress, type_name

Source = Path | Model | Mapping[str, Any]
Rows = list[dict[str, Any]]
_Result = TypeVar("_Result", "Report", "Verification", "Diff")


@dataclass(frozen=True)
class Report:
    """What `convert` wrote, or with `dry_run=True` would write."""

    format: str
    #: Each file's `path` and `bytes`.
    files: Rows
    bytes: int
    #: Otherwise the sizes are upper bounds.
    exact: bool
    #: Each tensor's `name`, `type`, `shape` and `bytes`.
    tensors: Rows = field(repr=False)
    #: The tensors whose rows could not take the type that their mix wanted.
    fallbacks: Rows = field(repr=False)
    notes: list[str]
    #: With `{quant}` in the destination, each mix's own report, with its `quant` and its
    #: `relative_error`. The tensors and fallbacks are then found there.
    mixes: Rows = field(repr=False)


@dataclass(frozen=True)
class Verification:
    """What `verify` checked and found. It is true if nothing is wrong."""

    ok: bool
    #: Whether a digest vouches for every tensor's bytes.
    content_checked: bool
    checks: list[str]
    warnings: list[str]
    #: Each fault's `rule`, `file`, `tensor` and `message`.
    faults: Rows

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class Diff:
    """How two models differ. It is true if they do."""

    same: bool
    #: How many tensors have equal values, and how many of those are stored differently.
    equal: int
    retyped: int
    added: Rows
    removed: Rows
    #: Each tensor's `name`, `before`, `after`, `values_changed`, `max_error` and `relative_error`.
    changed: Rows
    keys: Rows
    side_files: list[str]
    notes: list[str]

    def __bool__(self) -> bool:
        return not self.same


def convert(
    source: Source, destination: Path, *, progress: Progress = None, **options: Any
) -> Report:
    """Writes `source` to a file, whose extension names the format, or to a folder ending in `/`.

    `options` are the flags of `weigh convert`, such as `quant="q4_k_m"` or `force=True`. A list
    of mixes gives a file for each, if `destination` has `{quant}` in it.
    """
    report, notes = _run("convert", [source, os.fspath(destination)], options, progress)
    return _result(Report, {"tensors": [], "fallbacks": [], "mixes": [], **report, "notes": notes})


def verify(source: Source, *, progress: Progress = None, **options: Any) -> Verification:
    """Runs every check that the format allows. A wrong file is a result, not an exception."""
    return _result(Verification, _run("verify", [source], options, progress)[0])


def diff(before: Source, after: Source, *, progress: Progress = None, **options: Any) -> Diff:
    """Compares two models by their values, across types and formats."""
    return _result(Diff, _run("diff", [before, after], options, progress)[0])


def stats(
    source: Source, pattern: str = "", *, progress: Progress = None, **options: Any
) -> dict[str, dict[str, Any]]:
    """Each tensor's range, mean, deviation, zeros, non-finite counts and histogram."""
    report, _ = _run("stats", [source, pattern], options, progress)
    return {row["name"]: row for row in report["tensors"]}


def id(source: Source, *, progress: Progress = None, **options: Any) -> str:
    """The content digest that the model's canonical `.zt` would have."""
    return str(_run("id", [source], options, progress)[0]["id"])


def format_for(filename: Path, options: Mapping[str, Any]) -> str:
    """What `save_file` writes. As upstream, a name that says nothing gets safetensors."""
    return str(options.get("format") or _native.format_of(filename) or "safetensors").lower()


def save_file(model: Model, filename: Path, options: Mapping[str, Any]) -> None:
    options = {"force": True, **options, "format": format_for(filename, options)}
    warn(convert(model, filename, **options).notes)


def save(model: Model, format: str) -> bytes:
    data, notes = model._native.to_bytes(format)
    warn(notes)
    return data


def _result(kind: type[_Result], report: Mapping[str, Any]) -> _Result:
    return kind(**{entry.name: report[entry.name] for entry in dataclasses.fields(kind)})


def _run(
    command: str, operands: Sequence[Source], options: Mapping[str, Any], progress: Progress
) -> tuple[Any, list[str]]:
    models: list[_native.Model] = []
    flags = [flag for item in options.items() for flag in _flags(command, *item, models)]
    words = [_word(operand, models) for operand in operands]
    with listening(progress) as listener:
        arguments = ["weigh", command, "--json", *flags, "--", *words]
        text, notes = _native.run(arguments, models, listener)
    return json.loads(text), notes


@functools.cache
def _known_flags(command: str) -> dict[str, bool]:
    flags = dict(_native.flags(command))
    return {flag: has_value for flag, has_value in flags.items() if flag not in ("json", "quiet")}


def _flags(command: str, option: str, value: Any, models: list[_native.Model]) -> Iterator[str]:
    known, flag = _known_flags(command), option.replace("_", "-")
    if flag not in known and f"no-{flag}" not in known:
        names = [name.removeprefix("no-").replace("-", "_") for name in known]
        near = difflib.get_close_matches(option, names) or names
        raise fault("python.option", f"{command} has no option {option!r}; try {', '.join(near)}")
    if value is None:
        return
    if not known.get(flag):
        if value not in (True, False):
            raise fault("python.option", f"{option} takes True or False, not {value!r}")
        wanted = flag if value else f"no-{flag}"
        yield from [f"--{wanted}"] if wanted in known else []
    elif flag == "dtype":
        yield f"--dtype={type_name(value)}"
    elif isinstance(value, dict):
        yield from (f"--{flag}={key}={item}" for key, item in value.items())
    else:
        for item in value if isinstance(value, list | tuple | range) else [value]:
            yield f"--{flag}={_word(item, models)}"


def _word(value: Any, models: list[_native.Model]) -> str:
    """`value` on a command line. A model stands there as a NUL and its place in `models`."""
    if isinstance(value, Mapping):
        models.append((value if isinstance(value, Model) else for_one_call(value))._native)
        return f"\0{len(models) - 1}"
    if isinstance(value, bytes | bytearray | memoryview | None):
        message = f"expected a path or a model, not {type(value).__name__}"
        raise fault("python.type", f"{message}; weighbridge.open takes a file's bytes")
    word = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in word:
        raise fault("python.option", f"{word[:80]!r} has a NUL in it")
    return word
