"""The tokens to calibrate on, as `[chunks, length]`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from .._errors import fault
from .layers import LayeredModel

#: No tokenizer makes one token of so many characters, on average.
_LONGEST_TOKEN = 16


def read(corpus: Path, tokenizer: Any, tokens: int, context: int) -> torch.Tensor:
    """The start of the text, cut as `llama-imatrix` cuts it."""
    try:
        with corpus.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_TOKEN * tokens)
    except UnicodeDecodeError as error:
        raise fault("calibrate.text", f"{str(corpus)!r} is not UTF-8 text") from error
    ids = tokenizer(text, verbose=False).input_ids[:tokens]
    if len(ids) < 2:
        raise fault("calibrate.text", f"{str(corpus)!r} has no text")
    length = min(context, len(ids))
    chunks = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    if ids[0] == tokenizer.bos_token_id:
        chunks[:, 0] = ids[0]
    return chunks


def sampled(
    model: LayeredModel, tokenizer: Any, tokens: int, report: Callable[[int], object]
) -> torch.Tensor:
    """What the model writes by itself, each text from one random token on."""
    if not model.has_logits or model.module.config.is_encoder_decoder:
        raise fault("calibrate.text", "this model writes no text by itself, so it needs some")
    model.room = model.free_memory() // 2
    # A model that does not fit is loaded for every step, so it takes few steps on many texts.
    together, length = (32, 256) if model.keeps_every_layer() else (128, 128)
    length = max(2, min(length, model.context, tokens))
    starts = torch.randint(min(len(tokenizer), model.vocabulary), (max(1, tokens // length), 1))
    if tokenizer("a").input_ids[0] == tokenizer.bos_token_id and length > 2:
        starts = torch.cat([torch.full_like(starts, tokenizer.bos_token_id), starts], 1)
    model.module.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=0, max_length=length, pad_token_id=0
    )
    done = 0

    def count(ids: Any, scores: Any) -> Any:
        nonlocal done
        done += len(ids)
        report(done)
        return scores

    def continued(ids: torch.Tensor) -> Any:
        mask = torch.ones_like(ids)
        return model.module.generate(ids, attention_mask=mask, logits_processor=[count]).cpu()

    with torch.no_grad():
        chunks = torch.cat([continued(ids) for ids in starts.to(model.device).split(together)])
    model.unload()
    return chunks
