"""Published checkpoints complete a text in llama.cpp as they do in transformers."""

import tiny_models as tiny
import torch
import transformers

PROMPT = "The capital of France is Paris, and the capital of Italy is"
NEW_TOKENS = 16


def test_pythia(weigh, tmp_path):
    """The reference converter fails on its `rotary_pct`, so transformers is the only judge."""
    folder = tiny.download("EleutherAI/pythia-160m")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
    assert len(ids) == prompt.input_ids.shape[1] + NEW_TOKENS

    weigh("convert", folder, output := tmp_path / "model.gguf")
    greedy = ["-n", NEW_TOKENS, "--temp", 0, "-no-cnv", "-c", 256, *tiny.EXACT]
    completed = tiny.run("llama-completion", "-m", output, "-p", PROMPT, *greedy)
    output.unlink()
    assert completed.strip() == tokenizer.decode(ids).strip()
