//! StepFun's Step 3.5 and 3.7 Flash, whose sliding layers have more heads than the others.

use serde_json::Value as Json;

use super::layer_lists::*;
use super::routing::*;
use super::shared::*;
use crate::model::Settings;

const SLIDING_HEADS: &str = "num_sliding_attention_heads";
const MTP_TYPES: &str = "mtp_layer_types";
const HEADS: Dim = Computed(|config, layer| match slides(config, layer)? {
    true => config.settings.size_or(SLIDING_HEADS, config.dim(Heads)?),
    false => config.dim(Heads),
});
const QUERY: Dim = Product(&[HEADS, HeadSize]);
/// The keys of the limits on SwiGLU, and their settings.
const LIMITS: [(&str, &str); 2] =
    [("swiglu_clamp_exp", "swiglu_limits"), ("swiglu_clamp_shexp", "swiglu_limits_shared")];

/// The publisher stacks the experts, and keeps their gate and up matrices apart.
const STACKED_EXPERTS: &[Rule] = &only(
    if_sparse,
    [
        rule("#.moe.gate_proj", "#.ffn_gate_exps", &[Experts, ExpertFeedForward, Hidden]),
        rule("#.moe.up_proj", "#.ffn_up_exps", &[Experts, ExpertFeedForward, Hidden]),
        FUSED_GATE_AND_UP.alternative(|_| true),
        FUSED_DOWN,
        ROUTER,
        SCORE_BIAS,
    ],
);

