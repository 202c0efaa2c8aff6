"""llama.cpp's own vocabulary files: after the way back, transformers gives their recorded ids."""

import struct

import gguf
import numpy as np
import pytest
import transformers
from conftest import required_path

MODELS = required_path("LLAMA_CPP_SOURCE") / "models"
NAMES = sorted(path.name.split(".")[0][len("ggml-vocab-") :] for path in MODELS.glob("*.gguf.out"))
SEPARATOR = "\n__ggml_vocab_test__\n"
STRING, ARRAY = 8, 9
WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


def stored_keys(raw):
    """Each key's bytes. gguf's reader takes a minute over vocabularies of this size."""

    def end(at, kind, count=1):
        if kind == ARRAY:
            return end(at + 12, *struct.unpack_from("<IQ", raw, at))
        if kind != STRING:
            return at + WIDTHS[kind] * count
        for _ in range(count):
            at += 8 + struct.unpack_from("<Q", raw, at)[0]
        return at

    at, keys = 24, {}
    for _ in range(struct.unpack_from("<Q", raw, 16)[0]):
        value = end(at, STRING)
        after = end(value + 4, *struct.unpack_from("<I", raw, value))
        keys[raw[at + 8 : value].decode()], at = raw[at:after], after
    return keys


def model_around(vocabulary, path):
    """Writes the smallest llama that has the name and the tokenizer of `vocabulary`."""
    keys = stored_keys(vocabulary.read_bytes())
    (rows,) = struct.unpack_from(
        "<Q", keys["tokenizer.ggml.tokens"], 16 + len("tokenizer.ggml.tokens")
    )
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 1, "attention.head_count": 1, "context_length": 512}
    for key, size in (sizes | {"embedding_length": 2, "feed_forward_length": 2}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {"token_embd": (rows, 2), "output_norm": 2, "blk.0.attn_norm": 2, "blk.0.ffn_norm": 2}
    matrices = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down"
    for name, shape in (shapes | {f"blk.0.{name}": (2, 2) for name in matrices.split()}).items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    taken = [keys[key] for key in keys if key.startswith(("tokenizer.", "general.name"))]
    # One more key keeps the tensors aligned.
    filler = struct.pack("<Q", 19) + b"general.description" + struct.pack("<I", STRING)
    length = -(sum(map(len, taken)) + len(filler) + 8) % 32
    taken.append(filler + struct.pack("<Q", length) + b" " * length)
    raw = path.read_bytes()
    count = struct.pack("<Q", struct.unpack_from("<Q", raw, 16)[0] + len(taken))
    path.write_bytes(raw[:16] + count + b"".join(taken) + raw[24:])
    return path


def test_the_vocabularies_are_there():
    assert {"llama-spm", "llama-bpe", "bert-bge", "falcon"} < set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_every_text_tokenizes_alike_after_the_way_back(weigh, tmp_path, name):
    vocabulary = MODELS / f"ggml-vocab-{name}.gguf"
    convert = ["convert", model_around(vocabulary, tmp_path / "a.gguf"), f"{tmp_path}/back/"]
    weigh(*convert, "--no-sync")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    texts = vocabulary.with_suffix(".gguf.inp").read_bytes().decode()
    texts = texts.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = vocabulary.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) >= 46
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split())), (
            text
        )
