//! The K-quants with offsets: `q2_k`, `q4_k` and `q5_k`.
//!
//! A block of 256 is split into groups, each with a scale and a depth (its offset, negated). Those
//! are small multiples of two binary16 units. A value is `scale * code - depth`.

use super::blocks::{Decode, Encode, Weighing, greatest, sum, sum_of_squares};
use super::packing::{Packer, expand, field, half_at, join, plane};
use super::search::{Affine, Sweep, descend_unsigned, fit_affine};
use super::simd::{Floats, Ints, Simd};

type Values<S> = [Floats<S>; 256];

pub(super) struct Q2K;
pub(super) struct Q4K;
pub(super) struct Q5K;

impl Decode<256, 84> for Q2K {
    #[inline(always)]
    fn decode(block: &[u8; 84], out: &mut [f32; 256]) {
        let units = (half_at(block, 80), half_at(block, 82));
        let codes = plane::<2, 32, 256>(&block[16..]);
        for (g, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scale = units.0 * f32::from(block[g] & 15);
            let depth = units.1 * f32::from(block[g] >> 4);
            expand(&codes.as_chunks().0[g], out, |code| scale * f32::from(code) - depth);
        }
    }
}

impl Encode<256, 84> for Q2K {
    const WEIGHING: Weighing = Weighing::MEAN_SQUARE;
    const WIDE: bool = true;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let groups = x.as_chunks::<16>().0;
        let mut fits = [Affine::zero(); 16];
        for (p, (fits, x)) in fits.as_chunks_mut().0.iter_mut().zip(group_pairs(x)).enumerate() {
            *fits = if let Some(weights) = weights {
                fit_affine::<S, 16, false, 2>(x, &group_pairs(weights)[p], Sweep::weighted(3.0))
            } else {
                let mut weights = *x;
                for weight in weights.as_flattened_mut() {
                    *weight = weight.abs();
                }
                let sweep = Sweep { top: 3.0, first: -0.5, step: 0.1, trials: 16 };
                fit_affine::<S, 16, true, 2>(x, &weights, sweep)
            };
        }
        let [scales, depths] = multiples(&fits, weights, 15);
        let units = (out.half(80, scales.unit), out.half(82, depths.unit));

        let (mut pairs, mut codes) = ([Ints::zero(); 16], [Ints::zero(); 256]);
        for (g, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
            pairs[g] = (scales.counts[g] | depths.counts[g] << 4) & 0xff;
            let scale = units.0 * (pairs[g] & 15).to_floats();
            let depth = units.1 * (pairs[g] >> 4).to_floats();
            round(&groups[g], &fits[g], scale, depth, 3, codes);
        }
        out.plane::<8, 1>(0, &pairs, 0);
        out.plane::<2, 32>(16, &codes, 0);
    }
}

impl Decode<256, 144> for Q4K {
    #[inline(always)]
    fn decode(block: &[u8; 144], out: &mut [f32; 256]) {
        decode_eight_groups(block, &plane::<4, 32, 256>(&block[16..]), out);
    }
}

impl Encode<256, 144> for Q4K {
    const WEIGHING: Weighing = Weighing::TWICE_MEAN_SQUARE;
    const WIDE: bool = true;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let sweep = Sweep { top: 15.0, first: -1.0, step: 0.1, trials: 21 };
        // With weights, ggml lets a wrapped count spill into its neighbour's bits.
        let limit = if weights.is_some() { 0xff } else { 63 };
        let mut codes = [Ints::zero(); 256];
        encode_eight_groups(x, weights, sweep, limit, &mut codes, out);
        out.plane::<4, 32>(16, &codes, 0);
    }
}

impl Decode<256, 176> for Q5K {
    #[inline(always)]
    fn decode(block: &[u8; 176], out: &mut [f32; 256]) {
        let codes = join(plane::<4, 32, 256>(&block[48..]), plane::<1, 32, 256>(&block[16..]), 4);
        decode_eight_groups(block, &codes, out);
    }
}

impl Encode<256, 176> for Q5K {
    const WEIGHING: Weighing = Weighing::TWICE_MEAN_SQUARE;
    const WIDE: bool = true;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let sweep = Sweep { top: 31.0, first: -0.5, step: 0.1, trials: 16 };
        let mut codes = [Ints::zero(); 256];
        encode_eight_groups(x, weights, sweep, 63, &mut codes, out);
        out.plane::<1, 32>(16, &codes, 4);
        out.plane::<4, 32>(48, &codes, 0);
    }
}

/// Eight groups' counts take three words: the first four scales, the first four depths, and the
/// low nibbles of the other four of each, whose top two bits fill up the first two words.
macro_rules! unpack_counts {
    ($scales:expr, $depths:expr, $nibbles:expr) => {
        [
            [$scales & 0x3f3f_3f3f, $nibbles & 0x0f0f_0f0f | ($scales >> 2) & 0x3030_3030],
            [$depths & 0x3f3f_3f3f, ($nibbles >> 4) & 0x0f0f_0f0f | ($depths >> 2) & 0x3030_3030],
        ]
    };
}

