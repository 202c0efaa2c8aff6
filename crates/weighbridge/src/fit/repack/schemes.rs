//! Steps between Hurray's quantization schemes and zTensor's.

use std::sync::Arc;

use super::quantized;
use crate::decode::dequantize;
use crate::decode::dequantize::{Grouping, Parameter};
use crate::decode::elements::Elements;
use crate::error::{Error, Result};
use crate::model::{Class, Layout, Part, Quantization, ScaleForm, Tensor, Type, ZeroPoint};

/// The two MX schemes agree wherever blocks run along the innermost axis.
pub(super) fn other_mx(tensor: &Tensor) -> Result<Option<Tensor>> {
    let (axis, other) = match tensor.quantization {
        Some(Quantization::Mxfp { axis, block }) => {
            (axis, Quantization::Mx { axis, block: block.into() })
        }
        Some(Quantization::Mx { axis, block }) => {
            (axis, Quantization::Mxfp { axis, block: block.try_into().unwrap_or(0) })
        }
        _ => return Ok(None),
    };
    if tensor.layout != Layout::RowMajor || inner_len(tensor, axis) != 1 {
        return Ok(None);
    }
    let mut repacked = tensor.with_data(tensor.part(Part::DATA)?.clone());
    repacked.parts.push(tensor.part(Part::SCALES)?.clone().with_dtype(Type::F8_E8M0));
    Ok(Some(Tensor { quantization: Some(other), ..repacked }))
}

/// Hurray's affine schemes as zTensor's groups. The codes become unsigned, since the profile does
/// not say when they are signed.
pub(super) fn as_groups(tensor: &Tensor) -> Result<Option<Tensor>> {
    let (Layout::RowMajor, Some(scheme), Some(last), Some(bits @ ..=8)) = (
        &tensor.layout,
        tensor.quantization,
        tensor.shape.len().checked_sub(1),
        tensor.dtype.bits(),
    ) else {
        return Ok(None);
    };
    let whole = |axis: usize| (axis as u32, tensor.shape[axis]);
    let (axis, group) = match scheme {
        Quantization::PerBlock { axis, block, .. } => (axis, block.into()),
        Quantization::PerChannel { .. } if last == 0 => (0, 1),
        Quantization::PerChannel { axis, .. } if axis as usize == last => whole(last - 1),
        Quantization::PerChannel { .. } | Quantization::PerTensor { .. } => whole(last),
        _ => return Ok(None),
    };
    let (len, inner) = (tensor.shape[axis as usize], inner_len(tensor, axis));
    if group == 0 || !len.is_multiple_of(group) {
        return Ok(None);
    }
    let first_element = move |number: u64| number / inner * group * inner + number % inner;
    let spread = spreader(tensor, scheme, tensor.elements() / group, first_element)?;

    let shift = if tensor.dtype.class() == Class::Signed { 1 << (bits - 1) } else { 0 };
    let fills_bytes = tensor.dtype.byte_len(tensor.elements()).is_some();
    let bits = if fills_bytes { bits as u8 } else { 8 };
    let codes = shifted(Elements::of(tensor)?, dequantize::code_type(bits, false), shift)?;
    let (zero, zeros) = match dequantize::zeros(tensor, scheme)? {
        Parameter::Constant(zero) if zero as i64 + shift == 0 => (ZeroPoint::None, None),
        Parameter::Constant(zero) => (ZeroPoint::Implied(zero as i64 + shift), None),
        Parameter::Stored(zeros) => {
            (ZeroPoint::Plain, Some(shifted(spread(zeros), Type::I32, shift)?))
        }
    };
    let scales = match dequantize::scales(tensor, scheme)? {
        Parameter::Constant(scale) => {
            constant(Type::F32, tensor.elements() / group, (scale as f32).to_le_bytes())
        }
        Parameter::Stored(scales) => spread(scales),
    };
    let scale = if scales.dtype() == Type::F16 { ScaleForm::F16 } else { ScaleForm::F32 };
    let grouped = Quantization::Group { bits, axis, group, msb_first: false, scale, zero };
    quantized(tensor, grouped, codes.into_part()?.with_dtype(Type::U8), scales, zeros).map(Some)
}

