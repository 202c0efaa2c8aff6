//! One lane, in plain Rust. This backend defines what the others must give.

use half::f16;

use super::Simd;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Scalar(u32);

plain_lanes!(Scalar);

/// Adding this leaves no bits for a fraction. Baseline x86-64 has no rounding instruction.
const ROUNDER: f32 = 12_582_912.0;

macro_rules! lanewise {
    ($read:path: $($name:ident($($operand:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($($operand: Self),*) -> Self {
            $(let $operand = $read($operand.0);)*
            Self($body)
        }
    )*};
}

#[inline(always)]
fn mask(truth: bool) -> u32 {
    u32::from(truth).wrapping_neg()
}

impl Simd for Scalar {
    const LANES: usize = 1;

    #[inline(never)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    lanewise! { f32::from_bits:
        add(a, b) = (a + b).to_bits();
        sub(a, b) = (a - b).to_bits();
        mul(a, b) = (a * b).to_bits();
        div(a, b) = (a / b).to_bits();
        sqrt(a) = a.sqrt().to_bits();
        mul_add(a, b, c) = (a * b + c).to_bits();
        rough_inverse(a) = (1.0 / a).to_bits();
        min(a, b) = if a < b { a } else { b }.to_bits();
        max(a, b) = if a > b { a } else { b }.to_bits();
        round(a) = (a + ROUNDER - ROUNDER).to_bits();
        to_int(a) = a as i32 as u32;
        lt(a, b) = mask(a < b);
        le(a, b) = mask(a <= b);
        eq(a, b) = mask(a == b);
    }

    lanewise! { u32::from:
        to_float(a) = (a as i32 as f32).to_bits();
        int_add(a, b) = a.wrapping_add(b);
        int_sub(a, b) = a.wrapping_sub(b);
        int_min(a, b) = (a as i32).min(b as i32) as u32;
        int_max(a, b) = (a as i32).max(b as i32) as u32;
        unsigned_min(a, b) = a.min(b);
        int_eq(a, b) = mask(a == b);
        and(a, b) = a & b;
        or(a, b) = a | b;
        xor(a, b) = a ^ b;
        select(mask, yes, no) = if mask != 0 { yes } else { no };
    }

    #[inline(always)]
    fn splat(bits: u32) -> Self {
        Self(bits)
    }

    #[inline(always)]
    fn load(from: &[u32]) -> Self {
        Self(from[0])
    }

    #[inline(always)]
    fn store(a: Self, to: &mut [u32]) {
        to[0] = a.0;
    }

    fn load_halves(from: &[u8]) -> Self {
        Self(f16::from_le_bytes([from[0], from[1]]).to_f32_const().to_bits())
    }

    fn store_halves(a: Self, to: &mut [u8]) {
        to[..2].copy_from_slice(&f16::from_f32_const(f32::from_bits(a.0)).to_le_bytes());
    }

    #[inline(always)]
    fn gather_columns<'a>(row: impl Fn(usize) -> &'a [u8; 16]) -> [Self; 4] {
        let words = row(0).as_chunks().0;
        std::array::from_fn(|i| Self(u32::from_ne_bytes(words[i])))
    }

    #[inline(always)]
    fn compress(mask: Self, a: Self, to: &mut [u32]) -> usize {
        to[0] = a.0;
        mask.0 as usize & 1
    }

    #[inline(always)]
    fn store_columns(words: [Self; 4], to: &mut [u8], _: usize) {
        to[..16].copy_from_slice(words.map(|word| word.0.to_le_bytes()).as_flattened());
    }

    #[inline(always)]
    fn shift_left(a: Self, count: u32) -> Self {
        Self(a.0 << count)
    }

    #[inline(always)]
    fn shift_right(a: Self, count: u32) -> Self {
        Self(a.0 >> count)
    }

    #[inline(always)]
    fn least(a: Self) -> i32 {
        a.0 as i32
    }

    #[inline(always)]
    fn lookup(table: &[u8; 16], index: Self) -> Self {
        Self(table[index.0 as usize & 15].into())
    }

    #[inline(always)]
    fn bitmask(mask: Self) -> u32 {
        mask.0 & 1
    }
}
