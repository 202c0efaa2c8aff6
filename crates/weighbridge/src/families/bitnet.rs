//! BitNet b1.58, whose projections have three values.

use super::shared::*;
use crate::arch::ROUND_TO_TERNARY;

const TERNARY: &[Operation] = &[ROUND_TO_TERNARY];

pub(super) const BITNET: Family = Family {
    name: "bitnet",
    classes: &["BitNetForCausalLM", "BitnetForCausalLM"],
    components: &[Component {
        model_type: "bitnet",
        rules: &[
            FRAME,
            &[
                rule("#.self_attn.attn_sub_norm", "#.attn_sub_norm", &[Hidden]),
                rule("#.mlp.ffn_sub_norm", "#.ffn_sub_norm", &[FeedForward]),
                Q.with(TERNARY),
                K.with(TERNARY),
                V.with(TERNARY),
                O.with(TERNARY),
                GATE.with(TERNARY),
                UP.with(TERNARY),
                DOWN.with(TERNARY),
            ],
        ],
        head: Head::Never,
        renames: &[(".inner_attn_ln.", ".attn_sub_norm."), (".ffn_layernorm.", ".ffn_sub_norm.")],
        // For plain RoPE, the reference converter writes a scaling that does nothing.
        write: |_, keys, _| {
            if keys.get("rope.scaling.type").is_none() {
                keys.set("rope.scaling.type", "linear");
                keys.set("rope.scaling.factor", 1.0_f32);
            }
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};
