from catalog import Row, text

FIRST = text(num_key_value_heads=..., intermediate_size=...)

ROWS = {
    "starcoder": Row("GPTBigCodeForCausalLM", FIRST, "refact"),
    "multi-head": Row(
        "GPTBigCodeForCausalLM",
        FIRST | {"multi_query": False, "n_inner": 96},
        "refact",
        no_reference="it always writes one KV head, and an MLP of four times the hidden size",
    ),
    "starcoder2": Row(
        "Starcoder2ForCausalLM",
        text(sliding_window=32),
        "refact",
        differs={
            "*.context_length": "llama.cpp runs without the window, so the context ends there",
            "*.sliding_window": "the reference leaves it out",
        },
    ),
}
