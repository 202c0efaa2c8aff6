//! For configs that list the kind of each layer's MLP and attention, and have a RoPE for each kind
//! of attention.

use serde_json::{Value as Json, json};

use super::routing::*;
use super::shared::*;
use crate::model::Settings;

pub(super) const SHARED_WIDTH: &str = "shared_expert_intermediate_size";
const SHARE: &str = "partial_rotary_factor";
const SHARED_SIZE: Dim = Setting(SHARED_WIDTH);

pub(super) const SLIDING_BASE_KEY: &str = "rope.freq_base_swa";
pub(super) const SLIDING_ROTARY_KEY: &str = "rope.dimension_count_swa";
pub(super) const SIGMOID_GATING: Key = Derived(GATING_KEY, Constant(SIGMOID as u64));
pub(super) const SIGMOID_SCORES: Field = Fixed("scoring_func", r#"["sigmoid"]"#);

/// Whether `layer` has experts, in a model whose MTP layers have none.
pub(super) fn is_sparse(config: &Config, layer: u64) -> Result<bool> {
    Ok(is_routed(config, layer)? && layer < config.layers()?)
}

pub(super) fn if_sparse(config: &Config, layer: u64) -> Result<Need> {
    Ok(is_sparse(config, layer)?.into())
}

pub(super) fn if_routed(config: &Config, layer: u64) -> Result<Need> {
    Ok(is_routed(config, layer)?.into())
}

pub(super) const DENSE_LAYERS: &[Rule] =
    &only(|config, layer| Ok((!is_sparse(config, layer)?).into()), [GATE, UP, DOWN]);
pub(super) const SPARSE_LAYERS: &[Rule] = &only(if_sparse, ROUTED_EXPERTS);
pub(super) const SCORE_BIAS: Rule = ROUTER_BIAS[0].when(if_sparse);
/// One shared expert, whose width is a setting of its own.
pub(super) const SHARED_MLP: [Rule; 3] = only(
    if_sparse,
    [
        rule("#.mlp.shared_experts.gate_proj", "#.ffn_gate_shexp", &[SHARED_SIZE, Hidden]),
        rule("#.mlp.shared_experts.up_proj", "#.ffn_up_shexp", &[SHARED_SIZE, Hidden]),
        rule("#.mlp.shared_experts.down_proj", "#.ffn_down_shexp", &[Hidden, SHARED_SIZE]),
    ],
);

/// The routed experts, with a router of this name.
pub(super) const fn routed_by(router: &'static str) -> [Rule; 6] {
    let mut rules = ROUTED_EXPERTS;
    rules[0] = ROUTER.named(router);
    only(if_routed, rules)
}

/// Turns the list `flags`, of zeros and ones, into the list `name`, unless the config has that.
pub(super) fn list_from_flags(
    config: &mut Config,
    name: &str,
    flags: &str,
    kinds: [&str; 2],
) -> Result<()> {
    if config.settings.get(name).is_none()
        && let Some(flags) = config.settings.list::<u8>(flags)?
    {
        let kinds = flags.into_iter().map(|flag| kinds[usize::from(flag != 0)]);
        config.settings.set(name, Vec::from_iter(kinds));
    }
    Ok(())
}

/// For the way back to a class that always normalizes its experts' weights.
pub(super) fn require_normalized(keys: KeyReader) -> Result<()> {
    match keys.get(NORM_KEY, Value::as_bool)? {
        Some(true) => Ok(()),
        _ => Err(keys.refusal(NORM_KEY, "this model's class normalizes its experts' weights")),
    }
}

/// Whether each of the model's own layers has a sliding window.
pub(super) fn sliding_layers(config: &Config) -> Result<Vec<bool>> {
    (0..config.layers()?).map(|layer| Ok(!config.attends_fully(layer, SLIDING, 1)?)).collect()
}

/// The window, for an architecture that llama.cpp cannot run without one.
pub(super) fn required_window(config: &Config) -> Result<u64> {
    require_sliding(&sliding_layers(config)?)?;
    config.settings.size("sliding_window")
}

/// The RoPE of the layers of this `kind`, if the config has one for them.
pub(super) fn rope_of(config: &Config, kind: &str) -> Option<Settings> {
    config.settings.object("rope_parameters")?.object(kind)
}

pub(super) fn plain_rope(base: f64, share: f64) -> Json {
    json!({"rope_type": "default", "rope_theta": base, "partial_rotary_factor": share})
}

pub(super) fn set_ropes(config: &mut Config, full: impl Into<Json>, sliding: impl Into<Json>) {
    config.settings.set("rope_parameters", json!({FULL: full.into(), SLIDING: sliding.into()}));
}

pub(super) fn rope_kind(rope: &Settings) -> &str {
    rope.text("rope_type").or(rope.text("type")).unwrap_or("default")
}

/// With a RoPE for each kind of layer, transformers heeds the share at the top of the config only
/// if it has to scale one. Otherwise it assumes the `usual` share.
pub(super) fn settle_rotary_share(config: &mut Config, usual: f64) {
    if rope_kind(&config.rope()) == "default" {
        config.settings.set(SHARE, usual);
    }
}

/// Writes the base of the sliding layers' RoPE. Gives how much of a head that rotates, where
/// `usual` is the share that the class assumes.
pub(super) fn write_sliding_rope(
    config: &Config,
    usual: f64,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<u64> {
    let problem = || bad_setting("rope_parameters", "this has no RoPE for the sliding layers");
    let rope = rope_of(config, SLIDING).ok_or_else(problem)?;
    keys.set(SLIDING_BASE_KEY, rope.number("rope_theta")? as f32);
    if rope_kind(&rope) != "default" {
        losses.lose("rope_scaling", "llama.cpp does not scale the sliding layers' RoPE");
    }
    let stated = rope.real(SHARE)?.or(config.settings.real(SHARE)?);
    let share = stated.unwrap_or(usual).clamp(0.0, 1.0);
    Ok((config.dim(HeadSize)? as f64 * share) as u64)
}
