//! ggml's first types: 32 evenly spaced codes with a binary16 scale, and in the `_1` types an
//! offset. Five-bit codes keep their top bits in a word of their own.
//!
//! Where a scale is so small that its inverse overflows, every code is zero, as x86's conversion
//! to integers leaves them in ggml.

use super::blocks::{Decode, Encode, Weighing, magnitude, peak, range};
use super::packing::{Packer, expand, field, half_at, plane};
use super::search::{Sweep, fit_affine, fit_symmetric};
use super::simd::{Floats, Ints, Simd};

type Values<S> = [Floats<S>; 32];

pub(super) struct Q4_0;
pub(super) struct Q4_1;
pub(super) struct Q5_0;
pub(super) struct Q5_1;
pub(super) struct Q8_0;
pub(super) struct Q8_1;

impl Decode<32, 18> for Q4_0 {
    #[inline(always)]
    fn decode(block: &[u8; 18], out: &mut [f32; 32]) {
        let scale = half_at(block, 0);
        expand(&plane::<4, 16, 32>(&block[2..]), out, |code| (i32::from(code) - 8) as f32 * scale);
    }
}

impl Encode<32, 18> for Q4_0 {
    const WEIGHING: Weighing = Weighing::Row;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let codes = centred(x, weights, 8, out);
        out.plane::<4, 16>(2, &codes, 0);
    }
}

impl Decode<32, 20> for Q4_1 {
    #[inline(always)]
    fn decode(block: &[u8; 20], out: &mut [f32; 32]) {
        let (scale, offset) = (half_at(block, 0), half_at(block, 2));
        expand(&plane::<4, 16, 32>(&block[4..]), out, |code| f32::from(code) * scale + offset);
    }
}

impl Encode<32, 20> for Q4_1 {
    const WEIGHING: Weighing = Weighing::Row;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let codes = shifted(x, weights, 15, out);
        out.plane::<4, 16>(4, &codes, 0);
    }
}

impl Decode<32, 22> for Q5_0 {
    #[inline(always)]
    fn decode(block: &[u8; 22], out: &mut [f32; 32]) {
        let scale = half_at(block, 0);
        expand_five_bits(&block[2..], out, |code| (code - 16) as f32 * scale);
    }
}

impl Encode<32, 22> for Q5_0 {
    const WEIGHING: Weighing = Weighing::Row;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let codes = centred(x, weights, 16, out);
        out.plane::<1, 1>(2, &codes, 4);
        out.plane::<4, 16>(6, &codes, 0);
    }
}

impl Decode<32, 24> for Q5_1 {
    #[inline(always)]
    fn decode(block: &[u8; 24], out: &mut [f32; 32]) {
        let (scale, offset) = (half_at(block, 0), half_at(block, 2));
        expand_five_bits(&block[4..], out, |code| code as f32 * scale + offset);
    }
}

impl Encode<32, 24> for Q5_1 {
    const WEIGHING: Weighing = Weighing::Row;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let codes = shifted(x, weights, 31, out);
        out.plane::<1, 1>(4, &codes, 4);
        out.plane::<4, 16>(8, &codes, 0);
    }
}

impl Decode<32, 34> for Q8_0 {
    #[inline(always)]
    fn decode(block: &[u8; 34], out: &mut [f32; 32]) {
        let scale = half_at(block, 0);
        expand(&field(block, 2), out, |code| f32::from(code as i8) * scale);
    }
}

impl Encode<32, 34> for Q8_0 {
    const WEIGHING: Weighing = Weighing::Ignored;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, _: Option<&Values<S>>, out: &mut Packer<S>) {
        let scale = magnitude(x) / 127.0;
        out.half(0, scale);
        let density = scale.divides(1.0);
        let density = density.zero_where(!density.is_finite());
        for (i, x) in x.as_chunks::<4>().0.iter().enumerate() {
            let mut codes = [Ints::zero(); 4];
            for k in 0..4 {
                codes[k] = (x[k] * density).round_away();
            }
            out.plane::<8, 1>(2 + 4 * i, &codes, 0);
        }
    }
}

impl Decode<32, 36> for Q8_1 {
    #[inline(always)]
    fn decode(block: &[u8; 36], out: &mut [f32; 32]) {
        let scale = half_at(block, 0);
        expand(&field(block, 4), out, |code| f32::from(code as i8) * scale);
    }
}

#[inline(always)]
fn expand_five_bits(bytes: &[u8], out: &mut [f32; 32], value: impl Fn(i32) -> f32) {
    let (top_bits, low) = (u32::from_le_bytes(field(bytes, 0)), plane::<4, 16, 32>(&bytes[4..]));
    for i in 0..32 {
        out[i] = value(i32::from(low[i]) | if top_bits & 1 << i != 0 { 16 } else { 0 });
    }
}

/// Stores the scale for levels in `-half..half`, and gives the codes.
#[inline(always)]
fn centred<S: Simd>(
    x: &Values<S>,
    weights: Option<&Values<S>>,
    half: u8,
    out: &mut Packer<S>,
) -> [Ints<S>; 32] {
    let mut codes = [Ints::zero(); 32];
    if let Some(weights) = weights {
        let fit = fit_symmetric(x, weights, half);
        out.half(0, fit.scale);
        return fit.codes(x, half.into());
    }
    let scale = peak(x) / -f32::from(half);
    out.half(0, scale);
    let density = scale.inverse_or_zero();
    let overflowed = !density.is_finite();
    let density = density.zero_where(overflowed);
    let bias = Floats::splat(f32::from(half) + 0.5).zero_where(overflowed);
    for i in 0..32 {
        codes[i] = (x[i] * density + bias).truncate().min(2 * i32::from(half) - 1);
    }
    codes
}

/// Stores the scale and the offset for levels in `0..=top`, and gives the codes.
#[inline(always)]
fn shifted<S: Simd>(
    x: &Values<S>,
    weights: Option<&Values<S>>,
    top: i32,
    out: &mut Packer<S>,
) -> [Ints<S>; 32] {
    let mut codes = [Ints::zero(); 32];
    if let Some(weights) = weights {
        let (group, weights) = (std::array::from_ref(x), std::array::from_ref(weights));
        let [fit] = fit_affine::<S, 32, false, 1>(group, weights, Sweep::weighted(top as f32));
        out.half(0, fit.scale);
        out.half(2, fit.offset);
        for i in 0..32 {
            codes[i] = fit.code(x[i], top);
        }
        return codes;
    }
    let (least, greatest) = range(x);
    let scale = (greatest - least) / top as f32;
    out.half(0, scale);
    out.half(2, least);
    let density = scale.divides(1.0);
    let density = density.zero_where(!density.is_finite());
    for i in 0..32 {
        // A range that overflows makes NaN here, which `max` turns into zero.
        codes[i] = ((x[i] - least) * density + 0.5).max(0.0).truncate().min(top);
    }
    codes
}
