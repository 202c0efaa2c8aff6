//! The orders in which a dense buffer can hold its elements, and how far each reaches.
//!
//! In every order but Hilbert's, a position is a sum with one term for each digit of each index.
//! So one list of [`Digit`]s serves strides, tiles and Morton codes alike.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Tiles may hold tiles to this depth.
pub(crate) const MOST_TILE_LEVELS: usize = 8;

/// A map from an index to a position in a buffer, counted in elements.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", deny_unknown_fields)]
pub(crate) enum Order {
    #[serde(rename = "row_major")]
    RowMajor,
    #[serde(rename = "column_major")]
    ColumnMajor,
    /// A stride may be zero or negative.
    #[serde(rename = "strided")]
    Strided { strides: Vec<i64> },
    /// `outer` orders whole tiles, and `inner` the elements of one.
    #[serde(rename = "tiled")]
    Tiled { tile: Vec<u64>, outer: Box<Order>, inner: Box<Order> },
    /// The indices' bits interleaved, the first axis lowest.
    #[serde(rename = "morton")]
    Morton { bits: Vec<u32> },
    /// Skilling's Hilbert curve through a cube of side `2^bits`.
    #[serde(rename = "hilbert")]
    Hilbert { bits: u32 },
}

/// One term of a position: `index / unit * stride`, where the index is what the axis's
/// earlier digits left over.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Digit {
    pub(crate) unit: u64,
    count: u64,
    pub(crate) stride: i64,
}

fn fault(message: impl Into<String>) -> Error {
    Error::malformed("layout.parameters", message)
}

fn too_far() -> Error {
    Error::malformed("layout.bounds", "its positions do not fit in 63 bits")
}

impl Order {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::RowMajor => "padded row-major",
            Self::ColumnMajor => "column-major",
            Self::Strided { .. } => "strided",
            Self::Tiled { .. } => "tiled",
            Self::Morton { .. } => "Morton",
            Self::Hilbert { .. } => "Hilbert",
        }
    }

    /// The positions that a buffer must have for `shape`, whose product fits a `u64`.
    pub(crate) fn reach(&self, shape: &[u64]) -> Result<Range<i64>> {
        let cube = |bits: u64| (bits < 63).then(|| 1_i64 << bits).ok_or_else(too_far);
        if let Self::Hilbert { bits } = *self {
            let side = cube(bits.into())? as u64;
            if bits == 0 || shape.len() < 2 || shape.iter().any(|&axis| axis != side) {
                return Err(fault(format!("{shape:?} is no Hilbert cube of side 2^{bits}")));
            }
            return Ok(0..cube(u64::from(bits) * shape.len() as u64)?);
        }
        let digits = self.digits(shape)?;
        if shape.contains(&0) {
            return Ok(0..0);
        }
        let mut reach = 0_i64..1;
        for digit in digits.iter().flatten() {
            let span = i64::try_from(i128::from(digit.count - 1) * i128::from(digit.stride));
            let span = span.map_err(|_| too_far())?;
            let end = if span < 0 { &mut reach.start } else { &mut reach.end };
            *end = end.checked_add(span).ok_or_else(too_far)?;
        }
        if let Self::Morton { bits } = self {
            reach.end = reach.end.max(cube(bits.iter().copied().map(u64::from).sum())?);
        }
        Ok(reach)
    }

    /// Each axis's digits, the most significant first. Hilbert order has none.
    pub(crate) fn digits(&self, shape: &[u64]) -> Result<Vec<Vec<Digit>>> {
        self.digits_at(shape, 0)
    }

    fn digits_at(&self, shape: &[u64], depth: usize) -> Result<Vec<Vec<Digit>>> {
        match self {
            Self::Tiled { tile, outer, inner } => tile_digits(tile, outer, inner, shape, depth),
            Self::Morton { bits } if depth == 0 => morton_digits(bits, shape),
            _ => {
                let axes = shape.iter().zip(self.strides(shape)?);
                Ok(axes.map(|(&count, stride)| vec![Digit { unit: 1, count, stride }]).collect())
            }
        }
    }

    fn strides(&self, shape: &[u64]) -> Result<Vec<i64>> {
        let product = |axes: &[u64]| {
            super::element_count(axes).and_then(|count| count.try_into().ok()).ok_or_else(too_far)
        };
        match self {
            Self::RowMajor => (0..shape.len()).map(|axis| product(&shape[axis + 1..])).collect(),
            Self::ColumnMajor => (0..shape.len()).map(|axis| product(&shape[..axis])).collect(),
            Self::Strided { strides } if strides.len() == shape.len() => Ok(strides.clone()),
            Self::Strided { .. } => Err(fault("it has not one stride for each axis")),
            _ => Err(fault(format!("{} order has no place here", self.name()))),
        }
    }
}

fn tile_digits(
    tile: &[u64],
    outer: &Order,
    inner: &Order,
    shape: &[u64],
    depth: usize,
) -> Result<Vec<Vec<Digit>>> {
    if depth >= MOST_TILE_LEVELS {
        return Err(fault(format!("tiles are nested more than {MOST_TILE_LEVELS} deep")));
    }
    if tile.len() != shape.len() || tile.contains(&0) {
        return Err(fault(format!("{tile:?} is no tile for shape {shape:?}")));
    }
    let volume = super::element_count(tile).and_then(|count| i64::try_from(count).ok());
    let volume = volume.ok_or_else(too_far)?;
    let grid: Vec<_> = shape.iter().zip(tile).map(|(axis, side)| axis.div_ceil(*side)).collect();
    let mut digits = inner.digits_at(tile, depth + 1)?;
    for (axis, stride) in outer.strides(&grid)?.into_iter().enumerate() {
        let stride = stride.checked_mul(volume).ok_or_else(too_far)?;
        digits[axis].insert(0, Digit { unit: tile[axis], count: grid[axis], stride });
    }
    Ok(digits)
}

fn morton_digits(bits: &[u32], shape: &[u64]) -> Result<Vec<Vec<Digit>>> {
    let used = |len: u64| u64::BITS - len.saturating_sub(1).leading_zeros();
    let holds = |(&bits, &len): (&u32, &u64)| bits >= used(len).max(1);
    if bits.len() != shape.len() || !bits.iter().zip(shape).all(holds) {
        return Err(fault(format!("Morton bits {bits:?} do not hold shape {shape:?}")));
    }
    let digit = |axis: usize, bit: u32| match bit as usize * shape.len() + axis {
        place @ ..63 => Ok(Digit { unit: 1 << bit, count: 2, stride: 1 << place }),
        _ => Err(too_far()),
    };
    let axes = shape.iter().enumerate();
    axes.map(|(axis, &len)| (0..used(len)).rev().map(|bit| digit(axis, bit)).collect()).collect()
}
