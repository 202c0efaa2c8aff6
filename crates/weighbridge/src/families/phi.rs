//! Phi-3.

use super::shared::*;

pub(super) const PHI3: Family = Family {
    name: "phi3",
    classes: &["Phi3ForCausalLM"],
    components: &[Component {
        model_type: "phi3",
        rules: &[
            FRAME,
            &[
                rule("#.self_attn.qkv_proj", "#.attn_qkv", &[QKV, Hidden]),
                rule("#.mlp.gate_up_proj", "#.ffn_up", &[Product(&[TWO, FeedForward]), Hidden]),
                O,
                DOWN,
            ],
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            &[
                Derived("rope.dimension_count", Rotary),
                Count("rope.scaling.original_context_length", "original_max_position_embeddings"),
            ],
        ],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, Mapped(&["sliding_window"])]],
        rope: &[Rope::Linear, Rope::Yarn, Rope::LongFactors, Rope::Partial],
        window: Window::CapsContext,
        ..DECODER
    }],
    tokenizer: &[Capability::VerbatimAddedTokens],
    ..FAMILY
};
