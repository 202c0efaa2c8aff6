//! Nemotron-H and Nemotron 3. Each layer has only one of a Mamba-2 mixer, attention without
//! positions, a feed-forward network and experts.

use super::hybrid::*;
use super::mamba::*;
use super::routing::{GROUPS_KEY, NORM_KEY, USED_GROUPS_KEY, excludes_groups};
use super::shared::*;

const DENSE: &str = "mlp";
const ROUTED: &str = "moe";
/// The letters of `hybrid_override_pattern`.
const KINDS: [(char, &str); 4] = [('M', RECURRENT), ('*', FULL), ('-', DENSE), ('E', ROUTED)];
const WIDTH_KEY: &str = "feed_forward_length";

/// The MTP layer has both attention and experts.
fn has(config: &Config, layer: u64, kind: &str) -> Result<bool> {
    if layer >= config.layers()? {
        return Ok(kind == FULL || kind == ROUTED);
    }
    Ok(config.of_layer("layer_types", layer)? == kind)
}

fn has_any(config: &Config, kind: &str) -> bool {
    let list = config.settings.get("layer_types").and_then(|list| list.as_array());
    list.is_some_and(|list| list.iter().any(|own| own == kind))
}

const MIXERS: &[Rule] =
    &only(|config, layer| Ok(has(config, layer, RECURRENT)?.into()), over(AS_MIXER, MAMBA2_MIXER));
const ATTENTION: &[Rule] = &only(
    |config, layer| Ok(has(config, layer, FULL)?.into()),
    [
        // Without RoPE the order does not matter. Other files and their adapters have this one.
        Q.named("#.mixer.q_proj").with(PAIRED),
        K.named("#.mixer.k_proj").with(PAIRED),
        V.named("#.mixer.v_proj"),
        O.named("#.mixer.o_proj"),
    ],
);
const FEED_FORWARD: &[Rule] = &only(
    |config, layer| Ok(has(config, layer, DENSE)?.into()),
    [
        UP.named("#.mixer.up_proj").bias_if("mlp_bias"),
        DOWN.named("#.mixer.down_proj").bias_if("mlp_bias"),
    ],
);

/// The width in which the routed experts work.
const LATENT: Dim =
    Computed(|config, _| config.settings.size_or("moe_latent_size", config.dim(Hidden)?));
const SHARED: Dim = Setting("moe_shared_expert_intermediate_size");
const ALL_UP: &[Dim] = &[Experts, ExpertFeedForward, LATENT];
const ALL_DOWN: &[Dim] = &[Experts, LATENT, ExpertFeedForward];

/// A layout with all experts in one parameter.
const fn fused(source: &'static str, target: &'static str, shape: &'static [Dim]) -> Rule {
    rule(source, target, shape).bare().alternative(|_| true)
}

const EXPERTS: &[Rule] = &only(
    |config, layer| Ok(has(config, layer, ROUTED)?.into()),
    [
        ROUTER.named("#.mixer.gate"),
        rule("#.mixer.gate.e_score_correction_bias", "#.exp_probs_b.bias", &[Experts]).whole(),
        UP_EXPERTS.named("#.mixer.experts.@.up_proj").shaped(&[ExpertFeedForward, LATENT]),
        DOWN_EXPERTS.named("#.mixer.experts.@.down_proj").shaped(&[LATENT, ExpertFeedForward]),
        fused("#.mixer.experts.up_proj", "#.ffn_up_exps", ALL_UP),
        fused("#.mixer.experts.down_proj", "#.ffn_down_exps", ALL_DOWN),
        // NeMo's.
        fused("#.mixer.experts.gate_and_up_projs", "#.ffn_up_exps", ALL_DOWN).with(&[Transpose]),
        fused("#.mixer.experts.down_projs", "#.ffn_down_exps", ALL_UP).with(&[Transpose]),
        rule("#.mixer.shared_experts.up_proj", "#.ffn_up_shexp", &[SHARED, Hidden]),
        rule("#.mixer.shared_experts.down_proj", "#.ffn_down_shexp", &[Hidden, SHARED]),
    ],
);
const LATENT_PROJECTIONS: &[Rule] = &only(
    |config, layer| {
        Ok((has(config, layer, ROUTED)? && config.settings.is_on("moe_latent_size")).into())
    },
    [
        rule("#.mixer.fc1_latent_proj", "#.ffn_latent_down", &[LATENT, Hidden]),
        rule("#.mixer.fc2_latent_proj", "#.ffn_latent_up", &[Hidden, LATENT]),
    ],
);

