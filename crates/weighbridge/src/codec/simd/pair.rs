//! Two vectors as one. Sums may not be reordered, so a lone vector would wait on each addition;
//! two independent chains keep the CPU's units busy.

use super::Simd;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Pair<S>(S, S);

plain_lanes!(Pair<S> where S);

macro_rules! on_both {
    ($($name:ident($($operand:ident),*))*) => {$(
        #[inline(always)]
        fn $name($($operand: Self),*) -> Self {
            Self(S::$name($($operand.0),*), S::$name($($operand.1),*))
        }
    )*};
}

impl<S: Simd> Simd for Pair<S> {
    const LANES: usize = 2 * S::LANES;
    const SPLITS_LOOPS: bool = S::SPLITS_LOOPS;

    #[inline(always)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        S::enable(body)
    }

    on_both! {
        add(a, b) sub(a, b) mul(a, b) div(a, b) sqrt(a) min(a, b) max(a, b) round(a) to_int(a)
        lt(a, b) le(a, b) eq(a, b) to_float(a) int_add(a, b) int_sub(a, b) int_min(a, b)
        int_max(a, b) unsigned_min(a, b) int_eq(a, b) and(a, b) or(a, b) xor(a, b)
        select(mask, yes, no) mul_add(a, b, c) rough_inverse(a)
    }

    #[inline(always)]
    fn splat(bits: u32) -> Self {
        let half = S::splat(bits);
        Self(half, half)
    }

    #[inline(always)]
    fn load(from: &[u32]) -> Self {
        Self(S::load(from), S::load(&from[S::LANES..]))
    }

    #[inline(always)]
    fn store(a: Self, to: &mut [u32]) {
        S::store(a.0, to);
        S::store(a.1, &mut to[S::LANES..]);
    }

    #[inline(always)]
    fn load_halves(from: &[u8]) -> Self {
        Self(S::load_halves(from), S::load_halves(&from[2 * S::LANES..]))
    }

    #[inline(always)]
    fn store_halves(a: Self, to: &mut [u8]) {
        S::store_halves(a.0, to);
        S::store_halves(a.1, &mut to[2 * S::LANES..]);
    }

    #[inline(always)]
    fn gather_columns<'a>(row: impl Fn(usize) -> &'a [u8; 16]) -> [Self; 4] {
        let a = S::gather_columns(
            #[inline(always)]
            |i| row(i),
        );
        let b = S::gather_columns(
            #[inline(always)]
            |i| row(S::LANES + i),
        );
        [Self(a[0], b[0]), Self(a[1], b[1]), Self(a[2], b[2]), Self(a[3], b[3])]
    }

    #[inline(always)]
    fn compress(mask: Self, a: Self, to: &mut [u32]) -> usize {
        let len = S::compress(mask.0, a.0, to);
        len + S::compress(mask.1, a.1, &mut to[len..])
    }

    #[inline(always)]
    fn store_columns([a, b, c, d]: [Self; 4], to: &mut [u8], stride: usize) {
        S::store_columns([a.0, b.0, c.0, d.0], to, stride);
        S::store_columns([a.1, b.1, c.1, d.1], &mut to[S::LANES * stride..], stride);
    }

    #[inline(always)]
    fn shift_left(a: Self, count: u32) -> Self {
        Self(S::shift_left(a.0, count), S::shift_left(a.1, count))
    }

    #[inline(always)]
    fn shift_right(a: Self, count: u32) -> Self {
        Self(S::shift_right(a.0, count), S::shift_right(a.1, count))
    }

    #[inline(always)]
    fn least(a: Self) -> i32 {
        S::least(S::int_min(a.0, a.1))
    }

    #[inline(always)]
    fn lookup(table: &[u8; 16], index: Self) -> Self {
        Self(S::lookup(table, index.0), S::lookup(table, index.1))
    }

    #[inline(always)]
    fn bitmask(mask: Self) -> u32 {
        S::bitmask(mask.0) | S::bitmask(mask.1) << S::LANES
    }
}
