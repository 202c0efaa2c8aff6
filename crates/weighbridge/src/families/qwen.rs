//! Qwen 2 and 3, with and without experts.

use super::qwen_retrieval::*;
use super::shared::*;

pub(super) const QWEN2_FIELDS: &[Field] =
    &[SILU, Mapped(&["layer_types", "max_window_layers", "sliding_window", "use_sliding_window"])];

pub(super) const QWEN2: Family = Family {
    name: "qwen2",
    classes: &["Qwen2ForCausalLM", "Qwen2Model"],
    components: &[Component {
        model_type: "qwen2",
        rules: &[FRAME, &[Q.biased(), K.biased(), V.biased(), O, GATE, UP, DOWN]],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, QWEN2_FIELDS],
        window: Window::Lost,
        ..DECODER
    }],
    ..FAMILY
};

const SHARED: Dim = Setting("shared_expert_intermediate_size");
/// One expert that every token takes, as far as a gate of its own lets it.
pub(super) const SHARED_EXPERT: &[Rule] = &[
    rule("#.mlp.shared_expert.gate_proj", "#.ffn_gate_shexp", &[SHARED, Hidden]),
    rule("#.mlp.shared_expert.up_proj", "#.ffn_up_shexp", &[SHARED, Hidden]),
    rule("#.mlp.shared_expert.down_proj", "#.ffn_down_shexp", &[Hidden, SHARED]),
    rule("#.mlp.shared_expert_gate", "#.ffn_gate_inp_shexp", &[ONE, Hidden]),
];
pub(super) const EXPERT_SIZE_KEYS: &[Key] = &[
    Count("expert_feed_forward_length", "moe_intermediate_size"),
    Count(SHARED_SIZE_KEY, "shared_expert_intermediate_size"),
];
pub(super) const ALL_LAYERS_ROUTED: &[Field] =
    &[Fixed("decoder_sparse_step", "[1]"), Fixed("mlp_only_layers", "[[]]")];

pub(super) const QWEN2_MOE: Family = Family {
    name: "qwen2moe",
    classes: &["Qwen2MoeForCausalLM"],
    components: &[Component {
        model_type: "qwen2_moe",
        rules: &[
            FRAME,
            &[Q.bias_if("qkv_bias"), K.bias_if("qkv_bias"), V.bias_if("qkv_bias"), O],
            &ROUTED_EXPERTS,
            SHARED_EXPERT,
        ],
        head: Head::Always,
        spellings: &[("num_local_experts", "num_experts")],
        keys: &[SIZE_KEYS, DECODER_KEYS, EXPERT_KEYS, EXPERT_SIZE_KEYS],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            ALL_LAYERS_ROUTED,
            QWEN2.components[0].fields[2],
            &[Fixed("norm_topk_prob", "[false]"), Mapped(&["qkv_bias"])],
        ],
        complete: |config| {
            config.default_list("layer_types", |config, layer| {
                let is_early = layer < config.settings.count_or_zero("max_window_layers")?;
                Ok(if is_early && layer.is_multiple_of(2) { SLIDING } else { FULL })
            })
        },
        ..QWEN2.components[0]
    }],
    ..QWEN2
};

pub(super) const QWEN3: Family = Family {
    name: "qwen3",
    classes: &["Qwen3ForCausalLM", "Qwen3Model"],
    components: &[Component {
        model_type: "qwen3",
        rules: &[RERANKER, FRAME, &[Q, K, V, O, Q_NORM, K_NORM, GATE, UP, DOWN, OUTPUT_PROJECTION]],
        inspect: find_retrieval_form,
        write: write_reranker,
        read: read_retrieval_form,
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
            ALL_LAYERS_ROUTED,
            &[
                SILU,
                Fixed("norm_topk_prob", "[true]"),
                Mapped(&["sliding_window", "use_sliding_window"]),
            ],
        ],
        ..QWEN2.components[0]
    }],
    ..QWEN2
};
