//! Fits `x ≈ scale * level` by moving one level at a time, for up to five passes.
//!
//! Each move waits for the one before, so several groups take turns. A pass that moves nothing
//! would move nothing again, so a finished lane can idle through the passes that its neighbours
//! still need.

use std::hint::select_unpredictable;

use super::{NEGLIGIBLE, Sums};
use crate::codec::blocks::peak;
use crate::codec::simd::{Floats, Ints, Mask, Simd};

const PASSES: usize = 5;

/// Levels in `-half..half`, weighted by `x²`. Gives the scales; `codes` count from the lowest
/// level.
pub(in crate::codec) fn descend_signed<S: Simd, const N: usize, const GROUPS: usize>(
    x: &[[Floats<S>; N]; GROUPS],
    half: i32,
    codes: &mut [[Ints<S>; N]; GROUPS],
) -> [Floats<S>; GROUPS] {
    S::enable(
        #[inline(always)]
        || {
            let (mut sums, mut negligible) = ([Sums::zero(); GROUPS], [Mask::splat(true); GROUPS]);
            for (g, x) in x.iter().enumerate() {
                let peak = peak(x);
                negligible[g] = peak.abs().lt(NEGLIGIBLE);
                let density = peak.divides(-half as f32);
                for i in 0..N {
                    let level = (density * x[i]).round().at_most((half - 1) as f32);
                    sums[g] = with(sums[g], x[i], x[i] * x[i], level);
                    codes[g][i] = level.truncate();
                }
            }
            descend(x, None, half - 1, &mut sums, codes);
            finish(&sums, &negligible, half, codes)
        },
    )
}

/// Levels in `0..=top`, for values that are meant to be positive. Gives the scales.
///
/// ggml keeps these levels in bytes, so that of a negative value wraps, and is used wrapped.
pub(in crate::codec) fn descend_unsigned<S: Simd, const N: usize, const GROUPS: usize>(
    x: &[[Floats<S>; N]; GROUPS],
    w: &[[Floats<S>; N]; GROUPS],
    top: i32,
    codes: &mut [[Ints<S>; N]; GROUPS],
) -> [Floats<S>; GROUPS] {
    S::enable(
        #[inline(always)]
        || {
            let (mut sums, mut negligible) = ([Sums::zero(); GROUPS], [Mask::splat(true); GROUPS]);
            for (g, (x, w)) in x.iter().zip(w).enumerate() {
                // Unlike in `blocks::greatest`, a NaN replaces the greatest so far.
                let mut greatest = Floats::zero();
                for &x in x {
                    greatest = greatest.max(x);
                }
                negligible[g] = greatest.lt(NEGLIGIBLE);
                let density = best_density(x, w, greatest, top);
                for i in 0..N {
                    let code = (density * x[i]).nearest().min(top);
                    sums[g] = with(sums[g], x[i], w[i], code.to_floats());
                    codes[g][i] = code & 0xff;
                }
            }
            descend(x, Some(w), top, &mut sums, codes);
            finish(&sums, &negligible, 0, codes)
        },
    )
}

/// The passes: those of the unsigned descent with `weights`, and of the signed one without.
#[inline(always)]
fn descend<S: Simd, const N: usize, const GROUPS: usize>(
    x: &[[Floats<S>; N]; GROUPS],
    weights: Option<&[[Floats<S>; N]; GROUPS]>,
    top: i32,
    sums: &mut [Sums<S>; GROUPS],
    levels: &mut [[Ints<S>; N]; GROUPS],
) {
    let is_signed = weights.is_none();
    let mut active: [usize; GROUPS] = std::array::from_fn(|g| g);
    // The step at which all of a group's values in a row will have stayed.
    let (mut len, mut ends) = (GROUPS, [N; GROUPS]);
    let (mut others, mut w) = (*sums, [Floats::zero(); GROUPS]);
    let mut proposals = [Ints::zero(); GROUPS];
    for step in 0..PASSES * N {
        let i = step % N;
        for &g in &active[..len] {
            let (g, x) = (g % GROUPS, x[g % GROUPS][i]);
            w[g] = match weights {
                Some(weights) => weights[g][i],
                None => x * x,
            };
            others[g] = without(sums[g], x, w[g], levels[g][i].to_floats());
            proposals[g] = (x * others[g].ll / others[g].lx).bits();
        }
        let (mut tempted, mut count) = ([0; GROUPS], 0);
        for &g in &active[..len] {
            let g = g % GROUPS;
            let level = proposals[g].as_floats().nearest().min(top);
            proposals[g] = if is_signed { level.max(-top - 1) } else { level };
            tempted[count % GROUPS] = g;
            count += usize::from(!proposals[g].eq(levels[g][i]).all());
        }
        for &g in &tempted[..count] {
            let (g, level) = (g % GROUPS, proposals[g % GROUPS]);
            let (now, trial) = (sums[g], with(others[g], x[g][i], w[g], level.to_floats()));
            let ll = if is_signed { trial.ll } else { others[g].ll };
            let allowed = others[g].lx.gt(0.0) & ll.gt(0.0) & !level.eq(levels[g][i]);
            let better = allowed & (trial.lx * trial.lx * now.ll).gt(now.lx * now.lx * trial.ll);
            sums[g] =
                Sums { lx: better.select(trial.lx, now.lx), ll: better.select(trial.ll, now.ll) };
            let kept = if is_signed { level } else { level & 0xff };
            levels[g][i] = better.select_ints(kept, levels[g][i]);
            ends[g] = select_unpredictable(better.any(), step + 1 + N, ends[g]);
        }
        if step + 1 >= N && step % 4 == 3 {
            for k in 0..std::mem::take(&mut len) {
                active[len] = active[k];
                len += usize::from(ends[active[k]] > step + 1);
            }
            if len == 0 {
                break;
            }
        }
    }
}

/// Turns levels into codes by adding `offset`, and gives the scales.
#[inline(always)]
fn finish<S: Simd, const N: usize, const GROUPS: usize>(
    sums: &[Sums<S>; GROUPS],
    negligible: &[Mask<S>; GROUPS],
    offset: i32,
    codes: &mut [[Ints<S>; N]; GROUPS],
) -> [Floats<S>; GROUPS] {
    let mut scales = [Floats::zero(); GROUPS];
    for g in 0..GROUPS {
        for code in &mut codes[g] {
            *code = (*code + offset).zero_where(negligible[g]);
        }
        scales[g] = sums[g].scale().zero_where(negligible[g]);
    }
    scales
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
