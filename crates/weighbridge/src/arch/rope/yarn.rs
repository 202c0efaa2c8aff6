//! YaRN, which divides the low frequencies and raises attention to make up for it.

use std::f64::consts::TAU;

use super::factors;
use super::settings::{
    ATTENTION_FACTOR_KEY, FACTOR_KEY, ORIGINAL_CONTEXT, ORIGINAL_CONTEXT_KEY, Rope,
    original_context, positive, rotary_size,
};
use crate::arch::config::{Config, Dim};
use crate::arch::keys::{KeyReader, KeyWriter, shortest};
use crate::error::Result;
use crate::model::{Losses, Settings, Tensor, Value};

/// Holds `mscale_all_dim`.
const WEIGHT_KEY: &str = "rope.scaling.yarn_log_multiplier";
/// The reference converter writes it, and llama.cpp does not read it.
const UNREAD_FACTOR_KEY: &str = "rope.scaling.yarn_attn_factor";
/// With latent attention, the key holds this share of it.
const LATENT_UNIT: f64 = 0.1;
/// YaRN's optional settings: name, key and default.
const RAMP: [(&str, &str, f64); 3] = [
    ("beta_fast", "rope.scaling.yarn_beta_fast", 32.0),
    ("beta_slow", "rope.scaling.yarn_beta_slow", 1.0),
    ("extrapolation_factor", "rope.scaling.yarn_ext_factor", 1.0),
];

/// How much YaRN raises attention.
pub(crate) fn gain(factor: f64, weight: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 }
}

/// The gain that llama.cpp applies without an attention factor, given the `weight` in its key.
fn unasked_gain(factor: f64, weight: Option<f64>) -> f64 {
    gain(factor, 1.0) / weight.map_or(1.0, |weight| gain(factor, weight))
}

/// How far each frequency is interpolated, from 0 for the highest to 1 for the lowest. See section
/// 3.2 of the YaRN paper (arXiv 2309.00071).
fn ramp(size: u64, base: f64, context: u32, betas: [f64; 2], truncates: bool) -> Vec<f64> {
    let index_with =
        |turns: f64| size as f64 / 2.0 * (f64::from(context) / (turns * TAU)).log(base);
    let [first, last] = betas.map(index_with);
    let (first, last) = if truncates { (first.floor(), last.ceil()) } else { (first, last) };
    let (first, last) = (first.max(0.0), last.min(size as f64 - 1.0));
    let width = if first == last { 0.001 } else { last - first };
    (0..size / 2).map(|index| ((index as f64 - first) / width).clamp(0.0, 1.0)).collect()
}

