"""The keywords of `convert`, for the functions that pass them on."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from ._types import DType, Path, Progress, Size, Source, Tokenizer, Words


class ConvertOptions(TypedDict, total=False):
    format: str | None
    dtype: DType | None
    embed_dtype: str | None
    lora: Source | Sequence[Source]
    exclude: Words
    rename: Mapping[str, str] | Words
    chat_template: Path | None
    raw: bool
    allow_loss: Words
    pre_tokenizer: str | None
    config: Path | None
    tokenizer: Path | Tokenizer | None
    mmproj: Path | None
    no_mmproj: bool
    mmproj_type: str | None
    release: bool
    wrap: bool
    envelope: bool
    no_envelope: bool
    max_shard_size: Size | None
    align: Size | None
    compress: bool
    base: Source | None
    append: bool
    stream: bool
    dry_run: bool
    verify: bool
    force: bool
    sync: bool
    no_sync: bool
    quant: Words
    size: Size | Sequence[Size]
    bpw: float | str | Sequence[float]
    calibration: Path | None
    group_size: int | None
    pure: bool
    imatrix: Path | None
    include_weights: Words
    exclude_weights: Words
    allow_requantize: bool
    leave_output_tensor: bool
    output_tensor_type: str | None
    token_embedding_type: str | None
    tensor_type: Mapping[str, str] | Words
    tensor_type_file: Path | Sequence[Path]
    prune_layers: int | str | Sequence[int | str]
    keep_split: bool
    override_kv: Mapping[str, str] | Words
    worker: str | None
    finish: bool
    resume: bool
    side_file: Words
    digests: bool
    no_digests: bool
    store: Path | Sequence[Path]
    memory: Size | None


class SaveOptions(ConvertOptions, total=False):
    threads: int | None
    progress: Progress
