//! Fits `x ≈ scale * level` by moving one level at a time, for up to five passes.
//!
//! A pass that moves nothing would move nothing again, so a finished lane can idle through the
//! passes that its neighbours still need.

use super::{NEGLIGIBLE, Sums};
use crate::codec::blocks::peak;
use crate::codec::simd::{Floats, Ints, Mask, Simd};

const PASSES: usize = 5;

/// Levels in `-half..half`, weighted by `x²`. Gives the scale; `codes` count from the lowest level.
#[inline(always)]
pub(in crate::codec) fn descend_signed<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    half: i32,
    codes: &mut [Ints<S>; N],
) -> Floats<S> {
    let (low, high) = (-half as f32, (half - 1) as f32);
    let peak = peak(x);
    let negligible = peak.abs().lt(NEGLIGIBLE);
    let density = peak.divides(low);
    let (mut levels, mut sums) = (*x, Sums::zero());
    for i in 0..N {
        levels[i] = (density * x[i]).round().at_most(high).at_least(low);
        sums = with(sums, x[i], x[i] * x[i], levels[i]);
    }
    for _ in 0..PASSES {
        let mut moved = Mask::splat(false);
        for i in 0..N {
            let w = x[i] * x[i];
            let others = without(sums, x[i], w, levels[i]);
            let level = (x[i] * others.ll / others.lx).level(low, high);
            let trial = with(others, x[i], w, level);
            let allowed = others.lx.gt(0.0) & !level.eq(levels[i]) & trial.ll.gt(0.0);
            let better = accept(&mut sums, trial, allowed);
            levels[i] = better.select(level, levels[i]);
            moved |= better;
        }
        if !moved.any() {
            break;
        }
    }
    for i in 0..N {
        codes[i] = (levels[i].truncate() + half).zero_where(negligible);
    }
    sums.scale().zero_where(negligible)
}

/// Levels in `0..=top`, for values that are meant to be positive. Gives the scale.
///
/// ggml keeps these levels in bytes, so that of a negative value wraps, and is used wrapped.
pub(in crate::codec) fn descend_unsigned<S: Simd>(
    x: &[Floats<S>],
    w: &[Floats<S>],
    top: i32,
    codes: &mut [Ints<S>],
) -> Floats<S> {
    S::enable(
        #[inline(always)]
        || {
            let (w, codes) = (&w[..x.len()], &mut codes[..x.len()]);
            // Unlike in `blocks::greatest`, a NaN replaces the greatest so far.
            let mut greatest = Floats::zero();
            for &x in x {
                greatest = greatest.max(x);
            }
            let density = best_density(x, w, greatest, top);
            let mut sums = Sums::zero();
            for i in 0..x.len() {
                let code = (density * x[i]).nearest().min(top);
                sums = with(sums, x[i], w[i], code.to_floats());
                codes[i] = code & 0xff;
            }
            for _ in 0..PASSES {
                let mut moved = Mask::splat(false);
                for i in 0..x.len() {
                    let others = without(sums, x[i], w[i], codes[i].to_floats());
                    let code = (x[i] * others.ll / others.lx).nearest().min(top);
                    let trial = with(others, x[i], w[i], code.to_floats());
                    let allowed = others.lx.gt(0.0) & others.ll.gt(0.0) & !code.eq(codes[i]);
                    let better = accept(&mut sums, trial, allowed);
                    codes[i] = better.select_ints(code & 0xff, codes[i]);
                    moved |= better;
                }
                if !moved.any() {
                    break;
                }
            }
            let negligible = greatest.lt(NEGLIGIBLE);
            for code in codes {
                *code = code.zero_where(negligible);
            }
            sums.scale().zero_where(negligible)
        },
    )
}

/// Where the descent starts: the greatest value at `top`, give or take up to 0.4.
#[inline(always)]
fn best_density<S: Simd>(
    x: &[Floats<S>],
    w: &[Floats<S>],
    greatest: Floats<S>,
    top: i32,
) -> Floats<S> {
    let (mut best, mut least_error) = (Floats::zero(), Floats::zero());
    for tenths in [0i8, -4, -3, -2, -1, 1, 2, 3, 4] {
        let density = greatest.divides(0.1 * f32::from(tenths) + top as f32);
        let scale = density.divides(1.0);
        let mut error = Floats::zero();
        for (&x, &w) in x.iter().zip(w) {
            let code = (density * x).nearest();
            let code = if tenths == 0 { code & 0xff } else { code.min(top) };
            let miss = x - scale * code.to_floats();
            error += w * miss * miss;
        }
        let better = error.lt(least_error) | Mask::splat(tenths == 0);
        (best, least_error) = (better.select(density, best), better.select(error, least_error));
    }
    best
}

#[inline(always)]
fn with<S: Simd>(sums: Sums<S>, x: Floats<S>, w: Floats<S>, level: Floats<S>) -> Sums<S> {
    Sums { lx: sums.lx + w * x * level, ll: sums.ll + w * level * level }
}

#[inline(always)]
fn without<S: Simd>(sums: Sums<S>, x: Floats<S>, w: Floats<S>, level: Floats<S>) -> Sums<S> {
    Sums { lx: sums.lx - w * x * level, ll: sums.ll - w * level * level }
}

/// Takes `trial` where it is allowed and fits better, and says where.
#[inline(always)]
fn accept<S: Simd>(sums: &mut Sums<S>, trial: Sums<S>, allowed: Mask<S>) -> Mask<S> {
    let better = allowed & (trial.lx * trial.lx * sums.ll).gt(sums.lx * sums.lx * trial.ll);
    // Moves are rare. A branch lets the CPU start on the next value without waiting for this one.
    if better.any() {
        *sums = Sums { lx: better.select(trial.lx, sums.lx), ll: better.select(trial.ll, sums.ll) };
    }
    better
}
