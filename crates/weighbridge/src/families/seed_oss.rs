//! ByteDance's Seed-OSS.

use super::shared::*;

pub(super) const SEED_OSS: Family = Family {
    name: "seed_oss",
    classes: &["SeedOssForCausalLM"],
    components: &[Component {
        model_type: "seed_oss",
        rules: &[
            &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, POST_ATTENTION_NORM, O, GATE, UP, DOWN],
            &[
                Q.bias_if("attention_bias"),
                K.bias_if("attention_bias"),
                V.bias_if("attention_bias"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, Fixed("attention_out_bias", "[false]"), Irrelevant(&["residual_dropout"])],
        ],
        assumed: r#"{"attention_bias": false}"#,
        ..DECODER
    }],
    ..FAMILY
};
