//! The types with one scale and codes of at most two bits: `tq1_0`, `tq2_0`, both `q2_0`, `q1_0`.

use super::blocks::{Decode, Encode, Weighing, magnitude};
use super::packing::{Packer, expand, half_at, plane};
use super::simd::{Floats, Ints, Mask, Simd};

pub(super) struct Tq1;
pub(super) struct Tq2;
pub(super) struct Q1_0;
/// ggml's blocks have 64 values and Fucina's 128.
pub(super) struct Q2_0<const N: usize, const BYTES: usize>;

/// `tq1_0`'s three runs of bytes: the first byte, the width, and the digits to a byte. Digit `k` of
/// a run's byte `i` is the run's value `k * width + i`.
const TQ1_RUNS: [(usize, usize, usize); 3] = [(0, 32, 5), (32, 16, 5), (48, 4, 4)];

impl Decode<256, 54> for Tq1 {
    #[inline(always)]
    fn decode(block: &[u8; 54], out: &mut [f32; 256]) {
        #[inline(always)]
        fn run<const RUN: usize>(block: &[u8; 54], scale: f32, out: &mut [f32; 256]) {
            let (at, width, digits) = TQ1_RUNS[RUN];
            for (k, power) in [1, 3, 9, 27, 81].into_iter().enumerate().take(digits) {
                for i in 0..width {
                    // A byte is a fraction of 256 whose base-3 digits are the codes.
                    let code = (i32::from(block[at + i].wrapping_mul(power)) * 3) >> 8;
                    out[5 * at + k * width + i] = (code - 1) as f32 * scale;
                }
            }
        }
        let scale = half_at(block, 52);
        run::<0>(block, scale, out);
        run::<1>(block, scale, out);
        run::<2>(block, scale, out);
    }
}

impl Encode<256, 54> for Tq1 {
    const WEIGHING: Weighing = Weighing::Ignored;

    #[inline(always)]
    fn encode<S: Simd>(x: &[Floats<S>; 256], _: Option<&[Floats<S>; 256]>, out: &mut Packer<S>) {
        let (codes, _) = trits(x, 52, out);
        let mut bytes = [Ints::zero(); 52];
        for (at, width, digits) in TQ1_RUNS {
            for i in 0..width {
                let mut number = Ints::zero();
                for k in 0..5 {
                    number += number << 1;
                    if k < digits {
                        number += codes[5 * at + k * width + i];
                    }
                }
                // Rounds `number / 243` up to 256ths. The quotient is never near enough to the
                // next integer for the float division to reach it.
                bytes[at + i] = (((number << 8) + 242).to_floats() / 243.0).truncate();
            }
        }
        out.plane::<8, 1>(0, &bytes, 0);
    }
}

impl Decode<256, 66> for Tq2 {
    #[inline(always)]
    fn decode(block: &[u8; 66], out: &mut [f32; 256]) {
        let scale = half_at(block, 64);
        expand(&plane::<2, 32, 256>(block), out, |code| (i32::from(code) - 1) as f32 * scale);
    }
}

impl Encode<256, 66> for Tq2 {
    const WEIGHING: Weighing = Weighing::Ignored;

    #[inline(always)]
    fn encode<S: Simd>(x: &[Floats<S>; 256], _: Option<&[Floats<S>; 256]>, out: &mut Packer<S>) {
        let (codes, _) = trits(x, 64, out);
        out.plane::<2, 32>(0, &codes, 0);
    }
}

impl<const N: usize, const BYTES: usize> Decode<N, BYTES> for Q2_0<N, BYTES> {
    #[inline(always)]
    fn decode(block: &[u8; BYTES], out: &mut [f32; N]) {
        let scale = half_at(block, 0);
        for (&word, out) in block[2..].as_chunks().0.iter().zip(out.as_chunks_mut::<16>().0) {
            for (i, out) in out.iter_mut().enumerate() {
                *out = ((i32::from_le_bytes(word) >> (2 * i) & 3) - 1) as f32 * scale;
            }
        }
    }
}

impl<const N: usize, const BYTES: usize> Encode<N, BYTES> for Q2_0<N, BYTES> {
    const WEIGHING: Weighing = Weighing::Ignored;

    #[inline(always)]
    fn encode<S: Simd>(x: &[Floats<S>; N], _: Option<&[Floats<S>; N]>, out: &mut Packer<S>) {
        let (codes, overflowed) = trits(x, 0, out);
        out.plane::<2, 1>(2, &codes, 0);
        // The stored scale is zero there. ggml's codes are too, in this type only.
        out.clear(overflowed);
    }
}

impl Decode<128, 18> for Q1_0 {
    #[inline(always)]
    fn decode(block: &[u8; 18], out: &mut [f32; 128]) {
        let scale = half_at(block, 0);
        for (&word, out) in block[2..].as_chunks().0.iter().zip(out.as_chunks_mut::<32>().0) {
            for (i, out) in out.iter_mut().enumerate() {
                *out = if u32::from_le_bytes(word) & 1 << i != 0 { scale } else { -scale };
            }
        }
    }
}

impl Encode<128, 18> for Q1_0 {
    const WEIGHING: Weighing = Weighing::Ignored;

    #[inline(always)]
    fn encode<S: Simd>(x: &[Floats<S>; 128], _: Option<&[Floats<S>; 128]>, out: &mut Packer<S>) {
        let mut sum = Floats::zero();
        for (i, x) in x.as_chunks::<32>().0.iter().enumerate() {
            let mut signs = Ints::zero();
            for (k, &x) in x.iter().enumerate() {
                sum += x.abs();
                signs |= Floats::zero().le(x).then(1 << k);
            }
            out.put(2 + 4 * i, signs);
        }
        out.half(0, sum / 128.0);
    }
}

/// Stores the greatest magnitude as the scale, and gives codes 0 to 2 for -1 to 1. Also says where
/// the scale's inverse overflowed; all values count as zero there.
#[inline(always)]
fn trits<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    scale_at: usize,
    out: &mut Packer<S>,
) -> ([Ints<S>; N], Mask<S>) {
    let scale = magnitude(x);
    out.half(scale_at, scale);
    let density = scale.inverse_or_zero();
    let overflowed = !density.is_finite();
    let density = density.zero_where(overflowed);
    let mut codes = [Ints::zero(); N];
    for i in 0..N {
        codes[i] = (x[i] * density).round_away() + 1;
    }
    (codes, overflowed)
}
