from catalog import Row
from catalog.qwen3_next import MTP_NORMS, add_mtp_layer
from catalog.qwen35 import MOE
from catalog.qwen_vl import MARKS, QWEN35_VISION, row

TEXT = MOE | {"hc_count": 4, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
TEXT |= {"rope_parameters": MOE["rope_parameters"] | {"partial_rotary_factor": 0.25}}
# The budget is below the length of the test's input, so that the indexer matters.
TEXT |= {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 16}
TEXT |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
NGRAMS = {"ple_layer_ids": [2], "heads_per_ngram": 1, "ngram_vocab_size_base": 90}
NGRAMS |= {"split_ngram_parts": 16}
MTP = MTP_NORMS | {"pre_fc_norm_hidden": (256,), "fc_embedding": (64, 64), "fc_hidden": (64, 64)}
MTP |= {
    "hyper_connection_mixer.hc_norm": (256,),
    "hyper_connection_mixer.input_mix_weight_down": (32, 256),
    "hyper_connection_mixer.input_mix_weight_up": (256, 32),
}
DENSE = {"*.compress_ratios": "it does not know transformers' indexed_attention, so it writes 0"}
UNJOINED = {"_SHARED_INPUT_MERGES": ()}


def as_published(folder):
    MARKS(folder)
    add_mtp_layer(MTP)(folder)


ROWS = {
    "qwen4_exp": row(
        "Qwen4ExpForConditionalGeneration",
        TEXT | NGRAMS,
        QWEN35_VISION,
        "qwen35",
        prepare=as_published,
        differs=DENSE,
        reference_flags=UNJOINED,
    ),
    "without_ngrams": Row(
        "Qwen4ExpForCausalLM",
        TEXT,
        "qwen35",
        differs=DENSE,
        reference_flags=UNJOINED | {"no_mtp": True},
        back=False,
    ),
}
