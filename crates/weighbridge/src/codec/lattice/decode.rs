//! The layouts of the lattice types, as their decoders read them.
//!
//! All have a binary16 unit and a small odd multiple of it for each group of 16 or 32 values. The
//! `iq2` and `iq3` grids hold magnitudes, and signs are stored apart: eight for a run of eight, or
//! seven and even parity.

use half::f16;

use super::{IQ1_SHIFT, Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs, grids};
use crate::codec::blocks::Decode;
use crate::codec::packing::{field, half_at};

const IQ2_LEVELS: [i8; 3] = [8, 25, 43];

static IQ1: [[i8; 8]; 2048] = points(&grids::IQ1, &[-1, 0, 1]);
static IQ2_XXS: [[i8; 8]; 256] = points(&grids::IQ2_XXS, &IQ2_LEVELS);
static IQ2_XS: [[i8; 8]; 512] = points(&grids::IQ2_XS, &IQ2_LEVELS);
static IQ2_S: [[i8; 8]; 1024] = points(&grids::IQ2_S, &IQ2_LEVELS);
static IQ3_XXS: [[i8; 4]; 256] = points(&grids::IQ3_XXS, &[4, 12, 20, 28, 36, 44, 52, 62]);
static IQ3_S: [[i8; 4]; 512] = points(&grids::IQ3_S, &[1, 3, 5, 7, 9, 11, 13, 15]);

/// For each byte of signs, the sign bits of eight floats.
static SIGN_BITS: [[u32; 8]; 256] = {
    let mut bits = [[0; 8]; 256];
    let mut i = 0;
    while i < 256 * 8 {
        bits[i / 8][i % 8] = ((i / 8) as u32 >> (i % 8)) << 31;
        i += 1;
    }
    bits
};

/// Spells out a grid's points with the given levels.
const fn points<const POINTS: usize, const D: usize>(
    grid: &[u16; POINTS],
    levels: &[i8],
) -> [[i8; D]; POINTS] {
    let mut points = [[0; D]; POINTS];
    let mut i = 0;
    while i < POINTS * D {
        points[i / D][i % D] = levels[grids::code::<D>(grid[i / D], i % D) as usize];
        i += 1;
    }
    points
}

impl Decode<256, 66> for Iq2Xxs {
    #[inline(always)]
    fn decode(block: &[u8; 66], out: &mut [f32; 256]) {
        let unit = half_at(block, 0);
        for (g, out) in groups(out) {
            let word = u32::from_le_bytes(field(block, 6 + 8 * g));
            let scale = unit * (0.5 + (word >> 28) as f32) * 0.25;
            for (k, out) in out.iter_mut().enumerate() {
                let point = IQ2_XXS[usize::from(block[2 + 8 * g + k])];
                *out = signed(point, scale, with_parity(word >> (7 * k)));
            }
        }
    }
}

impl Decode<256, 74> for Iq2Xs {
    #[inline(always)]
    fn decode(block: &[u8; 74], out: &mut [f32; 256]) {
        let unit = half_at(block, 0);
        for (g, out) in groups(out) {
            for (k, out) in out.iter_mut().enumerate() {
                let scale = unit * (0.5 + f32::from(block[66 + g] >> (k / 2 * 4) & 15)) * 0.25;
                let entry = u16::from_le_bytes(field(block, 2 + 8 * g + 2 * k));
                let signs = with_parity(u32::from(entry >> 9));
                *out = signed(IQ2_XS[usize::from(entry & 511)], scale, signs);
            }
        }
    }
}

impl Decode<256, 82> for Iq2S {
    #[inline(always)]
    fn decode(block: &[u8; 82], out: &mut [f32; 256]) {
        let unit = half_at(block, 0);
        for (g, out) in groups(out) {
            for (k, out) in out.iter_mut().enumerate() {
                let scale = unit * (0.5 + f32::from(block[74 + g] >> (k / 2 * 4) & 15)) * 0.25;
                let index = index(block[2 + 4 * g + k], block[66 + g] >> (2 * k) & 3);
                *out = signed(IQ2_S[index], scale, block[34 + 4 * g + k]);
            }
        }
    }
}

