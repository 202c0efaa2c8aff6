from catalog import text
from catalog.bert import encoder

# The reference fails on the class's own pooling, which is for classifiers.
SETTINGS = text(mask_token_id=3, classifier_pooling="mean")
UNUSED = {"eurobert.classifier.pooling_type": "llama.cpp has no classifier for this architecture"}

ROWS = {"eurobert": encoder("EuroBertModel", SETTINGS, "llama-bpe", differs=UNUSED)}
