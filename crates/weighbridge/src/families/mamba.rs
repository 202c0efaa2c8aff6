//! Mamba, Falcon Mamba and Mamba-2, and their state-space mixers, which hybrids have too.

use serde_json::Value as Json;

use super::shared::*;

/// The value of `layer_types` for a layer with a mixer.
pub(super) const RECURRENT: &str = "linear_attention";

const LAYERS: Dim = Computed(|config, _| config.layers());
/// The mixers, under each of the two names that a layer has for them.
pub(super) const AS_MIXER: &Series = &Series {
    count: LAYERS,
    names: |_, layer| Ok([format!("layers.{layer}.mixer"), format!("blk.{layer}")]),
};
pub(super) const AS_MAMBA: &Series = &Series {
    count: LAYERS,
    names: |_, layer| Ok([format!("layers.{layer}.mamba"), format!("blk.{layer}")]),
};

pub(super) const STATE: Dim = Setting("mamba_d_state");
pub(super) const STEP_RANK: Dim = Setting("mamba_dt_rank");
const KERNEL: Dim = Setting("mamba_d_conv");
/// llama.cpp's Mamba-1 has no other width.
const DOUBLE: Dim = Product(&[TWO, Hidden]);

// llama.cpp needs a bias on the convolution, and has none for the projections.
pub(super) const MAMBA_MIXER: [Rule; 7] = [
    rule("#.in_proj", "#.ssm_in", &[Product(&[TWO, DOUBLE]), Hidden]),
    rule("#.conv1d", "#.ssm_conv1d", &[DOUBLE, ONE, KERNEL])
        .with(&[Reshape(&[DOUBLE, KERNEL])])
        .biased(),
    rule("#.x_proj", "#.ssm_x", &[Sum(&[STEP_RANK, STATE, STATE]), DOUBLE]),
    rule("#.dt_proj", "#.ssm_dt", &[DOUBLE, STEP_RANK]).biased(),
    rule("#.A_log", "#.ssm_a", &[DOUBLE, STATE]).with(&[Exp, Scale(-1.0)]).whole(),
    rule("#.D", "#.ssm_d", &[DOUBLE]).whole(),
    rule("#.out_proj", "#.ssm_out", &[Hidden, DOUBLE]),
];
pub(super) const MAMBA_KEYS: &[Key] = &[
    Needed("ssm.conv_kernel", "mamba_d_conv"),
    Needed("ssm.state_size", "mamba_d_state"),
    Needed("ssm.time_step_rank", "mamba_dt_rank"),
    Derived(INNER_KEY, DOUBLE),
];

pub(super) const MIXER_HEADS: Dim = Setting("mamba_n_heads");
pub(super) const INNER: Dim = Product(&[MIXER_HEADS, Setting("mamba_d_head")]);
const GROUPS: Dim = Setting("mamba_n_groups");
/// The width of each of the matrices B and C.
pub(super) const STATES: Dim = Product(&[GROUPS, STATE]);
const CHANNELS: Dim = Sum(&[INNER, STATES, STATES]);
const INNER_KEY: &str = "ssm.inner_size";

pub(super) const MIXER_IN: Rule =
    rule("#.in_proj", "#.ssm_in", &[Sum(&[INNER, CHANNELS, MIXER_HEADS]), Hidden]);
pub(super) const MIXER_OUT: Rule = rule("#.out_proj", "#.ssm_out", &[Hidden, INNER]);
pub(super) const MIXER_NORM: Rule =
    rule("#.norm", "#.ssm_norm", &[INNER]).with(&[Reshape(&[GROUPS, Quotient(&[INNER, GROUPS])])]);
const COLUMN: Operation = Reshape(&[MIXER_HEADS, ONE]);
pub(super) const SCAN: [Rule; 4] = [
    rule("#.conv1d", "#.ssm_conv1d", &[CHANNELS, ONE, KERNEL])
        .with(&[Reshape(&[CHANNELS, KERNEL])])
        .biased(),
    rule("#.dt_bias", "#.ssm_dt.bias", &[MIXER_HEADS]).whole(),
    rule("#.A_log", "#.ssm_a", &[MIXER_HEADS]).with(&[COLUMN, Exp, Scale(-1.0)]).whole(),
    rule("#.D", "#.ssm_d", &[MIXER_HEADS]).with(&[COLUMN]).whole(),
];
pub(super) const MAMBA2_MIXER: [Rule; 7] =
    [MIXER_IN, SCAN[0], SCAN[1], SCAN[2], SCAN[3], MIXER_NORM, MIXER_OUT];
