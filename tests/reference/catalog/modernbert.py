import tiny_models as tiny

from catalog import text
from catalog.bert import classifier, encoder

SETTINGS = text(num_key_value_heads=..., num_hidden_layers=4, local_attention=8)
SETTINGS |= {"cls_token_id": 1, "sep_token_id": 2, "layer_norm_eps": 1e-5}
SETTINGS |= {"global_attn_every_n_layers": 2}


def as_published(folder):
    newer = ["rope_parameters", "layer_types"]
    tiny.edit_json(folder / "config.json", newer, global_rope_theta=5e3, local_rope_theta=1e2)


ROWS = {
    "modernbert": encoder("ModernBertModel", SETTINGS, "roberta-bpe", prepare=as_published),
    "masked": encoder(
        "ModernBertForMaskedLM",
        SETTINGS | {"hidden_activation": "silu"},
        "roberta-bpe",
        no_reference="it has no name for the bias of the masked model's head",
    ),
    "classifier": classifier("ModernBertForSequenceClassification", SETTINGS, "roberta-bpe"),
    "mean": classifier(
        "ModernBertForSequenceClassification",
        SETTINGS | {"classifier_pooling": "mean", "classifier_activation": "silu"},
        "roberta-bpe",
    ),
}
