"""The functions of `safetensors.torch`, for every format.

Messages that safetensors' tests compare are part of its interface, so they are kept to the letter.
"""

from collections.abc import Mapping
from typing import Any, Unpack

import torch

from . import _jobs, _live, _model, _sharing, _torch
from ._errors import MismatchError, fault, require, warn
from ._importing import importing
from ._options import SaveOptions
from ._safe_open import safe_open
from ._sharing import StateDict, storage_ptr, storage_size
from ._torch import Device
from ._types import DType, Names, Path, Progress, is_for_transformers

__all__ = [
    "load",
    "load_file",
    "load_model",
    "save",
    "save_file",
    "save_model",
    "storage_ptr",
    "storage_size",
]


def load_file(
    filename: Path,
    device: Device = "cpu",
    *,
    backend: str = "mmap",
    dtype: DType | None = None,
    names: Names = "stored",
    digests: bool = True,
    threads: int | None = None,
    progress: Progress = None,
) -> dict[str, torch.Tensor]:
    """Loads a file, a split model, a folder or an address into a state dict on `device`.

    `dtype` casts every float, decodes every quantized weight, and leaves integers alone.
    `names="hf"` gives the names and the layout that the model has in transformers.
    """
    if is_for_transformers(names):
        require("transformers", 'names="hf"')
        with importing:
            from . import _hf_names

        place = _torch.resolve(device)
        with _model.open(filename, digests=digests, progress=progress) as source:
            warn(source.notes)
            return _hf_names.state_dict(
                source,
                lambda it: it.torch(device=place, dtype=dtype, threads=threads, progress=progress),
            )
    with safe_open(
        filename,
        "pt",
        device,
        backend=backend,
        dtype=dtype,
        digests=digests,
        threads=threads,
        progress=progress,
    ) as file:
        return file.get_tensors()


def load(
    data: bytes, *, dtype: DType | None = None, digests: bool = True
) -> dict[str, torch.Tensor]:
    """Like `load_file`, from a file's bytes."""
    return _model.open(memoryview(data), digests=digests).torch(dtype=dtype)


def save_file(
    tensors: StateDict,
    filename: Path,
    metadata: Mapping[str, Any] | None = None,
    **options: Unpack[SaveOptions],
) -> None:
    """Writes or replaces a file, whose extension names the format. `options` are `convert`'s."""
    _check(tensors, _jobs.format_for(filename, options.get("format")))
    _jobs.save_file(_model.for_one_call(tensors, metadata), filename, options)


def save(
    tensors: StateDict,
    metadata: Mapping[str, Any] | None = None,
    *,
    format: str = "safetensors",
    raw: bool = False,
) -> bytes:
    """The bytes that `save_file` would write."""
    _check(tensors, format.lower())
    return _jobs.save(_model.for_one_call(tensors, metadata), format, raw)


def save_model(
    model: torch.nn.Module,
    filename: Path,
    metadata: Mapping[str, Any] | None = None,
    force_contiguous: bool = True,
    **options: Unpack[SaveOptions],
) -> None:
    """Saves a module's state, with shared tensors once. A key notes each name that was left out.

    A model of transformers or peft becomes a GGUF for llama.cpp, as in `convert`. That needs
    `tokenizer=`. `raw=True` keeps its own names instead.
    """
    is_gguf = _jobs.format_for(filename, options.get("format")) == "gguf"
    has_config = hasattr(getattr(model, "config", None), "to_json_string")
    is_mapped = has_config or options.get("tokenizer") is not None
    if is_gguf and is_mapped and not (options.get("raw") or options.get("wrap")):
        keywords: Any = {**options, **_live.as_keywords(model, options, "gguf", metadata)}
        return _jobs.save_file(keywords.pop("source"), filename, keywords)
    state = model.state_dict()
    left_out = _sharing.duplicates_of(state)
    tensors = {
        name: tensor.contiguous() if force_contiguous and _is_strided(tensor) else tensor
        for name, tensor in state.items()
        if name not in left_out
    }
    save_file(tensors, filename, {**left_out, **(metadata or {})}, **options)


def load_model(
    model: torch.nn.Module,
    filename: Path,
    strict: bool = True,
    device: Device = "cpu",
    *,
    backend: str = "mmap",
    dtype: DType | None = None,
    names: Names = "stored",
    digests: bool = True,
    threads: int | None = None,
    progress: Progress = None,
) -> tuple[list[str], list[str]]:
    """Loads a file into a module, and gives the missing names and the unexpected ones.

    Tensors that the module shares need one name in the file. A second is unexpected, unless it has
    the same values. `names="hf"` loads a GGUF into a model of transformers.
    """
    stored = load_file(
        filename,
        device,
        backend=backend,
        dtype=dtype,
        names=names,
        digests=digests,
        threads=threads,
        progress=progress,
    )
    covered = _sharing.duplicates_of(model.state_dict(), stored)
    outcome = model.load_state_dict(stored, strict=False)
    missing = sorted(set(outcome.missing_keys) - set(covered))
    rivals = [
        name
        for name, kept in covered.items()
        if name in stored and not (kept in stored and _are_equal(stored[name], stored[kept]))
    ]
    unexpected = sorted([*outcome.unexpected_keys, *rivals])
    if strict and (missing or unexpected):
        lines = [f"{type(model).__name__} does not match the file:"]
        for label, keys in ("Missing", missing), ("Unexpected", unexpected):
            quoted = ", ".join(f'"{repr(name)[1:-1]}"' for name in keys)
            lines += [f"  {label} key(s) in state_dict: {quoted}"] if keys else []
        raise fault("python.state_dict", "\n".join(lines), family=MismatchError)
    return missing, unexpected


def _is_strided(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape) or not (_is_strided(a) and _is_strided(b)):
        return False
    return bool(torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8)))


def _check(tensors: StateDict, format: str) -> None:
    """Refuses what safetensors refuses. Other formats take sparse, strided and shared tensors."""
    if not isinstance(tensors, Mapping):
        message = f"Expected a dict of [str, torch.Tensor] but received {type(tensors)}"
        raise fault("python.type", message)
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            message = f"Key `{name}` is invalid, expected torch.Tensor but received {type(tensor)}"
            raise fault("python.type", message)
    if format != "safetensors":
        return
    if sparse := [name for name, tensor in tensors.items() if not _is_strided(tensor)]:
        raise fault(
            "safetensors.layout",
            f"You are trying to save a sparse tensors: `{sparse}` which this library does not "
            "support. You can make it a dense tensor before saving with `.to_dense()` but be aware "
            "this might make a much larger file than needed.",
        )
    if shared := [sorted(group) for group in _sharing.shared_groups(tensors)]:
        message = f"{shared} share memory, which safetensors cannot say; use save_model, or a .zt"
        raise fault("python.shared", message, family=MismatchError)
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            advice = "call .contiguous(), or use save_model(..., force_contiguous=True)"
            raise fault("python.contiguous", f"it is not contiguous; {advice}", name)
