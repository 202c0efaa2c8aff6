//! Arcee's AFM: a Llama whose MLP has a squared ReLU and no gate.

use super::decoder_parts::*;
use super::shared::*;

pub(super) const ARCEE: Family = Family {
    name: "arcee",
    classes: &["ArceeForCausalLM"],
    components: &[Component {
        model_type: "arcee",
        rules: &[FRAME, &[Q.with(PAIRED), K.with(PAIRED), V, O, UP, DOWN]],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            HEAD_KEYS,
            &[VOCABULARY_SIZE, Derived("rope.dimension_count", HeadSize)],
        ],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SQUARED_RELU]],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Divisors],
        ..DECODER
    }],
    ..FAMILY
};
