"""The one family of exceptions. A subclass is also the built-in that callers would catch."""

import errno
import importlib
import re
import warnings
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

from ._importing import importing


class Error(Exception):
    """Whatever went wrong. Its text is safe to print."""

    __module__ = "weighbridge"
    #: The broad cause, such as `malformed`, `unsupported`, `refused` or `not_found`.
    kind: str = "invalid_argument"
    #: The stable name of the rule that was broken, such as `gguf.alignment`.
    rule: str | None = None
    file: str | None = None
    tensor: str | None = None
    #: The single faults, where several were found together.
    causes: Sequence["Error"] = ()

    def __str__(self) -> str:
        # `KeyError` and `OSError` would dress the message up.
        return str(self.args[0]) if self.args else ""


class InvalidArgumentError(Error, ValueError):
    """The caller's arguments make no sense."""

    __module__ = "weighbridge"


class MismatchError(Error, RuntimeError):
    """The tensors do not fit a torch module, or share memory where a file cannot say so."""

    __module__ = "weighbridge"


class MissingTensorError(Error, KeyError):
    """The model has no tensor of this name."""

    __module__ = "weighbridge"


class IoError(Error, OSError):
    """The system or the network failed a read or a write."""

    __module__ = "weighbridge"

    def __reduce__(self) -> tuple[Any, ...]:
        # `OSError` pickles its number only if that is among the arguments.
        return type(self), self.args, {**vars(self), "errno": self.errno}


class NotFoundError(IoError, FileNotFoundError):
    """A file does not exist."""

    __module__ = "weighbridge"


class ExistsError(IoError, FileExistsError):
    """The destination exists, and `force=True` was not given."""

    __module__ = "weighbridge"


class Note(UserWarning):
    """The result is right, and there is something to know about it."""

    __module__ = "weighbridge"


SafetensorError = Error

_CLASSES: dict[str, tuple[type[Error], int | None]] = {
    "Io": (IoError, None),
    "NotFound": (NotFoundError, errno.ENOENT),
    "AlreadyExists": (ExistsError, errno.EEXIST),
    "InvalidArgument": (InvalidArgumentError, None),
}


def from_native(
    kind: str,
    message: str,
    rule: str | None = None,
    file: str | None = None,
    tensor: str | None = None,
    number: int | None = None,
    causes: Sequence[Error] = (),
) -> Error:
    """The exception for one of the Rust library's errors."""
    family, usual_number = _CLASSES.get(kind, (Error, None))
    error = (MissingTensorError if rule == "tensor.missing" else family)(message)
    error.kind = re.sub(r"\B[A-Z]", r"_\g<0>", kind).lower()
    error.rule, error.file, error.tensor, error.causes = rule, file, tensor, tuple(causes)
    if isinstance(error, OSError):
        error.errno = number or usual_number
    return error


def fault(
    rule: str, message: str, tensor: str | None = None, family: type[Error] = InvalidArgumentError
) -> Error:
    """An error of this package's own. `message` quotes what came from a file with `!r`."""
    error = family(message if tensor is None else f"tensor {tensor!r}: {message} [{rule}]")
    error.rule, error.tensor = rule, tensor
    return error


def unsupported(rule: str, message: str, tensor: str | None = None) -> Error:
    error = fault(rule, message, tensor, Error)
    error.kind = "unsupported"
    return error


def refused(rule: str, message: str, tensor: str | None = None) -> Error:
    error = fault(rule, message, tensor, Error)
    error.kind = "refused"
    return error


def require(module: str, purpose: str) -> ModuleType:
    """Imports an optional dependency."""
    try:
        with importing:
            return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        message = f"{purpose} needs the package {package}: pip install {package}"
        raise unsupported("python.dependency", message) from error


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        warnings.warn(note if note.isprintable() else repr(note), Note, stacklevel=4)
