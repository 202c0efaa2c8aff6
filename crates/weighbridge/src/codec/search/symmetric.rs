//! Fits `x ≈ scale * level`, with levels in `-half..half`.
//!
//! The peak goes to the lowest level, give or take up to 0.9 in tenths; each of those 19 roundings
//! gets its least-squares scale.

use super::{Best, NEGLIGIBLE, Sums};
use crate::codec::blocks::peak;
use crate::codec::simd::{Floats, Ints, Mask, Simd};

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

    let mut best = Best { scale: Floats::zero(), gain: Floats::zero() };
    let mut best_density = Floats::zero();
    for tenths in [0i8, -9, -8, -7, -6, -5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8, 9] {
        let density = peak.divides(-(half + 0.1 * f32::from(tenths)));
        let sums = if tame {
            sums::<S, N, true>(x, w, &wx, density, half)
        } else {
            sums::<S, N, false>(x, w, &wx, density, half)
        };
        if tenths == 0 {
            let scale = (sums.lx / sums.ll).zero_where(sums.ll.eq(0.0));
            (best, best_density) = (Best { scale, gain: scale * sums.lx }, density);
        } else {
            best_density = best.consider(sums).select(density, best_density);
        }
    }
    Symmetric { scale: best.scale.zero_where(negligible), density: best_density, negligible }
}

#[inline(always)]
fn sums<S: Simd, const N: usize, const TAME: bool>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    wx: &[Floats<S>; N],
    density: Floats<S>,
    half: f32,
) -> Sums<S> {
    let mut sums = Sums::zero();
    for i in 0..N {
        let level = (density * x[i]).level::<TAME>(-half, half - 1.0);
        sums.lx += wx[i] * level;
        sums.ll += w[i] * level * level;
    }
    sums
}
