//! Qwen 2 and 3.

use super::shared::*;

pub(super) const QWEN2: Family = Family {
    name: "qwen2",
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    components: &[Component {
        model_type: "qwen2",
        rules: &[FRAME, &[Q.biased(), K.biased(), V.biased(), O, GATE, UP, DOWN]],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Mapped(&[
                    "layer_types",
                    "max_window_layers",
                    "sliding_window",
                    "use_sliding_window",
                ]),
            ],
        ],
        window: Window::Lost,
        ..DECODER
    }],
    ..FAMILY
};

pub(super) const QWEN3: Family = Family {
    name: "qwen3",
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    components: &[Component {
        model_type: "qwen3",
        rules: &[FRAME, &[Q, K, V, O, Q_NORM, K_NORM, GATE, UP, DOWN]],
        ..QWEN2.components[0]
    }],
    ..QWEN2
};

pub(super) const QWEN3_MOE: Family = Family {
    name: "qwen3moe",
    classes: &["Qwen3MoeForCausalLM"],
    components: &[Component {
        model_type: "qwen3_moe",
        rules: &[FRAME, &[Q, K, V, O, Q_NORM, K_NORM], &ROUTED_EXPERTS],
        spellings: &[("num_local_experts", "num_experts")],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[Count("expert_feed_forward_length", "moe_intermediate_size")],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Fixed("norm_topk_prob", "[true]"),
                Fixed("decoder_sparse_step", "[1]"),
                Fixed("mlp_only_layers", "[[]]"),
                Mapped(&["sliding_window", "use_sliding_window"]),
            ],
        ],
        ..QWEN2.components[0]
    }],
    ..QWEN2
};
