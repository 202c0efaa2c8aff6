"""Published models against the reference converter's recorded output."""

import hashlib
import json

import pytest
from tiny_models import download, read_gguf, run


def assert_matches(path, fixture):
    expected = json.loads(fixture.read_text())
    keys, tensors = read_gguf(path)
    for name, (wire_type, value) in expected["keys"].items():
        our_type, ours = keys[name]
        if str(value).startswith("sha256:"):
            ours = "sha256:" + hashlib.sha256(json.dumps(ours).encode()).hexdigest()
        assert (our_type, ours) == (wire_type, value), name
    described = {
        name: [kind, dimensions, hashlib.sha256(data).hexdigest()]
        for name, (kind, dimensions, data) in tensors.items()
    }
    assert list(described.items()) == list(expected["tensors"].items())


def assert_completes(path):
    flags = ["-n", "16", "--temp", "0", "-no-cnv", "-t", "1"]
    assert "Paris" in run("llama-completion", "-m", path, "-p", "The capital of France is", *flags)


def test_smollm2_keeps_its_type(weigh, fixtures, smollm2, tmp_path):
    weigh("convert", smollm2, output := tmp_path / "smol.gguf")
    assert_matches(output, fixtures / "hf/smollm2-135m-bf16.json")
    assert_completes(output)
    output.unlink()


def test_smollm2_in_q4_k_m(weigh, fixtures, smollm2, tmp_path):
    weigh("convert", smollm2, output := tmp_path / "smol.gguf", "--quant", "q4_k_m")
    assert_matches(output, fixtures / "hf/smollm2-135m-q4_k_m.json")
    assert_completes(output)
    output.unlink()


@pytest.mark.parametrize(
    ("repository", "fixture"),
    [
        ("openai-community/gpt2", "gpt2-f16.json"),
        ("sentence-transformers/all-MiniLM-L6-v2", "all-minilm-l6-v2-f16.json"),
    ],
)
def test_published_model_in_f16(weigh, fixtures, tmp_path, repository, fixture):
    weigh("convert", download(repository), output := tmp_path / "model.gguf", "--dtype", "f16")
    assert_matches(output, fixtures / "hf" / fixture)
    output.unlink()
