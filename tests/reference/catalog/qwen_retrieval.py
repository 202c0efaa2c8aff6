import json

import tiny_models as tiny
import torch
from safetensors.torch import load_file, save_file

from catalog import Row, noise, text


def change_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def change_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


# The ids of the two answers, in place of ordinary tokens.
ANSWERS = {"yes": 620, "no": 621}


def as_reranker(folder):
    (folder / "README.md").write_text("# Qwen3-Reranker-0.6B\n")
    tokenizer = tiny.Tokenizer.from_file(str(folder / "tokenizer.json"))
    known = tokenizer.get_vocab()
    spare = [f"<{index}>" for index in range(len(known), ANSWERS["yes"])]
    assert not ANSWERS.keys() & known.keys()
    tokenizer.add_tokens([*spare, *ANSWERS])
    assert {word: tokenizer.token_to_id(word) for word in ANSWERS} == ANSWERS
    tokenizer.save(str(folder / "tokenizer.json"))


def chances(model, ids):
    return model(input_ids=ids).logits[0, -1, list(ANSWERS.values())].softmax(-1)


PROJECTION = noise("linear", (48, 64)).bfloat16()


def with_projection(folder):
    change_weights(folder, lambda weights: weights | {"linear.weight": PROJECTION})
    own = {"auto_map": {"AutoModel": "modeling.Model"}, "use_bidirectional_attention": True}
    change_config(folder, lambda config: config | own)


def projected(model, ids):
    everywhere = torch.zeros(1, 1, ids.shape[1], ids.shape[1])
    return model.model(input_ids=ids, attention_mask=everywhere)[0] @ PROJECTION.float().T


MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"},
]
TIED = text(head_dim=32, tie_word_embeddings=True)
KEPT_HEAD = {"output.weight": "we keep it", "general.size_label": "ours counts that matrix"}
RERANKER = {"prepare": as_reranker, "output": "pooled", "expected": chances, "back": False}

ROWS = {
    "embedding": Row(
        "Qwen3Model",
        TIED,
        "qwen2",
        files={"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode_lasttoken": True}},
        output="pooled",
        expected=lambda model, ids: model.base_model(input_ids=ids)[0][0, -1],
    ),
    "projected": Row(
        "Qwen3ForCausalLM",
        TIED,
        "qwen2",
        prepare=with_projection,
        output="embeddings",
        expected=projected,
        back=False,
    ),
    "reranker": Row("Qwen3ForCausalLM", TIED, "qwen2", **RERANKER),
    "untied_reranker": Row(
        "Qwen3ForCausalLM",
        text(head_dim=32),
        "qwen2",
        differs=KEPT_HEAD,
        **RERANKER,
    ),
}
