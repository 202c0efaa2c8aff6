"""The jobs that the `weigh` command also has. A keyword is the flag of the same name."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from . import _native
from ._errors import fault, refused, warn
from ._importing import importing
from ._model import Model, for_one_call
from ._options import SaveOptions
from ._progress import listening
from ._reports import Diff, Report, TensorStats, Verification
from ._types import DType, Path, Progress, Size, Source, Tokenizer, TorchModule, Words, type_name

_Result = TypeVar("_Result", Report, Verification, Diff)
#: An embedding or a layer, as transformers names them.
_TRANSFORMERS_NAME = re.compile(
    r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|lm_head)\.weight$"
    r"|(^|\.)(layers?|h)\.\d+\."
    r"(self_attn\.(q|qkv|o)_proj|mlp\.\w+_proj|attn\.c_attn|attention\.self)\."
)


def convert(
    source: Source | TorchModule,
    destination: Path,
    *,
    format: str | None = None,
    dtype: DType | None = None,
    embed_dtype: str | None = None,
    lora: Source | Sequence[Source] = (),
    exclude: Words = (),
    rename: Mapping[str, str] | Words = (),
    chat_template: Path | None = None,
    raw: bool = False,
    allow_loss: Words = (),
    pre_tokenizer: str | None = None,
    config: Path | None = None,
    tokenizer: Path | Tokenizer | None = None,
    mmproj: Path | None = None,
    no_mmproj: bool = False,
    mmproj_type: str | None = None,
    release: bool = False,
    wrap: bool = False,
    envelope: bool = True,
    no_envelope: bool = False,
    max_shard_size: Size | None = None,
    align: Size | None = None,
    compress: bool = False,
    base: Source | None = None,
    append: bool = False,
    stream: bool = False,
    dry_run: bool = False,
    verify: bool = False,
    force: bool = False,
    sync: bool = True,
    no_sync: bool = False,
    quant: Words = (),
    size: Size | Sequence[Size] = (),
    bpw: float | str | Sequence[float] = (),
    calibration: Path | None = None,
    group_size: int | None = None,
    pure: bool = False,
    imatrix: Path | None = None,
    include_weights: Words = (),
    exclude_weights: Words = (),
    allow_requantize: bool = False,
    leave_output_tensor: bool = False,
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    tensor_type: Mapping[str, str] | Words = (),
    tensor_type_file: Path | Sequence[Path] = (),
    prune_layers: int | str | Sequence[int | str] = (),
    keep_split: bool = False,
    override_kv: Mapping[str, str] | Words = (),
    worker: str | None = None,
    finish: bool = False,
    resume: bool = False,
    side_file: Words = (),
    digests: bool = True,
    no_digests: bool = False,
    store: Path | Sequence[Path] = (),
    memory: Size | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Writes a model in another format, casting, merging or quantizing it on the way.

    Args:
        source: A path, an address, a `Model`, a dict of arrays, or a transformers or peft model.
        destination: A file, whose extension names the format, or a folder ending in `/`.
        format: Writes this format, whatever the extension.
        dtype: Casts every float tensor, and decodes every quantized one, to this type.
        embed_dtype: How a `.trit` stores dense matrices: `f32`, `bf16` or `keep`.
        lora: Adapters to merge. A path may end in `:SCALE`.
        exclude: Leaves out the tensors whose names contain one of these, or match its `*` and `?`.
        rename: Replaces matches in tensor names, as `{"^module[.]": ""}`. `$1` is the first group.
        chat_template: A Jinja or JSON file, whose template replaces the model's.
        raw: Keeps the tensors' own names instead of mapping the architecture.
        allow_loss: Converts although these are lost. A refusal gives the name.
        pre_tokenizer: llama.cpp's name for a pre-tokenizer that is not recognised.
        config: Takes the config and the tokenizer from this folder, for weights without them.
        tokenizer: Takes the tokenizer's files from this folder, or from this transformers object.
        mmproj: Where a multimodal model's projector goes, instead of `mmproj-NAME.gguf`.
        no_mmproj: Leaves the projector out.
        mmproj_type: The type of its matrices: `f32`, `f16`, `bf16` or `q8_0`.
        release: Also writes `SHA256SUMS`, a `README.md` and an Ollama `Modelfile`.
        wrap: Carries tensors that the format cannot hold as bytes, to come back exactly.
        envelope: Keeps what the format cannot say in one extra key. `no_envelope` is its opposite.
        max_shard_size: Splits the output into files of at most this size, such as `"2GB"`.
        align: Starts each tensor at a multiple of this many bytes.
        compress: Compresses a `.zt`.
        base: The `.zt` to write an overlay on, or the model that an adapter adapts.
        append: Adds to the existing `.zt`, as a new generation.
        stream: Reads an `hf://` source in place, without filling the cache.
        dry_run: Gives the plan's report, and writes nothing.
        verify: Reads the output back and compares it with the plan before publishing it.
        force: Replaces an existing output, unless it is an input.
        sync: Waits until the output is on the disk. `no_sync` is its opposite.
        quant: A llama.cpp mix, such as `"q4_k_m"`; or several, if `destination` has `{quant}`.
        size: Chooses each tensor's type so that the file has this size. Several make a set.
        bpw: Likewise, for this many bits per weight.
        calibration: Statistics from `calibrate`, for the choice of types and for the encoders.
        group_size: How many weights share a scale, for MLX and `w4a16`.
        pure: Gives every matrix the mix's base type.
        imatrix: An importance matrix from `llama-imatrix`.
        include_weights: Uses that matrix only for tensors whose names hold one of these.
        exclude_weights: Does not use it for those.
        allow_requantize: Quantizes tensors that are quantized already.
        leave_output_tensor: Keeps `output.weight` as it is.
        output_tensor_type: The type of `output.weight`.
        token_embedding_type: The type of `token_embd.weight`.
        tensor_type: Types by regular expression, as `{"ffn_down": "q8_0"}`. The first match wins.
        tensor_type_file: Files of more such rules, each `PATTERN=TYPE`.
        prune_layers: Leaves these layers out, such as `"20-23"`, and renumbers the rest.
        keep_split: Splits the output as the source is split.
        override_kv: Keys to set, as `{"general.name": "str:Mine"}`; or `int:`, `float:`, `bool:`.
        worker: `"I/N"` writes only that worker's share of the shards, and publishes nothing.
        finish: Checks the shards that the workers wrote, and publishes them.
        resume: Keeps the finished shards of an earlier attempt at the same plan.
        side_file: Also takes the folder's files whose names match these, with `*` or `?`.
        digests: Checks the input against the digests that it has. `no_digests` is its opposite.
        store: More folders in which to look for the shards or the base of a `.zt`.
        memory: Keeps tensor data in memory to about this much.
        threads: Uses at most this many threads.
        progress: `True` for a bar, or a function of the bytes done and the bytes in all.
    """
    keywords = dict(locals())
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module):
        with importing:
            from . import _live

        keywords |= _live.as_keywords(source, keywords, format_for(destination, format))
    elif isinstance(source, Mapping):
        keywords["source"] = source = source if isinstance(source, Model) else for_one_call(source)
        if not (raw or wrap):
            _check_names(source, format_for(destination, format))
    return _convert(keywords)


