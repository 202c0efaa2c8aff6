//! Hurray's schemes forbid scales that the others allow. A block of zeros gets a legal scale and
//! codes of zero; any other such block cannot be repacked.

use super::quantized;
use crate::decode::contents::for_each_number;
use crate::decode::dequantize::Grouping;
use crate::decode::elements::Elements;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Layout, Part, Quantization, Tensor, Type};

fn refusal(scale: f64) -> Error {
    Error::refused("repack.scale", format!("a block has the scale {scale:e}, which Hurray forbids"))
}

/// Reads the scales of a tensor that a step has made.
pub(super) fn made_legal(tensor: &Tensor) -> Result<Tensor> {
    match (&tensor.layout, tensor.quantization) {
        (Layout::RowMajor, Some(scheme @ Quantization::PerBlock { .. })) => affine(tensor, scheme),
        (Layout::RowMajor, Some(scheme @ Quantization::Mxfp { block, .. })) => {
            mx(tensor, scheme, block as usize)
        }
        _ => Ok(tensor.clone()),
    }
}

fn affine(tensor: &Tensor, scheme: Quantization) -> Result<Tensor> {
    let (part, mut has_zero) = (tensor.part(Part::SCALES)?, false);
    for_each_number(part, |scale| {
        has_zero |= scale == 0.0;
        if scale.is_finite() { Ok(()) } else { Err(refusal(scale)) }
    })?;
    if !has_zero {
        return Ok(tensor.clone());
    }
    let old = Elements::stored(part, part.count())?;
    let one = match part.dtype {
        Type::F16 => 0x3c00,
        Type::BF16 => 0x3f80,
        _ => 1_f32.to_bits(),
    };
    let scales = old.clone().map(part.dtype, move |cell, new| {
        let replacement = if is_zero(cell) { one } else { 0 }.to_le_bytes();
        new.iter_mut().zip(cell).zip(replacement).for_each(|((new, old), one)| *new = old | one);
        Ok(())
    })?;
    let zeros = tensor.part(Part::ZEROS).ok().map(|zeros| {
        let each_own = |start, count| Ok(((start..start + count as u64).collect(), vec![1; count]));
        Ok::<_, Error>(cleared(Elements::stored(zeros, zeros.count())?, old.clone(), each_own))
    });
    let grouping = Grouping::of(tensor, scheme)?;
    let codes =
        cleared(Elements::of(tensor)?, old, move |start, count| grouping.runs(start, count));
    quantized(tensor, scheme, codes.into_part()?, scales, zeros.transpose()?)
}

/// Whether a little-endian float is zero, of either sign.
fn is_zero(cell: &[u8]) -> bool {
    matches!(cell, [low @ .., 0 | 0x80] if low.iter().all(|&byte| byte == 0))
}

/// `elements`, but zero wherever the scale is. `runs` is as [`Grouping::runs`].
fn cleared(
    elements: Elements,
    scales: Elements,
    runs: impl Fn(u64, usize) -> Result<(Vec<u64>, Vec<usize>)> + Send + Sync + 'static,
) -> Elements {
    Elements::from_fn(elements.dtype(), elements.len(), move |start, mut cells| {
        elements.read(start, cells)?;
        let (groups, lens) = runs(start, cells.len() / elements.width())?;
        let mut found = Scratch::new(groups.len() * scales.width());
        scales.gather(groups.into_iter().zip(0..).collect(), found.bytes())?;
        for (scale, len) in found.bytes().chunks(scales.width()).zip(lens) {
            let (run, rest) = cells.split_at_mut(len * elements.width());
            if is_zero(scale) {
                run.fill(0);
            }
            cells = rest;
        }
        Ok(())
    })
}

/// The steps give only blocks along the innermost axis, so each is a run of codes.
fn mx(tensor: &Tensor, scheme: Quantization, block: usize) -> Result<Tensor> {
    let (part, codes) = (tensor.part(Part::SCALES)?, Elements::of(tensor)?);
    let (mut start, mut cells) = (0, vec![0; block]);
    for_each_number(part, |scale| {
        let is_least = scale < f32::MIN_POSITIVE.into();
        if is_least {
            codes.read(start, &mut cells)?;
        }
        start += block as u64;
        match scale.is_nan() || (is_least && codes.numbers(&cells)?.iter().any(|&code| code != 0.0))
        {
            true => Err(refusal(scale)),
            false => Ok(()),
        }
    })?;
    let scales = Elements::stored(part, part.count())?.map(part.dtype, |old, new| {
        new[0] = old[0].max(1);
        Ok(())
    })?;
    quantized(tensor, scheme, tensor.part(Part::DATA)?.clone(), scales, None)
}