/// Returns the divisors, if only they can express the ramp.
pub(super) fn write(
    can: &[Rope],
    config: &Config,
    rope: &Settings,
    base: f64,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<Vec<Tensor>> {
    let context = original_context(config, rope)?;
    let stretch = config.dim(Dim::Positions)? as f64 / f64::from(context);
    let factor = positive(rope, "factor", Some(stretch))?;
    let stated = rope.real("attention_factor")?;
    let own_weight = rope.real("mscale")?.filter(|&weight| weight != 0.0);
    let all_weight = rope.real("mscale_all_dim")?;
    let dividing = all_weight.filter(|&weight| weight != 0.0);
    let ratio = own_weight.zip(dividing).map(|(own, all)| gain(factor, own) / gain(factor, all));
    let wanted = stated.or(ratio);

    let usual = [RAMP[0].2, RAMP[1].2];
    let beta = |(name, _, usual): (&str, _, f64)| {
        rope.real(name).map(|beta| beta.filter(|&beta| beta != 0.0).unwrap_or(usual))
    };
    let (betas, truncates) =
        ([beta(RAMP[0])?, beta(RAMP[1])?], rope.flag("truncate") != Some(false));
    let size = rotary_size(can, config)?;
    let own_ramp = ramp(size, base, context, betas, truncates);
    // llama.cpp always truncates, and reads the betas for few architectures.
    let heeded = if can.contains(&Rope::YarnBetas) { betas } else { usual };
    let their_ramp = ramp(size, base, context, heeded, true);
    if factor != 1.0 && own_ramp != their_ramp {
        if can.contains(&Rope::Divisors) {
            keys.set(ATTENTION_FACTOR_KEY, wanted.unwrap_or(gain(factor, 1.0)) as f32);
            let divisor = |share: f64| (1.0 - share + share / factor).recip() as f32;
            return factors::divisors(&Vec::from_iter(own_ramp.into_iter().map(divisor)));
        } else if ramp(size, base, context, betas, true) != their_ramp {
            let name = if betas[0] == usual[0] { RAMP[1].0 } else { RAMP[0].0 };
            losses.lose(name, "llama.cpp runs this YaRN with beta_fast 32 and beta_slow 1");
        } else if can.contains(&Rope::YarnToleratesTruncation) {
            losses
                .notes
                .push("llama.cpp rounds the ends of YaRN's ramp, as for the published models");
        } else {
            losses.lose("truncate", "llama.cpp rounds the ends of YaRN's ramp to whole dimensions");
        }
    }

    keys.set("rope.scaling.type", "yarn");
    keys.set(FACTOR_KEY, factor as f32);
    keys.set(ORIGINAL_CONTEXT_KEY, context);
    if let Some(truncate) = rope.flag("truncate") {
        keys.set("rope.scaling.yarn_truncate", truncate);
    }
    for (name, key, _) in RAMP {
        if let Some(value) = rope.real(name)? {
            keys.set(key, value as f32);
        }
    }
    if let Some(stated) = stated.or(rope.real("attn_factor")?) {
        keys.set(UNREAD_FACTOR_KEY, stated as f32);
    }
    if can.contains(&Rope::YarnForMla) {
        all_weight
            .into_iter()
            .for_each(|weight| keys.set(WEIGHT_KEY, (LATENT_UNIT * weight) as f32));
        if factor > 1.0 && (dividing.is_none() || wanted != Some(1.0)) {
            losses.lose("rope_scaling", "llama.cpp needs mscale and mscale_all_dim, both alike");
        }
    } else if can.contains(&Rope::YarnMscale) {
        all_weight.into_iter().for_each(|weight| keys.set(WEIGHT_KEY, weight as f32));
        let rest = wanted.unwrap_or(gain(factor, 1.0)) / unasked_gain(factor, dividing);
        if rest != 1.0 {
            keys.set(ATTENTION_FACTOR_KEY, rest as f32);
        }
    } else if let Some(rest) = wanted.map(|wanted| (wanted / unasked_gain(factor, None)) as f32) {
        // This key is the one that llama.cpp acts on, on top of its own gain.
        keys.set(ATTENTION_FACTOR_KEY, rest);
        if rest != 1.0 && can.contains(&Rope::SlidingBase) {
            losses.lose("attention_factor", "llama.cpp applies it to sliding layers too");
        }
    }
    Ok(Vec::new())
}

/// Adds YaRN's settings to `scaling`.
pub(super) fn read(
    keys: KeyReader,
    can: &[Rope],
    (factor, rest): (f64, Option<f64>),
    scaling: &mut Settings,
) -> Result<()> {
    let context = keys.count(ORIGINAL_CONTEXT_KEY)?.or(keys.count("context_length")?);
    scaling.set(ORIGINAL_CONTEXT, context);
    for (name, key, _) in RAMP {
        scaling.set(name, keys.real(key)?);
    }
    scaling.set("truncate", keys.get("rope.scaling.yarn_truncate", Value::as_bool)?);
    let weight = keys.real(WEIGHT_KEY)?;
    let weight = weight.filter(|&weight| weight != 0.0);
    if can.contains(&Rope::YarnForMla) {
        let weight = weight.filter(|_| rest.is_none_or(|rest| rest == 1.0));
        let weight = weight.ok_or_else(|| {
            keys.refusal(WEIGHT_KEY, "config.json cannot express these YaRN settings")
        })?;
        let weight = shortest(weight / LATENT_UNIT);
        scaling.set("mscale", weight);
        scaling.set("mscale_all_dim", weight);
    } else {
        if weight.is_some() && !can.contains(&Rope::YarnMscale) {
            return Err(keys.refusal(WEIGHT_KEY, "config.json cannot express these YaRN settings"));
        }
        scaling.set("mscale", weight.map(|_| 1.0));
        scaling.set("mscale_all_dim", weight);
        let whole = rest.map(|rest| rest * unasked_gain(factor, weight));
        // This key has the same number without the rounding of a quotient.
        let stated = keys.real(UNREAD_FACTOR_KEY)?;
        let exact = stated.filter(|stated| whole.is_some_and(|w| (stated / w - 1.0).abs() < 1e-6));
        scaling.set("attention_factor", exact.or(whole));
        scaling.set("attn_factor", stated.filter(|_| whole.is_none()));
    }
    scaling.0.retain(|_, value| !value.is_null());
    Ok(())
}

/// Whether a key of YaRN is one that llama.cpp never reads, or says what it assumes anyway.
pub(crate) fn is_idle_key(key: &str, value: &Value) -> bool {
    let is_usual =
        |&(_, name, usual): &(_, &str, f64)| key.ends_with(name) && value.as_f64() == Some(usual);
    RAMP.iter().any(is_usual)
        || [UNREAD_FACTOR_KEY, RAMP[2].1, "rope.scaling.yarn_truncate"]
            .iter()
            .any(|name| key.ends_with(name))
}
