//! The encoders of the `iq2` and `iq3` types, whose grids hold magnitudes `2 * code + 1`.
//!
//! The signs are split off here, and `sweep` fits the magnitudes.

use super::neighbours::{self, Lattice};
use super::snap::RUNS;
use super::sweep::{Polish, Recipe, Sweep};
use super::{Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs, odd_multiples};
use crate::codec::blocks::{Encode, Weighing, greatest, squares, sum_of_squares};
use crate::codec::packing::Packer;
use crate::codec::search::NEGLIGIBLE;
use crate::codec::simd::{Floats, Ints, Mask, Simd};

type Values<S> = [Floats<S>; 256];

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
        let fields = fit_block(&neighbours::IQ2_XXS, recipe, x, weights);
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
        let fields = fit_block(&neighbours::IQ2_XS, IQ2_XS, x, weights);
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
        let fields = fit_block(&neighbours::IQ2_S, recipe, x, weights.or(Some(&fallback)));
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
        let fields = fit_block(&neighbours::IQ3_XXS, recipe, x, weights);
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
        let fields = fit_block(&neighbours::IQ3_S, recipe, x, weights);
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
            let mut sweep = Sweep::new(lattice, recipe);
            let part = RUNS * D;
            for (p, (x, w)) in magnitudes.chunks(part).zip(weights.chunks(part)).enumerate() {
                let (fits, points) = sweep.fit(x, w);
                for (g, (fit, points)) in
                    (p * part / n..).zip(fits.iter().zip(points.chunks(n / D)))
                {
                    // The grids have no negative levels, so a negative scale turns the signs.
                    let turned = fit.scale.lt(0.0).then(0xff);
                    for signs in &mut signs[g * n / 8..][..n / 8] {
                        *signs = (*signs ^ turned).zero_where(fit.skipped);
                    }
                    for (index, point) in indices[g * n / D..].iter_mut().zip(points) {
                        *index = lattice.indices(point.zero_where(fit.skipped));
                    }
                    scales[g] = fit.scale.abs().zero_where(fit.skipped);
                }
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
