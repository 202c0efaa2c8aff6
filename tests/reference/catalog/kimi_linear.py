import tiny_models as tiny

from catalog import Row, text
from catalog.deepseek import rename

KDA = {"head_dim": 16, "num_heads": 4, "short_conv_kernel_size": 4}
SETTINGS = text(
    num_hidden_layers=3,
    num_key_value_heads=4,
    linear_attn_config=KDA | {"kda_layers": [1, 3], "full_attn_layers": [2]},
    **{name: tiny.LATENT[name] for name in tiny.LATENT if "_head_dim" in name or "kv_" in name},
    first_k_dense_replace=1,
    moe_intermediate_size=32,
    moe_router_activation_func="sigmoid",
    num_experts=12,
    num_experts_per_token=3,
    num_shared_experts=1,
)
DIFFERS = {
    "kimi-linear.attention.value_length": "the reference writes head_dim, which MLA does not use",
    "kimi-linear.expert_group_count": "the reference does not know this model's name for it",
    "kimi-linear.expert_weights_norm": "llama.cpp assumes it",
}


def publish(folder):
    """`save_pretrained` gives the dense layer the name of the others."""
    rename(folder, ("layers.0.block_sparse_moe.", "layers.0.mlp."))


ROWS = {
    "kimi-linear": Row(
        "KimiLinearForCausalLM", SETTINGS, prepare=publish, differs=DIFFERS, back=False
    )
}
