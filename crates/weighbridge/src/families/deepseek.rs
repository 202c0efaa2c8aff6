//! DeepSeek V2 and V3, and the models that have their form.

use super::mla::*;
use super::routing::*;
use super::shared::*;

pub(super) const EVERY_LAYER: Field = Fixed("moe_layer_freq", "[1]");

/// For a model that chooses its experts as V3 does.
pub(super) const V3_ROUTING: &[Field] = &[
    SILU,
    EVERY_LAYER,
    Fixed("scoring_func", r#"["sigmoid"]"#),
    Fixed("topk_method", r#"["noaux_tc"]"#),
    Mapped(&["norm_topk_prob", "n_group", "topk_group"]),
    MTP_COUNT,
];
pub(super) const V3_ATTENTION: &[Field] = &[
    Fixed("rope_interleave", "[true]"),
    Mapped(&["qk_nope_head_dim"]),
    LATENT_HEADS,
    SMALL_EPSILON,
];
/// The keys that clamp the routed experts' activations, and those of the other MLPs.
pub(super) const CLAMP_KEYS: [&str; 2] = ["swiglu_clamp_exp", "swiglu_clamp_shexp"];

pub(super) const DEEPSEEK_V2: Family = Family {
    name: "deepseek2",
    classes: &["DeepseekV2ForCausalLM"],
    components: &[Component {
        model_type: "deepseek_v2",
        rules: &[FRAME, PLAIN_QUERY, LATENT_QUERY, LATENT_ATTENTION, DENSE, ROUTED, SHARED_EXPERTS],
        spellings: &[("num_local_experts", "n_routed_experts")],
        keys: &[SIZE_KEYS, LATENT_KEYS, EXPERT_KEYS, ROUTING_KEYS],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                EVERY_LAYER,
                Fixed("scoring_func", r#"["softmax"]"#),
                Fixed("norm_topk_prob", "[false]"),
                Mapped(&["topk_method", "n_group", "topk_group", "qk_nope_head_dim"]),
                LATENT_HEADS,
                SMALL_EPSILON,
            ],
        ],
        rope: &[Rope::Yarn, Rope::YarnForMla],
        assumed: r#"{"first_k_dense_replace": 0, "routed_scaling_factor": 1.0}"#,
        complete: complete_latent,
        write: write_v2,
        read: read_v2,
        ..DECODER
    }],
    ..FAMILY
};

pub(super) const DEEPSEEK_V3: Family = Family {
    classes: &["DeepseekV3ForCausalLM"],
    components: &[Component {
        model_type: "deepseek_v3",
        rules: &[
            FRAME,
            PLAIN_QUERY,
            LATENT_QUERY,
            LATENT_ATTENTION,
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            ROUTER_BIAS,
        ],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, V3_ROUTING, V3_ATTENTION],
        mtp: Mtp::Dropped,
        write: |config, keys, losses| {
            write_query_latent(config, keys, losses)?;
            write_routing(config, keys, SIGMOID, true)
        },
        read: |_, keys, config| {
            read_latent(keys, config)?;
            read_routing(keys, config, SIGMOID)
        },
        ..DEEPSEEK_V2.components[0]
    }],
    matches_keys: |keys| Ok(keys.count(GATING_KEY)? == Some(SIGMOID.into())),
    ..DEEPSEEK_V2
};

fn write_v2(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    write_query_latent(config, keys, losses)?;
    let is_grouped = config.settings.text("topk_method").is_some_and(|method| method != "greedy");
    if is_grouped && excludes_groups(config)? {
        let effect = "llama.cpp ranks a group of experts by its two best, not by its best";
        losses.lose("topk_method", effect);
    }
    write_routing(config, keys, SOFTMAX, is_grouped)
}

fn read_v2(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    read_latent(keys, config)?;
    read_routing(keys, config, SOFTMAX)?;
    if config.settings.is_on("norm_topk_prob") {
        return Err(keys.refusal(NORM_KEY, "DeepSeek V2 does not normalize its experts' weights"));
    }
    let method = if excludes_groups(config)? { "group_limited_greedy" } else { "greedy" };
    config.settings.set("topk_method", method);
    Ok(())
}

/// Writes `swiglu_limit` for each layer, under each of `names`.
pub(super) fn write_clamps(config: &Config, keys: &mut KeyWriter, names: &[&str]) -> Result<()> {
    let limit = config.settings.real("swiglu_limit")?.unwrap_or(0.0) as f32;
    for name in names {
        keys.set(name, Array::from_iter(config.each_layer(|_| Ok(limit))?));
    }
    Ok(())
}
