from catalog import Row, text

# The reference takes `intermediate_size / num_key_value_heads` for the shared experts' width.
MOE = text(moe_num_experts=4, moe_k=2, moe_intermediate_size=32, intermediate_size=128)

ROWS = {
    "dense": Row("Ernie4_5ForCausalLM", text(head_dim=32), "spm"),
    "moe": Row("Ernie4_5_MoeForCausalLM", MOE, "spm"),
}
