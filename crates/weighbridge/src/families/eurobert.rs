//! EuroBERT: Llama's layers, attending both ways.

use super::shared::*;

pub(super) const EUROBERT: Family = Family {
    name: "eurobert",
    classes: &["EuroBertModel", "EuroBertForMaskedLM"],
    components: &[Component {
        model_type: "eurobert",
        rules: &[FRAME, &[Q, K, V, O.shaped(&[Hidden, Hidden]), GATE, UP, DOWN]],
        head: Head::None,
        unused: &["lm_head."],
        keys: &[SIZE_KEYS, DECODER_KEYS, &[Flag("attention.causal", false)]],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, Irrelevant(&["classifier_pooling"])]],
        write: |_, keys, _| {
            if keys.get("rope.scaling.type").is_none() {
                keys.set("rope.scaling.type", "none");
            }
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};
