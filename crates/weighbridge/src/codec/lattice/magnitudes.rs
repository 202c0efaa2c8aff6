//! The encoders of the `iq2` and `iq3` types, whose grids hold magnitudes `2 * code + 1`.
//!
//! For each group: split off the signs; try a sweep of scales, snapping every run to the grid each
//! time; keep the best least-squares fit; and round once more with that fit's scale.

use super::grids::code_bits;
use super::snap::{self, Lattice, Run, code_at};
use super::{Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs, nearest_odd, odd_multiples};
use crate::codec::blocks::{Encode, Weighing, greatest, squares, sum_of_squares};
use crate::codec::packing::Packer;
use crate::codec::search::{Best, NEGLIGIBLE, Sums, descend_unsigned};
use crate::codec::simd::{Floats, Ints, MAX_LANES, Mask, Simd};

type Values<S> = [Floats<S>; 256];

/// What differs between the types' searches.
#[derive(Clone, Copy)]
struct Recipe {
    group: usize,
    /// Whether only seven signs of eight are stored.
    even_signs: bool,
    /// A group with no magnitude this large is left as zeros.
    negligible: f32,
    /// The sweep moves the peak by up to `reach` times `step`, each way.
    reach: i8,
    step: f32,
    polish: Polish,
}

/// Which runs are rounded again with the best scale.
#[derive(Clone, Copy, PartialEq)]
enum Polish {
    /// All. The sweep of this one type also starts from a fitted peak.
    All,
    /// Those that had to be snapped.
    Snapped,
    /// All, unless the best trial snapped none.
    AllIfAnySnapped,
}

/// A block's fields, each array filled as far as the type needs.
struct Fields<S> {
    indices: [Ints<S>; 64],
    signs: [Ints<S>; 32],
    counts: [Ints<S>; 16],
    unit: Floats<S>,
    /// No group has a scale.
    is_zero: Mask<S>,
}

impl<S: Simd> Fields<S> {
    /// Group `g`'s four times seven signs, and its count on top.
    #[inline(always)]
    fn signs_and_count(&self, g: usize) -> Ints<S> {
        let mut word = self.counts[g] << 28;
        for k in 0..4 {
            word |= (self.signs[4 * g + k] & 127) << (7 * k);
        }
        word
    }
}

impl Encode<256, 66> for Iq2Xxs {
    const WEIGHING: Weighing = Weighing::MEAN_SQUARE;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let recipe = Recipe { group: 32, reach: 6, polish: Polish::All, ..IQ2_XS };
        let fields = fit_block(&snap::IQ2_XXS, recipe, x, weights);
        out.half(0, fields.unit);
        for g in 0..8 {
            out.plane::<8, 1>(2 + 8 * g, &fields.indices[4 * g..][..4], 0);
            out.put(6 + 8 * g, fields.signs_and_count(g));
        }
        out.clear(fields.is_zero);
    }
}

const IQ2_XS: Recipe = Recipe {
    group: 16,
    even_signs: true,
    negligible: NEGLIGIBLE,
    reach: 9,
    step: 0.1,
    polish: Polish::Snapped,
};

impl Encode<256, 74> for Iq2Xs {
    const WEIGHING: Weighing = Weighing::MEAN_SQUARE;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let fields = fit_block(&snap::IQ2_XS, IQ2_XS, x, weights);
        out.half(0, fields.unit);
        for run in 0..32 {
            out.put(2 + 2 * run, fields.indices[run] | (fields.signs[run] & 127) << 9);
        }
        out.plane::<4, 1>(66, &fields.counts, 0);
        out.clear(fields.is_zero);
    }
}

impl Encode<256, 82> for Iq2S {
    const WEIGHING: Weighing = Weighing::TWICE_MEAN_SQUARE;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let mut fallback = squares(x);
        let spread = sum_of_squares(x) * 2.0 / 256.0 * 0.25;
        for weight in &mut fallback {
            *weight += spread;
        }
        let recipe = Recipe { even_signs: false, negligible: 1e-8, ..IQ2_XS };
        let fields = fit_block(&snap::IQ2_S, recipe, x, weights.or(Some(&fallback)));
        // This factor and its like below are ggml's, found by trial.
        out.half(0, fields.unit * 0.9875);
        out.plane::<8, 1>(2, &fields.indices[..32], 0);
        out.plane::<8, 1>(34, &fields.signs, 0);
        out.plane::<2, 1>(66, &fields.indices[..32], 8);
        out.plane::<4, 1>(74, &fields.counts, 0);
    }
}

