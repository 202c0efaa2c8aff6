//! The integer formats of compressed-tensors: `(code - weight_zero_point) * weight_scale`.
//!
//! `weight` has a code in each `i8`. `weight_packed` has them in `i32` words from the lowest bit up,
//! offset to be unsigned, with each row padded to a whole word. Zero points are then packed the same
//! way, but down the columns. With activation order, `weight_g_idx` names each column's group.

use std::ops::{Mul, Sub};

use super::blocks::{Axis, Combine, axes, by_block, by_listed_group, each_row};
use super::codes::{bit_stream, numbers};
use super::grouped::MOST_GROUPS;
use super::{Joined, Stored, misfit, missing};
use crate::decode::Values;
use crate::error::Result;
use crate::io::Scratch;
use crate::model::{Part, Tensor, Type, element_count};

pub(super) const SCHEME: &str = "compressed-tensors";

/// Refuses weights that were quantized in another order than the one that their groups show.
pub(super) fn check_order(stored: &Stored<'_>) -> Result<()> {
    let is_reordered = |order: &serde_json::Value| order == "group" || order == "dynamic";
    let has = |end| stored.model.tensors().iter().any(|tensor| tensor.name.ends_with(end));
    if stored.settings.all("actorder").any(is_reordered) && !has(".weight_g_idx") {
        return Err(missing(SCHEME, "weight_g_idx"));
    }
    Ok(())
}

pub(super) fn join(stored: &Stored<'_>, codes: &Tensor) -> Result<Option<Joined>> {
    let name = match (codes.dtype, codes.name.strip_suffix("_packed")) {
        (Type::I32, Some(name)) => name,
        // Other makers use the same names for codes that are packed or divided by their scale.
        (Type::I8, None) if stored.settings.is(SCHEME) && codes.shape.len() >= 2 => codes.name(),
        _ => return Ok(None),
    };
    if !name.ends_with(".weight") {
        return Ok(None);
    }
    let scale = stored.find(SCHEME, name, "_scale")?;
    let (zeros, listed) = (stored.get(name, "_zero_point"), stored.get(name, "_g_idx"));
    let stated_shape = (codes.dtype == Type::I32).then(|| stored.find(SCHEME, name, "_shape"));
    let stated_shape = stated_shape.transpose()?;
    let companions =
        Vec::from_iter([Some(scale), zeros, listed, stated_shape].into_iter().flatten());
    let misfit = || misfit(SCHEME, &[&[codes], &companions[..]].concat());

    let (shape, bits, mut values) = match stated_shape {
        Some(stated) => unpacked(stored, codes, stated)?.ok_or_else(misfit)?,
        None => (codes.shape.clone(), narrowest_width(stored), numbers(codes)?),
    };
    let axes = axes(&shape, &scale.shape, stored.settings).filter(|_| scale.dtype.is_float());
    let axes = axes.ok_or_else(misfit)?;
    let listed = match (listed, axes.split_last()) {
        (None, _) => None,
        (Some(listed), Some((last, outer)))
            if (listed.dtype, &listed.shape[..]) == (Type::I32, &[last.len])
                && last.scales <= MOST_GROUPS
                && outer.iter().all(|axis| axis.scales == axis.len) =>
        {
            Some((listed.data()?.clone(), last.scales))
        }
        _ => return Err(misfit()),
    };
    match zeros {
        Some(zeros) => {
            let zeros = match zeros.dtype {
                Type::I8 if zeros.shape == scale.shape => Some(numbers(zeros)?),
                Type::I32 if stated_shape.is_some() => unpacked_down(zeros, &scale.shape, bits)?,
                _ => None,
            };
            values = combined(values, &axes, &listed, zeros.ok_or_else(misfit)?, f32::sub);
        }
        None if stored.settings.all("symmetric").eq([&false]) => {
            return Err(missing(SCHEME, &format!("{name}_zero_point")));
        }
        None => {}
    }
    let values = combined(values, &axes, &listed, numbers(scale)?, f32::mul);
    Joined::of(name, shape, values, companions, bits).map(Some)
}

