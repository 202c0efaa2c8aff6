//! Rotary position settings, from a config and back. Some kinds are keys, some are tensors.

use std::f32::consts::TAU;

use super::config::{Config, Dim, Settings, bad_setting};
use super::family::Rope;
use super::keys::{KeyReader, KeyWriter};
use super::losses::Losses;
use crate::error::{Error, Result};
use crate::model::{Model, Tensor, Type, Value};
use crate::ops::Values;

const DIVISORS: &str = "rope_freqs.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
/// The tensors that hold rope settings, not weights.
pub(super) const TENSORS: [&str; 3] = [DIVISORS, LONG_FACTORS, SHORT_FACTORS];

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const ORIGINAL_CONTEXT_KEY: &str = "rope.scaling.original_context_length";
const ATTENTION_FACTOR_KEY: &str = "rope.scaling.attn_factor";
const USUAL_BASE: f64 = 10_000.0;
/// YaRN's optional settings: name, key and default.
const YARN_RAMP: [(&str, &str, f64); 3] = [
    ("beta_fast", "rope.scaling.yarn_beta_fast", 32.0),
    ("beta_slow", "rope.scaling.yarn_beta_slow", 1.0),
    ("extrapolation_factor", "rope.scaling.yarn_ext_factor", 1.0),
];

/// Writes the rope's keys and returns its tensors. The head size must have been checked against
/// the weights, since it sizes them.
pub(super) fn write(
    config: &Config,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<Vec<Tensor>> {
    let runtime = config.family.rope;
    if runtime == Rope::None {
        return Ok(Vec::new());
    }
    let rope = config.rope();
    let base = rope.real("rope_theta")?.unwrap_or(USUAL_BASE);
    keys.set("rope.freq_base", base as f32);
    if runtime == Rope::Gemma3 {
        write_sliding(config, keys, losses)?;
    }
    if runtime != Rope::Phi3 && config.rotary_share()? != 1.0 {
        losses.lose("partial_rotary_factor", "llama.cpp turns the whole of each head");
    }

    let kind = kind(&rope);
    let has_factors = rope.get("long_factor").is_some();
    match (kind.as_str(), runtime) {
        ("default", _) => {}
        // Early Phi-3 configs call LongRoPE by the other two names.
        ("longrope" | "su" | "yarn", Rope::Llama | Rope::Phi3) if has_factors => {
            return write_longrope(config, &rope, keys);
        }
        ("linear", _) => {
            keys.set("rope.scaling.type", "linear");
            keys.set("rope.scaling.factor", positive(&rope, "factor", None)? as f32);
        }
        ("yarn", _) => write_yarn(config, &rope, keys, losses)?,
        ("llama3", Rope::Llama) => {
            let bands = Bands {
                factor: positive(&rope, "factor", Some(8.0))?,
                low: positive(&rope, "low_freq_factor", Some(1.0))?,
                high: positive(&rope, "high_freq_factor", Some(4.0))?,
                context: original_context(config, &rope)?.into(),
            };
            return Ok(vec![vector(DIVISORS, &bands.divisors(base, config.dim(Dim::Rotary)?))?]);
        }
        _ => losses.lose("rope_scaling", format!("llama.cpp runs a plain rope, not '{kind}'")),
    }
    Ok(Vec::new())
}

fn kind(rope: &Settings) -> String {
    rope.text("rope_type").or(rope.text("type")).unwrap_or("default").to_lowercase()
}

fn positive(rope: &Settings, name: &str, default: Option<f64>) -> Result<f64> {
    let real = rope.real(name)?.or(default).filter(|&real| real > 0.0);
    real.ok_or_else(|| bad_setting(name, "the rope needs a number above zero here"))
}

/// The context before scaling. As in transformers, one at the top of the config wins.
fn original_context(config: &Config, rope: &Settings) -> Result<u32> {
    let holder = [&config.settings, rope].into_iter().find(|s| s.get(ORIGINAL_CONTEXT).is_some());
    let context = holder.map_or(config.dim(Dim::Positions), |holder| holder.size(ORIGINAL_CONTEXT));
    Ok(context? as u32)
}

fn vector(name: &str, values: &[f32]) -> Result<Tensor> {
    Tensor::new(name, Type::F32, &[values.len() as u64], bytemuck::cast_slice(values).to_vec())
}

fn write_sliding(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let all = config.settings.object("rope_parameters").unwrap_or_default();
    let sliding = all.object("sliding_attention").unwrap_or_default();
    let base = sliding.real("rope_theta")?.or(config.settings.real("rope_local_base_freq")?);
    keys.set("rope.freq_base_swa", base.unwrap_or(USUAL_BASE) as f32);
    if kind(&sliding) != "default" {
        losses.lose("rope_scaling", "llama.cpp scales only the layers with full attention");
    }
    Ok(())
}

/// How much YaRN raises attention, which llama.cpp does unasked with a `weight` of one.
fn yarn_gain(factor: f64, weight: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 0.1 * weight * factor.ln() + 1.0 }
}

