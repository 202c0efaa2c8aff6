//! Rounding lanes to narrower floats, ties to even.

use half::{bf16, f16};

use crate::codec::simd::{Floats, Ints, Simd};

pub(super) const EXPONENT: i32 = 0x7f80_0000;

/// A type that PyTorch and MLX compute in: each operation is done in `f32`, and rounded to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    F32,
    F16,
    Bf16,
}

impl Precision {
    /// `x` is within the type's range.
    #[inline(always)]
    pub(super) fn round<S: Simd>(self, x: Floats<S>) -> Floats<S> {
        match self {
            Self::F32 => x,
            Self::F16 => {
                let rounder = F16.rounder(x.abs()).as_floats();
                ((x.abs() + rounder - rounder).bits() | x.sign_bit()).as_floats()
            }
            Self::Bf16 => ((x.bits() + 0x7fff + (x.bits() >> 16 & 1)) & !0xffff).as_floats(),
        }
    }

    pub(super) fn round_one(self, x: f32) -> f32 {
        match self {
            Self::F32 => x,
            Self::F16 => f16::from_f32_const(x).to_f32_const(),
            Self::Bf16 => bf16::from_f32_const(x).to_f32_const(),
        }
    }

    /// What compressed-tensors puts in place of a scale of zero.
    pub(super) fn epsilon(self) -> f32 {
        match self {
            Self::F32 => f32::EPSILON,
            Self::F16 => f16::EPSILON.to_f32_const(),
            Self::Bf16 => bf16::EPSILON.to_f32_const(),
        }
    }
}

/// Divides by one scale in a [`Precision`], which both sides of the division have.
#[derive(Clone, Copy)]
pub(super) enum Divisor<S> {
    Exact(Floats<S>, Precision),
    /// For `bf16`. A quotient of two numbers of 8 bits is never within 2⁻¹⁸ of a tie between two
    /// more, so multiplying by the inverse, which is faster, rounds the same way.
    Inverse(Floats<S>),
}

impl<S: Simd> Divisor<S> {
    #[inline(always)]
    pub(super) fn new(scale: Floats<S>, precision: Precision) -> Self {
        match precision {
            Precision::Bf16 if (scale.gt(1e-37) & scale.lt(1e37)).all() => {
                Self::Inverse(scale.divides(1.0))
            }
            _ => Self::Exact(scale, precision),
        }
    }

    #[inline(always)]
    pub(super) fn quotient(self, x: Floats<S>) -> Floats<S> {
        match self {
            Self::Exact(scale, precision) => precision.round(x / scale),
            Self::Inverse(inverse) => (((x * inverse).bits() + 0x8000) & !0xffff).as_floats(),
        }
    }
}

/// The magnitudes of a float type with subnormals.
#[derive(Clone, Copy)]
pub(super) struct Magnitudes {
    mantissa: usize,
    least_normal: f32,
    pub(super) largest: f32,
}

pub(super) const F16_LEAST_NORMAL: f32 = 1.0 / 16384.0;
const F16: Magnitudes =
    Magnitudes { mantissa: 10, least_normal: F16_LEAST_NORMAL, largest: 65504.0 };
pub(super) const E4M3: Magnitudes =
    Magnitudes { mantissa: 3, least_normal: 1.0 / 64.0, largest: 448.0 };
pub(super) const E2M1: Magnitudes = Magnitudes { mantissa: 1, least_normal: 1.0, largest: 6.0 };

impl Magnitudes {
    /// The bits of the power of two whose last place in `f32` is this type's step at `size`, so
    /// that adding it does the rounding.
    #[inline(always)]
    fn rounder<S: Simd>(self, size: Floats<S>) -> Ints<S> {
        (size.bits() & EXPONENT).max(self.least_normal.to_bits() as i32) + self.dropped_bits()
    }

    /// Their number, as a difference of exponents.
    #[inline(always)]
    fn dropped_bits(self) -> i32 {
        (23 - self.mantissa as i32) << 23
    }

    /// The code of the magnitude nearest to that of `x`.
    #[inline(always)]
    pub(super) fn code<S: Simd>(self, x: Floats<S>) -> Ints<S> {
        let size = x.abs().at_most(self.largest);
        let rounder = self.rounder(size);
        let steps = (size + rounder.as_floats()).bits() - rounder;
        let lowest = self.least_normal.to_bits() as i32 + self.dropped_bits();
        steps + ((rounder - lowest) >> (23 - self.mantissa))
    }

    /// That magnitude.
    #[inline(always)]
    pub(super) fn nearest<S: Simd>(self, x: Floats<S>) -> Floats<S> {
        let size = x.abs().at_most(self.largest);
        let rounder = self.rounder(size).as_floats();
        size + rounder - rounder
    }
}

/// From here up, every `f32` is whole.
pub(super) const ALL_WHOLE: f32 = 8_388_608.0;

/// The nearest whole number, at any size.
#[inline(always)]
pub(super) fn whole<S: Simd>(x: Floats<S>) -> Floats<S> {
    let rounded = ((x.abs() + ALL_WHOLE - ALL_WHOLE).bits() | x.sign_bit()).as_floats();
    x.abs().lt(ALL_WHOLE).select(rounded, x)
}
