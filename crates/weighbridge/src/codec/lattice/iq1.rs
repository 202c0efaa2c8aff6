//! The encoders of `iq1_s` and `iq1_m`, whose levels are -1, 0 and 1, all shifted up or down.
//!
//! With a group's values sorted, two cuts decide every code. So each pair of cuts is tried with
//! each shift, and the runs of the best are then snapped to the grid. `iq1_s` has one shift for a
//! group of 32; `iq1_m` has one for each run in a group of 16.

use super::snap::{self, Run, code_at};
use super::{IQ1_SHIFT, Iq1M, Iq1S, odd_multiples};
use crate::codec::blocks::{Encode, Weighing, greatest, magnitude, squares};
use crate::codec::packing::Packer;
use crate::codec::search::{Best, Sums};
use crate::codec::simd::{Floats, Ints, MAX_LANES, Mask, Simd};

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
        for (g, (x, w)) in x.as_chunks().0.iter().zip(weights.as_chunks().0).enumerate() {
            let sorted = Sorted::new(x, w);
            let fit = Fit::new(x, w, &sorted.ranks, cut_whole(&sorted), 1e-12);
            for k in 0..4 {
                let index = snap::IQ1.indices(fit.points[k]);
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
        let (groups, weights) = (x.as_chunks().0, weights.as_chunks().0);
        let zero = Fit { scale: Floats::zero(), points: [Ints::zero(); 4], downs: Ints::zero() };
        let (mut fits, mut scales) = ([zero; 16], [Floats::zero(); 16]);
        for (g, (x, w)) in groups.iter().zip(weights).enumerate() {
            let sorted = Sorted::new(x, w);
            fits[g] = Fit::new(x, w, &sorted.ranks, cut_halves(&sorted), 1e-7);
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
                let index = snap::IQ1.indices(fit.points[k]);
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

/// A group in rising order. Equal values keep their order.
struct Sorted<S, const N: usize> {
    x: [Floats<S>; N],
    w: [Floats<S>; N],
    /// Where each sorted value came from.
    sources: [Ints<S>; N],
    /// Where each of the group's values went.
    ranks: [Ints<S>; N],
}

impl<S: Simd, const N: usize> Sorted<S, N> {
    #[inline(always)]
    fn new(x: &[Floats<S>; N], w: &[Floats<S>; N]) -> Self {
        let mut ranks = [Ints::zero(); N];
        for i in 0..N {
            for j in 0..i {
                let is_before = x[i].lt(x[j]).then(1);
                ranks[j] += is_before;
                ranks[i] += is_before ^ 1;
            }
        }
        let mut moved = [[[0; MAX_LANES]; 3]; N];
        for i in 0..N {
            let (x, w) = (x[i].bits().to_array(), w[i].bits().to_array());
            for (lane, &rank) in ranks[i].to_array()[..S::LANES].iter().enumerate() {
                let to = &mut moved[rank as usize];
                (to[0][lane], to[1][lane], to[2][lane]) = (x[lane], w[lane], i as u32);
            }
        }
        let mut sorted = Self { x: *x, w: *w, sources: ranks, ranks };
        for (i, [x, w, source]) in moved.iter().enumerate() {
            sorted.x[i] = Ints::load(x).as_floats();
            sorted.w[i] = Ints::load(w).as_floats();
            sorted.sources[i] = Ints::load(source);
        }
        sorted
    }
}

/// The best pair of cuts so far.
struct Cuts<S> {
    best: Best<S>,
    /// A byte each for the two cuts, and then a bit for each run that is shifted down. It is -1
    /// until something fits.
    choice: Ints<S>,
}

impl<S: Simd> Cuts<S> {
    #[inline(always)]
    fn new() -> Self {
        let best = Best { scale: Floats::zero(), gain: Floats::splat(-f32::MAX) };
        Self { best, choice: Ints::splat(-1) }
    }

    #[inline(always)]
    fn consider(&mut self, sums: Sums<S>, low: usize, high: usize, downs: usize) {
        let choice = Ints::splat((low | high << 8 | downs << 16) as i32);
        self.choice = self.best.consider(sums).select_ints(choice, self.choice);
    }
}

/// The level of code 0 in run `k`.
#[inline(always)]
fn lowest_level<S: Simd>(downs: Ints<S>, k: usize) -> Floats<S> {
    let is_down = (downs >> k & 1).eq(1);
    is_down.select(Floats::splat(-1.0 - IQ1_SHIFT), Floats::splat(-1.0 + IQ1_SHIFT))
}

/// One shift for all: each part's sums are differences of running sums.
#[inline(always)]
fn cut_whole<S: Simd>(sorted: &Sorted<S, 32>) -> Cuts<S> {
    let (mut wx, mut w) = ([Floats::zero(); 33], [Floats::zero(); 33]);
    for i in 0..32 {
        wx[i + 1] = wx[i] + sorted.w[i] * sorted.x[i];
        w[i + 1] = w[i] + sorted.w[i];
    }
    let mut cuts = Cuts::new();
    for low in 0..33 {
        for high in low..33 {
            let wx = [wx[low], wx[high] - wx[low], wx[32] - wx[high]];
            let w = [w[low], w[high] - w[low], w[32] - w[high]];
            for down in 0..2 {
                let b = [IQ1_SHIFT, -IQ1_SHIFT][down];
                let (a, c) = (b - 1.0, b + 1.0);
                let lx = wx[0] * a + wx[1] * b + wx[2] * c;
                let ll = w[0] * a * a + w[1] * b * b + w[2] * c * c;
                cuts.consider(Sums { lx, ll }, low, high, down * 0b1111);
            }
        }
    }
    cuts
}

/// A shift for each of two runs, which have running sums of their own.
///
/// Below a cut the level is one less. So a run's sum of `w * level * x` is that at the top level,
/// less the running sum at each cut, and likewise for `w * level * level`.
#[inline(always)]
fn cut_halves<S: Simd>(sorted: &Sorted<S, 16>) -> Cuts<S> {
    // By run, and by how many sorted values are summed.
    let (mut wx, mut w) = ([[Floats::zero(); 17]; 2], [[Floats::zero(); 17]; 2]);
    for run in 0..2 {
        for i in 0..16 {
            let is_in_run = (sorted.sources[i] >> 3).eq(run as i32);
            wx[run][i + 1] = is_in_run.select(wx[run][i] + sorted.w[i] * sorted.x[i], wx[run][i]);
            w[run][i + 1] = is_in_run.select(w[run][i] + sorted.w[i], w[run][i]);
        }
    }
    let mut cuts = Cuts::new();
    for low in 0..17 {
        for high in low..17 {
            let mut runs = [[Sums::zero(); 2]; 2];
            for (run, by_shift) in runs.iter_mut().enumerate() {
                let (wx, w) = (&wx[run], &w[run]);
                for (sums, b) in by_shift.iter_mut().zip([IQ1_SHIFT, -IQ1_SHIFT]) {
                    let (a, c) = (b - 1.0, b + 1.0);
                    sums.lx = wx[16] * c - (wx[low] + wx[high]);
                    sums.ll = w[16] * c * c + w[low] * (a * a - b * b) + w[high] * (b * b - c * c);
                }
            }
            for downs in [0b00, 0b10, 0b01, 0b11] {
                let (first, second) = (runs[0][downs & 1], runs[1][downs >> 1]);
                let sums = Sums { lx: first.lx + second.lx, ll: first.ll + second.ll };
                cuts.consider(sums, low, high, downs);
            }
        }
    }
    cuts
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
    #[inline(always)]
    fn new<const N: usize>(
        x: &[Floats<S>; N],
        w: &[Floats<S>; N],
        ranks: &[Ints<S>; N],
        Cuts { best, choice }: Cuts<S>,
        negligible: f32,
    ) -> Self {
        let skipped = magnitude(x).lt(negligible) | choice.eq(-1);
        let (low, high) = ((choice & 0xff).to_floats(), (choice >> 8 & 0xff).to_floats());
        // Scales are stored without a sign, so a negative one mirrors the levels instead.
        let mirrored = best.scale.lt(0.0);
        let downs = (choice >> 16 ^ mirrored.then(0b1111)).zero_where(skipped);
        let mut fit = Self { scale: best.scale.abs(), points: [Ints::zero(); 4], downs };

        let mut snapped = Mask::splat(false);
        for k in 0..N / 8 {
            let (mut run, mut pattern) = (Run::EMPTY, Ints::zero());
            for i in 0..8 {
                let rank = ranks[8 * k + i].to_floats();
                let code = low.le(rank).then(1) + high.le(rank).then(1);
                pattern |= mirrored.select_ints(Ints::splat(2) - code, code) << (2 * i);
                run.set(i, x[8 * k + i], w[8 * k + i]);
            }
            let point = snap::IQ1.snap(&run, pattern, !skipped, fit.scale, lowest_level(downs, k));
            snapped |= !point.eq(pattern);
            fit.points[k] = point.zero_where(skipped);
        }
        let mut sums = Sums::zero();
        fit.accumulate(x, w, Floats::splat(1.0), &mut sums);
        let refit = snapped & sums.lx.gt(0.0) & sums.ll.gt(0.0);
        fit.scale = refit.select(sums.lx / sums.ll, fit.scale).zero_where(skipped);
        fit
    }

    /// Adds the group to `sums`, with its levels times `factor`.
    #[inline(always)]
    fn accumulate(&self, x: &[Floats<S>], w: &[Floats<S>], factor: Floats<S>, sums: &mut Sums<S>) {
        for (i, (&x, &w)) in x.iter().zip(w).enumerate() {
            let code = code_at::<S, 8>(self.points[i / 8], i % 8);
            let level = (code + lowest_level(self.downs, i / 8)) * factor;
            sums.lx += w * level * x;
            sums.ll += w * level * level;
        }
    }
}
