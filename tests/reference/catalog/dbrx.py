from catalog import Row, text

ROWS = {
    "dbrx": Row(
        "DbrxForCausalLM",
        text(
            hidden_size=...,
            d_model=64,
            intermediate_size=...,
            num_key_value_heads=...,
            rope_theta=500.0,
            attn_config={"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 500.0},
            ffn_config={"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
        ),
        "dbrx",
        differs={"*.ffn_gate_inp.weight": "the reference keeps only this router out of f32"},
        back=False,
    )
}
