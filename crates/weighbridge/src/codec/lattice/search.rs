//! Two ways to find the first of a pattern's neighbours with the least weighted error.
//!
//! [`exact`] is ggml's search. [`estimate`] is many times faster, and answers only where its winner
//! leads by more than all rounding, ggml's and its own, could change.
//!
//! The estimate counts in codes. A value at `u` is nearest to the code `u - 0.5`, and in trial `t`
//! of a sweep it has moved to `u * f`, where `f = 1 + t / origin`. Less a term that is the same for
//! all points, the error of codes `c` is `Σ w c (c + 1) - 2 f Σ w u c`. That is a straight line in
//! `t`, so one search also tells for how many trials its winner stays ahead.

use super::grids::code_bits;
use super::neighbours::{Lattice, MAX_SHORTLIST};
use crate::codec::simd::{Floats, Ints, MAX_LANES, Simd};

/// The least lead that counts. Weights are scaled so that no sum's terms add up to more than 1.
/// Each side's error of each of two points is then off by at most 32 roundings of 2⁻²⁴.
const MARGIN: f32 = 1.0 / 131_072.0;

/// How far inside its code's interval a value must be for that code to be surely the nearest.
const CLEARANCE: f32 = 1e-4;

/// A run as [`estimate`] takes it: each `u`, and then each scaled weight.
pub(super) type Row<const D: usize> = [[f32; D]; 2];

/// The rows of a run whose codes stand for `step * (code + base)` at first, and whose `f` grows to
/// `growth`. Where ggml's errors may overflow or underflow, the weights are NaN and nothing wins.
#[inline(always)]
pub(super) fn rows<S: Simd, const D: usize>(
    x: &[Floats<S>; D],
    w: &[Floats<S>; D],
    step: Floats<S>,
    base: Floats<S>,
    growth: f32,
) -> [[Floats<S>; D]; 2] {
    let (density, offset) = (step.divides(1.0), -base + 0.5);
    let (mut u, mut w) = (*x, *w);
    let (mut bound, mut widest) = (Floats::zero(), Floats::zero());
    for i in 0..D {
        u[i] = x[i].mul_add(density, offset);
        let reach = u[i].abs().mul_add(growth, Lattice::<D>::TOP_CODE as f32 + 1.0);
        bound = (w[i] * reach).mul_add(reach, bound);
        widest = reach.max(widest);
    }
    let error = bound * step * step;
    let is_tame = step.gt(1e-15) & step.lt(1e8) & widest.lt(1e4) & bound.gt(1e-30) & bound.lt(1e30);
    let is_tame = is_tame & error.gt(1e-24) & error.lt(1e30);
    let unit = is_tame.select(bound.divides(1.0), Floats::splat(f32::NAN));
    for w in &mut w {
        *w *= unit;
    }
    [u, w]
}

/// A search in each lane, for `trials` trials from `first` on that have the same pattern.
pub(super) struct Searches<'a, S, const D: usize> {
    pub(super) row: [[Floats<S>; D]; 2],
    pub(super) places: &'a [u32],
    pub(super) first: Floats<S>,
    pub(super) trials: Floats<S>,
}