impl Decode<256, 98> for Iq3Xxs {
    #[inline(always)]
    fn decode(block: &[u8; 98], out: &mut [f32; 256]) {
        let unit = half_at(block, 0);
        for (g, out) in groups(out) {
            let word = u32::from_le_bytes(field(block, 66 + 4 * g));
            let scale = unit * (0.5 + (word >> 28) as f32) * 0.5;
            for (k, out) in out.iter_mut().enumerate() {
                let point = |i: usize| IQ3_XXS[usize::from(block[2 + 8 * g + i])];
                let run = bytemuck::cast([point(2 * k), point(2 * k + 1)]);
                *out = signed(run, scale, with_parity(word >> (7 * k)));
            }
        }
    }
}

impl Decode<256, 110> for Iq3S {
    #[inline(always)]
    fn decode(block: &[u8; 110], out: &mut [f32; 256]) {
        let unit = half_at(block, 0);
        for (g, out) in groups(out) {
            let scale = unit * f32::from(1 + 2 * (block[106 + g / 2] >> (g % 2 * 4) & 15));
            for (k, out) in out.iter_mut().enumerate() {
                let point = |i: usize| IQ3_S[index(block[2 + 8 * g + i], block[66 + g] >> i & 1)];
                let run = bytemuck::cast([point(2 * k), point(2 * k + 1)]);
                *out = signed(run, scale, block[74 + 4 * g + k]);
            }
        }
    }
}

impl Decode<256, 50> for Iq1S {
    #[inline(always)]
    fn decode(block: &[u8; 50], out: &mut [f32; 256]) {
        let unit = half_at(block, 0);
        for (g, out) in groups(out) {
            let entry = u16::from_le_bytes(field(block, 34 + 2 * g));
            let scale = unit * f32::from(2 * (entry >> 12 & 7) + 1);
            for (k, out) in out.iter_mut().enumerate() {
                let index = index(block[2 + 4 * g + k], (entry >> (3 * k) & 7) as u8);
                *out = shifted(IQ1[index], scale, entry >> 15 != 0);
            }
        }
    }
}

impl Decode<256, 56> for Iq1M {
    #[inline(always)]
    fn decode(block: &[u8; 56], out: &mut [f32; 256]) {
        // Each of four words has four 3-bit counts, and on top a nibble of the unit.
        let word = |i: usize| u16::from_le_bytes(field(block, 48 + 2 * i));
        let unit = (0..4).fold(0, |unit, i| unit | word(i) >> 12 << (4 * i));
        let unit = f16::from_bits(unit).to_f32_const();
        for (g, out) in groups(out) {
            for (k, out) in out.iter_mut().enumerate() {
                let count = word(g / 2) >> (g % 2 * 6 + k / 2 * 3) & 7;
                let nibble = block[32 + 2 * g + k / 2] >> (k % 2 * 4);
                let point = IQ1[index(block[4 * g + k], nibble & 7)];
                *out = shifted(point, unit * f32::from(2 * count + 1), nibble & 8 != 0);
            }
        }
    }
}

/// A block as eight numbered groups of four runs.
#[inline(always)]
fn groups(out: &mut [f32; 256]) -> impl Iterator<Item = (usize, &mut [[f32; 8]; 4])> {
    out.as_chunks_mut().0.as_chunks_mut().0.iter_mut().enumerate()
}

#[inline(always)]
fn index(low: u8, high: u8) -> usize {
    usize::from(low) | usize::from(high) << 8
}

/// The low seven bits, and an eighth that makes their number even.
#[inline(always)]
fn with_parity(bits: u32) -> u8 {
    (bits & 127 | (bits & 127).count_ones() << 7) as u8
}

#[inline(always)]
fn signed(point: [i8; 8], scale: f32, signs: u8) -> [f32; 8] {
    let signs = &SIGN_BITS[usize::from(signs)];
    std::array::from_fn(|i| f32::from_bits((scale * f32::from(point[i])).to_bits() ^ signs[i]))
}

#[inline(always)]
fn shifted(point: [i8; 8], scale: f32, down: bool) -> [f32; 8] {
    let shift = [IQ1_SHIFT, -IQ1_SHIFT][usize::from(down)];
    std::array::from_fn(|i| scale * (f32::from(point[i]) + shift))
}
