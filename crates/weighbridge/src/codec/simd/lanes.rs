//! Typed vectors with operators, so that a kernel reads like its formula.

use std::ops;

use super::{MAX_LANES, MAX_WIDE_LANES, Simd};

const SIGN: u32 = 1 << 31;
const QUIET_NAN: u32 = 0x7fc0_0000;

/// An `f32` in each lane.
#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::codec) struct Floats<S>(S);

/// An `i32` in each lane. Arithmetic wraps, and `>>` shifts zeros in.
#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::codec) struct Ints<S>(S);

plain_lanes!(Floats<S> where S);
plain_lanes!(Ints<S> where S);

/// A truth value in each lane.
#[derive(Clone, Copy)]
pub(in crate::codec) struct Mask<S>(S);

/// A vector, or a number that stands for the same value in every lane.
pub(in crate::codec) trait Operand<Vector> {
    fn vector(self) -> Vector;
}

impl<Vector> Operand<Vector> for Vector {
    #[inline(always)]
    fn vector(self) -> Vector {
        self
    }
}

impl<S: Simd> Operand<Floats<S>> for f32 {
    #[inline(always)]
    fn vector(self) -> Floats<S> {
        Floats::splat(self)
    }
}

impl<S: Simd> Operand<Ints<S>> for i32 {
    #[inline(always)]
    fn vector(self) -> Ints<S> {
        Ints::splat(self)
    }
}

macro_rules! operators {
    ($($vector:ident $operation:ident: $trait:ident $method:ident $assign:ident $update:ident;)*) => {$(
        impl<S: Simd, T: Operand<Self>> ops::$trait<T> for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                Self(S::$operation(self.0, other.vector().0))
            }
        }

        impl<S: Simd, T: Operand<Self>> ops::$assign<T> for $vector<S> {
            #[inline(always)]
            fn $update(&mut self, other: T) {
                self.0 = S::$operation(self.0, other.vector().0);
            }
        }
    )*};
}

operators! {
    Floats add: Add add AddAssign add_assign;
    Floats sub: Sub sub SubAssign sub_assign;
    Floats mul: Mul mul MulAssign mul_assign;
    Floats div: Div div DivAssign div_assign;
    Ints int_add: Add add AddAssign add_assign;
    Ints int_sub: Sub sub SubAssign sub_assign;
    Ints and: BitAnd bitand BitAndAssign bitand_assign;
    Ints or: BitOr bitor BitOrAssign bitor_assign;
    Ints xor: BitXor bitxor BitXorAssign bitxor_assign;
    Mask and: BitAnd bitand BitAndAssign bitand_assign;
    Mask or: BitOr bitor BitOrAssign bitor_assign;
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($a:ident, $b:ident) -> $result:ident = $body:expr;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(in crate::codec) fn $name(self, other: impl Operand<Self>) -> $result<S> {
            let ($a, $b) = (self.0, other.vector().0);
            $result($body)
        }
    )*};
}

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

impl<S: Simd> Ints<S> {
    methods! {
        min(a, b) -> Ints = S::int_min(a, b);
        max(a, b) -> Ints = S::int_max(a, b);
        eq(a, b) -> Mask = S::int_eq(a, b);
    }

    #[inline(always)]
    pub(in crate::codec) fn splat(value: i32) -> Self {
        Self(S::splat(value as u32))
    }

    #[inline(always)]
    pub(in crate::codec) fn zero() -> Self {
        Self::splat(0)
    }

    #[inline(always)]
    pub(in crate::codec) fn load(from: &[u32]) -> Self {
        Self(S::load(from))
    }

    /// 0, 1, 2 and so on.
    #[inline(always)]
    pub(in crate::codec) fn lane_numbers() -> Self {
        Self::load(&std::array::from_fn::<_, MAX_WIDE_LANES, _>(|lane| lane as u32))
    }

