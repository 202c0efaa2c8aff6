"""A model of any format, as a mapping from names to tensors."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from . import _native
from ._errors import MissingTensorError, fault
from ._importing import importing
from ._progress import listening
from ._tensor import Decoding, Tensor, as_bytes, borrowed
from ._types import DType, Path, Progress, Words, float_name

if TYPE_CHECKING:
    import torch as pytorch

    from ._arrays import Array
    from ._torch import Device


class Model(Mapping[str, Tensor]):
    """Tensors in stored order, with metadata and side files. Threads may share one."""

    __module__ = "weighbridge"
    # A mapping would compare its values, and `diff` is what does that.
    __eq__ = object.__eq__
    __hash__ = object.__hash__
    _held: _native.Model | None
    #: What `metadata` and `side_files` have handed out, which the caller may have changed.
    _keys: dict[str, Any] | None = None
    _files: dict[str, bytes] | None = None
    _decoding: Decoding = None

    def __init__(
        self, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Borrows arrays of NumPy, SciPy or torch, and tensors of other models, to `convert`."""
        self._held = _built(tensors, metadata, is_kept=True)
        self._decoding = functools.cache(self._held.decoded)

    @classmethod
    def _of(cls, native: _native.Model, is_decoded: bool = False) -> Self:
        model = cls.__new__(cls)
        model._held = native
        model._decoding = None if is_decoded else functools.cache(native.decoded)
        return model

    @property
    def _native(self) -> _native.Model:
        held = self._held
        if held is None:
            raise fault("python.closed", "the model is closed")
        return held

    @property
    def format(self) -> str | None:
        return self._native.format

    @property
    def architecture(self) -> str | None:
        return self._edited().architecture

    @property
    def metadata(self) -> dict[str, Any]:
        """The keys, in stored order. Changes reach every later job, but not the source's files."""
        native = self._native
        if self._keys is None:
            self._keys = native.metadata()
        return self._keys

    @property
    def side_files(self) -> dict[str, bytes]:
        """The files that came with the weights, such as `config.json`. They may be changed too."""
        native = self._native
        if self._files is None:
            self._files = dict(native.side_files())
        return self._files

    def _edited(self) -> "_NativeModel":
        """The model with the changes that were made to `metadata` and `side_files`."""
        native = self._native
        keys: list[tuple[str, Any]] = []
        files: list[tuple[str, bytes | None]] = []
        if self._keys is not None:
            with importing:
                from ._metadata import retyped

            gone, changed = _changes(native.metadata(), self._keys)
            keys += [(key, None) for key in gone]
            keys += [(k, retyped(k, self._keys[k], native.key_type(str(k)))) for k in changed]
        if self._files is not None:
            gone, changed = _changes(dict(native.side_files()), self._files)
            files += [(name, None) for name in gone]
            for name in changed:
                if not isinstance(name, str) or not isinstance(self._files[name], bytes):
                    raise fault("python.type", f"side file {name!r} needs a name and bytes")
                files.append((name, self._files[name]))
        return native.edited(keys, files) if keys or files else native

    @property
    def notes(self) -> list[str]:
        """What opening found worth telling. The text may quote the file."""
        return self._native.notes

    def decoded(self) -> Self:
        """The model with each weight that is stored as several tensors, as GPTQ's are, as one."""
        return self._of(self._edited().decoded(), is_decoded=True)

    def numpy(
        self,
        names: Iterable[str] | None = None,
        *,
        dtype: DType | None = None,
        threads: int | None = None,
        progress: Progress = None,
    ) -> "dict[str, Array]":
        """Loads all tensors, or those named, into writable arrays.

        `dtype` loads the decoded model with every float cast to it, and leaves integers alone.
        """
        with importing:
            from . import _arrays

        chosen = self._chosen(names, dtype)
        arrays = _arrays.load(list(chosen.values()), float_name(dtype), threads, progress)
        return dict(zip(chosen, arrays, strict=True))

    def torch(
        self,
        names: Iterable[str] | None = None,
        *,
        device: "Device" = "cpu",
        dtype: DType | None = None,
        threads: int | None = None,
        progress: Progress = None,
    ) -> "dict[str, pytorch.Tensor]":
        """Like `numpy`, into a state dict on `device`."""
        with importing:
            from . import _torch

        chosen = self._chosen(names, dtype)
        tensors = _torch.load(list(chosen.values()), device, float_name(dtype), threads, progress)
        return dict(zip(chosen, tensors, strict=True))

    def _chosen(
        self, names: Iterable[str] | None, dtype: DType | None
    ) -> "dict[str, _NativeTensor]":
        model = self._native if dtype is None else self._edited().decoded()
        names = [names] if isinstance(names, str) else names
        tensors = model.tensors() if names is None else map(model.tensor, names)
        return {tensor.name: tensor for tensor in tensors}

    def close(self) -> None:
        """Lets go of the files. Tensors and views that were taken keep theirs."""
        self._held = self._decoding = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, name: str) -> Tensor:
        if not isinstance(name, str):
            raise fault("tensor.missing", f"no tensor is called {name!r}", None, MissingTensorError)
        return Tensor._of(self._native.tensor(name), self._decoding)

    def __iter__(self) -> Iterator[str]:
        return (tensor.name for tensor in self._native.tensors())

    def __len__(self) -> int:
        return len(self._native.tensors())

    def __repr__(self) -> str:
        return f"Model({self.format}, {len(self)} tensors)" if self._held else "Model(closed)"