pub(super) const MAMBA2_KEYS: &[Key] = &[
    Needed("ssm.conv_kernel", "mamba_d_conv"),
    Needed("ssm.state_size", "mamba_d_state"),
    Needed("ssm.group_count", "mamba_n_groups"),
    Needed("ssm.time_step_rank", "mamba_n_heads"),
    Derived(INNER_KEY, INNER),
];

#[rustfmt::skip]
pub(super) const MIXER_FIELDS: &[Field] = &[
    Mapped(&["mamba_d_head", "mamba_expand", "time_step_limit"]),
    NeededOn(&["mamba_conv_bias", "use_conv_bias"]),
    // These only add tensors, and each tensor has a rule or is refused.
    Mapped(&["mamba_proj_bias", "use_bias"]),
    // Initial values.
    Irrelevant(&[
        "rescale_prenorm_residual", "time_step_floor", "time_step_init_scheme", "time_step_max",
        "time_step_min", "time_step_scale",
    ]),
    // How transformers runs the scan.
    Irrelevant(&[
        "chunk_size", "mamba_chunk_size", "num_logits_to_keep", "residual_in_fp32",
        "use_associative_scan", "use_falcon_mambapy", "use_mamba_kernels", "use_mambapy",
    ]),
    Fixed("is_causal", "[true]"),
    Fixed("per_layer_config", "[]"),
];

pub(super) const BACKBONE: &[Rule] =
    &[EMBEDDINGS.named("embeddings"), FINAL_NORM.named("norm_f"), ATTENTION_NORM.named("#.norm")];
const BACKBONE_KEYS: &[Key] = &[
    Needed("block_count", "num_hidden_layers"),
    Needed("embedding_length", "hidden_size"),
    Real("attention.layer_norm_rms_epsilon", "layer_norm_epsilon"),
    // The model has no limit and none of these, but llama.cpp needs the keys.
    Derived("context_length", Constant(1 << 20)),
    Derived("feed_forward_length", ZERO),
    Derived("attention.head_count", ZERO),
];
const NORMS_KEY: &str = "ssm.dt_b_c_rms";

pub(super) const MAMBA: Family = Family {
    name: "mamba",
    classes: &["MambaForCausalLM"],
    components: &[Component {
        model_type: "mamba",
        prefix: "backbone.",
        rules: &[BACKBONE, &over(AS_MIXER, MAMBA_MIXER)],
        renames: &[
            ("model.backbone.", ""),
            ("model.lm_head.", "lm_head."),
            ("embedding.", "embeddings."),
        ],
        spellings: &[
            ("mamba_d_conv", "conv_kernel"),
            ("mamba_d_state", "state_size"),
            ("mamba_dt_rank", "time_step_rank"),
        ],
        keys: &[BACKBONE_KEYS, MAMBA_KEYS, &[Flag(NORMS_KEY, false)]],
        fields: &[COMMON_FIELDS, MIXER_FIELDS, &[SILU, Mapped(&["expand", "intermediate_size"])]],
        rope: &[],
        complete: |config| {
            // Falcon Mamba's config has a wrong `expand`, which this overrules.
            let expanded = config.dim(Product(&[Setting("expand"), Hidden]))?;
            check_width(config, config.settings.size_or("intermediate_size", expanded)?, "expand")?;
            complete_step_rank(config)
        },
        ..DECODER
    }],
    ..FAMILY
};

