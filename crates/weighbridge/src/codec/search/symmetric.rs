//! Fits `x ≈ scale * level`, with levels in `-half..half`.
//!
//! The peak goes to the lowest level, give or take up to 0.9 in tenths; each of those 19 roundings
//! gets its least-squares scale.

use super::{Best, NEGLIGIBLE, Sums};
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
    let mut wx = *w;
    // Scales are fitted too, and those may have overflowed.
    let mut finite = Mask::splat(true);
    for i in 0..N {
        wx[i] *= x[i];
        finite &= x[i].is_finite();
    }
    let tame = finite.all();

    // Three loops, so that no trial's sums wait for a division.
    let mut densities = [Floats::zero(); TENTHS.len()];
    for (density, tenths) in densities.iter_mut().zip(TENTHS) {
        *density = peak.divides(-(half + 0.1 * f32::from(tenths)));
    }
    let (low, high) = (-half, half - 1.0);
    let mut trials = [Sums::zero(); TENTHS.len()];
    for (t, &density) in densities.iter().enumerate() {
        // No value is beyond the peak, so most trials can pass only one end of the levels.
        trials[t] = match TENTHS[t] {
            _ if !tame => sums(
                x,
                w,
                &wx,
                #[inline(always)]
                |x| (density * x).level(low, high),
            ),
            ..-5 => sums(
                x,
                w,
                &wx,
                #[inline(always)]
                |x| (density * x).round(),
            ),
            -5..5 => sums(
                x,
                w,
                &wx,
                #[inline(always)]
                |x| (density * x).round().at_most(high),
            ),
            5.. => sums(
                x,
                w,
                &wx,
                #[inline(always)]
                |x| (density * x).round().at_most(high).at_least(low),
            ),
        };
    }
    let scale = (trials[0].lx / trials[0].ll).zero_where(trials[0].ll.eq(0.0));
    let (mut best, mut density) = (Best { scale, gain: scale * trials[0].lx }, densities[0]);
    for t in 1..TENTHS.len() {
        density = best.consider(trials[t]).select(densities[t], density);
    }
    Symmetric { scale: best.scale.zero_where(negligible), density, negligible }
}

#[inline(always)]
fn sums<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    wx: &[Floats<S>; N],
    level_of: impl Fn(Floats<S>) -> Floats<S>,
) -> Sums<S> {
    let mut sums = Sums::zero();
    for i in 0..N {
        let level = level_of(x[i]);
        sums.lx += wx[i] * level;
        sums.ll += w[i] * level * level;
    }
    sums
}
