//! Kimi Linear: KDA, MLA without positions, and DeepSeek V3's experts.

use super::deepseek::*;
use super::kda::*;
use super::mla::*;
use super::routing::*;
use super::shared::*;

pub(super) const KIMI_LINEAR: Family = Family {
    name: "kimi-linear",
    classes: &["KimiLinearForCausalLM", "KimiLinearModel"],
    components: &[Component {
        model_type: "kimi_linear",
        rules: &[
            FRAME,
            KDA,
            &[
                rule("#.self_attn.A_log", "#.ssm_a", &[ONE, ONE, Heads, ONE])
                    .with(AS_DECAY)
                    .whole()
                    .when(where_linear),
                PLAIN_QUERY[0].when(where_latent),
            ],
            LATENT_BETWEEN,
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            ROUTER_BIAS,
        ],
        head: Head::Always,
        renames: &[
            (".block_sparse_moe.", ".mlp."),
            (".w1.", ".gate_proj."),
            (".w2.", ".down_proj."),
            (".w3.", ".up_proj."),
            (".forget_gate.", "."),
        ],
        spellings: &[
            ("max_position_embeddings", "model_max_length"),
            ("norm_topk_prob", "moe_renormalize"),
            ("n_group", "num_expert_group"),
            ("num_local_experts", "num_experts"),
            ("num_experts_per_tok", "num_experts_per_token"),
            ("n_shared_experts", "num_shared_experts"),
            ("scoring_func", "moe_router_activation_func"),
        ],
        keys: &[SIZE_KEYS, LATENT_KEYS, KDA_KEYS, EXPERT_KEYS, ROUTING_KEYS],
        fields: &[
            COMMON_FIELDS,
            &[SMALL_EPSILON],
            V3_ROUTING,
            KDA_FIELDS,
            &[Mapped(&[MLP_TYPES]), Fixed("norm_topk_prob", "[true]")],
        ],
        rope: &[],
        complete,
        write: |config, keys, _| write_routing(config, keys, SIGMOID, true),
        ..DECODER
    }],
    // Kimi K3 has this `model_type` and latent queries, and is another architecture.
    applies: |config| !config.settings.is_on("q_lora_rank"),
    is_reversible: false,
    ..FAMILY
};

fn complete(config: &mut Config) -> Result<()> {
    // llama.cpp loads no such model without its head.
    config.settings.set("architectures", ["KimiLinearForCausalLM"].as_slice());
    complete_kda(config)?;
    let own = config.settings.object(LINEAR_CONFIG).unwrap_or_default();
    let listed = own.list::<u64>("full_attn_layers")?;
    config.default_list("layer_types", |_, layer| {
        // The list counts from one.
        let is_full = match &listed {
            Some(listed) => listed.contains(&(layer + 1)),
            None => layer > 0 && layer.is_multiple_of(4),
        };
        Ok(if is_full { FULL } else { LINEAR })
    })?;
    count_dense_layers(config, 1)
}