impl Encode<256, 98> for Iq3Xxs {
    const WEIGHING: Weighing = Weighing::TWICE_MEAN_SQUARE;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let recipe = Recipe { group: 32, negligible: 1e-8, reach: 15, step: 0.2, ..IQ2_XS };
        let fields = fit_block(&snap::IQ3_XXS, recipe, x, weights);
        out.half(0, fields.unit * 1.0125);
        out.plane::<8, 1>(2, &fields.indices, 0);
        for g in 0..8 {
            out.put(66 + 4 * g, fields.signs_and_count(g));
        }
        out.clear(fields.is_zero);
    }
}

/// ggml leaves no room for a group of zeros, so the groups after it land in the wrong place and
/// decode to wrong values. Here every group stays in its place.
impl Encode<256, 110> for Iq3S {
    const WEIGHING: Weighing = Weighing::TWICE_MEAN_SQUARE;

    #[inline(always)]
    fn encode<S: Simd>(x: &Values<S>, weights: Option<&Values<S>>, out: &mut Packer<S>) {
        let recipe = Recipe {
            group: 32,
            even_signs: false,
            negligible: 0f32.next_up(),
            reach: 9,
            step: 0.2,
            polish: Polish::AllIfAnySnapped,
        };
        let fields = fit_block(&snap::IQ3_S, recipe, x, weights);
        out.half(0, fields.unit * 1.033);
        out.plane::<8, 1>(2, &fields.indices, 0);
        out.plane::<1, 1>(66, &fields.indices, 8);
        out.plane::<8, 1>(74, &fields.signs, 0);
        out.plane::<4, 1>(106, &fields.counts[..8], 0);
    }
}

fn fit_block<S: Simd, const D: usize>(
    lattice: &Lattice<D>,
    recipe: Recipe,
    x: &Values<S>,
    weights: Option<&Values<S>>,
) -> Fields<S> {
    S::enable(
        #[inline(always)]
        || {
            let weights = match weights {
                Some(weights) => weights,
                None => &squares(x),
            };
            let (mut magnitudes, mut signs) = (*x, [Ints::zero(); 32]);
            for (k, run) in magnitudes.as_chunks_mut().0.iter_mut().enumerate() {
                signs[k] = split_signs(run, &weights.as_chunks().0[k], recipe.even_signs);
            }

            let n = recipe.group;
            let (mut indices, mut scales) = ([Ints::zero(); 64], [Floats::zero(); 16]);
            for (g, (x, w)) in magnitudes.chunks(n).zip(weights.chunks(n)).enumerate() {
                let (scale, points, skipped) = Group::new(lattice, x, w).fit(recipe);
                // The grids have no negative levels, so a negative scale turns the signs instead.
                let turned = scale.lt(0.0).then(0xff);
                for signs in &mut signs[g * n / 8..][..n / 8] {
                    *signs = (*signs ^ turned).zero_where(skipped);
                }
                for (index, &point) in indices[g * n / D..][..n / D].iter_mut().zip(&points) {
                    *index = lattice.indices(point).zero_where(skipped);
                }
                scales[g] = scale.abs().zero_where(skipped);
            }
            let mut counts = [Ints::zero(); 16];
            let unit = odd_multiples(&scales, 15, &mut counts);
            Fields { indices, signs, counts, unit, is_zero: greatest(&scales).eq(0.0) }
        },
    )
}

/// Leaves the magnitudes in `x`, and gives the signs. To make their number `even`, the value that
/// matters least gets the wrong one, and so a negative magnitude.
#[inline(always)]
fn split_signs<S: Simd>(x: &mut [Floats<S>; 8], w: &[Floats<S>; 8], even: bool) -> Ints<S> {
    let (mut signs, mut parity) = (Ints::zero(), Ints::zero());
    let (mut cheapest, mut least_cost) = (Ints::splat(1), w[0] * x[0] * x[0]);
    for i in 0..8 {
        signs |= x[i].lt(0.0).then(1 << i);
        parity ^= x[i].lt(0.0).then(1);
        let cost = w[i] * x[i] * x[i];
        cheapest = cost.lt(least_cost).select_ints(Ints::splat(1 << i), cheapest);
        least_cost = cost.min(least_cost);
    }
    if even {
        signs ^= parity.eq(1).then(cheapest);
    }
    for (i, x) in x.iter_mut().enumerate() {
        *x = (x.bits() ^ (signs >> i) << 31).as_floats();
    }
    signs
}

/// A group has at most this many runs.
const RUNS: usize = 8;

type Points<S> = [Ints<S>; RUNS];

struct Group<'a, S, const D: usize> {
    lattice: &'a Lattice<D>,
    x: &'a [[Floats<S>; D]],
    w: &'a [[Floats<S>; D]],
    runs: [Run<D>; RUNS],
}