    /// The lanes, and zeros after them.
    #[inline(always)]
    pub(in crate::codec) fn to_array(self) -> [u32; MAX_LANES] {
        let mut lanes = [0; MAX_LANES];
        S::store(self.0, &mut lanes);
        lanes
    }

    /// The least of all lanes.
    #[inline(always)]
    pub(in crate::codec) fn least(self) -> i32 {
        S::least(self.0)
    }

    /// Lane `i` of the four `words` becomes the 16 bytes at `to[i * stride]`.
    #[inline(always)]
    pub(in crate::codec) fn store_columns([a, b, c, d]: [Self; 4], to: &mut [u8], stride: usize) {
        S::store_columns([a.0, b.0, c.0, d.0], to, stride);
    }

    #[inline(always)]
    pub(in crate::codec) fn clamp(self, low: i32, high: i32) -> Self {
        self.min(high).max(low)
    }

    /// What is left after a cast to `i8`.
    #[inline(always)]
    pub(in crate::codec) fn wrap_i8(self) -> Self {
        ((self + 128) & 0xff) - 128
    }

    #[inline(always)]
    pub(in crate::codec) fn zero_where(self, mask: Mask<S>) -> Self {
        Self(S::and(self.0, (!mask).0))
    }

    /// The entries of `table` at these indices, which must be within it.
    #[inline(always)]
    pub(in crate::codec) fn lookup(self, table: &[u8; 16]) -> Self {
        Self(S::lookup(table, self.0))
    }

    /// Converts the values.
    #[inline(always)]
    pub(in crate::codec) fn to_floats(self) -> Floats<S> {
        Floats(S::to_float(self.0))
    }

    /// Reinterprets the bits.
    #[inline(always)]
    pub(in crate::codec) fn as_floats(self) -> Floats<S> {
        Floats(self.0)
    }
}

impl<S: Simd> ops::Shl<usize> for Ints<S> {
    type Output = Self;

    #[inline(always)]
    fn shl(self, count: usize) -> Self {
        Self(S::shift_left(self.0, count as u32))
    }
}

impl<S: Simd> ops::Shr<usize> for Ints<S> {
    type Output = Self;

    #[inline(always)]
    fn shr(self, count: usize) -> Self {
        Self(S::shift_right(self.0, count as u32))
    }
}

impl<S: Simd> Mask<S> {
    #[inline(always)]
    pub(in crate::codec) fn splat(truth: bool) -> Self {
        Self(S::splat(if truth { u32::MAX } else { 0 }))
    }

    #[inline(always)]
    pub(in crate::codec) fn select(self, yes: Floats<S>, no: Floats<S>) -> Floats<S> {
        Floats(S::select(self.0, yes.0, no.0))
    }

    #[inline(always)]
    pub(in crate::codec) fn select_ints(self, yes: Ints<S>, no: Ints<S>) -> Ints<S> {
        // As a plain select into memory this becomes a masked store, which is slow on AMD.
        no ^ self.then(yes ^ no)
    }

    /// `value` where true, else zero.
    #[inline(always)]
    pub(in crate::codec) fn then(self, value: impl Operand<Ints<S>>) -> Ints<S> {
        Ints(self.0) & value
    }

    /// Stores the true lanes of `values` in a row, and counts them. `to` needs room for all lanes.
    #[inline(always)]
    pub(in crate::codec) fn compress(self, values: Ints<S>, to: &mut [u32]) -> usize {
        S::compress(self.0, values.0, to)
    }

    /// Bit `i` is lane `i`.
    #[inline(always)]
    pub(in crate::codec) fn bits(self) -> u32 {
        S::bitmask(self.0)
    }

    #[inline(always)]
    pub(in crate::codec) fn any(self) -> bool {
        S::bitmask(self.0) != 0
    }

    #[inline(always)]
    pub(in crate::codec) fn all(self) -> bool {
        S::bitmask(self.0) == u32::MAX >> (32 - S::LANES)
    }
}

impl<S: Simd> ops::Not for Mask<S> {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self(S::xor(self.0, S::splat(u32::MAX)))
    }
}