/// A checkpoint has the MTP layer as two: one with attention, and one with experts.
const MTP_NAMES: &[(&str, &str)] = &[
    ("mtp.layers.1.norm.", "post_attention_layernorm."),
    ("mtp.layers.1.final_layernorm.", "shared_head.norm."),
    ("mtp.layers.1.mixer.gate.", "mixer.gate."),
    ("mtp.layers.1.mixer.experts.", "mixer.experts."),
    ("mtp.layers.1.mixer.shared_experts.", "mixer.shared_experts."),
    ("mtp.layers.1.mixer.fc", "mixer.fc"),
    ("mtp.layers.0.", ""),
];

const KEYS: &[Key] = &[
    Needed("block_count", "num_hidden_layers"),
    Needed("context_length", "max_position_embeddings"),
    Needed("embedding_length", "hidden_size"),
    Needed("attention.head_count", "num_attention_heads"),
    PerLayer(
        KEY_VALUE_HEADS_KEY,
        Computed(|config, layer| key_value_heads_if(config, has(config, layer, FULL)?)),
    ),
    PerLayer(WIDTH_KEY, Computed(feed_forward_width)),
    Count("attention.key_length", "head_dim"),
    Count("attention.value_length", "head_dim"),
    Real(EPSILON_KEY, "layer_norm_epsilon"),
    Real("attention.layer_norm_rms_epsilon", "layer_norm_epsilon"),
    VOCABULARY_SIZE,
    // llama.cpp has no RoPE here. These are as in other files.
    Derived("rope.dimension_count", Quotient(&[Hidden, Heads])),
    Flag("rope.scaling.finetuned", false),
];
const ROUTING_KEYS: &[Key] = &[
    Needed("expert_feed_forward_length", "moe_intermediate_size"),
    Needed(SHARED_SIZE_KEY, "moe_shared_expert_intermediate_size"),
    Count("expert_shared_count", "n_shared_experts"),
    Count("moe_latent_size", "moe_latent_size"),
    Switch(NORM_KEY, "norm_topk_prob"),
    Real("expert_weights_scale", "routed_scaling_factor"),
    Count(GROUPS_KEY, "n_group"),
    Count(USED_GROUPS_KEY, "topk_group"),
];

