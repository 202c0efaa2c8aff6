import tiny_models as tiny

from catalog import Row, text


def usual(family):
    model_class, tokenizer, settings = tiny.FAMILIES[family]
    return Row(model_class, text(**settings), tokenizer)


MINISTRAL3 = text(**tiny.FAMILIES["ministral3"][2])
# Tied, so that the way back can give a model with a head.
ENCODER = MINISTRAL3 | {"is_causal": False, "tie_word_embeddings": True}


def last_states(model, ids):
    return model.base_model(input_ids=ids)[0]


ROWS = {name: usual(name) for name in ("llama", "mistral", "mixtral", "ministral3", "smollm3")}
ROWS["ministral3-encoder"] = Row(
    "Ministral3Model", ENCODER, "tekken", output="embeddings", expected=last_states
)
