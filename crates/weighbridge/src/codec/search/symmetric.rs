//! Fits `x ≈ scale * level`, with levels in `-half..half`.
//!
//! The peak goes to the lowest level, give or take up to 0.9 in tenths; each of those 19 roundings
//! gets its least-squares scale.

use super::{Best, NEGLIGIBLE, Sums, for_levels};
use crate::codec::blocks::peak;
use crate::codec::simd::{Floats, Ints, Mask, Simd};

const TENTHS: [i8; 19] = [0, -9, -8, -7, -6, -5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8, 9];

#[derive(Clone, Copy)]
pub(in crate::codec) struct Symmetric<S> {
    pub(in crate::codec) scale: Floats<S>,
    /// The winning trial's levels per unit.
    density: Floats<S>,
    negligible: Mask<S>,
}

impl<S: Simd> Symmetric<S> {
    #[inline(always)]
    pub(in crate::codec) fn zero() -> Self {
        Self { scale: Floats::zero(), density: Floats::zero(), negligible: Mask::splat(true) }
    }

    /// The levels that the winning trial gave `x`, counted from the lowest.
    #[inline(always)]
    pub(in crate::codec) fn codes<const N: usize>(
        &self,
        x: &[Floats<S>; N],
        half: i32,
    ) -> [Ints<S>; N] {
        let mut codes = [Ints::zero(); N];
        for i in 0..N {
            let level = (self.density * x[i]).nearest().clamp(-half, half - 1);
            codes[i] = (level + half).zero_where(self.negligible);
        }
        codes
    }
}

pub(in crate::codec) fn fit_symmetric<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    half: u8,
) -> Symmetric<S> {
    S::enable(
        #[inline(always)]
        || search(x, w, half.into()),
    )
}

#[inline(always)]
fn search<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    half: f32,
) -> Symmetric<S> {
    let peak = peak(x);
    let negligible = peak.abs().lt(NEGLIGIBLE);
    let mut wx = [Floats::zero(); N];
    // Scales are fitted too, and those may have overflowed.
    let mut finite = Mask::splat(true);
    for i in 0..N {
        wx[i] = w[i] * x[i];
        finite &= x[i].is_finite();
    }
    let tame = finite.all();

    let (low, high) = (-half, half - 1.0);
    let mut levels = [Floats::zero(); N];
    let mut next = peak.divides(-half);
    let (mut best, mut winner) = (Best { scale: Floats::zero(), gain: Floats::zero() }, next);
    for (t, &tenths) in TENTHS.iter().enumerate() {
        let density = next;
        // A trial ahead, so that the sums do not wait for the division.
        if let Some(&later) = TENTHS.get(t + 1) {
            next = peak.divides(-(half + 0.1 * f32::from(later)));
        }
        // No value is beyond the peak, so most trials can pass only one end of the levels.
        let trial = match tenths {
            _ if !tame => sums(
                w,
                &wx,
                &mut levels,
                #[inline(always)]
                |i| (density * x[i]).level(low, high),
            ),
            ..-5 => sums(
                w,
                &wx,
                &mut levels,
                #[inline(always)]
                |i| (density * x[i]).round(),
            ),
            -5..5 => sums(
                w,
                &wx,
                &mut levels,
                #[inline(always)]
                |i| (density * x[i]).round().at_most(high),
            ),
            5.. => sums(
                w,
                &wx,
                &mut levels,
                #[inline(always)]
                |i| (density * x[i]).round().at_most(high).at_least(low),
            ),
        };
        if t == 0 {
            let scale = (trial.lx / trial.ll).zero_where(trial.ll.eq(0.0));
            best = Best { scale, gain: scale * trial.lx };
        } else {
            winner = best.consider(trial).select(density, winner);
        }
    }
    Symmetric { scale: best.scale.zero_where(negligible), density: winner, negligible }
}

#[inline(always)]
fn sums<S: Simd, const N: usize>(
    w: &[Floats<S>; N],
    wx: &[Floats<S>; N],
    levels: &mut [Floats<S>; N],
    level: impl Fn(usize) -> Floats<S>,
) -> Sums<S> {
    let mut sums = Sums::zero();
    for_levels(
        levels,
        level,
        #[inline(always)]
        |i, level| {
            sums.lx += wx[i] * level;
            sums.ll += w[i] * level * level;
        },
    );
    sums
}
