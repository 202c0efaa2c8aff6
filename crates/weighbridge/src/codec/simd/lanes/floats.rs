//! What a vector of floats can do besides arithmetic.

use std::ops;

use super::{Floats, Ints, Mask, Operand};
use crate::codec::simd::{MAX_WIDE_LANES, Simd};

const SIGN: u32 = 1 << 31;
const QUIET_NAN: u32 = 0x7fc0_0000;

impl<S: Simd> Floats<S> {
    methods! {
        /// `other`, unless `self` is less.
        min(a, b) -> Floats = S::min(a, b);
        /// `other`, unless `self` is greater.
        max(a, b) -> Floats = S::max(a, b);
        lt(a, b) -> Mask = S::lt(a, b);
        le(a, b) -> Mask = S::le(a, b);
        gt(a, b) -> Mask = S::lt(b, a);
        eq(a, b) -> Mask = S::eq(a, b);
    }

    #[inline(always)]
    pub(in crate::codec) fn splat(value: f32) -> Self {
        Self(S::splat(value.to_bits()))
    }

    #[inline(always)]
    pub(in crate::codec) fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    pub(in crate::codec) fn load(from: &[f32]) -> Self {
        Self(S::load(bytemuck::cast_slice(from)))
    }

    #[inline(always)]
    pub(in crate::codec) fn store(self, to: &mut [f32]) {
        S::store(self.0, bytemuck::cast_slice_mut(to));
    }

    /// Lane `i` of the four results is `from[i * stride..][..4]`.
    #[inline(always)]
    pub(in crate::codec) fn load_columns(from: &[f32], stride: usize) -> [Self; 4] {
        let from = &from[..(S::LANES - 1) * stride + 4];
        Self::gather_columns(
            #[inline(always)]
            |i| &from[i * stride..],
        )
    }

