//! The K-quants without offsets: `q3_k`, `q6_k` and `q8_k`.
//!
//! A block of 256 is split into 16 groups, whose scales are signed multiples of one binary16 unit.
//! `q8_k` has a single `f32` scale.

use super::blocks::{Decode, Encode, Weighing, peak, squares, sum};
use super::packing::{Packer, expand, field, half_at, join, plane};
use super::search::{NEGLIGIBLE, Symmetric, descend_signed, fit_symmetric};
use super::simd::{Floats, Ints, Simd};

type Values<S> = [Floats<S>; 256];

pub(super) struct Q3K;
pub(super) struct Q6K;
pub(super) struct Q8K;

impl Decode<256, 110> for Q3K {
    #[inline(always)]
    fn decode(block: &[u8; 110], out: &mut [f32; 256]) {
        let codes = join(plane::<2, 32, 256>(&block[32..]), plane::<1, 32, 256>(block), 2);
        let counts = join(plane::<4, 8, 16>(&block[96..]), plane::<2, 4, 16>(&block[104..]), 4);
        decode_groups(half_at(block, 108), counts.map(|count| count as i8 - 32), &codes, 4, out);
    }
}

impl Encode<256, 110> for Q3K {
    const WEIGHING: Weighing = Weighing::TWICE_MEAN_SQUARE;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let groups = x.as_chunks::<16>().0;
        let mut codes = [[Ints::zero(); 16]; 16];
        let (mut scales, mut counts) = ([Floats::zero(); 16], [Ints::zero(); 16]);
        let mut fits = [Symmetric::zero(); 16];
        let unit = if let Some(weights) = weights {
            let mut totals = [Floats::zero(); 16];
            for (g, weights) in weights.as_chunks().0.iter().enumerate() {
                totals[g] = sum(weights);
                fits[g] = fit_symmetric(&groups[g], weights, 4);
                scales[g] = fits[g].scale;
            }
            let fit = fit_symmetric(&scales, &totals, 32);
            counts = fit.codes(&scales, 32);
            fit.scale
        } else {
            scales =
                descend_signed(groups.first_chunk().expect("a block is 16 groups"), 4, &mut codes);
            let peak = peak(&scales);
            let (density, is_zero) = (peak.divides(-32.0), peak.eq(0.0));
            for g in 0..16 {
                let count = (density * scales[g]).nearest().wrap_i8().clamp(-32, 31);
                counts[g] = (count + 32).zero_where(is_zero);
            }
            density.divides(1.0).zero_where(is_zero)
        };
        let unit = out.half(108, unit);
        for g in 0..16 {
            let scale = unit * (counts[g] - 32).to_floats();
            if weights.is_some() && scale.eq(0.0).any() {
                codes[g] = fits[g].codes(&groups[g], 4);
            }
            round(&groups[g], scale, 4, &mut codes[g]);
        }
        out.plane::<1, 32>(0, codes.as_flattened(), 2);
        out.plane::<2, 32>(32, codes.as_flattened(), 0);
        out.plane::<4, 8>(96, &counts, 0);
        out.plane::<2, 4>(104, &counts, 4);
    }
}

impl Decode<256, 210> for Q6K {
    #[inline(always)]
    fn decode(block: &[u8; 210], out: &mut [f32; 256]) {
        let codes = join(plane::<4, 64, 256>(block), plane::<2, 32, 256>(&block[128..]), 4);
        let counts = field(block, 192).map(u8::cast_signed);
        decode_groups(half_at(block, 208), counts, &codes, 32, out);
    }
}

impl Encode<256, 210> for Q6K {
    const WEIGHING: Weighing = Weighing::Plain;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let groups = x.as_chunks::<16>().0;
        let mut codes = [[Ints::zero(); 16]; 16];
        let (mut scales, mut counts) = ([Floats::zero(); 16], [Ints::zero(); 16]);
        let mut fits = [Symmetric::zero(); 16];
        for (g, x) in groups.iter().enumerate() {
            fits[g] = match weights {
                Some(weights) => fit_symmetric(x, &weights.as_chunks().0[g], 32),
                None => fit_symmetric(x, &squares(x), 32),
            };
            scales[g] = fits[g].scale;
        }
        let peak = peak(&scales);
        let density = peak.divides(-128.0);
        let unit = out.half(208, density.divides(1.0));
        for g in 0..16 {
            counts[g] = (density * scales[g]).nearest().min(127).wrap_i8();
            let scale = unit * counts[g].to_floats();
            if scale.eq(0.0).any() {
                codes[g] = fits[g].codes(&groups[g], 32);
            }
            round(&groups[g], scale, 32, &mut codes[g]);
        }
        out.plane::<4, 64>(0, codes.as_flattened(), 0);
        out.plane::<2, 32>(128, codes.as_flattened(), 4);
        out.plane::<8, 1>(192, &counts, 0);
        out.clear(peak.abs().lt(NEGLIGIBLE));
    }
}

impl Decode<256, 292> for Q8K {
    #[inline(always)]
    fn decode(block: &[u8; 292], out: &mut [f32; 256]) {
        let scale = f32::from_le_bytes(field(block, 0));
        expand(&field(block, 4), out, |code| scale * f32::from(code as i8));
    }
}

#[inline(always)]
fn decode_groups(unit: f32, counts: [i8; 16], codes: &[u8; 256], half: i32, out: &mut [f32; 256]) {
    for (g, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale = unit * f32::from(counts[g]);
        expand(&codes.as_chunks().0[g], out, |code| scale * (i32::from(code) - half) as f32);
    }
}

/// Rounds a group for its stored scale. Where that is zero, the fit's codes stay.
#[inline(always)]
fn round<S: Simd>(x: &[Floats<S>; 16], scale: Floats<S>, half: i32, codes: &mut [Ints<S>; 16]) {
    let vanished = scale.eq(0.0);
    let kept = if vanished.any() { Some(*codes) } else { None };
    for i in 0..16 {
        codes[i] = (x[i] / scale).nearest().clamp(-half, half - 1) + half;
    }
    if let Some(kept) = &kept {
        for i in 0..16 {
            codes[i] = vanished.select_ints(kept[i], codes[i]);
        }
    }
}