def merge(
    sources: Sequence[Source],
    destination: Path,
    *,
    method: str = "linear",
    weights: Sequence[float] | str = (),
    **options: Unpack[SaveOptions],
) -> Report:
    """Merges models of one architecture, converting or quantizing the result on the way.

    Args:
        sources: Paths, addresses, `Model`s or dicts of arrays. The first gives the result its
            config and tokenizer.
        destination: As in `convert`.
        method: `linear`, `slerp` for two models, or `task_arithmetic` with `base=`.
        weights: One for each source. Except in task arithmetic, they are divided by their sum.
        options: The keywords of `convert`. `base` is the model that the sources were tuned from.
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise fault("python.option", "sources takes a list of models")
    first, *others = sources
    given = inspect.signature(convert).bind(first, destination, **options)
    given.apply_defaults()
    if isinstance(first, Mapping) and not (options.get("raw") or options.get("wrap")):
        model = first if isinstance(first, Model) else for_one_call(first)
        _check_names(model, format_for(destination, options.get("format")))
    texts = weights if isinstance(weights, str) else [str(float(weight)) for weight in weights]
    return _convert({**given.arguments, "others": others, "method": method, "weights": texts})


def _convert(keywords: dict[str, Any]) -> Report:
    if keywords["dtype"] is not None:
        keywords["dtype"] = type_name(keywords["dtype"])
    if isinstance(bpw := keywords["bpw"], int | float | list | tuple):
        keywords["bpw"] = [*map(str, bpw if isinstance(bpw, list | tuple) else [bpw])]
    for name in "tensor_type", "override_kv", "rename":
        if isinstance(pairs := keywords[name], Mapping):
            keywords[name] = [f"{key}={value}" for key, value in pairs.items()]
    report, notes = _run(_native.convert, keywords)
    return _result(Report, {**report, "notes": notes})


def verify(
    source: Source,
    *,
    store: Path | Sequence[Path] = (),
    memory: Size | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Verification:
    """Runs every check that the format allows. A wrong file is a result, not an exception.

    The keywords are those of `convert`.
    """
    return _result(Verification, _run(_native.verify, dict(locals()))[0])


def diff(
    before: Source,
    after: Source,
    pattern: str | None = None,
    *,
    tolerance: float | None = None,
    html: Path | None = None,
    force: bool = False,
    sync: bool = True,
    no_sync: bool = False,
    side_file: Words = (),
    digests: bool = True,
    no_digests: bool = False,
    store: Path | Sequence[Path] = (),
    memory: Size | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Diff:
    """Compares two models by their values, across types and formats.

    With `pattern`, as in `stats`, only those tensors are compared. A tensor whose relative error is
    at most `tolerance` is no difference. `html` names a web page to write, which draws the error by
    layer and kind of tensor. The other keywords are those of `convert`.
    """
    report, _ = _run(_native.diff, dict(locals()))
    # JSON, which has no number for infinity, spells it as a string.
    for row in report, *report["layers"], *report["changed"]:
        for name in row.keys() & {"max_error", "relative_error"}:
            row[name] = None if row[name] is None else float(row[name])
    return _result(Diff, report)


def stats(
    source: Source,
    pattern: str = "",
    *,
    digests: bool = True,
    no_digests: bool = False,
    store: Path | Sequence[Path] = (),
    memory: Size | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> dict[str, TensorStats]:
    """Each tensor's range, mean, deviation, zeros, non-finite counts and histogram.

    `pattern` is a part of a name, or a whole one with `*` and `?`. The keywords are those of
    `convert`.
    """
    report, _ = _run(_native.stats, dict(locals()))
    return {row["name"]: row for row in report["tensors"]}


def id(
    source: Source,
    *,
    parts: str | None = None,
    algorithm: str = "sha256",
    store: Path | Sequence[Path] = (),
    memory: Size | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> str:
    """A digest of the tensors that is the same in every format.

    It leaves keys and side files out, and trusts the digests that a file states, which `verify`
    checks. `parts` hashes the tensors' bytes, with `xxh3` or `sha256`; by default as a `.zt`
    states, or else with `xxh3`. `algorithm` hashes the whole. The other keywords are `convert`'s.
    """
    return str(_run(_native.id, dict(locals()))[0]["id"])


def format_for(filename: Path, format: str | None) -> str:
    """What `save_file` writes. As upstream, a name that says nothing gets safetensors."""
    named = None if isinstance(filename, bytes | None) else _native.format_of(filename)
    return str(format or named or "safetensors").lower()


def save_file(model: Model, filename: Path, options: SaveOptions) -> None:
    format = format_for(filename, options.get("format"))
    options = {"force": True, **options, "format": format}
    warn(convert(model, filename, **options).notes)


def save(model: Model, format: str, raw: bool = False) -> bytes:
    if not raw:
        _check_names(model, format.lower())
    data, notes = model._native.to_bytes(format, raw)
    warn(notes)
    return data


def _check_names(model: Model, format: str) -> None:
    """Refuses a GGUF of a transformers model's arrays, with no config to map their names by."""
    if format != "gguf" or model.format is not None or "config.json" in model.side_files:
        return
    if name := next(filter(_TRANSFORMERS_NAME.search, model), None):
        raise refused(
            "python.unmapped",
            "llama.cpp cannot load a GGUF with transformers' names. For llama.cpp, pass convert "
            "the model itself and tokenizer=, or the folder that save_pretrained writes. "
            "To store the tensors for another reader, pass raw=True",
            name,
        )


def _result(kind: type[_Result], report: Mapping[str, Any]) -> _Result:
    names = (entry.name for entry in dataclasses.fields(kind))
    return kind(**{name: report[name] for name in names if name in report})


def _run(job: Callable[..., tuple[Any, list[str]]], given: dict[str, Any]) -> tuple[Any, list[str]]:
    for name in given.keys() & {"digests", "envelope", "sync"}:
        if (is_on := given.pop(name)) not in (True, False, None):
            raise fault("python.option", f"{name} takes True or False, not {is_on!r}")
        given[f"no_{name}"] = given[f"no_{name}"] or (is_on is not None and not is_on)
    with listening(given.pop("progress")) as listener:
        return job({name: _with_native_models(value) for name, value in given.items()}, listener)


def _with_native_models(value: Any) -> Any:
    if isinstance(value, Mapping):
        return (value if isinstance(value, Model) else for_one_call(value))._edited()
    return [*map(_with_native_models, value)] if isinstance(value, list | tuple) else value
