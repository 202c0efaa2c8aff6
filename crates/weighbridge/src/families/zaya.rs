//! ZAYA1: attention whose queries and keys pass through convolutions, and a router that is a small
//! network and may choose no expert.

use super::shared::*;
use crate::arch::from_values;
use crate::decode::Values;

/// The value of `layer_types` for a layer without a window.
const HYBRID: &str = "hybrid";
const ROUTER_SIZE: Dim = Setting("router_hidden_size");
const CHOICES: Dim = Sum(&[Experts, ONE]);
const CHANNELS: Dim = Sum(&[Query, KeyValue]);
const HALF_VALUES: &[Dim] = &[Quotient(&[KeyValue, TWO]), Hidden];

const ATTENTION: &[Rule] = &[
    Q,
    K,
    many(
        &[("#.self_attn.v_proj_current", HALF_VALUES), ("#.self_attn.v_proj_delayed", HALF_VALUES)],
        &[Concatenate(0)],
        &["#.attn_v"],
    ),
    O,
    rule("#.self_attn.conv_qk_depthwise", "#.ssm_conv1d", &[CHANNELS, ONE, TWO])
        .with(&[Reshape(&[CHANNELS, TWO])])
        .biased(),
    rule("#.self_attn.conv_qk_grouped", "#.cca_conv_grp", &[CHANNELS, HeadSize, TWO])
        .with(&[
            Reshape(&[Quotient(&[CHANNELS, HeadSize]), HeadSize, HeadSize, TWO]),
            Permute(&[3, 0, 1, 2]),
        ])
        .biased()
        .stored_as(Precision::F32),
    rule("#.self_attn.qk_norm.temp", "#.cca_temp", &[Setting("num_key_value_heads")]).bare(),
];

const fn router(source: &'static str, target: &'static str) -> Rule {
    rule(source, target, &[ROUTER_SIZE, ROUTER_SIZE]).stored_as(Precision::F32)
}

const MOE: &[Rule] = &[
    rule("#.mlp.gate.down_proj", "#.ffn_gate_inp", &[ROUTER_SIZE, Hidden]).biased(),
    rule("#.mlp.gate.router_states_scale", "#.ffn_router_eda", &[ROUTER_SIZE])
        .bare()
        .when(|_, layer| Ok(if layer == 0 { Need::Optional } else { Need::Always })),
    rule("#.mlp.gate.router_mlp.norm", "#.ffn_router_norm", &[ROUTER_SIZE]),
    router("#.mlp.gate.router_mlp.fc1", "#.ffn_router_fc1").biased(),
    router("#.mlp.gate.router_mlp.fc2", "#.ffn_router_fc2").biased(),
    router("#.mlp.gate.router_mlp.out_proj", "#.ffn_router_out").shaped(&[CHOICES, ROUTER_SIZE]),
    rule("#.mlp.gate.balancing_biases", "#.exp_probs_b.bias", &[CHOICES]).whole(),
    FUSED_GATE_AND_UP.with(&[]).into("#.ffn_gate_up_exps"),
    FUSED_DOWN,
];

const VECTOR: &[Dim] = &[Hidden];
/// A branch and the residual each get a bias and then a scale. llama.cpp adds one bias to the sum.
const ONE_BIAS: &[Operation] = &[code(&[VECTOR; 3], |all, _| {
    let values = |index: usize| Values::of(&all[index])?.to_vec();
    let (branch, residual) = ([values(0)?, values(1)?], [values(2)?, values(3)?]);
    let bias = |at: usize| branch[0][at] * branch[1][at] + residual[0][at] * residual[1][at];
    let bias = from_values(&all[0].shape, (0..branch[0].len()).map(bias))?;
    Ok(vec![all[0].clone(), all[2].clone(), bias])
})];
const RESIDUALS: &[Rule] = &[
    rule("input_hidden_states_scale", "res_scale_in", VECTOR).bare(),
    rule("input_hidden_states_bias", "res_scale_in.bias", VECTOR).whole(),
    many(
        &[
            ("#.post_attention_residual_scale.hidden_states_scale", VECTOR),
            ("#.post_attention_residual_scale.hidden_states_bias", VECTOR),
            ("#.post_attention_residual_scale.residual_scale", VECTOR),
            ("#.post_attention_residual_scale.residual_bias", VECTOR),
        ],
        ONE_BIAS,
        &["#.attn_res_scale_hs.weight", "#.attn_resid_scale.weight", "#.attn_resid_scale.bias"],
    )
    .whole(),
    many(
        &[
            ("#.post_mlp_residual_scale.hidden_states_scale", VECTOR),
            ("#.post_mlp_residual_scale.hidden_states_bias", VECTOR),
            ("#.post_mlp_residual_scale.residual_scale", VECTOR),
            ("#.post_mlp_residual_scale.residual_bias", VECTOR),
        ],
        ONE_BIAS,
        &["#.ffn_res_scale_hs.weight", "#.ffn_resid_scale.weight", "#.ffn_resid_scale.bias"],
    )
    .whole(),
];

pub(super) const ZAYA: Family = Family {
    name: "zaya1",
    classes: &["ZayaForCausalLM"],
    components: &[Component {
        model_type: "zaya",
        rules: &[FRAME, ATTENTION, MOE, RESIDUALS],
        renames: &[("qkv_proj.", "")],
        // Heads that draft tokens.
        unused: &["diffusion_output_layer.", "diffusion_markov_head."],
        spellings: &[("num_local_experts", "num_experts")],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[
                Derived("rope.dimension_count", Rotary),
                Count("expert_feed_forward_length", "moe_intermediate_size"),
                Count("ssm.conv_kernel", "cca_time0"),
                Count("router_hidden_size", "router_hidden_size"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Fixed("cca_time1", "[2]"),
                Fixed("num_experts_per_tok", "[1]"),
                Fixed("num_key_value_heads", "[2]"),
                Mapped(&["layer_types", "lm_head_bias", "sliding_window"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Partial],
        complete: |config| {
            let Some(rope) = config.settings.object_at("rope_parameters.hybrid") else {
                return Err(bad_setting(
                    "rope_parameters",
                    "this needs an entry for hybrid layers",
                ));
            };
            config.settings.set("rope_parameters", rope.0);
            Ok(())
        },
        write: |config, _, losses| {
            let kinds = config.settings.list::<String>("layer_types")?.unwrap_or_default();
            if kinds.iter().any(|kind| kind != HYBRID) {
                losses
                    .lose("layer_types", "llama.cpp gives all layers full attention and one RoPE");
            }
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PiecesByMerges],
    is_reversible: false,
    ..FAMILY
};
