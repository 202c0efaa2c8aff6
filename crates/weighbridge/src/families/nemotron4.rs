//! Nemotron-4, Minitron and Nemotron Mini.

use super::decoder_parts::*;
use super::shared::*;

pub(super) const NEMOTRON: Family = Family {
    name: "nemotron",
    classes: &["NemotronForCausalLM"],
    components: &[Component {
        model_type: "nemotron",
        rules: &[&[
            EMBEDDINGS,
            FINAL_NORM.with(PLUS_ONE).biased(),
            ATTENTION_NORM.with(PLUS_ONE).biased(),
            FFN_NORM.with(PLUS_ONE).biased(),
            Q.bias_if("attention_bias"),
            K.bias_if("attention_bias"),
            V.bias_if("attention_bias"),
            O.bias_if("attention_bias"),
            UP.bias_if("mlp_bias"),
            DOWN.bias_if("mlp_bias"),
        ]],
        head: Head::Always,
        keys: &[
            SIZE_KEYS,
            HEAD_KEYS,
            &[
                VOCABULARY_SIZE,
                ROTARY_SIZE,
                // The reference converter writes both, and llama.cpp reads the second.
                Real("attention.layer_norm_rms_epsilon", "norm_eps"),
                Real(EPSILON_KEY, "norm_eps"),
            ],
        ],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SQUARED_RELU]],
        rope: PARTIAL_ROPE,
        write: |_, keys, _| {
            mark_unscaled(keys);
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::Role("padding", "<pad>")],
    ..FAMILY
};
