//! Fits `x ≈ scale * level` by moving one level at a time, for up to five passes.
//!
//! A pass that moves nothing would move nothing again, so a finished lane can idle through the
//! passes that its neighbours still need.

use std::hint::select_unpredictable;

use super::{NEGLIGIBLE, Sums};
use crate::codec::blocks::peak;
use crate::codec::simd::{Floats, Ints, Mask, Simd};

const PASSES: usize = 5;

/// Levels in `-half..half`, weighted by `x²`, for several groups. Gives their scales; `codes` count
/// from the lowest level.
///
/// Each move waits for the one before, so the groups take turns.
pub(in crate::codec) fn descend_signed<S: Simd, const N: usize, const GROUPS: usize>(
    x: &[[Floats<S>; N]; GROUPS],
    half: i32,
    codes: &mut [[Ints<S>; N]; GROUPS],
) -> [Floats<S>; GROUPS] {
    S::enable(
        #[inline(always)]
        || {
            // Until the end, `codes` holds the levels as floats.
            let (mut sums, mut negligible) = ([Sums::zero(); GROUPS], [Mask::splat(true); GROUPS]);
            for (g, x) in x.iter().enumerate() {
                let peak = peak(x);
                negligible[g] = peak.abs().lt(NEGLIGIBLE);
                let density = peak.divides(-half as f32);
                for i in 0..N {
                    let level = (density * x[i]).round().at_most((half - 1) as f32);
                    sums[g] = with(sums[g], x[i], x[i] * x[i], level);
                    codes[g][i] = level.bits();
                }
            }
            // A group is finished once all its values in a row have stayed.
            let mut active: [usize; GROUPS] = std::array::from_fn(|g| g);
            let (mut len, mut ends) = (GROUPS, [N; GROUPS]);
            let (mut others, mut levels) = (sums, [Floats::zero(); GROUPS]);
            for step in 0..PASSES * N {
                let i = step % N;
                for &g in &active[..len] {
                    let (g, x) = (g % GROUPS, x[g % GROUPS][i]);
                    others[g] = without(sums[g], x, x * x, codes[g][i].as_floats());
                    levels[g] = x * others[g].ll / others[g].lx;
                }
                let (mut tempted, mut count) = ([0; GROUPS], 0);
                for &g in &active[..len] {
                    let g = g % GROUPS;
                    levels[g] = levels[g].level(-half as f32, (half - 1) as f32);
                    tempted[count % GROUPS] = g;
                    count += usize::from(!levels[g].eq(codes[g][i].as_floats()).all());
                }
                for &g in &tempted[..count] {
                    let g = g % GROUPS;
                    let (x, old) = (x[g][i], codes[g][i].as_floats());
                    let trial = with(others[g], x, x * x, levels[g]);
                    let allowed = others[g].lx.gt(0.0) & !levels[g].eq(old) & trial.ll.gt(0.0);
                    let better = allowed & fits_better(trial, sums[g]);
                    sums[g] = Sums::select(better, trial, sums[g]);
                    codes[g][i] = better.select(levels[g], old).bits();
                    ends[g] = select_unpredictable(better.any(), step + 1 + N, ends[g]);
                }
                if step + 1 >= N && step % 4 == 3 {
                    for k in 0..std::mem::take(&mut len) {
                        active[len] = active[k];
                        len += usize::from(ends[active[k]] > step + 1);
                    }
                }
            }
            let mut scales = [Floats::zero(); GROUPS];
            for g in 0..GROUPS {
                for code in &mut codes[g] {
                    *code = (code.as_floats().truncate() + half).zero_where(negligible[g]);
                }
                scales[g] = sums[g].scale().zero_where(negligible[g]);
            }
            scales
        },
    )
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

#[inline(always)]
fn fits_better<S: Simd>(trial: Sums<S>, sums: Sums<S>) -> Mask<S> {
    (trial.lx * trial.lx * sums.ll).gt(sums.lx * sums.lx * trial.ll)
}

/// Takes `trial` where it is allowed and fits better, and says where.
#[inline(always)]
fn accept<S: Simd>(sums: &mut Sums<S>, trial: Sums<S>, allowed: Mask<S>) -> Mask<S> {
    let better = allowed & fits_better(trial, *sums);
    // Moves are rare. A branch lets the CPU start on the next value without waiting for this one.
    if better.any() {
        *sums = Sums::select(better, trial, *sums);
    }
    better
}
