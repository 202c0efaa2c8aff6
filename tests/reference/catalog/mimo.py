import tiny_models as tiny

from catalog import Row, text
from catalog.layer_lists import add_mtp_within, in_turn, index_with_published_config, published

SETTINGS = text(head_dim=48, v_head_dim=32, n_routed_experts=4, num_experts_per_tok=2)
SETTINGS |= {"moe_intermediate_size": 32, "sliding_window_size": 7}
PUBLISHED = published(
    drop=["layer_types", "mlp_layer_types", "rms_norm_eps", "rope_parameters"],
    rope_theta=5e6,
    swa_rope_theta=1e4,
    partial_rotary_factor=0.334,
    sliding_window_size=7,
    sliding_window=7,
    hybrid_layer_pattern=[0, 1],
    moe_layer_freq=[0, 1],
    layernorm_epsilon=1e-5,
    swa_head_dim=48,
    swa_v_head_dim=32,
    swa_num_attention_heads=4,
    swa_num_key_value_heads=4,
    scoring_func="sigmoid",
    topk_method="noaux_tc",
)
MTP_NORM = [("post_attention_layernorm", "pre_mlp_layernorm")]


def add_mtp_layer(index):
    """It has the attention of a sliding layer, and the MLP of a dense one."""
    prefix = f"model.mtp.layers.{index}."

    def change(weights):
        for name in list(weights):
            if name.startswith("model.layers.1.self_attn."):
                weights[name.replace("model.layers.1.", prefix)] = weights[name].clone()
        return weights

    add_dense = add_mtp_within("model.layers.0.", prefix, "final_layernorm", MTP_NORM)
    return in_turn(add_dense, lambda folder: tiny.edit_weights(folder, change))


ROWS = {
    "v2-flash": Row(
        "MiMoV2FlashForCausalLM",
        SETTINGS,
        prepare=in_turn(PUBLISHED, *map(add_mtp_layer, range(3))),
        reference_flags={"index_tensors": index_with_published_config},
        differs={"*.sliding_window": "as in transformers, the window has the token itself too"},
        back=False,
    ),
}