fn combined(
    values: Values,
    axes: &[Axis],
    listed: &Option<(Part, u64)>,
    parameters: Values,
    combine: impl Combine,
) -> Values {
    match listed {
        Some(listed) => by_listed_group(values, listed.clone(), parameters, combine),
        None => by_block(values, axes, parameters, combine),
    }
}

fn stated_widths<'a>(stored: &Stored<'a>) -> impl Iterator<Item = u64> + 'a {
    stored.settings.all("num_bits").filter_map(serde_json::Value::as_u64)
}

fn narrowest_width(stored: &Stored<'_>) -> u64 {
    stated_widths(stored).fold(8, u64::min)
}

/// The shape, the width and the signed codes, if exactly one width explains the words.
fn unpacked(
    stored: &Stored<'_>,
    codes: &Tensor,
    stated: &Tensor,
) -> Result<Option<(Vec<u64>, u64, Values)>> {
    let width = match stated.dtype {
        Type::I32 => 4,
        Type::I64 => 8,
        _ => return Ok(None),
    };
    let [outer @ .., words] = &codes.shape[..] else { return Ok(None) };
    if stated.shape != [codes.shape.len() as u64] || codes.elements() == 0 {
        return Ok(None);
    }
    let length = |bytes: &[u8]| bytes.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte));
    let shape = Vec::from_iter(stated.data()?.to_vec()?.chunks(width).map(length));
    let (columns, row_bits) = (shape[outer.len()], 32 * words);
    let is_stated = |bits: &u64| {
        stated_widths(stored).next().is_none() || stated_widths(stored).any(|own| own == *bits)
    };
    let fits = |bits: &u64| columns.saturating_mul(*bits).div_ceil(32) == *words;
    let mut widths = (1..=8).filter(fits).filter(is_stated);
    let (Some(bits), None, Some(len), true) =
        (widths.next(), widths.next(), element_count(&shape), shape.starts_with(outer))
    else {
        return Ok(None);
    };
    if columns * bits == row_bits {
        return Ok(Some((shape, bits, bit_stream(codes.data()?, len, bits, true))));
    }
    // A padded row may end inside a code, so each is a stream of its own.
    let rows = codes.reshaped(&[len / columns, *words])?;
    let values = Values::from_fn(len, move |start, out| {
        each_row(start, out, columns, |row, column, run| {
            let row = rows.slice(std::slice::from_ref(&(row..row + 1)))?;
            bit_stream(row.data()?, columns, bits, true).read(column, run)
        })
    });
    Ok(Some((shape, bits, values)))
}

/// Signed codes of `shape`, if `words` holds them with each matrix's columns packed.
fn unpacked_down(words: &Tensor, shape: &[u64], bits: u64) -> Result<Option<Values>> {
    let &[ref outer @ .., rows, columns] = shape else { return Ok(None) };
    let word_rows = (rows * bits).div_ceil(32);
    if words.shape != [outer, &[word_rows, columns]].concat() {
        return Ok(None);
    }
    let part = words.data()?.clone();
    Ok(Some(Values::from_fn(shape.iter().product(), move |start, out| {
        each_row(start, out, columns, |row, column, run| {
            let (bit, mut both) = (row % rows * bits, Scratch::new(8 * run.len()));
            let (low, high) = both.bytes().split_at_mut(4 * run.len());
            let first = (row / rows * word_rows + bit / 32) * columns + column;
            part.read_at(4 * first, low)?;
            if bit % 32 + bits > 32 {
                part.read_at(4 * (first + columns), high)?;
            }
            let pairs = low.as_chunks().0.iter().zip(high.as_chunks().0);
            for (zero, (low, high)) in run.iter_mut().zip(pairs) {
                let [low, high] = [low, high].map(|word| u64::from(u32::from_le_bytes(*word)));
                let code = (high << 32 | low) >> (bit % 32) & ((1 << bits) - 1);
                *zero = (code as i32 - (1 << (bits - 1))) as f32;
            }
            Ok(())
        })
    })))
}