#[rustfmt::skip]
const FIELDS: &[Field] = &[
    Fixed("mamba_hidden_act", r#"["silu", "swish"]"#),
    Fixed("mlp_hidden_act", r#"["relu2"]"#),
    Mapped(&[
        "attention_head_dim", "hybrid_override_pattern", "intermediate_size", "layer_types",
        "mamba_dt_limit", "num_key_value_heads",
    ]),
    // The MTP layer's tensors tell these.
    Irrelevant(&["mtp_hybrid_override_pattern", "mtp_layers_block_type"]),
    Irrelevant(&["num_nextn_predict_layers"]),
    // transformers does not act on these.
    Irrelevant(&["expand", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "sliding_window"]),
    Irrelevant(&["mamba_dt_init_floor", "mamba_dt_max", "mamba_dt_min"]),
];
#[rustfmt::skip]
const IDLE_ROUTING: Field = Irrelevant(&[
    "moe_intermediate_size", "moe_latent_size", "moe_shared_expert_intermediate_size", "n_group",
    "n_shared_experts", "norm_topk_prob", "num_experts_per_tok", "num_local_experts",
    "routed_scaling_factor", "topk_group",
]);

pub(super) const NEMOTRON_H: Family = Family {
    name: "nemotron_h",
    classes: &["NemotronHForCausalLM"],
    wrappers: &[("nemo_speechlm", "Nemotron3_5TranscribeForConditionalGeneration")],
    text_prefixes: &["llm."],
    components: &[Component {
        model_type: "nemotron_h",
        prefix: "backbone.",
        rules: &[BACKBONE, MIXERS, ATTENTION, FEED_FORWARD],
        renames: &[
            ("model.embed_tokens.", "embeddings."),
            ("model.norm.", "norm_f."),
            ("model.", ""),
            ("._fp32_params.", "."),
            ("e_score_correction.bias", "e_score_correction_bias"),
        ],
        unused: &["_extra_state"],
        spellings: &[
            ("layer_types", "layers_block_type"),
            ("mamba_d_conv", "conv_kernel"),
            ("mamba_d_head", "mamba_head_dim"),
            ("mamba_d_state", "ssm_state_size"),
            ("mamba_n_groups", "n_groups"),
            ("mamba_n_heads", "mamba_num_heads"),
            ("num_local_experts", "n_routed_experts"),
        ],
        keys: &[KEYS, MAMBA2_KEYS],
        fields: &[COMMON_FIELDS, MIXER_FIELDS, FIELDS, &[IDLE_ROUTING]],
        rope: &[],
        complete,
        write: |config, _, losses| check_scan(config, losses),
        read: |_, keys, config| {
            // The class takes no null for this.
            config.settings.set("num_local_experts", 0);
            read(keys, config, DENSE, "intermediate_size")
        },
        ..DECODER
    }],
    // The tags for speakers, events and styles are part of a transcript.
    tokenizer: &[Capability::VisiblePrefixes(&["<spk:", "<ev:", "<sty:"])],
    applies: |config| !has_any(config, ROUTED),
    ..FAMILY
};

pub(super) const NEMOTRON_H_MOE: Family = Family {
    name: "nemotron_h_moe",
    components: &[Component {
        rules: &[
            BACKBONE,
            MIXERS,
            ATTENTION,
            EXPERTS,
            LATENT_PROJECTIONS,
            &MTP,
            &[POST_ATTENTION_NORM.when(MTP[0].need)],
        ],
        keys: &[KEYS, MAMBA2_KEYS, EXPERT_KEYS, ROUTING_KEYS],
        fields: &[COMMON_FIELDS, MIXER_FIELDS, FIELDS],
        mtp: Mtp::Separate(MTP_NAMES),
        assumed: r#"{"norm_topk_prob": false, "n_group": 1, "topk_group": 1}"#,
        write: write_groups,
        read: |_, keys, config| read(keys, config, ROUTED, "moe_intermediate_size"),
        ..NEMOTRON_H.components[0]
    }],
    applies: |config| has_any(config, ROUTED),
    ..NEMOTRON_H
};

fn feed_forward_width(config: &Config, layer: u64) -> Result<u64> {
    match (has(config, layer, DENSE)?, has(config, layer, ROUTED)?) {
        (true, _) => config.dim(FeedForward),
        (_, true) => config.dim(ExpertFeedForward),
        _ => Ok(0),
    }
}

fn complete(config: &mut Config) -> Result<()> {
    for (usual, older) in
        [("head_dim", "attention_head_dim"), ("time_step_limit", "mamba_dt_limit")]
    {
        if let Some(value) = config.settings.get(older).cloned() {
            config.settings.set(usual, value);
        }
    }
    rename_layer_types(config);
    let kinds = match config.settings.list::<String>("layer_types")? {
        Some(list) => list,
        None => {
            let kind = |letter| KINDS.iter().find(|it| it.0 == letter).map_or("", |it| it.1).into();
            let pattern = config.settings.text("hybrid_override_pattern").unwrap_or_default();
            pattern.chars().map(kind).collect()
        }
    };
    if kinds.is_empty() || !kinds.iter().all(|kind| KINDS.iter().any(|it| it.1 == kind)) {
        let problem = "this or hybrid_override_pattern must give each layer a known kind";
        return Err(bad_setting("layers_block_type", problem));
    }
    config.settings.set("num_hidden_layers", kinds.len());
    config.settings.set("layer_types", kinds);
    if has_any(config, DENSE) && has_any(config, ROUTED) {
        let problem = "llama.cpp runs either dense layers or experts in this model, not both";
        return Err(bad_setting("layers_block_type", problem));
    }
    Ok(())
}

fn write_groups(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let (experts, groups) = (config.dim(Experts)?, config.settings.size_or("n_group", 1)?);
    if !excludes_groups(config)? {
        // llama.cpp aborts if there are groups, and none is to be left out.
        keys.set(GROUPS_KEY, 1_u32);
        keys.set(USED_GROUPS_KEY, 1_u32);
    } else if groups == experts || !experts.is_multiple_of(groups) {
        let problem = format!("{experts} experts do not make {groups} groups of two or more");
        return Err(bad_setting("n_group", problem));
    }
    check_scan(config, losses)
}

/// The layers with a feed-forward network are of this `kind`, and its `width` is this setting.
fn read(keys: KeyReader, config: &mut Config, kind: &str, width: &str) -> Result<()> {
    read_head_size(keys, config)?;
    // Some files have RoPE's keys, which do nothing.
    keys.real("rope.freq_base")?;
    let attending = read_attention_layers(keys, config)?;
    let feeding = read_layers_with(keys, WIDTH_KEY, config, width)?;
    let kinds = attending.into_iter().zip(feeding).map(|layer| match layer {
        (_, true) => kind,
        (true, false) => FULL,
        (false, false) => RECURRENT,
    });
    config.settings.set("layer_types", Vec::from_iter(kinds));
    Ok(())
}
