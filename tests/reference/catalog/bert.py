from catalog import Row, text

SETTINGS = text(num_key_value_heads=..., bos_token_id=None, eos_token_id=None)
LABELS = {"id2label": {0: "against", 1: "neutral", 2: "for"}}
ROBERTA = SETTINGS | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "type_vocab_size": 1}
DISTILLED = {"vocab_size": 640, "dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4}
RANKS = {"*.pooling_type": "the reference leaves it to the caller to ask for scores"}
MASK = dict.fromkeys(
    [f"tokenizer.ggml.{key}" for key in ("tokens", "scores", "token_type", "mask_token_id")],
    "the reference has a filler in place of <mask>",
) | {"tokenizer.ggml.seperator_token_id": "the reference does not separate a pair's texts"}


def hidden(model, ids):
    return model.base_model(input_ids=ids)[0]


def encoder(model_class, settings, tokenizer="wordpiece", **more):
    return Row(model_class, settings, tokenizer, output="embeddings", expected=hidden, **more)


def classifier(model_class, settings, tokenizer="wordpiece", differs=None, **more):
    differs = RANKS | (differs or {})
    return Row(model_class, settings | LABELS, tokenizer, output="pooled", differs=differs, **more)


ROWS = {
    "bert": encoder("BertModel", SETTINGS),
    "masked": encoder("BertForMaskedLM", SETTINGS),
    "classifier": classifier(
        "BertForSequenceClassification",
        SETTINGS,
        differs=dict.fromkeys(
            ["cls.weight", "cls.bias", "general.size_label"], "the reference drops the pooler"
        ),
    ),
    "roberta": encoder("RobertaModel", ROBERTA, "roberta-bpe"),
    "roberta-classifier": classifier("RobertaForSequenceClassification", ROBERTA, "roberta-bpe"),
    "xlm-roberta": encoder("XLMRobertaModel", ROBERTA, "xlm-roberta", differs=MASK),
    "xlm-roberta-classifier": classifier(
        "XLMRobertaForSequenceClassification", ROBERTA, "xlm-roberta", MASK
    ),
    "camembert": encoder(
        "CamembertModel",
        ROBERTA,
        "camembert",
        no_reference="it takes the tokenizer for WordPiece, and the positions for BERT's",
    ),
    "distilbert": encoder("DistilBertForMaskedLM", DISTILLED),
    "distilbert-classifier": classifier(
        "DistilBertForSequenceClassification",
        DISTILLED,
        differs=dict.fromkeys(
            ["cls.weight", "cls.bias", "cls.output.weight", "bert.classifier.activation"],
            "the reference's file has a tanh in place of the ReLU",
        ),
    ),
}
