//! Phi-1 to Phi-4.

use super::decoder_parts::*;
use super::shared::*;

/// Phi-1, Phi-1.5 and Phi-2.
pub(super) const PHI2: Family = Family {
    name: "phi2",
    classes: &["PhiForCausalLM"],
    components: &[Component {
        model_type: "phi",
        rules: &[&[
            EMBEDDINGS,
            FINAL_NORM.named("final_layernorm").biased(),
            ATTENTION_NORM.biased(),
            Q.biased(),
            K.biased(),
            V.biased(),
            O.named("#.self_attn.dense").biased(),
            UP.named("#.mlp.fc1").biased(),
            DOWN.named("#.mlp.fc2").biased(),
            rule("lm_head.bias", "output.bias", &[Vocabulary]).whole(),
        ]],
        head: Head::Always,
        keys: &[SIZE_KEYS, &[KV_HEADS, ROTARY_SIZE, Real(EPSILON_KEY, "layer_norm_eps")]],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[Fixed("hidden_act", GELUS), Fixed("qk_layernorm", "[false]"), EVEN_HEADS],
        ],
        rope: PARTIAL_ROPE,
        ..DECODER
    }],
    ..FAMILY
};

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
