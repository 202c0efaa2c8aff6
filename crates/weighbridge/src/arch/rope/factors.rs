//! The ropes that GGUF holds as tensors, with a divisor for each frequency.

use std::f32::consts::TAU;

use super::settings::{
    ATTENTION_FACTOR_KEY, ORIGINAL_CONTEXT, ORIGINAL_CONTEXT_KEY, Rope, original_context, positive,
    rotary_size,
};
use crate::arch::config::{Config, Dim, check_shape};
use crate::arch::keys::{KeyReader, KeyWriter};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Model, Settings, Tensor, Type, bad_setting};

const DIVISORS: &str = "rope_freqs.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
/// The tensors that hold rope settings, not weights.
pub(crate) const TENSORS: [&str; 3] = [DIVISORS, LONG_FACTORS, SHORT_FACTORS];

/// A divisor so large that its frequency is as good as zero.
const STOPPED: f32 = 1e30;

fn vector(name: &str, values: &[f32]) -> Result<Tensor> {
    Tensor::new(name, Type::F32, &[values.len() as u64], bytemuck::cast_slice(values).to_vec())
}

pub(super) fn divisors(values: &[f32]) -> Result<Vec<Tensor>> {
    Ok(vec![vector(DIVISORS, values)?])
}

pub(super) fn write_llama3(
    can: &[Rope],
    config: &Config,
    rope: &Settings,
    base: f64,
) -> Result<Vec<Tensor>> {
    let bands = Bands {
        factor: positive(rope, "factor", Some(8.0))?,
        low: positive(rope, "low_freq_factor", Some(1.0))?,
        high: positive(rope, "high_freq_factor", Some(4.0))?,
        context: original_context(config, rope)?.into(),
    };
    let head_size = config.dim(Dim::HeadSize)?;
    let is_padded = can.contains(&Rope::PaddedDivisors);
    let mut all =
        bands.divisors(base, if is_padded { rotary_size(can, config)? } else { head_size });
    all.resize(head_size.div_ceil(2) as usize, 1.0);
    divisors(&all)
}

/// The size of a head in the layers that a proportional rope turns.
const GLOBAL_HEAD: Dim = Dim::Computed(|config, _| {
    config.settings.size_or("global_head_dim", config.dim(Dim::HeadSize)?)
});

/// The divisors that keep `share` of the frequencies, the highest, and make the others zero.
pub(super) fn write_proportional(config: &Config, share: f64) -> Result<Vec<Tensor>> {
    let head_size = config.dim(GLOBAL_HEAD)?;
    let turning = (head_size as f64 * share / 2.0) as u64;
    let divisor = |wave| if wave < turning { 1.0 } else { STOPPED };
    divisors(&Vec::from_iter((0..head_size / 2).map(divisor)))
}

/// The share of the frequencies that rotate.
pub(super) fn read_proportional(model: &Model, config: &Config) -> Result<f64> {
    let (tensor, waves) = (model.tensor(DIVISORS)?, config.dim(GLOBAL_HEAD)? / 2);
    check_shape(tensor, &[waves])?;
    let divisors = Values::of(tensor)?.to_vec()?;
    let turning = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    if !divisors[turning..].iter().all(|&divisor| divisor >= STOPPED) {
        let message = "config.json cannot express these RoPE frequency factors";
        return Err(Error::unsupported("arch.key", message).in_tensor(DIVISORS));
    }
    Ok(turning as f64 / waves.max(1) as f64)
}

pub(super) fn write_longrope(
    can: &[Rope],
    config: &Config,
    rope: &Settings,
    keys: &mut KeyWriter,
) -> Result<Vec<Tensor>> {
    let context = original_context(config, rope)?;
    let stretch = config.dim(Dim::Positions)? as f64 / f64::from(context);
    let stretch = positive(rope, "factor", Some(stretch))?.max(1.0);
    let usual_gain = (1.0 + stretch.ln() / f64::from(context.max(2)).ln()).sqrt();
    // This tells llama.cpp which of the two kinds of tensor to look for.
    if can.contains(&Rope::Divisors) {
        keys.set("rope.scaling.type", "longrope");
    }
    keys.set(ORIGINAL_CONTEXT_KEY, context);
    keys.set(ATTENTION_FACTOR_KEY, rope.real("attention_factor")?.unwrap_or(usual_gain) as f32);

    let count = rotary_size(can, config)? / 2;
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

/// Llama 3's scaling: low frequencies are divided by `factor`, high ones kept, the rest blended.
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

/// The scaling that the rope's tensors hold, if it has any.
pub(super) fn read(
    can: &[Rope],
    model: &Model,
    keys: KeyReader,
    config: &Config,
    base: f64,
    count: u64,
) -> Result<Option<Settings>> {
    let values = |name| {
        let tensor = model.tensor(name)?;
        if tensor.shape != [count]
            || !can.contains(if name == DIVISORS { &Rope::Divisors } else { &Rope::LongFactors })
        {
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
    let gain = keys.real(ATTENTION_FACTOR_KEY)?.unwrap_or(1.0);
    let may_be_bands = model.get(DIVISORS).filter(|_| gain == 1.0);
    if let Some(bands) = may_be_bands.and_then(|_| Bands::matching(&long, base)) {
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
    scaling.set("factor", (positions as f64 / context as f64).max(1.0));
    scaling.set("attention_factor", gain);
    scaling.set(ORIGINAL_CONTEXT, context);
    Ok(Some(scaling))
}
