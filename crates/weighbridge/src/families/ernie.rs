//! Baidu's ERNIE 4.5, dense and MoE. Its RoPE pairs neighbouring rows, as llama.cpp's does.

use super::routing::*;
use super::shared::*;

/// It only adds tensors, which have no rule.
const BIAS: Field = Mapped(&["use_bias"]);

pub(super) const ERNIE4_5: Family = Family {
    name: "ernie4_5",
    classes: &["Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM"],
    components: &[Component {
        model_type: "ernie4_5",
        rules: &[FRAME, &[Q, K, V, O, GATE, UP, DOWN]],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, &[SILU, BIAS]],
        ..DECODER
    }],
    ..FAMILY
};

pub(super) const ERNIE4_5_MOE: Family = Family {
    name: "ernie4_5-moe",
    classes: &["Ernie4_5_MoeForCausalLM"],
    components: &[Component {
        model_type: "ernie4_5_moe",
        rules: &[
            FRAME,
            &[Q, K, V, O],
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            &[ROUTER_BIAS[0]
                .named("#.mlp.moe_statics.e_score_correction_bias")
                .shaped(&[ONE, Experts])],
        ],
        renames: &[(".gate.moe_statics.", ".moe_statics.")],
        unused: &["mtp_block.", "mtp_emb_norm.", "mtp_hidden_norm.", "mtp_linear_proj."],
        spellings: &[
            ("num_local_experts", "moe_num_experts"),
            ("num_experts_per_tok", "moe_k"),
            ("n_shared_experts", "moe_num_shared_experts"),
            (DENSE_COUNT, "moe_layer_start_index"),
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[
                Count("leading_dense_block_count", DENSE_COUNT),
                Count("expert_feed_forward_length", "moe_intermediate_size"),
                Count("expert_shared_count", "n_shared_experts"),
                Derived("interleave_moe_layer_step", ONE),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                BIAS,
                MTP_COUNT,
                // llama.cpp loads experts for every layer after the first dense ones.
                Fixed("moe_layer_interval", "[1]"),
                Mapped(&["moe_layer_end_index"]),
                Fixed("moe_norm_min", "[1e-12]"),
                Fixed("moe_gate_act", r#"["softmax"]"#),
            ],
        ],
        assumed: r#"{"first_k_dense_replace": 0, "n_shared_experts": 0}"#,
        write: |config, keys, losses| {
            let last = config.settings.real("moe_layer_end_index")?.unwrap_or(-1.0);
            if last != -1.0 && last + 1.0 < config.layers()? as f64 {
                losses.lose("moe_layer_end_index", "llama.cpp has experts up to the last layer");
            }
            match config.settings.is_on("n_shared_experts") {
                true => keys.set_size(SHARED_SIZE_KEY, config.dim(SHARED)?),
                false => Ok(()),
            }
        },
        ..DECODER
    }],
    ..FAMILY
};