impl<'a, S: Simd, const D: usize> Group<'a, S, D> {
    #[inline(always)]
    fn new(lattice: &'a Lattice<D>, x: &'a [Floats<S>], w: &'a [Floats<S>]) -> Self {
        let mut runs = [Run::EMPTY; RUNS];
        for (i, (&x, &w)) in x.iter().zip(w).enumerate() {
            runs[i / D].set(i % D, x, w.sqrt());
        }
        Self { lattice, x: x.as_chunks().0, w: w.as_chunks().0, runs }
    }

    /// Gives the scale, each run's point, and the lanes that are too small to fit.
    #[inline(always)]
    fn fit(&self, recipe: Recipe) -> (Floats<S>, Points<S>, Mask<S>) {
        let (x, w) = (self.x.as_flattened(), self.w.as_flattened());
        let top_level = (2 * Lattice::<D>::TOP_CODE + 1) as f32;
        let mut peak = greatest(x);
        let mut skipped = peak.lt(recipe.negligible);
        let mut best = Best { scale: peak / top_level, gain: Floats::zero() };
        if recipe.polish == Polish::All {
            best.scale = descend_unsigned(x, w, 4, &mut [Ints::zero(); 32]);
            peak = best.scale * 3.0;
            skipped |= peak.le(0.0);
        }

        let mut points = [Ints::zero(); RUNS];
        // A bit for each run. Before any trial has won, only one type counts them as snapped.
        let mut snapped = Ints::splat((recipe.polish == Polish::AllIfAnySnapped).into());
        for first in (-recipe.reach..recipe.reach + 1).step_by(S::LANES) {
            let trials = S::LANES.min((recipe.reach + 1 - first) as usize);
            let [mut densities, mut scales] = [[Floats::zero(); MAX_LANES]; 2];
            for t in 0..trials {
                densities[t] = peak.divides(top_level + f32::from(first + t as i8) * recipe.step);
                scales[t] = densities[t].divides(1.0);
            }
            let mut trial_points = [[Ints::zero(); RUNS]; MAX_LANES];
            let [mut patterns, mut trial_snapped] = [[Ints::zero(); MAX_LANES]; 2];
            for (k, run) in self.runs[..self.x.len()].iter().enumerate() {
                for t in 0..trials {
                    patterns[t] = self.round(k, densities[t]);
                }
                let found = self.lattice.snap_sweep(run, &patterns[..trials], !skipped, &scales);
                for t in 0..trials {
                    trial_points[t][k] = found[t];
                    trial_snapped[t] |= (!found[t].eq(patterns[t])).then(1 << k);
                }
            }
            for t in 0..trials {
                let better = best.consider(self.sums(&trial_points[t]));
                snapped = better.select_ints(trial_snapped[t], snapped);
                for (point, &trial) in points.iter_mut().zip(&trial_points[t]) {
                    *point = better.select_ints(trial, *point);
                }
            }
        }

        let stale = match recipe.polish {
            Polish::All => Ints::splat(0xff),
            Polish::Snapped => snapped,
            Polish::AllIfAnySnapped => (!snapped.eq(0)).then(0xff),
        };
        let stale = (best.scale.gt(0.0) & !skipped).then(stale);
        for (k, point) in points.iter_mut().enumerate().take(self.x.len()) {
            let is_stale = (stale >> k & 1).eq(1);
            let pattern = self.round(k, best.scale.divides(1.0));
            let (step, base) = (best.scale * 2.0, Floats::splat(0.5));
            let fresh = self.lattice.snap(&self.runs[k], pattern, is_stale, step, base);
            *point = is_stale.select_ints(fresh, *point);
        }
        let sums = self.sums(&points);
        let scale = (!stale.eq(0) & sums.ll.gt(0.0)).select(sums.lx / sums.ll, best.scale);
        (scale, points, skipped)
    }

    /// The pattern of run `k`, with each value rounded alone.
    #[inline(always)]
    fn round(&self, k: usize, density: Floats<S>) -> Ints<S> {
        let mut pattern = Ints::zero();
        for (i, &x) in self.x[k].iter().enumerate() {
            pattern |= nearest_odd(density * x, Lattice::<D>::TOP_CODE) << (code_bits::<D>() * i);
        }
        pattern
    }

    #[inline(always)]
    fn sums(&self, points: &Points<S>) -> Sums<S> {
        let mut sums = Sums::zero();
        for ((x, w), &point) in self.x.iter().zip(self.w).zip(points) {
            for i in 0..D {
                let level = code_at::<S, D>(point, i) * 2.0 + 1.0;
                sums.lx += w[i] * x[i] * level;
                sums.ll += w[i] * level * level;
            }
        }
        sums
    }
}