    /// Lane `i` of the four results is the first 16 bytes of `row(i)`.
    #[inline(always)]
    pub(in crate::codec) fn gather_columns<'a, T: bytemuck::Pod>(
        row: impl Fn(usize) -> &'a [T],
    ) -> [Self; 4] {
        let [a, b, c, d] = S::gather_columns(
            #[inline(always)]
            |i| &bytemuck::cast_slice::<T, u8>(&row(i)[..16 / size_of::<T>()]).as_chunks().0[0],
        );
        [Self(a), Self(b), Self(c), Self(d)]
    }

    #[inline(always)]
    pub(in crate::codec) fn load_halves(from: &[u8]) -> Self {
        Self(S::load_halves(from))
    }

    /// Rounds to binary16. As in ggml, a NaN keeps its sign and loses its payload.
    #[inline(always)]
    pub(in crate::codec) fn store_halves(self, to: &mut [u8]) {
        let nan = (self.sign_bit() | QUIET_NAN as i32).as_floats();
        S::store_halves(self.eq(self).select(self, nan).0, to);
    }

    /// Rounds a computed scale to binary16, and gives that as bits and as a value.
    ///
    /// The NaN that overflowing arithmetic makes is negative on x86 and positive on Arm. It is
    /// stored as x86's.
    #[inline(always)]
    pub(in crate::codec) fn to_half(self) -> (Ints<S>, Self) {
        let (mut halves, mut bits) = ([0; 2 * MAX_WIDE_LANES], [0; MAX_WIDE_LANES]);
        let nan = Self::splat(f32::from_bits(SIGN | QUIET_NAN));
        S::store_halves(self.eq(self).select(self, nan).0, &mut halves);
        for (bits, &half) in bits.iter_mut().zip(halves.as_chunks().0).take(S::LANES) {
            *bits = u16::from_le_bytes(half).into();
        }
        (Ints::load(&bits), Self::load_halves(&halves))
    }

    #[inline(always)]
    pub(in crate::codec) fn bits(self) -> Ints<S> {
        Ints(self.0)
    }

    #[inline(always)]
    pub(in crate::codec) fn sign_bit(self) -> Ints<S> {
        self.bits() & SIGN as i32
    }

    #[inline(always)]
    pub(in crate::codec) fn abs(self) -> Self {
        (self.bits() & i32::MAX).as_floats()
    }

    #[inline(always)]
    pub(in crate::codec) fn sqrt(self) -> Self {
        Self(S::sqrt(self.0))
    }

    /// `self * factor + term`, with one rounding or two, as the CPU likes.
    #[inline(always)]
    pub(in crate::codec) fn mul_add(
        self,
        factor: impl Operand<Self>,
        term: impl Operand<Self>,
    ) -> Self {
        Self(S::mul_add(self.0, factor.vector().0, term.vector().0))
    }

    /// See [`Simd::rough_inverse`].
    #[inline(always)]
    pub(in crate::codec) fn rough_inverse(self) -> Self {
        Self(S::rough_inverse(self.0))
    }

    #[inline(always)]
    pub(in crate::codec) fn is_finite(self) -> Mask<S> {
        self.abs().lt(f32::INFINITY)
    }

    /// `numerator / self`.
    #[inline(always)]
    pub(in crate::codec) fn divides(self, numerator: f32) -> Self {
        Self::splat(numerator) / self
    }

    /// `1 / self`, but zero for zero.
    #[inline(always)]
    pub(in crate::codec) fn inverse_or_zero(self) -> Self {
        self.divides(1.0).zero_where(self.eq(0.0))
    }

    #[inline(always)]
    pub(in crate::codec) fn zero_where(self, mask: Mask<S>) -> Self {
        self.bits().zero_where(mask).as_floats()
    }

    /// Rounds towards zero. The value must fit.
    #[inline(always)]
    pub(in crate::codec) fn truncate(self) -> Ints<S> {
        Ints(S::to_int(self.0))
    }

    /// Rounds halves away from zero, as C's `roundf`. The value must fit.
    #[inline(always)]
    pub(in crate::codec) fn round_away(self) -> Ints<S> {
        let just_under_half = Self::splat(0.5f32.next_down()).bits();
        (self + (self.sign_bit() | just_under_half).as_floats()).truncate()
    }

    /// Rounds halves to even as ggml does: by adding 1.5 * 2²³ and reading the mantissa. That
    /// wraps from 2²² up, and gives zero for NaN.
    #[inline(always)]
    pub(in crate::codec) fn nearest(self) -> Ints<S> {
        ((self + 12_582_912.0).bits() & 0x7f_ffff) - 0x40_0000
    }

    /// Whether [`Self::nearest`] is true rounding here.
    #[inline(always)]
    pub(in crate::codec) fn is_tame(self) -> Mask<S> {
        self.abs().lt(4_000_000.0)
    }

    /// [`Self::nearest`], clamped to `low..=high`.
    #[inline(always)]
    pub(in crate::codec) fn level(self, low: f32, high: f32) -> Self {
        self.nearest().clamp(low as i32, high as i32).to_floats()
    }

    /// A faster [`Self::nearest`], for values that are tame.
    #[inline(always)]
    pub(in crate::codec) fn round(self) -> Self {
        Self(S::round(self.0))
    }

    // Floats of one sign order like their bits, and more of a CPU's units take integers than take
    // floats. None of these three is for NaN.

    #[inline(always)]
    pub(in crate::codec) fn at_most(self, positive: f32) -> Self {
        Self(S::int_min(self.0, S::splat(positive.to_bits())))
    }

    #[inline(always)]
    pub(in crate::codec) fn at_least(self, negative: f32) -> Self {
        Self(S::unsigned_min(self.0, S::splat(negative.to_bits())))
    }

    #[inline(always)]
    pub(in crate::codec) fn at_least_zero(self) -> Self {
        self.bits().max(0).as_floats()
    }
}

impl<S: Simd> ops::Neg for Floats<S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        (self.bits() ^ SIGN as i32).as_floats()
    }
}