/// zTensor's groups as Hurray's blocks: the largest power of two that divides a group.
pub(super) fn as_blocks(tensor: &Tensor) -> Result<Option<Tensor>> {
    let Some(scheme @ Quantization::Group { bits, axis, group: group @ 1.., scale, .. }) =
        tensor.quantization
    else {
        return Ok(None);
    };
    let Parameter::Stored(scales) = dequantize::scales(tensor, scheme)? else { return Ok(None) };
    if scale == ScaleForm::F16 && scales.width() > 2 {
        return Ok(None);
    }
    let block = 1_u32 << group.trailing_zeros().min(31);
    let (len, inner) = (tensor.shape[axis as usize], inner_len(tensor, axis));
    let (size, blocks, count) =
        (u64::from(block), len / u64::from(block), tensor.elements() / u64::from(block));
    let first_element = move |number: u64| {
        let (line, along) = (number / blocks, number % blocks * size);
        (line / inner * len + along) * inner + line % inner
    };
    let spread = spreader(tensor, scheme, count, first_element)?;

    let (mut codes, middle) = (dequantize::codes(tensor, scheme)?, 1 << (bits - 1));
    let zeros = match dequantize::zeros(tensor, scheme)? {
        Parameter::Constant(0.0) => None,
        Parameter::Constant(zero)
            if zero == middle as f64 && codes.dtype().class() == Class::Unsigned =>
        {
            codes = shifted(codes, dequantize::code_type(bits, true), -middle)?;
            None
        }
        Parameter::Constant(zero) if zero.abs() < 65536.0 => {
            Some(constant(Type::I32, count, (zero as i32).to_le_bytes()))
        }
        Parameter::Stored(zeros)
            if zeros.dtype() == Type::I32 || (zeros.dtype().is_integer() && zeros.width() <= 2) =>
        {
            Some(shifted(spread(zeros), Type::I32, 0)?)
        }
        _ => return Ok(None),
    };
    let blocked = Quantization::PerBlock { axis, block, symmetric: zeros.is_none() };
    quantized(tensor, blocked, codes.into_part()?, spread(scales), zeros).map(Some)
}

pub(super) fn inner_len(tensor: &Tensor, axis: u32) -> u64 {
    tensor.shape[axis as usize + 1..].iter().product()
}

/// Gives `count` new parameters from the old ones: each is that of its `first_element`.
pub(super) fn spreader(
    tensor: &Tensor,
    scheme: Quantization,
    count: u64,
    first_element: impl Fn(u64) -> u64 + Copy + Send + Sync + 'static,
) -> Result<impl Fn(Elements) -> Elements + 'static> {
    let grouping = Arc::new(Grouping::of(tensor, scheme)?);
    Ok(move |parameters: Elements| {
        let grouping = grouping.clone();
        parameters.rearranged(count, move |start, count| {
            let old = |number| Ok(grouping.runs(first_element(number), 1)?.0[0]);
            (start..start + count as u64).map(old).collect()
        })
    })
}

/// Integers plus `shift`, as `dtype`.
fn shifted(integers: Elements, dtype: Type, shift: i64) -> Result<Elements> {
    let (old, mask) = (integers.dtype(), (1_i128 << dtype.bits().unwrap_or(64)) - 1);
    integers.map(dtype, move |cell, new| {
        let number = Elements::integer(old, cell) + i128::from(shift);
        new.copy_from_slice(&(number & mask).to_le_bytes()[..new.len()]);
        match Elements::integer(dtype, new) == number {
            true => Ok(()),
            false => {
                Err(Error::refused("repack.range", format!("{number} is outside type {dtype}")))
            }
        }
    })
}

fn constant(dtype: Type, len: u64, cell: [u8; 4]) -> Elements {
    Elements::from_fn(dtype, len, move |_, cells| {
        cells.as_chunks_mut().0.fill(cell);
        Ok(())
    })
}
