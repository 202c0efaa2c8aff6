from catalog import Row, text
from catalog.janus import CODEBOOK
from catalog.llama import last_states

# llama.cpp silences the tokens from 4 to 8195, which the published vocabulary has for pictures.
PICTORIAL = {f"IMGIMG{id}": id for id in range(4, 8196)}
SETTINGS = text(
    vocab_size=8200, num_key_value_heads=4, vocabulary_map=PICTORIAL, vq_config=CODEBOOK
)

ROWS = {
    "chameleon": Row(
        "ChameleonForConditionalGeneration",
        SETTINGS,
        differs={"blk.*.attn_[qk]_norm.*": "the reference gives every head the first one's norm"},
        output="embeddings",
        expected=last_states,
        back=False,
    )
}
