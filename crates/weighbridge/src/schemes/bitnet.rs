//! BitNet checkpoints as transformers stores them: trits, and a `weight_scale` beside each matrix.
//!
//! The weight becomes bit planes, so that a ternary target keeps it exactly.

use super::{Joined, Settings, Stored, misfit, missing};
use crate::decode::Values;
use crate::decode::trits::{OFFSET_CODES, Trits, decode_in_place};
use crate::error::{Error, Result};
use crate::model::{Layout, Tensor, Type, planes};

const SCHEME: &str = "BitNet";

/// A `.trit` file, and whatever is made from one, has its checkpoint's config, whose settings no
/// longer apply.
pub(super) fn is_decoded(settings: &Settings, weight: &Tensor) -> bool {
    let has_own_scales = weight.quantization.is_some() || weight.dtype.is_quantized();
    weight.layout == Layout::BitPlanes || (settings.is("bitnet") && has_own_scales)
}

pub(super) fn join(stored: &Stored<'_>, weight: &Tensor) -> Result<Option<Joined>> {
    if is_decoded(stored.settings, weight) {
        return Ok(Some(Joined {
            weight: weight.clone(),
            companions: Vec::new(),
            code_bits: None,
        }));
    }
    if !stored.settings.is("bitnet") || !weight.name.ends_with(".weight") {
        return Ok(None);
    }
    let (scale_name, is_packed) = (format!("{}_scale", weight.name), weight.dtype == Type::U8);
    let Some(scale) = stored.model.get(&scale_name) else {
        return if is_packed { Err(missing(SCHEME, &scale_name)) } else { Ok(None) };
    };
    let shape = match weight.shape[..] {
        _ if scale.elements() != 1 || !scale.dtype.is_float() => None,
        [rows, columns @ 1..=u64::MAX] if is_packed => Some([4 * rows, columns]),
        [rows, columns @ 1..=u64::MAX] => Some([rows, columns]),
        _ => None,
    };
    let shape = shape.ok_or_else(|| misfit(SCHEME, &[weight, scale]))?;
    let trits = if is_packed { packed(weight, shape)? } else { unpacked(weight, shape)? };
    let factor = planes::check_scale(factor(stored, Values::of(scale)?.to_vec()?[0])?)?;
    let (data, factor) = (trits.into_planes()?, planes::scale_part(factor));
    let weight = planes::tensor(weight.name.clone(), shape.to_vec(), data, factor);
    Ok(Some(Joined { weight, companions: vec![scale.name.clone()], code_bits: None }))
}

/// What a trit is multiplied by. One class of layer divides by the stored scale.
fn factor(stored: &Stored<'_>, scale: f32) -> Result<f32> {
    if !stored.settings.says("linear_class", "autobitlinear") {
        return Ok(1.0 / scale);
    }
    if stored.settings.says("quantization_mode", "online") {
        let message = "a weight_scale has no known meaning for online autobitlinear layers";
        return Err(Error::unsupported("decoded.scheme", message));
    }
    Ok(scale)
}

/// Field `i` of the stored bytes is the `i`th quarter of the matrix.
fn packed(weight: &Tensor, shape: [u64; 2]) -> Result<Trits> {
    let bytes = weight.data()?.clone();
    Ok(Trits::from_fn(&weight.name, shape, move |mut start, mut out| {
        while !out.is_empty() {
            let (quarter, at) = (start / bytes.len, start % bytes.len);
            let (run, rest) = out.split_at_mut((bytes.len - at).min(out.len() as u64) as usize);
            bytes.read_at(at, bytemuck::cast_slice_mut(run))?;
            run.iter_mut().for_each(|field| *field = *field >> (2 * quarter) & 3);
            decode_in_place(OFFSET_CODES, run, &bytes)?;
            (start, out) = (start + run.len() as u64, rest);
        }
        Ok(())
    }))
}

/// transformers unpacks `autobitlinear` layers as it loads them, and saves them so.
fn unpacked(weight: &Tensor, shape: [u64; 2]) -> Result<Trits> {
    Ok(Trits::of_values(&weight.name, shape, Values::of(weight)?, |values, trits| {
        for (trit, &value) in trits.iter_mut().zip(values) {
            *trit = i8::from(value == 1.0) - i8::from(value == -1.0);
            if f32::from(*trit) != value {
                let message = format!("it has a weight_scale, yet holds {value}, which is no trit");
                return Err(Error::malformed("ternary.code", message));
            }
        }
        Ok(())
    }))
}
