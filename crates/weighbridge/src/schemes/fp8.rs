//! 8-bit floats with a scale for the tensor, for each row, or for each block.
//!
//! The value is the stored number times its scale, in `f32`, even where the scale's name ends in
//! `_inv`. Only GPTQModel divides, and its settings say so. Blocks at the lower and right edges may be cut short.

use std::ops::{Div, Mul};

use super::blocks::{Axis, axes, by_block};
use super::codes::{bytes_as, numbers};
use super::{Joined, Stored, foreign, is_ggml, misfit};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Tensor, Type};

const TYPES: [Type; 4] = [Type::F8_E4M3, Type::F8_E5M2, Type::F8_E4M3FNUZ, Type::F8_E5M2FNUZ];

/// What replaces the end of a weight's name to name its scale.
const SCALE_NAMES: [(&str, &str); 5] = [
    ("", "_scale_inv"),
    ("", "_scale"),
    ("weight", "scale"),
    ("weight", "scale_weight"),
    ("weight", "qscale_weight"),
];

/// A factor above this would mean weights of tens of thousands. A divisor is nearly always above it.
const LARGEST_UNSTATED_FACTOR: f32 = 64.0;

pub(super) fn is_weight(tensor: &Tensor) -> bool {
    TYPES.contains(&tensor.dtype) && tensor.shape.len() >= 2
}

pub(super) fn join(stored: &Stored<'_>, weight: &Tensor) -> Result<Option<Joined>> {
    if !TYPES.contains(&weight.dtype) {
        return Ok(None);
    }
    let mut scales = SCALE_NAMES.iter().filter_map(|(end, scale_end)| {
        // A GGUF's `NAME.scale` is llama.cpp's to apply.
        (*scale_end != "scale" || !is_ggml(stored.model)).then_some(())?;
        stored.model.get(&format!("{}{scale_end}", weight.name.strip_suffix(end)?))
    });
    // The shards of Qwen3.8-Flash-Next's n-gram table share one scale.
    let shared = || {
        let (table, _) = weight.name.rsplit_once(".shard_")?;
        stored.model.get(&format!("{table}.weight_scale")).filter(|scale| scale.elements() == 1)
    };
    let Some(scale) = scales.next().or_else(shared) else { return Ok(None) };
    if let Some(second) = scales.next() {
        return Err(misfit("FP8", &[weight, scale, second]));
    }
    let scale_values = match scale.dtype {
        // MXFP8 checkpoints have no better type for their exponents.
        Type::U8 => bytes_as(scale, Type::F8_E8M0)?,
        dtype if dtype.is_float() => numbers(scale)?,
        _ => return Err(foreign::refusal("FP8 with packed scales")),
    };
    let settings = stored.settings;
    let is_exponent = matches!(scale.dtype, Type::U8 | Type::F8_E8M0);
    let found = match is_exponent && settings.is("comfy") {
        true => untiled(weight, scale_values),
        false => axes(&weight.shape, &scale.shape, settings).map(|axes| (axes, scale_values)),
    };
    let (axes, mut scale_values) = found.ok_or_else(|| misfit("FP8", &[weight, scale]))?;
    let divides = settings.all("weight_scale_semantics weight_scale_method").next().is_some();
    let may_divide = settings.method.is_none() && !is_exponent && scale.name.ends_with("_inv");
    if may_divide && !divides {
        scale_values = as_factors(scale_values);
    }
    let values = match divides {
        true => by_block(numbers(weight)?, &axes, scale_values, f32::div),
        false => by_block(numbers(weight)?, &axes, scale_values, f32::mul),
    };
    Joined::of(&weight.name, weight.shape.clone(), values, [scale], 8).map(Some)
}

/// `scales`, of which one that looks like a divisor is an error.
fn as_factors(scales: Values) -> Values {
    Values::from_fn(scales.len(), move |start, out| {
        scales.read(start, out)?;
        let Some(scale) = out.iter().find(|&&it| it > LARGEST_UNSTATED_FACTOR) else {
            return Ok(());
        };
        let fault = format!("no setting says whether its scale {scale} is a divisor");
        Err(Error::refused("decoded.settings", fault).with_hint(super::NEEDS_CONFIG))
    })
}

/// ComfyUI's MXFP8 has an exponent for each 32 columns, stored in cuBLAS's tiles of 128 rows and 4
/// exponents, with padding to whole tiles. Gives them in row-major order.
fn untiled(weight: &Tensor, tiled: Values) -> Option<(Vec<Axis>, Values)> {
    let &[rows, columns] = weight.shape.as_slice() else { return None };
    let across = columns.div_ceil(32);
    let tiles_across = across.div_ceil(4);
    (rows.div_ceil(128).checked_mul(tiles_across)?.checked_mul(512)? == tiled.len())
        .then_some(())?;
    let exponents = Values::from_fn(rows * across, move |mut start, mut out| {
        while !out.is_empty() {
            let (row, column) = (start / across, start % across);
            let len = (4 - column % 4).min(across - column).min(out.len() as u64);
            let (run, rest) = out.split_at_mut(len as usize);
            let tile = row / 128 * tiles_across + column / 4;
            tiled.read(tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4, run)?;
            (start, out) = (start + len, rest);
        }
        Ok(())
    });
    let down = Axis { len: rows, block: 1, scales: rows };
    Some((vec![down, Axis { len: columns, block: 32, scales: across }], exponents))
}