_NativeModel = _native.Model
_NativeTensor = _native.Tensor


def _changes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The names that are gone, and those that are new or have another value."""
    changed = [name for name in now if name not in stored or not _is_same(stored[name], now[name])]
    return [name for name in stored if name not in now], changed


def _is_same(stored: Any, now: Any) -> bool:
    """Unlike `==`, this tells 1 from True, takes NaN for itself, and has an answer for arrays."""
    if type(stored) is not type(now):
        return False
    if isinstance(now, dict):
        stored, now = list(stored.items()), list(now.items())
    if isinstance(now, list | tuple):
        return len(stored) == len(now) and all(map(_is_same, stored, now))
    return bool(stored == now or (stored != stored and now != now))


def for_one_call(tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> Model:
    """A model that ends with the user's call, and so may read torch's memory directly."""
    return Model._of(_built(tensors, metadata, is_kept=False))


def _built(
    tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None, is_kept: bool
) -> _native.Model:
    with importing:
        from ._metadata import typed

    if not isinstance(tensors, Mapping) or not isinstance(metadata or {}, Mapping):
        raise fault("python.type", "tensors and metadata must be mappings from names")
    keys = [(key, typed(key, value)) for key, value in (metadata or {}).items()]
    return _native.Model([borrowed(*item, is_kept) for item in tensors.items()], keys)


def open(
    source: Path | bytes | bytearray | memoryview,
    *,
    store: Path | Iterable[Path] = (),
    side_file: Words = (),
    config: Path | None = None,
    stream: bool = False,
    digests: bool = True,
    progress: Progress = None,
) -> Model:
    """Opens a file, a shard, an index, a folder, an address or a file's bytes. Reads headers only.

    `store` is where else to look for the shards of a `.zt`. `progress` hears of downloads.
    `stream` reads an `hf://` source in place, as `https://` and `s3://` ones always are.
    `side_file` has patterns for more files of a folder than those that loaders read.
    `config` is a folder with the config and tokenizer of weights that were saved without them.
    With `digests=False`, what is read is not checked against the digests that the files have.
    """
    stores = store if isinstance(store, str | os.PathLike) else list(store)
    keywords = {"store": stores, "side_file": side_file, "config": config, "digests": digests}
    if not isinstance(source, str | os.PathLike):
        return Model._of(_native.Model.from_bytes(as_bytes(source), keywords))
    with listening(progress) as listener:
        return Model._of(_native.Model.open(source, keywords, stream, listener))
