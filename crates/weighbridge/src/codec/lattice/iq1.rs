//! The encoders of `iq1_s` and `iq1_m`, whose levels are -1, 0 and 1, all shifted up or down.
//!
//! `cuts` finds each group's best codes and shifts, and its runs are then snapped to the grid.
//! `iq1_s` has one shift for a group of 32; `iq1_m` has one for each run in a group of 16.

use super::cuts::{Cuts, cut_halves, cut_whole};
use super::neighbours::IQ1;
use super::search::level_at;
use super::snap::{RUNS, Run, SNAPPED, Snapper};
use super::{IQ1_SHIFT, Iq1M, Iq1S, odd_multiples};
use crate::codec::blocks::{Encode, Weighing, greatest, magnitude, squares};
use crate::codec::packing::Packer;
use crate::codec::search::Sums;
use crate::codec::simd::{Floats, Ints, Mask, Simd};

type Values<S> = [Floats<S>; 256];

impl Encode<256, 50> for Iq1S {
    const WEIGHING: Weighing = Weighing::TWICE_MEAN_SQUARE;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let weights = match weights {
            Some(weights) => weights,
            None => &squares(x),
        };
        let (mut scales, mut downs) = ([Floats::zero(); 8], [Ints::zero(); 8]);
        for (g, fit) in fit_block::<S, 32, 8>(x, weights, cut_whole, 1e-12).iter().enumerate() {
            for k in 0..4 {
                let index = IQ1.indices(fit.points[k]);
                out.put(2 + 4 * g + k, index & 0xff);
                out.put(34 + 2 * g, index >> 8 << (3 * k));
            }
            (scales[g], downs[g]) = (fit.scale, fit.downs & 1);
        }
        let mut counts = [Ints::zero(); 8];
        // This factor and its like below are ggml's, found by trial.
        out.half(0, odd_multiples(&scales, 7, &mut counts) * 1.125);
        let is_zero = greatest(&scales).eq(0.0);
        for g in 0..8 {
            out.put(34 + 2 * g, (counts[g] << 12 | downs[g] << 15).zero_where(is_zero));
        }
    }
}

impl Encode<256, 56> for Iq1M {
    const WEIGHING: Weighing = Weighing::TWICE_MEAN_SQUARE;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let weights = match weights {
            Some(weights) => weights,
            None => &squares(x),
        };
        let fits = fit_block::<S, 16, 16>(x, weights, cut_halves, 1e-7);
        let (groups, weights) = (x.as_chunks::<16>().0, weights.as_chunks::<16>().0);
        let mut scales = [Floats::zero(); 16];
        for g in 0..16 {
            scales[g] = fits[g].scale;
        }
        let mut counts = [Ints::zero(); 16];
        let unit = odd_multiples(&scales, 7, &mut counts);
        let is_zero = greatest(&scales).eq(0.0);

        // The unit is fitted once more, to the levels as they are stored.
        let mut sums = Sums::zero();
        for (g, fit) in fits.iter().enumerate() {
            fit.accumulate(&groups[g], &weights[g], counts[g].to_floats() * 2.0 + 1.0, &mut sums);
            for k in 0..2 {
                let index = IQ1.indices(fit.points[k]);
                let down = (fit.downs >> k & 1).zero_where(is_zero);
                out.put(2 * g + k, index & 0xff);
                out.put(32 + g, (index >> 8 | down << 3) << (4 * k));
            }
            out.put(48 + g / 4 * 2, counts[g] << (g % 4 * 3));
        }
        let unit = sums.ll.gt(0.0).select(sums.lx / sums.ll, unit) * 1.1125;
        let (unit, _) = unit.zero_where(is_zero).to_half();
        for i in 0..4 {
            out.put(48 + 2 * i, (unit >> (4 * i) & 15) << 12);
        }
    }
}