/// Gives each lane's pattern, its winner, and for how many trials that is sure, which may be none.
/// `rivals` is scratch space.
#[inline(always)]
pub(super) fn estimate<S: Simd, const D: usize>(
    lattice: &Lattice<D>,
    Searches { row: [u, w], places, first, trials }: Searches<S, D>,
    origin: f32,
    rivals: &mut Vec<[Floats<S>; 2]>,
) -> [Ints<S>; 3] {
    let places = &places[..S::LANES];
    let len = Ints::<S>::load(places) & (MAX_SHORTLIST as i32 - 1);
    let longest = -(Ints::zero() - len).least() as usize % MAX_SHORTLIST;
    if rivals.len() < longest + 8 {
        rivals.resize(longest + 8, [Floats::zero(); 2]);
    }
    let places = &std::hint::black_box(places)[..S::LANES];
    // Each entry holds a point at first, and then that point's error and its `Σ w u c`.
    for (chunk, rivals) in rivals.as_chunks_mut::<8>().0[..=longest / 8].iter_mut().enumerate() {
        let pairs = Floats::<S>::gather_columns(
            #[inline(always)]
            |lane| &lattice.shortlist(places[lane])[8 * chunk % MAX_SHORTLIST..],
        );
        let low = usize::from(cfg!(target_endian = "big"));
        for (j, pair) in pairs.into_iter().enumerate() {
            rivals[2 * j + low][0] = pair;
            rivals[2 * j + 1 - low][0] = (pair.bits() >> 16).as_floats();
        }
    }
    let pattern = rivals[0][0].bits() & 0xffff;
    let rivals = &mut rivals[1..=longest];

    let f = first.mul_add(1.0 / origin, 1.0);
    let (mut squared, mut linear, mut pulls) = (w, w, w);
    for i in 0..D {
        linear[i] = w[i] * unit::<D>(i);
        squared[i] = linear[i] * unit::<D>(i);
        pulls[i] = linear[i] * u[i];
    }
    let (mut best, mut best_pull) = (Floats::zero(), Floats::zero());
    let (mut least, mut left) = (Floats::splat(f32::INFINITY), len.to_floats());
    for rival in &mut *rivals {
        let point = rival[0];
        let (mut size, mut pull) = (Floats::zero(), Floats::zero());
        for i in 0..D {
            let code = field::<S, D>(point.bits(), i);
            size = squared[i].mul_add(code, linear[i]).mul_add(code, size);
            pull = pulls[i].mul_add(code, pull);
        }
        let error = left.gt(0.0).select(pull.mul_add(f * -2.0, size), Floats::splat(f32::INFINITY));
        left -= 1.0;
        let is_better = error.lt(least);
        (best, best_pull) = (is_better.select(point, best), is_better.select(pull, best_pull));
        least = error.min(least);
        *rival = [error, pull];
    }

    // The soonest that a rival's line comes within the margin of the winner's.
    let (mut close, mut fastest) = (Floats::zero(), Floats::zero());
    for &[error, pull] in &*rivals {
        let gap = error - (least + MARGIN);
        close = gap.le(0.0).select(close + 1.0, close);
        fastest = ((pull - best_pull) * gap.rough_inverse()).max(fastest);
    }
    let ahead = fastest.divides(0.499 * origin) + 1.0;

    // A shortlist holds while the pattern's codes are the nearest. Values only rise, and by far
    // more than the clearance in each trial, so only the first and the last trial can be in doubt.
    let last = (trials - 1.0).mul_add(1.0 / origin, f);
    let (mut lowest, mut highest) = (Floats::splat(1.0), Floats::zero());
    for (i, &u) in u.iter().enumerate() {
        let (code, top) = (field::<S, D>(pattern, i), Lattice::<D>::TOP_CODE as f32);
        lowest = code.mul_add(-unit::<D>(i), u.max(0.25) * f).min(lowest);
        highest = code.mul_add(-unit::<D>(i), (u * last).min(top + 0.5)).max(highest);
    }
    let clear = highest.lt(1.0 - CLEARANCE).select(trials, trials - 1.0);
    let is_sure = close.eq(1.0) & lowest.gt(CLEARANCE);
    [pattern, best.bits() & 0xffff, is_sure.then(ahead.min(clear).truncate())]
}

/// The winner for one run, whose codes stand for `step * (code + base)`. The lanes hold neighbours.
///
/// If every error overflows, which stops ggml, the first neighbour wins.
#[inline(always)]
pub(super) fn exact<S: Simd, const D: usize>(
    lattice: &Lattice<D>,
    pattern: u16,
    [x, w]: Row<D>,
    step: f32,
    base: f32,
) -> u16 {
    let (list, len) = lattice.neighbours(pattern);
    let (mut best, mut least) = (Ints::<S>::zero(), Floats::splat(f32::MAX));
    for start in (0..len).step_by(S::LANES) {
        let mut points = [0; MAX_LANES];
        for (point, &neighbour) in points.iter_mut().zip(&list[start..][..S::LANES]) {
            *point = neighbour.into();
        }
        let mut error = Floats::zero();
        for i in 0..D {
            let miss =
                level_at::<S, D>(Ints::load(&points), i, 1.0, Floats::splat(base)) * step - x[i];
            error += miss * w[i] * miss;
        }
        let rank = Ints::lane_numbers() + start as i32;
        let is_better = error.lt(least) & rank.to_floats().lt(len as f32);
        (best, least) = (is_better.select_ints(rank, best), is_better.select(error, least));
    }
    // Errors are not negative, so they order like their bits.
    let is_least = least.bits().eq(least.bits().least());
    list[is_least.select_ints(best, Ints::splat(i32::MAX)).least() as usize]
}

/// `code * factor + base` for code `i` of each lane's pattern. That must need no rounding.
#[inline(always)]
pub(super) fn level_at<S: Simd, const D: usize>(
    patterns: Ints<S>,
    i: usize,
    factor: f32,
    base: Floats<S>,
) -> Floats<S> {
    field::<S, D>(patterns, i).mul_add(factor * unit::<D>(i), base)
}

/// Code `i` of each lane's pattern, divided by [`unit`]. That saves a shift.
#[inline(always)]
fn field<S: Simd, const D: usize>(patterns: Ints<S>, i: usize) -> Floats<S> {
    (patterns & ((1 << code_bits::<D>()) - 1) << (code_bits::<D>() * i)).to_floats()
}

#[inline(always)]
fn unit<const D: usize>(i: usize) -> f32 {
    1.0 / (1 << (code_bits::<D>() * i)) as f32
}
