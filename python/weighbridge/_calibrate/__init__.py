"""Calibration: what a model's matrices see and how much their errors matter, on some text.

Importing this imports torch and transformers.
"""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from .._errors import fault
from .._hf_names import class_of
from .._model import Model
from . import gguf, text
from .layers import LayeredModel
from .watch import Watcher

#: Gradients take twice as long again, and need fewer tokens: a quarter, and at least these.
_LEAST_GRADIENT_TOKENS = 4096
#: The weights are loaded once for each batch. With experts that takes longer for each token.
_BATCH_TOKENS, _BATCH_TOKENS_WITH_EXPERTS = 512, 4096


def measure(
    source: Model,
    corpus: Path | None,
    tokens: int,
    device: str | None,
    report: Callable[[int, int], object],
) -> Model:
    """The statistics, as the tensors and keys of their file."""
    native, matrices = source._edited().to_calibrate()
    checkpoint = Model._of(native, is_decoded=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in checkpoint.side_files.items():
            if "/" not in name and not name.endswith(".py"):
                (Path(folder) / name).write_bytes(content)
        settings = transformers.PreTrainedConfig.get_config_dict(folder)[0]
        model_class = class_of(settings, "calibrate.class")
        config = model_class.config_class.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    model = LayeredModel(checkpoint, model_class, config, torch.device(device))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if corpus is None:
            chunks = text.sampled(model, tokenizer, tokens, lambda done: report(done, 2 * tokens))
        else:
            chunks = text.read(corpus, tokenizer, tokens, model.context)
        start, total = (tokens, 2 * tokens) if corpus is None else (0, chunks.numel())
        watcher = _run(
            model, chunks, lambda share: report(start + int(share * (total - start)), total)
        )
    dataset = corpus.name if corpus else "sampled from the model"
    return gguf.file(watcher, matrices, model.parameter_of, chunks, dataset)


def _run(model: LayeredModel, chunks: torch.Tensor, report: Callable[[float], object]) -> Watcher:
    size = _BATCH_TOKENS_WITH_EXPERTS if model.has_experts else _BATCH_TOKENS
    batches = chunks.split(max(1, size // chunks.shape[1]))
    wanted = max(_LEAST_GRADIENT_TOKENS, chunks.numel() // 4)
    period = max(1, chunks.numel() // wanted)
    # In forward passes: a backward pass computes each layer again.
    work = [3 if index % period == 0 else 1 for index in range(len(batches))]
    watcher, done = Watcher(model.hidden_size), 0

    def advance() -> None:
        nonlocal done
        done += 1
        report(min(1.0, done / (sum(work) * max(1, model.depth))))

    for batch, passes in zip(batches, work, strict=True):
        with torch.set_grad_enabled(passes > 1):
            output = model.run(batch, watcher, advance)
            # Some models mask logits with negative infinity.
            if not math.isfinite(output.detach().max().item()):
                raise fault("calibrate.non_finite", "the model's output is not finite")
            if passes > 1:
                watcher.gradient_tokens += batch.numel()
                output.backward(_random_gradient(output.detach(), model.has_logits))
                for _ in range(model.depth):
                    advance()
        del output
    report(1.0)
    return watcher


def _random_gradient(output: torch.Tensor, are_logits: bool) -> torch.Tensor:
    """One whose expected square gives the divergence that a small change of `output` causes."""
    if not are_logits:
        return torch.randn_like(output) / output.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    # That of the loss, with labels drawn from the model itself: its Fisher information.
    gradient = output.softmax(-1)
    for rows in gradient.flatten(0, -2).split(64):
        rows[torch.arange(len(rows)), torch.multinomial(rows, 1)[:, 0]] -= 1
    return gradient
