"""`calibrate`, as a function and as a command."""

import argparse
import pathlib
import sys
import warnings
from collections.abc import Mapping, Sequence

from ._errors import Error, ExistsError, NotFoundError, fault, unsupported
from ._importing import importing
from ._jobs import convert
from ._model import Model, open
from ._progress import listening
from ._reports import Report
from ._types import Path, Progress

_USUAL_TOKENS = 16_384
_MOST_TOKENS = 1 << 26


def calibrate(
    source: Path | Model,
    destination: Path,
    *,
    text: Path | None = None,
    tokens: int = _USUAL_TOKENS,
    device: str | None = None,
    force: bool = False,
    progress: Progress = None,
) -> Report:
    """Runs a model on some text, and writes the statistics that `convert(calibration=...)` takes.

    The file is also an importance matrix for `llama-quantize`. It needs the extra `calibrate`.

    Args:
        source: A checkpoint with its config and tokenizer, or a GGUF that converts back to one.
        destination: The file to write, as GGUF.
        text: A file of UTF-8 text. Without one, the model writes its own.
        tokens: Uses at most this many tokens.
        device: Where torch computes. The default is a GPU if there is one.
        force: Replaces an existing destination.
        progress: `True` for a bar, or a function of the tokens done and the tokens in all.
    """
    if not isinstance(tokens, int) or not 2 <= tokens <= _MOST_TOKENS:
        raise fault("python.option", f"tokens takes a number from 2 to {_MOST_TOKENS}")
    corpus = None if text is None else pathlib.Path(text)
    if corpus and not corpus.exists():
        raise fault("calibrate.text", f"there is no {str(corpus)!r}", family=NotFoundError)
    model = source if isinstance(source, Mapping) else open(source)
    _check_destination(pathlib.Path(destination), model, corpus, force)
    try:
        with importing:
            import transformers

            from . import _calibrate
    except ImportError as error:
        message = f"calibrating needs {error.name}: in a checkout, pip install '.[calibrate]'"
        raise unsupported("python.dependency", message) from error

    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with listening(progress, "tokens") as listener:
            statistics = _calibrate.measure(model, corpus, tokens, device, listener or max)
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
    return convert(statistics, destination, format="gguf", raw=True, force=force)


def _check_destination(path: pathlib.Path, model: Model, corpus: Path | None, force: bool) -> None:
    """Now, and not after an hour of work."""
    if not path.exists():
        return
    name = repr(str(path))
    if not force or path.is_dir():
        message = f"{name} exists, and only force replaces a file"
        raise fault("output.exists", message, family=ExistsError)
    try:
        holds_weights = open(path).metadata.get("general.type") != "imatrix"
    except Error:
        holds_weights = False
    if holds_weights or path.name in model.side_files or (corpus and path.samefile(corpus)):
        raise fault("output.is_input", f"{name} is the text or belongs to a model")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="weigh calibrate",
        description="Run a model on some text, and write the statistics that --calibration takes.",
    )
    parser.add_argument("source", metavar="MODEL", help="a folder, an hf:// address or a GGUF")
    parser.add_argument("destination", metavar="OUT.gguf", help="the file to write")
    parser.add_argument("--text", metavar="FILE", help="UTF-8 text [default: the model's own]")
    usual = f"use at most this many [default: {_USUAL_TOKENS}]"
    parser.add_argument("--tokens", metavar="N", type=int, default=_USUAL_TOKENS, help=usual)
    parser.add_argument("--device", help="where torch computes [default: a GPU if there is one]")
    parser.add_argument("--force", action="store_true", help="replace an existing output")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no progress or summary")
    options = vars(parser.parse_args(arguments))
    is_quiet = options.pop("quiet")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            report = calibrate(**options, progress=not is_quiet)
    # torch and transformers raise the last two, for a device or a model that they cannot use.
    except (Error, OSError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if not is_quiet:
        print(f"wrote {options['destination']}: {report.bytes / 1e6:.1f} MB")
    return 0
