//! The quantizers of MLX and of compressed-tensors, whose scales are tensors apart from the codes.
//!
//! They round where MLX 0.32 and compressed-tensors 0.20 do, so the bytes are those libraries'.
//! Codes are a little-endian bit stream in every scheme.

mod fp8;
mod groups;
mod rounding;
#[cfg(test)]
mod tests;

pub(crate) use self::fp8::BLOCK;
pub(crate) use self::rounding::Precision;
use super::blocks::NonFinite;
use super::simd::{self, SimdPath};
use crate::error::{Error, Result};

/// How a matrix becomes codes and scales. A group is a run of values within a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scheme {
    /// A scale and a bias for each group of 32, 64 or 128.
    MlxAffine { bits: u8, group: u8 },
    /// E2M1, with the least power of two for each 32 that clips none.
    MlxMxfp4,
    /// E4M3, with a scale for each row.
    Fp8Rows,
    /// E4M3, with a scale for each [`BLOCK`] by [`BLOCK`].
    Fp8Blocks,
    /// From -8 to 7, with a scale for each group of 32, 64 or 128.
    Int4 { group: u8 },
    /// E2M1, with an E4M3 scale for each 16 and a global scale.
    Nvfp4,
    /// E2M1, with a power of two for each 32 that clips a little.
    Mxfp4,
}

impl Scheme {
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::MlxAffine { bits, .. } => bits.into(),
            Self::Fp8Rows | Self::Fp8Blocks => 8,
            Self::MlxMxfp4 | Self::Int4 { .. } | Self::Nvfp4 | Self::Mxfp4 => 4,
        }
    }

    /// The columns that share a scale, which must divide a row. `None` if all do.
    pub(crate) fn group(self) -> Option<usize> {
        match self {
            Self::MlxAffine { group, .. } | Self::Int4 { group } => Some(group.into()),
            Self::MlxMxfp4 | Self::Mxfp4 => Some(32),
            Self::Nvfp4 => Some(16),
            Self::Fp8Blocks => Some(BLOCK),
            Self::Fp8Rows => None,
        }
    }

    /// The rows that share a scale. The last such band of a matrix may be short.
    pub(crate) fn band(self) -> usize {
        if self == Self::Fp8Blocks { BLOCK } else { 1 }
    }

    /// Itself with groups of another size, if it offers a choice.
    pub(crate) fn with_group(self, group: u8) -> Option<Self> {
        match self {
            Self::MlxAffine { bits, .. } => Some(Self::MlxAffine { bits, group }),
            Self::Int4 { .. } => Some(Self::Int4 { group }),
            _ => None,
        }
    }

    pub(crate) fn is_mlx(self) -> bool {
        matches!(self, Self::MlxAffine { .. } | Self::MlxMxfp4)
    }

    pub(crate) fn has_biases(self) -> bool {
        matches!(self, Self::MlxAffine { .. })
    }
}

/// A scheme as it applies to one matrix.
#[derive(Clone, Copy)]
pub(crate) struct Quantizer {
    pub(crate) scheme: Scheme,
    /// The type that the weights have, which the libraries also compute in.
    pub(crate) precision: Precision,
    /// From [`global_scale`]. Only [`Scheme::Nvfp4`] uses it.
    pub(crate) global_scale: f32,
}

/// Where a [`Quantizer`] puts its results.
pub(crate) struct Quantized<'a> {
    pub(crate) codes: &'a mut [u8],
    /// The scales, and then any biases. Casting them to their stored type changes none.
    pub(crate) scales: &'a mut [f32],
    /// The values that a runtime will compute with, if they are wanted.
    pub(crate) restored: Option<&'a mut [f32]>,
}

impl Quantizer {
    /// Quantizes whole rows of `row_len` values, from the start of a band.
    pub(crate) fn encode(self, values: &[f32], row_len: usize, out: Quantized) -> Result<()> {
        self.encode_on(SimdPath::current()?, values, row_len, out).map_err(|NonFinite| no_scale())
    }

    fn encode_on(
        self,
        path: SimdPath,
        values: &[f32],
        row_len: usize,
        out: Quantized,
    ) -> Result<(), NonFinite> {
        match self.scheme {
            Scheme::Fp8Rows | Scheme::Fp8Blocks => {
                simd::dispatch(path, fp8::Bands { quantizer: self, values, row_len, out })
            }
            _ => simd::dispatch(path, groups::Groups { quantizer: self, values, out }),
        }
    }
}

/// The greatest magnitude of `values`, all of which must be finite.
pub(crate) fn peak(values: &[f32]) -> Result<f32> {
    let mut peak = 0;
    simd::vectorized(
        SimdPath::current()?,
        #[inline(always)]
        || peak = values.iter().fold(0, |peak, value| value.abs().to_bits().max(peak)),
    );
    Some(f32::from_bits(peak)).filter(|peak| peak.is_finite()).ok_or_else(no_scale)
}

fn no_scale() -> Error {
    let message = "it holds NaN, infinity or values too far apart for any scale";
    Error::refused("codec.non_finite", message)
}

/// NVFP4's scale for matrices whose greatest magnitude is `peak`: the one that gives that
/// value the largest code and the largest E4M3 scale.
pub(crate) fn global_scale(peak: f32, precision: Precision) -> f32 {
    const RANGE: f32 = rounding::E4M3.largest * rounding::E2M1.largest;
    let scale = precision.round_one(precision.round_one(peak.recip()) * RANGE);
    // In `f16` that overflows for any peak below 0.041. compressed-tensors then takes 1, which
    // leaves most groups with a scale of one or two bits, or with none.
    let wider = RANGE / peak;
    [scale, wider].into_iter().find(|scale| scale.is_finite()).unwrap_or(1.0)
}
