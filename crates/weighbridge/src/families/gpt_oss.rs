//! gpt-oss, whose experts may be stored as MXFP4.

use super::shared::*;
use crate::model::Type;

/// Gate and up alternate in gpt-oss's experts.
const UNZIP: Operation = Interleave {
    axis: 1,
    skip: Constant(0),
    block: GATE_AND_UP,
    groups: ExpertFeedForward,
    unit: ONE,
};
/// The stacks are `[experts, in, out]`, but in MXFP4 `[experts, out, in]`.
const GPT_OSS_EXPERTS: &[Rule] = &[
    FUSED_GATE_AND_UP.shaped(&[Experts, Hidden, GATE_AND_UP]).with(&[Transpose, UNZIP, HALVES]),
    FUSED_DOWN.shaped(&[Experts, ExpertFeedForward, Hidden]).with(&[Transpose]),
    FUSED_GATE_AND_UP.with(&[UNZIP, HALVES]).alternative(|stack| stack.dtype == Type::MXFP4),
    FUSED_DOWN.alternative(|stack| stack.dtype == Type::MXFP4),
    many(
        &[("#.mlp.experts.gate_up_proj_bias", &[Experts, GATE_AND_UP])],
        &[UNZIP, HALVES],
        &["#.ffn_gate_exps.bias", "#.ffn_up_exps.bias"],
    )
    .whole(),
    rule("#.mlp.experts.down_proj_bias", "#.ffn_down_exps.bias", &[Experts, Hidden]).whole(),
];

pub(super) const GPT_OSS: Family = Family {
    name: "gpt-oss",
    classes: &["GptOssForCausalLM"],
    components: &[Component {
        model_type: "gpt_oss",
        rules: &[
            &[
                EMBEDDINGS,
                FINAL_NORM,
                ATTENTION_NORM,
                POST_ATTENTION_NORM,
                Q.biased(),
                K.biased(),
                V.biased(),
                O.biased(),
                rule("#.self_attn.sinks", "#.attn_sinks", &[Heads]).bare(),
                ROUTER.named("#.mlp.router").biased(),
            ],
            GPT_OSS_EXPERTS,
        ],
        head: Head::Always,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[Derived("expert_feed_forward_length", ExpertFeedForward)],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                NeededOn(&["attention_bias"]),
                Fixed("swiglu_limit", "[7.0]"),
                Fixed("swiglu_alpha", "[1.702]"),
                Mapped(&["layer_types", "sliding_window"]),
                Irrelevant(&["hidden_act"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::YarnToleratesTruncation],
        window: Window::Periodic { usual: 2, optional: false },
        ..DECODER
    }],
    ..FAMILY
};