#[inline(always)]
fn decode_eight_groups(block: &[u8], codes: &[u8; 256], out: &mut [f32; 256]) {
    let units = (half_at(block, 0), half_at(block, 2));
    let word = |at| u32::from_le_bytes(field(block, at));
    let [scales, depths] = unpack_counts!(word(4), word(8), word(12));
    for (g, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let scale = units.0 * f32::from(scales[g / 4].to_le_bytes()[g % 4]);
        let depth = units.1 * f32::from(depths[g / 4].to_le_bytes()[g % 4]);
        expand(&codes.as_chunks().0[g], out, |code| scale * f32::from(code) - depth);
    }
}

/// Stores the 16 bytes that `q4_k` and `q5_k` begin with, and fills `codes`.
#[inline(always)]
fn encode_eight_groups<S: Simd>(
    x: &Values<S>,
    weights: Option<&Values<S>>,
    sweep: Sweep,
    count_limit: i32,
    codes: &mut [Ints<S>; 256],
    out: &mut Packer<S>,
) {
    let groups = x.as_chunks::<32>().0;
    let mut fits = [Affine::zero(); 8];
    for (p, (fits, x)) in fits.as_chunks_mut().0.iter_mut().zip(group_pairs(x)).enumerate() {
        *fits = if let Some(weights) = weights {
            fit_affine::<S, 32, false, 2>(x, &group_pairs(weights)[p], Sweep::weighted(sweep.top))
        } else {
            let mut weights = *x;
            for group in &mut weights {
                let typical = (sum_of_squares(group) / 32.0).sqrt();
                for weight in group {
                    *weight = typical + weight.abs();
                }
            }
            fit_affine::<S, 32, false, 2>(x, &weights, sweep)
        };
    }
    let [scales, depths] = multiples(&fits, weights, 63);
    let units = (out.half(0, scales.unit), out.half(2, depths.unit));

    let mut words = [Ints::zero(); 3];
    for (k, counts) in [&scales.counts, &depths.counts].into_iter().enumerate() {
        for g in 0..4 {
            let (early, late) = (counts[g].min(count_limit), counts[g + 4].min(count_limit));
            words[k] |= (early | (late & 0x30) << 2) << (8 * g);
            words[2] |= (late & 15) << (8 * g + 4 * k);
        }
    }
    for (k, &word) in words.iter().enumerate() {
        out.put(4 + 4 * k, word);
    }

    let [scales, depths] = unpack_counts!(words[0], words[1], words[2]);
    for (g, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        let scale = units.0 * (scales[g / 4] >> (g % 4 * 8) & 0xff).to_floats();
        let depth = units.1 * (depths[g / 4] >> (g % 4 * 8) & 0xff).to_floats();
        round(&groups[g], &fits[g], scale, depth, sweep.top as i32, codes);
    }
}

/// A block's groups, two at a time.
#[inline(always)]
fn group_pairs<S, const N: usize>(x: &Values<S>) -> &[[[Floats<S>; N]; 2]] {
    x.as_chunks().0.as_chunks().0
}

/// One number for each group, as a count of a common unit. Counts wrap like bytes.
struct Multiples<S, const GROUPS: usize> {
    unit: Floats<S>,
    counts: [Ints<S>; GROUPS],
}

/// The groups' scales and their depths, each in up to `top` units.
#[inline(always)]
fn multiples<S: Simd, const GROUPS: usize>(
    fits: &[Affine<S>; GROUPS],
    weights: Option<&Values<S>>,
    top: i32,
) -> [Multiples<S, GROUPS>; 2] {
    let [mut scales, mut depths, mut totals] = [[Floats::zero(); GROUPS]; 3];
    for g in 0..GROUPS {
        (scales[g], depths[g]) = (fits[g].scale, -fits[g].offset);
        if let Some(weights) = weights {
            totals[g] = sum(&weights[g * 256 / GROUPS..][..256 / GROUPS]);
        }
    }
    if weights.is_none() {
        return [Multiples::of(&scales, top), Multiples::of(&depths, top)];
    }
    let mut counts = [[Ints::zero(); GROUPS]; 2];
    let units = descend_unsigned(&[scales, depths], &[totals; 2], top, &mut counts);
    [0, 1].map(|i| Multiples { unit: units[i], counts: counts[i] })
}

impl<S: Simd, const GROUPS: usize> Multiples<S, GROUPS> {
    /// With the greatest at `top`.
    #[inline(always)]
    fn of(x: &[Floats<S>; GROUPS], top: i32) -> Self {
        let mut counts = [Ints::zero(); GROUPS];
        let greatest = greatest(x);
        let density = greatest.divides(top as f32);
        for g in 0..GROUPS {
            counts[g] = greatest.gt(0.0).then((density * x[g]).nearest() & 0xff);
        }
        Self { unit: greatest / top as f32, counts }
    }
}

/// Rounds a group for its stored scale and depth. Where that scale is zero, the fit's codes stay.
#[inline(always)]
fn round<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    fit: &Affine<S>,
    scale: Floats<S>,
    depth: Floats<S>,
    top: i32,
    codes: &mut [Ints<S>; N],
) {
    for i in 0..N {
        codes[i] = ((x[i] + depth) / scale).nearest().clamp(0, top);
    }
    let vanished = scale.eq(0.0);
    if vanished.any() {
        for i in 0..N {
            codes[i] = vanished.select_ints(fit.code(x[i], top), codes[i]);
        }
    }
}
