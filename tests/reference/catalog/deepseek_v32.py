import tiny_models as tiny

from catalog import Row, text
from catalog.deepseek import INDEXER, PLAIN_ROPE, ROUTED, add_mtp_layer

SETTINGS = text(**tiny.LATENT | ROUTED | INDEXER)
SHARING = {"num_hidden_layers": 4, "index_topk_pattern": "FSFS"}
# The reference asserts a setting that transformers no longer takes from a tokenizer's files.
UNCHECKED = {"set_vocab": lambda converter: converter._set_vocab_gpt2()}

ROWS = {
    "v32": Row(
        "DeepseekV32ForCausalLM", SETTINGS, "deepseek-v3", add_mtp_layer, reference_flags=UNCHECKED
    ),
    "glm5": Row("GlmMoeDsaForCausalLM", SETTINGS | PLAIN_ROPE | SHARING, "glm4", add_mtp_layer),
}
