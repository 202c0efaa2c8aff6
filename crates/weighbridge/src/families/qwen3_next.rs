//! Qwen3-Next, the forerunner of Qwen 3.5. It joins more projections, and has no M-RoPE.

use super::qwen::{ALL_LAYERS_ROUTED, SHARED_EXPERT};
use super::qwen35::*;
use super::shared::*;

const JOINED_LINEAR_ATTENTION: &[Rule] = &only(
    |config, layer| Ok(is_linear(config, layer)?.into()),
    [
        rule("#.linear_attn.in_proj_qkvz", "", &[Sum(&[CHANNELS, VALUES]), Hidden])
            .with(&[Reorder(0, rows_by_role), Split(0, &[CHANNELS, VALUES])])
            .into_all(&["#.attn_qkv", "#.attn_gate"]),
        rule(
            "#.linear_attn.in_proj_ba",
            "#.ssm_ba",
            &[Product(&[TWO, LINEAR_VALUE_HEADS]), Hidden],
        ),
        rule("#.linear_attn.dt_bias", "#.ssm_dt.bias", &[LINEAR_VALUE_HEADS]).whole(),
        rule("#.linear_attn.A_log", "#.ssm_a", &[LINEAR_VALUE_HEADS])
            .with(&[Exp, Scale(-1.0)])
            .whole(),
        rule("#.linear_attn.conv1d", "#.ssm_conv1d", &[CHANNELS, ONE, KERNEL])
            .with(&[Reshape(&[CHANNELS, KERNEL])]),
        rule("#.linear_attn.norm", "#.ssm_norm", &[LINEAR_HEAD_SIZE]),
        rule("#.linear_attn.out_proj", "#.ssm_out", &[Hidden, VALUES]),
    ],
);

pub(super) const QWEN3_NEXT: Family = Family {
    name: "qwen3next",
    classes: &["Qwen3NextForCausalLM"],
    components: &[Component {
        model_type: "qwen3_next",
        rules: &[
            CENTRED_FRAME,
            FULL_ATTENTION,
            JOINED_LINEAR_ATTENTION,
            &ROUTED_EXPERTS,
            SHARED_EXPERT,
        ],
        joined: &[],
        fields: &[
            COMMON_FIELDS,
            &[SMALL_EPSILON],
            DECODER_FIELDS,
            ALL_LAYERS_ROUTED,
            &[
                SILU,
                Fixed("norm_topk_prob", "[true]"),
                Mapped(&["layer_types", "linear_value_head_dim"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Partial],
        ..QWEN35_MOE.components[0]
    }],
    ..FAMILY
};

/// A checkpoint has each key head's query, key, values and gates together. GGUF has all queries,
/// then all keys, and so on.
fn rows_by_role(config: &Config, _: u64) -> Result<Vec<u64>> {
    let (heads, key) = (config.dim(LINEAR_KEY_HEADS)?, config.dim(LINEAR_HEAD_SIZE)?);
    let values = config.dim(VALUES)? / heads;
    let stride = 2 * (key + values);
    let roles = [0..key, key..2 * key, 2 * key..stride - values, stride - values..stride];
    let of_role = |role: std::ops::Range<u64>| {
        (0..heads).flat_map(move |head| role.clone().map(move |row| head * stride + row))
    };
    Ok(roles.into_iter().flat_map(of_role).collect())
}
