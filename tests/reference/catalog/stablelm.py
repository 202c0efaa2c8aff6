from catalog import Row, text

ROWS = {
    "stablelm": Row(
        "StableLmForCausalLM",
        text(use_qkv_bias=True, rope_theta=500.0, partial_rotary_factor=0.5, layer_norm_eps=1e-6),
        differs={"*.rope.freq_base": "the reference leaves it out, and llama.cpp assumes 10000"},
    ),
    "12b": Row(
        "StableLmForCausalLM",
        text(qk_layernorm=True, use_parallel_residual=True),
        no_reference="it fails on the norms of each head",
    ),
}
