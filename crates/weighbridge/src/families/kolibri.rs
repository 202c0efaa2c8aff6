//! Aleph Alpha's Kolibri 1: experts in every layer, and RoPE in only the sliding ones.

use super::decoder_parts::*;
use super::routing::{GATING_KEY, NORM_KEY, SIGMOID};
use super::shared::*;

const SHARED: Dim = Setting("shared_expert_intermediate_size");

pub(super) const KOLIBRI1: Family = Family {
    name: "kolibri1",
    classes: &["Kolibri1ForCausalLM"],
    components: &[Component {
        model_type: "kolibri1",
        rules: &[
            FRAME,
            &[Q, K, V, O, Q_NORM, K_NORM],
            &ROUTED_EXPERTS,
            &[
                POST_ATTENTION_NORM.named("#.post_attn_norm"),
                rule("#.post_ffn_norm", "#.post_ffw_norm", &[Hidden]),
                rule("#.moe.router.expert_bias", "#.exp_probs_b.bias", &[Experts]).whole(),
                rule("#.mlp.shared_experts.gate_proj", "#.ffn_gate_shexp", &[SHARED, Hidden]),
                rule("#.mlp.shared_experts.up_proj", "#.ffn_up_shexp", &[SHARED, Hidden]),
                rule("#.mlp.shared_experts.down_proj", "#.ffn_down_shexp", &[Hidden, SHARED]),
            ],
        ],
        head: Head::Always,
        renames: &[
            (".mlp.gate.e_score_correction_bias", ".moe.router.expert_bias"),
            (".post_self_attn_layernorm.", ".post_attn_norm."),
            (".post_mlp_layernorm.", ".post_ffn_norm."),
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[
                VOCABULARY_SIZE,
                Derived("rope.dimension_count", HeadSize),
                Derived("feed_forward_length", ExpertFeedForward),
                Derived("expert_shared_count", ONE),
                Needed("expert_feed_forward_length", "moe_intermediate_size"),
                Needed(SHARED_SIZE_KEY, "shared_expert_intermediate_size"),
                Switch(NORM_KEY, "norm_topk_prob"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, Mapped(&["layer_types", "sliding_window"])],
        ],
        window: Window::Listed { usual: 5 },
        write: |_, keys, _| {
            keys.set(GATING_KEY, SIGMOID);
            require_window(keys)
        },
        ..DECODER
    }],
    ..FAMILY
};
