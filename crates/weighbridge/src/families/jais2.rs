//! Jais 2.

use super::decoder_parts::*;
use super::shared::*;

pub(super) const JAIS2: Family = Family {
    name: "jais2",
    classes: &["Jais2ForCausalLM"],
    components: &[Component {
        model_type: "jais2",
        rules: &[
            LAYER_NORM_FRAME,
            &[Q.biased(), K.biased(), V.biased(), O.biased(), UP.biased(), DOWN.biased()],
        ],
        keys: &[
            SIZE_KEYS,
            HEAD_KEYS,
            &[Real(EPSILON_KEY, "layer_norm_eps"), Derived("rope.dimension_count", HeadSize)],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SQUARED_RELU, NeededOn(&["attention_bias", "mlp_bias"])],
        ],
        ..DECODER
    }],
    ..FAMILY
};
