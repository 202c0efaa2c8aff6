//! YaRN, which slows the long waves and raises attention to make up for it.

use super::{
    ATTENTION_FACTOR_KEY, ORIGINAL_CONTEXT, ORIGINAL_CONTEXT_KEY, original_context, positive,
};
use crate::arch::config::{Config, Settings};
use crate::arch::dim::Dim;
use crate::arch::family::Rope;
use crate::arch::keys::{KeyReader, KeyWriter, shortest};
use crate::error::Result;
use crate::model::{Losses, Value};

/// Holds `mscale_all_dim`.
const WEIGHT_KEY: &str = "rope.scaling.yarn_log_multiplier";
/// With latent attention, the key holds this share of it.
const LATENT_UNIT: f64 = 0.1;
/// YaRN's optional settings: name, key and default.
const RAMP: [(&str, &str, f64); 3] = [
    ("beta_fast", "rope.scaling.yarn_beta_fast", 32.0),
    ("beta_slow", "rope.scaling.yarn_beta_slow", 1.0),
    ("extrapolation_factor", "rope.scaling.yarn_ext_factor", 1.0),
];

/// How much YaRN raises attention.
fn gain(factor: f64, weight: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 }
}

/// The gain that llama.cpp applies without an attention factor, given the `weight` in its key.
fn unasked_gain(factor: f64, weight: Option<f64>) -> f64 {
    gain(factor, 1.0) / weight.map_or(1.0, |weight| gain(factor, weight))
}

pub(super) fn write(
    config: &Config,
    rope: &Settings,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<()> {
    let context = original_context(config, rope)?;
    let stretch = config.dim(Dim::Positions)? as f64 / f64::from(context);
    let factor = positive(rope, "factor", Some(stretch))?;
    keys.set("rope.scaling.type", "yarn");
    keys.set("rope.scaling.factor", factor as f32);
    keys.set(ORIGINAL_CONTEXT_KEY, context);
    if let Some(truncate) = rope.flag("truncate") {
        keys.set("rope.scaling.yarn_truncate", truncate);
        if !truncate {
            losses.unheeded("YaRN's truncate = false");
        }
    }
    for (name, key, default) in RAMP {
        if let Some(value) = rope.real(name)? {
            keys.set(key, value as f32);
            if value != default && config.family.rope != Rope::Ministral {
                losses.unheeded(&format!("YaRN's {name} = {value}"));
            }
        }
    }
    let stated = rope.real("attention_factor")?;
    if let Some(stated) = stated.or(rope.real("attn_factor")?) {
        keys.set("rope.scaling.yarn_attn_factor", stated as f32);
    }
    let own_weight = rope.real("mscale")?.filter(|&weight| weight != 0.0);
    let all_weight = rope.real("mscale_all_dim")?;
    let dividing = all_weight.filter(|&weight| weight != 0.0);
    let ratio = own_weight.zip(dividing).map(|(own, all)| gain(factor, own) / gain(factor, all));
    let wanted = stated.or(ratio);
    match config.family.rope {
        Rope::Latent => {
            if let Some(weight) = all_weight {
                keys.set(WEIGHT_KEY, (LATENT_UNIT * weight) as f32);
            }
            if factor > 1.0 && (dividing.is_none() || wanted != Some(1.0)) {
                losses
                    .lose("rope_scaling", "llama.cpp needs mscale and mscale_all_dim, both alike");
            }
        }
        Rope::Ministral => {
            if let Some(weight) = all_weight {
                keys.set(WEIGHT_KEY, weight as f32);
            }
            let rest = wanted.unwrap_or(gain(factor, 1.0)) / unasked_gain(factor, dividing);
            if rest != 1.0 {
                keys.set(ATTENTION_FACTOR_KEY, rest as f32);
            }
        }
        // This key is the one that llama.cpp acts on, on top of its own gain.
        _ => {
            if let Some(wanted) = wanted {
                keys.set(ATTENTION_FACTOR_KEY, (wanted / unasked_gain(factor, None)) as f32);
            }
        }
    }
    Ok(())
}

/// Adds YaRN's settings to `scaling`.
pub(super) fn read(
    keys: KeyReader,
    runtime: Rope,
    factor: f64,
    scaling: &mut Settings,
) -> Result<()> {
    let context = keys.count(ORIGINAL_CONTEXT_KEY)?.or(keys.count("context_length")?);
    scaling.set(ORIGINAL_CONTEXT, context);
    for (name, key, _) in RAMP {
        scaling.set(name, keys.real(key)?);
    }
    scaling.set("truncate", keys.get("rope.scaling.yarn_truncate", Value::as_bool)?);
    let (weight, rest) = (keys.real(WEIGHT_KEY)?, keys.real(ATTENTION_FACTOR_KEY)?);
    let weight = weight.filter(|&weight| weight != 0.0);
    if runtime == Rope::Latent {
        let weight = weight.filter(|_| rest.is_none_or(|rest| rest == 1.0));
        let weight = weight.ok_or_else(|| keys.refusal(WEIGHT_KEY, "no config gives this YaRN"))?;
        let weight = shortest(weight / LATENT_UNIT);
        scaling.set("mscale", weight);
        scaling.set("mscale_all_dim", weight);
    } else {
        let weight = weight.filter(|_| runtime == Rope::Ministral);
        scaling.set("mscale", weight.map(|_| 1.0));
        scaling.set("mscale_all_dim", weight);
        let whole = rest.map(|rest| rest * unasked_gain(factor, weight));
        scaling.set("attention_factor", keys.real("rope.scaling.yarn_attn_factor")?.or(whole));
    }
    scaling.0.retain(|_, value| !value.is_null());
    Ok(())
}
