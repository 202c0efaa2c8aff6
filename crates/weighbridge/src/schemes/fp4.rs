//! NVFP4 and MXFP4 with the inputs last: two E2M1 codes in a byte, the first in its low half.
//!
//! MXFP4 has an exponent for each 32 codes. NVFP4 has an FP8 scale for each 16, and a factor for
//! the whole matrix, which each maker stores in its own way and multiplies in its own order.

use std::ops::{Div, Mul};

use super::blocks::by_group;
use super::codes::{E2M1, E2M1_LEVELS, First, Pairs, bytes_as, nibbles, numbers, pairs};
use super::{Joined, NEEDS_CONFIG, Stored, foreign, misfit};
use crate::decode::Values;
use crate::error::Result;
use crate::model::{Tensor, Type};

const NVFP4: &str = "NVFP4";

/// ModelOpt has no negative zero.
static MODELOPT: Pairs = {
    let mut levels = E2M1_LEVELS;
    levels[8] = 0.0;
    pairs(levels, First::Low)
};

pub(super) fn join(stored: &Stored<'_>, codes: &Tensor) -> Result<Option<Joined>> {
    if codes.dtype != Type::U8 {
        return Ok(None);
    }
    if let Some(name) = codes.name.strip_suffix("_packed").filter(|it| it.ends_with(".weight")) {
        compressed_tensors(stored, codes, name).map(Some)
    } else if let Some(denominator) = stored.get(&codes.name, "_outer_scale_denominator") {
        inkling(stored, codes, denominator).map(Some)
    } else {
        let factor =
            stored.get(&codes.name, "_scale_2").filter(|_| codes.name.ends_with(".weight"));
        factor.map(|factor| modelopt(stored, codes, factor)).transpose()
    }
}

fn compressed_tensors(stored: &Stored<'_>, codes: &Tensor, name: &str) -> Result<Joined> {
    let scales = stored.find(super::compressed::SCHEME, name, "_scale")?;
    if [Type::U8, Type::F8_E8M0].contains(&scales.dtype) {
        let shape = shape_of(codes, scales, 32).ok_or_else(|| misfit("MXFP4", &[codes, scales]))?;
        let exponents = bytes_as(scales, Type::F8_E8M0)?;
        let values = by_group(levels(codes, &E2M1)?, 32, exponents, f32::mul);
        return Joined::of(name, shape, values, [scales], 4);
    }
    let divisor = stored.find(NVFP4, name, "_global_scale")?;
    let shape = nvfp4_shape(codes, scales, divisor)?;
    let each = scales.elements() / divisor.elements();
    let factors = by_group(numbers(scales)?, each, numbers(divisor)?, f32::div);
    let values = by_group(levels(codes, &E2M1)?, 16, factors, f32::mul);
    Joined::of(name, shape, values, [scales, divisor], 4)
}

fn modelopt(stored: &Stored<'_>, codes: &Tensor, factor: &Tensor) -> Result<Joined> {
    // ComfyUI has the same names and shapes for other orders of codes and scales.
    if !stored.settings.is("modelopt") {
        return Err(foreign::refusal("without ModelOpt's settings, NVFP4").with_hint(NEEDS_CONFIG));
    }
    let scales = stored.find(NVFP4, &codes.name, "_scale")?;
    let shape = nvfp4_shape(codes, scales, factor)?;
    let each = scales.elements() / factor.elements();
    let factors = by_group(numbers(scales)?, each, numbers(factor)?, f32::mul);
    let values = by_group(levels(codes, &MODELOPT)?, 16, factors, f32::mul);
    Joined::of(&codes.name, shape, values, [scales, factor], 4)
}

/// Inkling 2's stacks: each expert's factor is its `_amax` over the tensor's denominator.
fn inkling(stored: &Stored<'_>, codes: &Tensor, denominator: &Tensor) -> Result<Joined> {
    let find = |end| stored.find(NVFP4, &codes.name, end);
    let (scales, maxima) = (find("_scale")?, find("_amax")?);
    let shape = nvfp4_shape(codes, scales, maxima)?;
    let experts = maxima.elements();
    if shape.len() != 3 || shape[0] != experts || !is_one_float(denominator) {
        return Err(misfit(NVFP4, &[codes, scales, maxima, denominator]));
    }
    let factors = by_group(numbers(maxima)?, experts, numbers(denominator)?, f32::div);
    let scaled = by_group(levels(codes, &E2M1)?, 16, numbers(scales)?, f32::mul);
    let values = by_group(scaled, shape[1] * shape[2], factors, f32::mul);
    Joined::of(&codes.name, shape, values, [scales, maxima, denominator], 4)
}

fn levels(codes: &Tensor, pairs: &'static Pairs) -> Result<Values> {
    Ok(nibbles(codes.data()?, 2 * codes.elements(), pairs))
}

fn is_one_float(tensor: &Tensor) -> bool {
    tensor.dtype == Type::F32 && tensor.elements() == 1
}

/// The weight's shape, if it has one of `scales` for each `block` codes of a row.
fn shape_of(codes: &Tensor, scales: &Tensor, block: u64) -> Option<Vec<u64>> {
    let ((bytes, outer), (count, same)) = (codes.shape.split_last()?, scales.shape.split_last()?);
    let columns = count.checked_mul(block).filter(|columns| columns / 2 == *bytes)?;
    let has_size = codes.elements().checked_mul(2).is_some_and(|elements| elements > 0);
    (outer == same && has_size).then(|| [outer, &[columns]].concat())
}

/// `factor` has one number, or one for each matrix of a stack.
fn nvfp4_shape(codes: &Tensor, scales: &Tensor, factor: &Tensor) -> Result<Vec<u64>> {
    let is_for_each = matches!(codes.shape[..], [count, _, _] if factor.shape == [count]);
    let fits = scales.dtype == Type::F8_E4M3
        && (is_one_float(factor) || (factor.dtype == Type::F32 && is_for_each));
    let shape = shape_of(codes, scales, 16).filter(|_| fits);
    shape.ok_or_else(|| misfit(NVFP4, &[codes, scales, factor]))
}
