"""Published encoders against the reference converter, and in llama.cpp against transformers."""

from fnmatch import fnmatchcase

import numpy as np
import tiny_models as tiny
import torch
import transformers
from conversions import ALWAYS_OURS, probe
from gguf_file import read


def differences(weigh, folder, tmp_path, pre=None, *flags):
    """Our file, and the names of the keys and tensors that differ from the reference's."""
    ours = tmp_path / "ours.gguf"
    weigh("convert", folder, ours, "--dtype", "f32", "--no-sync", *flags)
    theirs = tiny.reference_convert(folder, tmp_path / "theirs.gguf", "f32", pre)
    own, other = ({**keys, **tensors} for keys, tensors in map(read, (ours, theirs)))
    names = {name for name in {*own, *other} if own.get(name) != other.get(name)}
    spared = [*ALWAYS_OURS, "general.*"]
    return ours, {name for name in names if not any(fnmatchcase(name, it) for it in spared)}


def same_ids(path, folder, text):
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert probe("llama-probe", path, "tokens", given=text.encode(), dtype=np.int32).tolist() == ids
    return torch.tensor([ids])


def test_flan_t5(weigh, tmp_path):
    folder = tiny.download("google/flan-t5-small")
    ours, differing = differences(weigh, folder, tmp_path)
    # The reference has fillers in place of the hundred <extra_id_N>.
    assert differing == {f"tokenizer.ggml.{key}" for key in ("tokens", "scores", "token_type")}
    ids = same_ids(ours, folder, "Translate to German: ﬁve  cafés are <extra_id_0> open.")
    model = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    with torch.inference_mode():
        expected = model(input_ids=ids, labels=ids).logits.numpy().ravel()
    assert (
        tiny.relative_error(probe("llama-probe", ours, "logits", *ids[0].tolist()), expected) < 1e-3
    )


def test_a_reranker(weigh, tmp_path):
    folder = tiny.download("cross-encoder/ms-marco-MiniLM-L6-v2")
    assert b"token_type_ids" in weigh("convert", folder, tmp_path / "no.gguf", code=2).stderr
    loss = "--allow-loss=token_type_ids"
    ours, differing = differences(weigh, folder, tmp_path, "jina-v2-en", loss)
    # The reference drops the pooler, and so gives other scores.
    assert differing == {"cls.weight", "cls.bias", "bert.pooling_type"}
    ids = same_ids(ours, folder, "How many people live in Berlin? [SEP] About 3.5 million.")
    model = transformers.BertForSequenceClassification.from_pretrained(folder)
    with torch.inference_mode():
        expected = model(ids).logits.numpy().ravel()
    np.testing.assert_allclose(
        probe("llama-probe", ours, "pooled", *ids[0].tolist()), expected, 5e-3
    )