fn write_yarn(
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
    for (name, key, default) in YARN_RAMP {
        if let Some(value) = rope.real(name)? {
            keys.set(key, value as f32);
            if value != default {
                losses.unheeded(&format!("YaRN's {name} = {value}"));
            }
        }
    }
    let stated = rope.real("attention_factor")?;
    if let Some(stated) = stated.or(rope.real("attn_factor")?) {
        keys.set("rope.scaling.yarn_attn_factor", stated as f32);
    }
    let weights = rope.real("mscale")?.zip(rope.real("mscale_all_dim")?);
    let weights = weights.filter(|&(own, all)| own != 0.0 && all != 0.0);
    let gain = stated.or(weights.map(|(own, all)| yarn_gain(factor, own) / yarn_gain(factor, all)));
    // This key is the one that llama.cpp acts on, on top of its own gain.
    if let Some(gain) = gain {
        keys.set(ATTENTION_FACTOR_KEY, (gain / yarn_gain(factor, 1.0)) as f32);
    }
    Ok(())
}

fn write_longrope(config: &Config, rope: &Settings, keys: &mut KeyWriter) -> Result<Vec<Tensor>> {
    let context = original_context(config, rope)?;
    let stretch = config.dim(Dim::Positions)? as f64 / f64::from(context);
    let stretch = positive(rope, "factor", Some(stretch))?.max(1.0);
    let usual_gain = (1.0 + stretch.ln() / f64::from(context.max(2)).ln()).sqrt();
    if config.family.rope == Rope::Llama {
        keys.set("rope.scaling.type", "longrope");
    }
    keys.set(ORIGINAL_CONTEXT_KEY, context);
    keys.set(ATTENTION_FACTOR_KEY, rope.real("attention_factor")?.unwrap_or(usual_gain) as f32);

    let count = config.dim(Dim::Rotary)? / 2;
    let factors = |(setting, name)| {
        let list = rope.get(setting).and_then(|list| list.as_array());
        let list = list.filter(|list| list.len() as u64 == count);
        let factors: Option<Vec<f32>> =
            list.and_then(|list| list.iter().map(|real| Some(real.as_f64()? as f32)).collect());
        let problem = || bad_setting(setting, format!("this must list {count} numbers"));
        vector(name, &factors.ok_or_else(problem)?)
    };
    [("long_factor", LONG_FACTORS), ("short_factor", SHORT_FACTORS)]
        .map(factors)
        .into_iter()
        .collect()
}

/// Llama 3's scaling: long waves are slowed by `factor`, short ones kept, the rest blended.
struct Bands {
    factor: f64,
    low: f64,
    high: f64,
    context: f64,
}

impl Bands {
    /// The reference's bytes need `f32` throughout, in this order.
    fn divisors(&self, base: f64, head_size: u64) -> Vec<f32> {
        let (factor, context) = (self.factor as f32, self.context as f32);
        let divisor = |index: u64| {
            let exponent = index as f32 / head_size as f32;
            // Rounded from f64, the power does not depend on the system's `powf`.
            let frequency = 1.0 / f64::from(base as f32).powf(exponent.into()) as f32;
            let wavelength = (1.0 / frequency) * TAU;
            if wavelength < (self.context / self.high) as f32 {
                return 1.0;
            }
            if wavelength >= (self.context / self.low) as f32 {
                return factor;
            }
            let turns = (1.0 / wavelength) * context;
            let smooth = (turns - self.low as f32) / (self.high - self.low) as f32;
            1.0 / ((1.0 - smooth) / factor + smooth)
        };
        (0..head_size).step_by(2).map(divisor).collect()
    }

    /// The usual settings that give `divisors`, if any do.
    fn matching(divisors: &[f32], base: f64) -> Option<Self> {
        let factor = divisors.last().copied()?.into();
        let contexts = [13].into_iter().chain(4..21).map(|power| f64::from(1 << power));
        contexts.map(|context| Self { factor, low: 1.0, high: 4.0, context }).find(|bands| {
            let ours = bands.divisors(base, 2 * divisors.len() as u64);
            ours.iter().zip(divisors).all(|(ours, theirs)| (ours / theirs - 1.0).abs() < 1e-5)
        })
    }
}

