//! Rotary position settings, from a config and back. Some kinds are keys, some are tensors.

mod factors;
mod sections;
mod settings;
mod yarn;

pub(crate) use self::yarn::gain as yarn_gain;
use serde_json::json;

pub(super) use self::factors::TENSORS;
pub(crate) use self::settings::Rope;
use self::settings::{
    ATTENTION_FACTOR_KEY, FACTOR_KEY, ORIGINAL_CONTEXT, ORIGINAL_CONTEXT_KEY, original_context,
    positive,
};
pub(super) use self::yarn::is_idle_key;
use super::config::{Config, Dim};
use super::keys::{KeyReader, KeyWriter};
use crate::error::Result;
use crate::model::{Losses, Model, Settings, Tensor};

const USUAL_BASE: f64 = 10_000.0;
const SLIDING_BASE_KEY: &str = "rope.freq_base_swa";
const TEMPERATURE_KEY: &str = "attention.temperature_scale";
const TEMPERATURE: &str = "llama_4_scaling_beta";

/// Writes the rope's keys and returns its tensors. The head size must have been checked against
/// the weights, since it sizes them.
pub(super) fn write(
    can: &[Rope],
    config: &Config,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<Vec<Tensor>> {
    if can.is_empty() {
        return Ok(Vec::new());
    }
    let rope = config.rope();
    let base = rope.real("rope_theta")?.unwrap_or(USUAL_BASE);
    keys.set("rope.freq_base", base as f32);
    if can.contains(&Rope::SlidingBase) {
        write_sliding(config, keys, losses)?;
    }
    sections::write(can, config, &rope, keys, losses)?;
    if can.contains(&Rope::Temperature) {
        // The temperature rises with each such stretch of positions.
        keys.set(ORIGINAL_CONTEXT_KEY, original_context(config, &rope)?);
        keys.set(TEMPERATURE_KEY, rope.real(TEMPERATURE)?.unwrap_or(0.0) as f32);
    }
    let kind = kind(&rope);
    if can.contains(&Rope::Proportional) {
        let is_proportional = kind == "proportional";
        if !(is_proportional || kind == "default") || rope.real("factor")?.is_some_and(|f| f != 1.0)
        {
            losses.lose("rope_scaling", "llama.cpp runs this model's rope unscaled");
        }
        let share = if is_proportional { config.rotary_share()? } else { 1.0 };
        return factors::write_proportional(config, share);
    }
    if !can.contains(&Rope::Partial) && config.rotary_share()? != 1.0 {
        losses.lose("partial_rotary_factor", "llama.cpp rotates the whole of each head");
    }

    let has_factors = rope.get("long_factor").is_some();
    match kind.as_str() {
        "default" => {}
        "mrope" if can.contains(&Rope::SectionBlocks) => {}
        // Early Phi-3 configs call LongRoPE by the other two names.
        "longrope" | "su" | "yarn" if has_factors && can.contains(&Rope::LongFactors) => {
            return factors::write_longrope(can, config, &rope, keys);
        }
        "linear" if can.contains(&Rope::Linear) => {
            keys.set("rope.scaling.type", "linear");
            keys.set(FACTOR_KEY, positive(&rope, "factor", None)? as f32);
        }
        "yarn" if can.contains(&Rope::Yarn) => {
            return yarn::write(can, config, &rope, base, keys, losses);
        }
        "llama3" if can.contains(&Rope::Divisors) => {
            return factors::write_llama3(can, config, &rope, base);
        }
        _ => losses.lose("rope_scaling", format!("llama.cpp runs unscaled RoPE, not '{kind}'")),
    }
    Ok(Vec::new())
}

fn kind(rope: &Settings) -> String {
    rope.text("rope_type").or(rope.text("type")).unwrap_or("default").to_lowercase()
}

fn write_sliding(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let all = config.settings.object("rope_parameters").unwrap_or_default();
    let sliding = all.object("sliding_attention").unwrap_or_default();
    let base = sliding.real("rope_theta")?.or(config.settings.real("rope_local_base_freq")?);
    keys.set(SLIDING_BASE_KEY, base.unwrap_or(USUAL_BASE) as f32);
    if kind(&sliding) != "default" {
        losses.lose("rope_scaling", "llama.cpp scales only the layers with full attention");
    }
    Ok(())
}

/// Sets the rope in the older layout, which every version of transformers reads, if the family
/// has that.
pub(super) fn read(
    can: &[Rope],
    model: &Model,
    keys: KeyReader,
    config: &mut Config,
) -> Result<()> {
    if can.is_empty() {
        return Ok(());
    }
    // Ollama's Gemma 3 files have their own names for the two bases.
    let base = keys.real("rope.freq_base")?.or(keys.real("rope.global.freq_base")?);
    let base = base.unwrap_or(USUAL_BASE);
    let sliding_base = keys.real(SLIDING_BASE_KEY)?.or(keys.real("rope.local.freq_base")?);
    if can.contains(&Rope::Proportional) {
        return read_proportional(
            can,
            model,
            keys,
            config,
            [base, sliding_base.unwrap_or(USUAL_BASE)],
        );
    }
    config.settings.set("rope_theta", base);
    if can.contains(&Rope::SlidingBase) {
        config.settings.set("rope_local_base_freq", sliding_base.unwrap_or(USUAL_BASE));
    } else if sliding_base.is_some_and(|other| other != base) {
        return Err(keys.refusal(SLIDING_BASE_KEY, "this model's config has one base for RoPE"));
    }
    let head_size = config.dim(Dim::HeadSize)?;
    let fits =
        |&size: &u64| size == head_size || (can.contains(&Rope::Partial) && size < head_size);
    let rotary = keys.get("rope.dimension_count", |size| size.as_u64().filter(fits))?;
    let rotary = rotary.unwrap_or(head_size);
    if rotary != head_size || config.defaults.real("partial_rotary_factor")?.unwrap_or(1.0) != 1.0 {
        config.settings.set("partial_rotary_factor", rotary as f64 / head_size as f64);
    }

    let divided = factors::read(can, model, keys, config, base, rotary / 2)?;
    let scaled = read_scaling(keys, can, divided.is_some())?;
    let mut scaling = divided.or(scaled).unwrap_or_default();
    if can.contains(&Rope::Temperature) {
        let context = keys.count(ORIGINAL_CONTEXT_KEY)?.or(keys.count("context_length")?);
        scaling.set(ORIGINAL_CONTEXT, context);
        scaling.set(TEMPERATURE, keys.real(TEMPERATURE_KEY)?.unwrap_or(0.0));
    }
    sections::read(can, keys, &mut scaling)?;
    if !scaling.0.is_empty() || config.defaults.get("rope_parameters").is_some() {
        scaling.0.entry("rope_type").or_insert("default".into());
        config.settings.set("rope_scaling", scaling.0);
    }
    Ok(())
}

fn read_proportional(
    can: &[Rope],
    model: &Model,
    keys: KeyReader,
    config: &mut Config,
    [base, sliding_base]: [f64; 2],
) -> Result<()> {
    // This refuses any scaling, since none goes with proportional RoPE.
    read_scaling(keys, can, false)?;
    let ropes = json!({
        "full_attention": {
            "rope_type": "proportional", "rope_theta": base,
            "partial_rotary_factor": factors::read_proportional(model, config)?,
        },
        "sliding_attention": {
            "rope_type": "default",
            "rope_theta": sliding_base,
        },
    });
    config.settings.set("rope_parameters", ropes);
    Ok(())
}

/// The scaling that the keys state. If the model `has_divisors`, those take the attention factor.
fn read_scaling(keys: KeyReader, can: &[Rope], has_divisors: bool) -> Result<Option<Settings>> {
    let is_known = |kind: &&str| ["none", "linear", "yarn", "longrope"].contains(kind);
    let kind = keys.get("rope.scaling.type", |kind| kind.as_str().filter(is_known))?;
    let factor = keys.real(FACTOR_KEY)?.or(keys.real("rope.scale_linear")?);
    let factor = factor.filter(|&factor| kind != Some("none") && factor != 0.0).unwrap_or(1.0);
    let stated_gain = keys.real(ATTENTION_FACTOR_KEY)?;
    let has_gain = !has_divisors && stated_gain.is_some_and(|gain| gain != 1.0);
    if factor == 1.0 && !has_gain {
        return Ok(None);
    }
    // YaRN with a factor of one is plain RoPE with an attention factor.
    let is_yarn = kind == Some("yarn") || factor == 1.0;
    if has_divisors || !can.contains(if is_yarn { &Rope::Yarn } else { &Rope::Linear }) {
        return Err(
            keys.refusal(FACTOR_KEY, "this model's config.json cannot express this RoPE scaling")
        );
    }
    // A class that has only LongRoPE takes "yarn" for a name of that.
    let has_other_yarn = can.contains(&Rope::LongFactors) && !can.contains(&Rope::Divisors);
    if has_gain && (!is_yarn || has_other_yarn || can.contains(&Rope::SlidingBase)) {
        return Err(keys
            .refusal(ATTENTION_FACTOR_KEY, "this model's config.json cannot express this factor"));
    }
    let mut scaling = Settings::default();
    scaling.set("rope_type", if is_yarn { "yarn" } else { "linear" });
    scaling.set("factor", factor);
    if is_yarn {
        yarn::read(keys, can, (factor, stated_gain), &mut scaling)?;
    }
    Ok(Some(scaling))
}
