//! Blocks of 4-bit floats: `mxfp4` with a power of two for 32 values, `nvfp4` with an unsigned
//! 8-bit float for each 16. Like ggml, this counts the levels in halves and halves the scales.

use super::blocks::{Decode, Encode, Weighing, magnitude};
use super::minifloat::E4M3;
use super::packing::{Packer, expand, plane};
use super::simd::{Floats, Ints, MAX_LANES, Simd};

/// The levels of codes 1 to 7. Bit 3 of a code is the sign.
const HALVES: [f32; 7] = [1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0];

pub(super) struct Mxfp4;
pub(super) struct Nvfp4;

impl Decode<32, 17> for Mxfp4 {
    #[inline(always)]
    fn decode(block: &[u8; 17], out: &mut [f32; 32]) {
        let exponent = u32::from(block[0]);
        let bits = if exponent < 2 { 0x20_0000 << exponent } else { (exponent - 1) << 23 };
        let scale = f32::from_bits(bits);
        expand(&plane::<4, 16, 32>(&block[1..]), out, |code| halves(code) * scale);
    }
}

impl Encode<32, 17> for Mxfp4 {
    const WEIGHING: Weighing = Weighing::Ignored;

    #[inline(always)]
    fn encode<S: Simd>(x: &[Floats<S>; 32], _: Option<&[Floats<S>; 32]>, out: &mut Packer<S>) {
        let mut magnitudes = [0.0; MAX_LANES];
        magnitude(x).store(&mut magnitudes);
        let exponent = Ints::load(&magnitudes.map(shared_exponent));
        out.put(0, exponent);
        let subnormal = exponent.eq(0).then(0x20_0000) | exponent.eq(1).then(0x40_0000);
        let scale = (subnormal | (exponent - 1).max(0) << 23).as_floats();
        out.plane::<4, 16>(1, &nearest_codes(x, scale), 0);
    }
}

impl Decode<64, 36> for Nvfp4 {
    #[inline(always)]
    fn decode(block: &[u8; 36], out: &mut [f32; 64]) {
        for (g, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            let scale = NV_SCALES[usize::from(block[g])];
            expand(&plane::<4, 8, 16>(&block[4 + 8 * g..]), out, |code| halves(code) * scale);
        }
    }
}

impl Encode<64, 36> for Nvfp4 {
    const WEIGHING: Weighing = Weighing::Ignored;

    #[inline(always)]
    fn encode<S: Simd>(x: &[Floats<S>; 64], _: Option<&[Floats<S>; 64]>, out: &mut Packer<S>) {
        for (g, x) in x.as_chunks::<16>().0.iter().enumerate() {
            let (byte, scale) = round_to_e4m3(magnitude(x) / 6.0);
            out.put(g, byte);
            out.plane::<4, 8>(4 + 8 * g, &nearest_codes(x, scale * 0.5), 0);
        }
    }
}

/// Half of each `nvfp4` scale. ggml ignores the top bit, and reads the NaN as zero unless that is set.
static NV_SCALES: [f32; 256] = {
    let mut scales = [0.0; 256];
    let mut byte = 0;
    while byte < 255 {
        scales[byte] = if byte == 0x7f { 0.0 } else { E4M3.value(byte as u8 & 0x7f) * 0.5 };
        byte += 1;
    }
    scales[255] = 240.0;
    scales
};

/// A code's level, as arithmetic that the compiler can vectorise. ggml has no negative zero.
#[inline(always)]
fn halves(code: u8) -> f32 {
    let size = (code & 7) as i8;
    let size = size + (size - 4).max(0) + if size == 7 { 2 } else { 0 };
    f32::from(if code & 8 != 0 { -size } else { size })
}

/// The biased exponent that puts `magnitude` in 4..8.
///
/// ggml floors an `f32` logarithm, which is already whole just below a power of two. Its result
/// wraps where it would be negative.
#[inline(always)]
fn shared_exponent(magnitude: f32) -> u32 {
    let bits = magnitude.to_bits();
    let biased = if bits >> 23 != 0 && bits & 0x7f_ffff < 0x7f_ff00 {
        bits >> 23
    } else if bits != 0 {
        ((f64::from(magnitude).log2() as f32).floor() as i32 + 127) as u32
    } else {
        return 0;
    };
    biased.wrapping_sub(2) & 0xff
}

/// Rounds as ggml does, and gives the byte and its value: halves go up, subnormals never become
/// normal, and the whole top binade becomes 448.
#[inline(always)]
fn round_to_e4m3<S: Simd>(x: Floats<S>) -> (Ints<S>, Floats<S>) {
    const REBIAS: i32 = (127 - 7) << 3;
    let is_subnormal = x.lt(1.0 / 64.0);
    let small = (x.min(1.0) * 512.0 + 0.5).truncate().min(7);
    let normal = ((x.bits() + (1 << 19)) >> 20) - REBIAS;
    let normal = normal.min(0x78).eq(0x78).select_ints(Ints::splat(0x7e), normal);
    let value = ((normal + REBIAS) << 20).as_floats();
    (is_subnormal.select_ints(small, normal), is_subnormal.select(small.to_floats() / 512.0, value))
}

/// The code that is nearest to each value; of two, the smaller.
#[inline(always)]
fn nearest_codes<S: Simd, const N: usize>(x: &[Floats<S>; N], scale: Floats<S>) -> [Ints<S>; N] {
    let mut codes = [Ints::zero(); N];
    for (&x, code) in x.iter().zip(&mut codes) {
        let mut least_miss = x.abs();
        for (candidate, &level) in (1..).zip(&HALVES) {
            let miss = (scale * level - x.abs()).abs();
            *code = code.max(miss.lt(least_miss).then(candidate));
            least_miss = miss.min(least_miss);
        }
        *code |= (x.sign_bit() >> 28).zero_where(code.eq(0));
    }
    codes
}