pub(super) const STEP35: Family = Family {
    name: "step35",
    classes: &["Step3p5ForCausalLM"],
    wrappers: &[("step3p7", "Step3p7ForConditionalGeneration")],
    towers: &["vision_model.", "vit_large_projector."],
    components: &[Component {
        model_type: "step3p5",
        rules: &[
            &[EMBEDDINGS, K, V, Q.shaped(&[QUERY, Hidden]), O.shaped(&[Hidden, QUERY])],
            &[rule("#.self_attn.g_proj", "#.attn_gate", &[HEADS, Hidden])],
            &[FINAL_NORM.with(PLUS_ONE), ATTENTION_NORM.with(PLUS_ONE), FFN_NORM.with(PLUS_ONE)],
            &[Q_NORM.with(PLUS_ONE), K_NORM.with(PLUS_ONE)],
            DENSE_LAYERS,
            STACKED_EXPERTS,
            &SHARED_MLP,
            &[MTP[0], MTP[1].with(PLUS_ONE), MTP[2].with(PLUS_ONE), MTP[3].with(PLUS_ONE)],
            MTP_VOCABULARY,
        ],
        head: Head::Always,
        renames: &[
            (".moe.gate.", ".mlp.gate."),
            (".moe.router_bias", ".mlp.gate.e_score_correction_bias"),
            (".moe.down_proj.", ".mlp.experts.down_proj."),
            (".share_expert.", ".mlp.shared_experts."),
            (".transformer.shared_head.", ".shared_head."),
            (".shared_head.output.", ".shared_head.head."),
        ],
        // The class has two counts of experts, and uses the other.
        defaults: r#"{"rope_parameters": null, "num_local_experts": null}"#,
        spellings: &[("num_local_experts", "n_routed_experts"), (SHARED_WIDTH, "share_expert_dim")],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[
                PerLayer("attention.head_count", HEADS),
                PerLayer("attention.head_count_kv", Computed(|config, _| config.key_value_heads())),
                Derived(WINDOW_KEY, Computed(|config, _| required_window(config))),
                Count("leading_dense_block_count", DENSE_COUNT),
                Derived("moe_every_n_layers", ONE),
                Count("expert_feed_forward_length", "moe_intermediate_size"),
                Count(SHARED_SIZE_KEY, SHARED_WIDTH),
                Real("expert_weights_scale", "moe_router_scaling_factor"),
                Flag(NORM_KEY, true),
                SIGMOID_GATING,
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            &[
                ATTENTION_FIELDS,
                SILU,
                MTP_COUNT,
                FixedAt("query_pre_attn_scalar", HeadSize),
                Fixed("norm_expert_weight", "[true]"),
                Fixed("moe_router_activation", r#"["sigmoid"]"#),
                Fixed("zero_centered", "[true]"),
                Fixed("yarn_only_types", r#"[["full_attention"]]"#),
                Fixed("use_rope_layers", "[[]]"),
                Mapped(&["layer_types", MTP_TYPES, "sliding_window", "partial_rotary_factors"]),
                Mapped(&[SLIDING_HEADS, "attention_other_setting", "per_layer_config"]),
                Mapped(&[MLP_TYPES, "moe_layers_enum", "moe_layer_freq", LIMITS[0].1, LIMITS[1].1]),
                // The tensors of an MTP layer must be those of a dense one.
                Irrelevant(&["mtp_mlp_layer_types"]),
            ],
        ],
        rope: &[Rope::Partial, Rope::Divisors, Rope::PaddedDivisors],
        mtp: Mtp::Appended,
        complete,
        write,
        ..DECODER
    }],
    is_reversible: false,
    ..FAMILY
};

fn slides(config: &Config, layer: u64) -> Result<bool> {
    match layer.checked_sub(config.layers()?) {
        None => Ok(!config.attends_fully(layer, SLIDING, 1)?),
        Some(index) => Ok(config.of_layer(MTP_TYPES, index).is_ok_and(|kind| kind == SLIDING)),
    }
}

fn complete(config: &mut Config) -> Result<()> {
    // The publisher's lists go on through the MTP layers.
    let layers = config.layers()? as usize;
    let mut kinds = config.settings.list::<String>("layer_types")?.unwrap_or_default();
    if kinds.len() > layers {
        config.settings.set(MTP_TYPES, kinds.split_off(layers));
        config.settings.set("layer_types", kinds);
    }
    let other = config.settings.object("attention_other_setting").unwrap_or_default();
    if config.settings.get(SLIDING_HEADS).is_none() {
        config.settings.set(SLIDING_HEADS, other.count("num_attention_heads")?);
    }
    let sparse: Option<Vec<u64>> = match config.settings.text("moe_layers_enum") {
        Some(text) => serde_json::from_str(&format!("[{}]", text.trim().trim_end_matches(',')))
            .map_err(|_| bad_setting("moe_layers_enum", "this must list layers"))?,
        None => config.settings.list("moe_layers_enum")?,
    };
    if let Some(sparse) = sparse {
        let kind = |layer| if sparse.contains(&layer) { "sparse" } else { "dense" };
        config.default_list(MLP_TYPES, |_, layer| Ok(kind(layer)))?;
    }
    list_from_flags(config, MLP_TYPES, "moe_layer_freq", ["dense", "sparse"])?;
    count_dense_layers(config, 3)?;

    if rope_of(config, FULL).is_none() {
        let (mut full, mut sliding) = (config.rope(), Settings::default());
        let listed = config.settings.get("rope_theta").filter(|bases| bases.is_array());
        let bases = listed.or(full.get("rope_theta")).cloned();
        let shares = config.settings.get("partial_rotary_factors").cloned();
        for (rope, is_sliding) in [(&mut full, false), (&mut sliding, true)] {
            rope.set("rope_theta", common(config, &bases, is_sliding)?.unwrap_or(1e4));
            rope.set("partial_rotary_factor", common(config, &shares, is_sliding)?.unwrap_or(1.0));
        }
        set_ropes(config, full.0, sliding.0);
    }
    config.settings.0.shift_remove("rope_scaling");
    settle_rotary_share(config, 1.0);
    Ok(())
}

/// What all sliding layers, or all others, have in a `setting` of RoPE, which may be a list.
fn common(config: &Config, setting: &Option<Json>, is_sliding: bool) -> Result<Option<f64>> {
    let Some(setting) = setting else { return Ok(None) };
    let layers = sliding_layers(config)?.into_iter().enumerate();
    let of_layer = |layer| setting.get(layer).unwrap_or(setting).as_f64();
    let mut values = layers.filter(|it| it.1 == is_sliding).map(|(layer, _)| of_layer(layer));
    match values.next() {
        None => Ok(None),
        Some(Some(first)) if values.all(|value| value == Some(first)) => Ok(Some(first)),
        _ => Err(bad_setting("rope_parameters", "layers of one kind must have one RoPE")),
    }
}

fn write(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    keys.set(PATTERN_KEY, Array::from_iter(config.each_layer(|layer| slides(config, layer))?));
    let (head, sliding) = (config.dim(HeadSize)?, write_sliding_rope(config, 1.0, keys, losses)?);
    if (config.dim(Rotary)?, sliding) != (head / 2, head) {
        let effect = "llama.cpp rotates all of each head in sliding layers, and half in the others";
        losses.lose("partial_rotary_factor", effect);
    }
    for (key, setting) in LIMITS {
        if let Some(limits) = config.settings.list::<Option<f32>>(setting)? {
            let limit = |layer| Ok(limits.get(layer as usize).copied().flatten().unwrap_or(0.0));
            keys.set(key, Array::from_iter(config.each_layer(limit)?));
        }
    }
    // transformers saves the heads there too, and the weights have confirmed those.
    let overrides = config.settings.object("per_layer_config").unwrap_or_default();
    let mut names = overrides.0.values().filter_map(Json::as_object).flat_map(|own| own.keys());
    if let Some(name) = names.find(|name| *name != "num_attention_heads") {
        losses.lose("per_layer_config", format!("llama.cpp has one {name} for all layers"));
    }
    Ok(())
}