pub(super) const FALCON_MAMBA: Family = Family {
    classes: &["FalconMambaForCausalLM"],
    components: &[Component {
        model_type: "falcon_mamba",
        keys: &[BACKBONE_KEYS, MAMBA_KEYS, &[Flag(NORMS_KEY, true)]],
        fields: &[
            COMMON_FIELDS,
            MIXER_FIELDS,
            &[SILU, Mapped(&["expand", "intermediate_size", "mixer_rms_eps"])],
        ],
        write: |config, _, losses| {
            // The published models have 1e-6 and 1e-5, and work.
            let epsilon = config.settings.number("layer_norm_epsilon")?;
            if (config.settings.number("mixer_rms_eps")? - epsilon).abs() > 1e-5 {
                losses.lose("mixer_rms_eps", "llama.cpp gives all norms layer_norm_epsilon");
            }
            Ok(())
        },
        read: |_, _, config| {
            config.settings.set("mixer_rms_eps", config.settings.number("layer_norm_epsilon")?);
            Ok(())
        },
        ..MAMBA.components[0]
    }],
    matches_keys: |keys| Ok(keys.get(NORMS_KEY, Value::as_bool)? == Some(true)),
    ..MAMBA
};

pub(super) const MAMBA2: Family = Family {
    name: "mamba2",
    classes: &["Mamba2ForCausalLM"],
    components: &[Component {
        model_type: "mamba2",
        rules: &[BACKBONE, &over(AS_MIXER, MAMBA2_MIXER)],
        spellings: &[
            ("mamba_d_conv", "conv_kernel"),
            ("mamba_d_head", "head_dim"),
            ("mamba_d_state", "state_size"),
            ("mamba_n_groups", "n_groups"),
            ("mamba_n_heads", "num_heads"),
        ],
        keys: &[BACKBONE_KEYS, MAMBA2_KEYS],
        fields: &[COMMON_FIELDS, MIXER_FIELDS, &[SILU, Irrelevant(&["expand", "time_step_rank"])]],
        complete: |_| Ok(()),
        write: |config, _, losses| check_scan(config, losses),
        read: |_, keys, config| {
            read_head_size(keys, config)?;
            config.settings.set("expand", config.dim(Quotient(&[INNER, Hidden]))?);
            Ok(())
        },
        ..MAMBA.components[0]
    }],
    ..FAMILY
};

/// Refuses a mixer of the width `inner`, which `setting` gives, unless that is twice the model's.
pub(super) fn check_width(config: &Config, inner: u64, setting: &str) -> Result<()> {
    if inner != config.dim(DOUBLE)? {
        return Err(bad_setting(setting, "llama.cpp needs a mixer of twice the hidden size"));
    }
    Ok(())
}

pub(super) fn complete_step_rank(config: &mut Config) -> Result<()> {
    if config.settings.text("mamba_dt_rank") == Some("auto") {
        config.settings.set("mamba_dt_rank", config.dim(Hidden)?.div_ceil(16));
    }
    Ok(())
}

/// Divides a mixer of the width `inner` among its heads.
pub(super) fn complete_head_size(config: &mut Config, inner: u64) -> Result<()> {
    let heads = config.dim(MIXER_HEADS)?;
    if !inner.is_multiple_of(heads) {
        return Err(bad_setting("mamba_n_heads", format!("this must divide the width {inner}")));
    }
    config.settings.set("mamba_d_head", inner / heads);
    Ok(())
}

pub(super) fn read_head_size(keys: KeyReader, config: &mut Config) -> Result<()> {
    complete_head_size(config, keys.count(INNER_KEY)?.ok_or_else(|| keys.missing(INNER_KEY))?)
}

/// Whether llama.cpp can run this Mamba-2 mixer.
pub(super) fn check_scan(config: &Config, losses: &mut Losses) -> Result<()> {
    if !config.dim(MIXER_HEADS)?.is_multiple_of(config.dim(GROUPS)?) {
        return Err(bad_setting("mamba_n_groups", "this must divide the mixer's heads"));
    }
    // Infinity has several spellings, of which only a huge number is a number.
    let limit = |end: usize| config.settings.get("time_step_limit")?.get(end)?.as_f64();
    if limit(0).is_some_and(|low| low > 0.0) || limit(1).is_some_and(|high| high < 1e30) {
        losses.lose("time_step_limit", "llama.cpp does not clamp the time step");
    }
    Ok(())
}

/// Gives `layer_types` the names that transformers now has for them.
pub(super) fn rename_layer_types(config: &mut Config) {
    let list = config.settings.0.get_mut("layer_types").and_then(Json::as_array_mut);
    for kind in list.into_iter().flatten() {
        match kind.as_str() {
            Some("mamba") => *kind = RECURRENT.into(),
            Some("attention") => *kind = FULL.into(),
            _ => {}
        }
    }
}