/// Sets the rope in the older layout, which every version of transformers reads.
pub(super) fn read(model: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    let runtime = config.family.rope;
    if runtime == Rope::None {
        return Ok(());
    }
    let base = keys.real("rope.freq_base")?.unwrap_or(USUAL_BASE);
    config.settings.set("rope_theta", base);
    if runtime == Rope::Gemma3 {
        let sliding_base = keys.real("rope.freq_base_swa")?.unwrap_or(USUAL_BASE);
        config.settings.set("rope_local_base_freq", sliding_base);
    }
    let head_size = config.dim(Dim::HeadSize)?;
    let fits = |&size: &u64| size == head_size || (runtime == Rope::Phi3 && size < head_size);
    let rotary = keys.get("rope.dimension_count", |size| size.as_u64().filter(fits))?;
    let rotary = rotary.unwrap_or(head_size);
    if rotary != head_size {
        config.settings.set("partial_rotary_factor", rotary as f64 / head_size as f64);
    }

    let scaling = match read_factors(model, keys, config, base, rotary / 2)? {
        Some(scaling) => Some(scaling),
        None => read_scaling(keys)?,
    };
    if let Some(scaling) = scaling {
        config.settings.set("rope_scaling", scaling.0);
    } else if config.family.has_default("rope_scaling") {
        config.settings.set("rope_scaling", serde_json::json!({"rope_type": "default"}));
    }
    Ok(())
}

fn read_scaling(keys: KeyReader) -> Result<Option<Settings>> {
    let is_known = |kind: &&str| ["none", "linear", "yarn"].contains(kind);
    let kind = keys.get("rope.scaling.type", |kind| kind.as_str().filter(is_known))?;
    let kind = kind.unwrap_or("linear");
    let factor = keys.real("rope.scaling.factor")?.or(keys.real("rope.scale_linear")?);
    let Some(factor) = factor.filter(|&factor| kind != "none" && factor != 0.0 && factor != 1.0)
    else {
        return Ok(None);
    };
    let mut scaling = Settings::default();
    scaling.set("rope_type", kind);
    scaling.set("factor", factor);
    if kind == "yarn" {
        let context = keys.count(ORIGINAL_CONTEXT_KEY)?.or(keys.count("context_length")?);
        scaling.set(ORIGINAL_CONTEXT, context);
        for (name, key, _) in YARN_RAMP {
            scaling.set(name, keys.real(key)?);
        }
        scaling.set("truncate", keys.get("rope.scaling.yarn_truncate", Value::as_bool)?);
        let gain = keys.real(ATTENTION_FACTOR_KEY)?.map(|gain| gain * yarn_gain(factor, 1.0));
        scaling.set("attention_factor", keys.real("rope.scaling.yarn_attn_factor")?.or(gain));
        scaling.0.retain(|_, value| !value.is_null());
    }
    Ok(Some(scaling))
}

/// The scaling that the rope's tensors hold, if it has any.
fn read_factors(
    model: &Model,
    keys: KeyReader,
    config: &Config,
    base: f64,
    count: u64,
) -> Result<Option<Settings>> {
    let values = |name| {
        let tensor = model.tensor(name)?;
        if tensor.shape != [count] || !matches!(config.family.rope, Rope::Llama | Rope::Phi3) {
            let message = "it does not fit this architecture's rope";
            return Err(Error::malformed("arch.shape", message).in_tensor(name));
        }
        Values::of(tensor)?.to_vec()
    };
    let (long, short) = match TENSORS.map(|name| model.get(name).is_some()) {
        [false, false, false] => return Ok(None),
        [true, false, false] => (values(DIVISORS)?, values(DIVISORS)?),
        _ => (values(LONG_FACTORS)?, values(SHORT_FACTORS)?),
    };
    let mut scaling = Settings::default();
    if let Some(bands) = model.get(DIVISORS).and_then(|_| Bands::matching(&long, base)) {
        scaling.set("rope_type", "llama3");
        scaling.set("factor", bands.factor);
        scaling.set("low_freq_factor", bands.low);
        scaling.set("high_freq_factor", bands.high);
        scaling.set(ORIGINAL_CONTEXT, bands.context as u64);
        return Ok(Some(scaling));
    }
    // LongRoPE with two equal lists also says any other divisors exactly.
    let positions = config.dim(Dim::Positions)?;
    let context = keys.count(ORIGINAL_CONTEXT_KEY)?.unwrap_or(positions).max(1);
    scaling.set("rope_type", "longrope");
    scaling.set("long_factor", long);
    scaling.set("short_factor", short);
    scaling.set("factor", positions as f64 / context as f64);
    scaling.set("attention_factor", keys.real(ATTENTION_FACTOR_KEY)?.unwrap_or(1.0));
    scaling.set(ORIGINAL_CONTEXT, context);
    Ok(Some(scaling))
}
