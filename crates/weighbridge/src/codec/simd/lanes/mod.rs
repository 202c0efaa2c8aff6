//! Typed vectors with operators, so that a kernel reads like its formula.

use std::ops;

use super::{MAX_LANES, MAX_WIDE_LANES, Simd};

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

// After the macros, which it uses.
mod floats;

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
