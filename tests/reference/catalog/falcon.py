from catalog import Row, text

SETTINGS = text(num_key_value_heads=..., intermediate_size=..., max_position_embeddings=2048)
GROUPED = SETTINGS | {"new_decoder_architecture": True, "num_kv_heads": 2}
BASE = {"*.rope.freq_base": "the reference leaves it out, and llama.cpp assumes 10000"}

ROWS = {
    "7b": Row("FalconForCausalLM", SETTINGS, no_reference="it overlooks `multi_query`, and fails"),
    # Rows of 256 take K-quants, for which Falcon has a recipe of its own.
    "40b": Row("FalconForCausalLM", GROUPED | {"hidden_size": 256}, differs=BASE),
    "11b": Row(
        "FalconForCausalLM",
        GROUPED
        | {"num_ln_in_parallel_attn": 1, "rope_theta": 500.0, "max_position_embeddings": 256},
        differs=BASE | {"*.context_length": "the reference always writes 2048"},
    ),
}