/// Fits each group of `N` with `cut`, and snaps its runs.
fn fit_block<S: Simd, const N: usize, const GROUPS: usize>(
    x: &Values<S>,
    w: &Values<S>,
    cut: impl Fn(&[Floats<S>; N], &[Floats<S>; N]) -> Cuts<S>,
    negligible: f32,
) -> [Fit<S>; GROUPS] {
    S::enable(
        #[inline(always)]
        || {
            let (groups, weights) = (x.as_chunks::<N>().0, w.as_chunks::<N>().0);
            let zero =
                Fit { scale: Floats::zero(), points: [Ints::zero(); 4], downs: Ints::zero() };
            let (mut fits, mut points) = ([zero; GROUPS], [Ints::zero(); 32]);
            let mut scales = [[Floats::zero()]; GROUPS];
            let mut wanted = [Mask::splat(false); GROUPS];
            for g in 0..GROUPS {
                let cuts = cut(&groups[g], &weights[g]);
                wanted[g] = cuts.is_found & !magnitude(&groups[g]).lt(negligible);
                (scales[g], fits[g].downs) = ([cuts.scale], wanted[g].then(cuts.downs));
                points[g * N / 8..][..N / 8].copy_from_slice(&cuts.patterns[..N / 8]);
            }

            let (x, w) = (x.as_chunks::<8>().0, w.as_chunks::<8>().0);
            let base = Floats::zero();
            let mut runs = [Run { x: &x[0], w: &w[0], steps: &[], base, wanted: wanted[0] }; 32];
            for (k, run) in runs.iter_mut().enumerate() {
                let g = 8 * k / N;
                let base = lowest_level(fits[g].downs, k % (N / 8));
                *run = Run { x: &x[k], w: &w[k], steps: &scales[g], base, wanted: wanted[g] };
            }
            let (mut snapper, mut trials) = (Snapper::new(&IQ1), [[Ints::zero(); _]; RUNS]);
            for (runs, points) in runs.as_chunks().0.iter().zip(points.chunks_mut(RUNS)) {
                for k in 0..RUNS {
                    trials[k][0] = points[k];
                }
                // With one trial, any origin will do.
                snapper.snap(runs, 100.0, &mut trials);
                for k in 0..RUNS {
                    points[k] = trials[k][0];
                }
            }

            for (g, fit) in fits.iter_mut().enumerate() {
                let mut marks = Ints::zero();
                for (k, &point) in points[g * N / 8..][..N / 8].iter().enumerate() {
                    fit.points[k] = wanted[g].then(point);
                    marks |= point;
                }
                let mut sums = Sums::zero();
                fit.accumulate(&groups[g], &weights[g], Floats::splat(1.0), &mut sums);
                let refit = (marks & SNAPPED).eq(SNAPPED) & sums.lx.gt(0.0) & sums.ll.gt(0.0);
                fit.scale = refit.select(sums.lx / sums.ll, scales[g][0]).zero_where(!wanted[g]);
            }
            fits
        },
    )
}

/// The level of code 0 in run `k`.
#[inline(always)]
fn lowest_level<S: Simd>(downs: Ints<S>, k: usize) -> Floats<S> {
    let is_down = (downs >> k & 1).eq(1);
    is_down.select(Floats::splat(-1.0 - IQ1_SHIFT), Floats::splat(-1.0 + IQ1_SHIFT))
}

/// A group on the grid. One that is negligible, or that nothing fits, is all zeros.
#[derive(Clone, Copy)]
struct Fit<S> {
    scale: Floats<S>,
    points: [Ints<S>; 4],
    /// A bit for each run that is shifted down.
    downs: Ints<S>,
}

impl<S: Simd> Fit<S> {
    /// Adds the group to `sums`, with its levels times `factor`.
    #[inline(always)]
    fn accumulate(&self, x: &[Floats<S>], w: &[Floats<S>], factor: Floats<S>, sums: &mut Sums<S>) {
        for (k, (x, w)) in x.as_chunks::<8>().0.iter().zip(w.as_chunks::<8>().0).enumerate() {
            let base = lowest_level(self.downs, k);
            for i in 0..8 {
                let level = level_at::<S, 8>(self.points[k], i, 1.0, base) * factor;
                sums.lx += w[i] * level * x[i];
                sums.ll += w[i] * level * level;
            }
        }
    }
}
