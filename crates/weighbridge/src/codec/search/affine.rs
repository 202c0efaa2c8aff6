//! Fits `x ≈ scale * level + offset`, with levels from 0 up and an offset of at most zero.
//!
//! Each trial rounds the values with a slightly different step and solves least squares for those
//! levels. A trial starts from the best offset so far, so trials cannot run side by side,
//! but groups can: one group's divisions finish during the other's loops.

use super::for_levels;
use crate::codec::blocks::range;
use crate::codec::simd::{Floats, Ints, Mask, Simd};

/// Trial `i` spreads the values over `top + first + i * step` levels.
#[derive(Clone, Copy)]
pub(in crate::codec) struct Sweep {
    pub(in crate::codec) top: f32,
    pub(in crate::codec) first: f32,
    pub(in crate::codec) step: f32,
    pub(in crate::codec) trials: u8,
}

impl Sweep {
    /// The finer sweep of every importance-weighted encoder.
    pub(in crate::codec) const fn weighted(top: f32) -> Self {
        Self { top, first: -0.9, step: 0.05, trials: 37 }
    }
}

#[derive(Clone, Copy)]
pub(in crate::codec) struct Affine<S> {
    pub(in crate::codec) scale: Floats<S>,
    pub(in crate::codec) offset: Floats<S>,
    /// How the winning trial rounded: cheaper to keep than its levels.
    rounding: Rounding<S>,
}

impl<S: Simd> Affine<S> {
    #[inline(always)]
    pub(in crate::codec) fn zero() -> Self {
        let zero = Floats::zero();
        Self { scale: zero, offset: zero, rounding: Rounding { origin: zero, density: zero } }
    }

    /// The level that the winning trial gave `x`.
    #[inline(always)]
    pub(in crate::codec) fn code(&self, x: Floats<S>, top: i32) -> Ints<S> {
        self.rounding.position(x).nearest().clamp(0, top)
    }
}

#[derive(Clone, Copy)]
struct Rounding<S> {
    origin: Floats<S>,
    /// Levels per unit.
    density: Floats<S>,
}

impl<S: Simd> Rounding<S> {
    #[inline(always)]
    fn position(self, x: Floats<S>) -> Floats<S> {
        self.density * (x - self.origin)
    }
}

/// Minimises each group's weighted squared error, or with `ABSOLUTE` the absolute one.
pub(in crate::codec) fn fit_affine<
    S: Simd,
    const N: usize,
    const ABSOLUTE: bool,
    const K: usize,
>(
    x: &[[Floats<S>; N]; K],
    w: &[[Floats<S>; N]; K],
    sweep: Sweep,
) -> [Affine<S>; K] {
    S::enable(
        #[inline(always)]
        || {
            let mut levels = [[Floats::zero(); N]; K];
            let mut searches =
                [Search::<S, N, ABSOLUTE>::new(&x[0], &w[0], sweep, &mut levels[0]); K];
            for k in 1..K {
                searches[k] = Search::new(&x[k], &w[k], sweep, &mut levels[k]);
            }
            for trial in 0..sweep.trials {
                for (search, levels) in searches.iter_mut().zip(&mut levels) {
                    search.solve(sweep.top, levels);
                }
                for (search, levels) in searches.iter_mut().zip(&levels) {
                    search.judge(levels);
                    search.prepare(sweep, trial + 1);
                }
            }
            let mut fits = [Affine::zero(); K];
            for (fit, search) in fits.iter_mut().zip(&searches) {
                *fit = search.finish();
            }
            fits
        },
    )
}

#[derive(Clone, Copy)]
struct Search<'a, S, const N: usize, const ABSOLUTE: bool> {
    x: &'a [Floats<S>; N],
    w: &'a [Floats<S>; N],
    sum_w: Floats<S>,
    sum_x: Floats<S>,
    least: Floats<S>,
    greatest: Floats<S>,
    /// The lanes that have nothing to fit.
    flat: Mask<S>,
    best: Affine<S>,
    least_error: Floats<S>,
    trial: Affine<S>,
    is_solved: Mask<S>,
}

impl<'a, S: Simd, const N: usize, const ABSOLUTE: bool> Search<'a, S, N, ABSOLUTE> {
    #[inline(always)]
    fn new(
        x: &'a [Floats<S>; N],
        w: &'a [Floats<S>; N],
        sweep: Sweep,
        levels: &mut [Floats<S>; N],
    ) -> Self {
        let (mut sum_w, mut sum_x) = (w[0], w[0] * x[0]);
        for i in 1..N {
            sum_w += w[i];
            sum_x += w[i] * x[i];
        }
        let (least, greatest) = range(x);
        let floor = Floats::zero().min(least);
        let rounding = Rounding { origin: floor, density: (greatest - floor).divides(sweep.top) };
        let best = Affine { scale: rounding.density.divides(1.0), offset: floor, rounding };
        for i in 0..N {
            levels[i] = rounding.position(x[i]).level(0.0, sweep.top);
        }
        let least_error = error::<S, N, ABSOLUTE>(x, w, levels, best.scale, best.offset);
        let (flat, trial, is_solved) = (greatest.eq(floor), best, Mask::splat(false));
        let mut search =
            Self { x, w, sum_w, sum_x, least, greatest, flat, best, least_error, trial, is_solved };
        search.prepare(sweep, 0);
        search
    }

    #[inline(always)]
    fn prepare(&mut self, Sweep { top, first, step, .. }: Sweep, trial: u8) {
        let (span, origin) = (first + step * f32::from(trial) + top, self.best.offset);
        self.trial.rounding = Rounding { origin, density: (self.greatest - origin).divides(span) };
    }

    /// Rounds the values, and fits the trial's scale and offset to those `levels`.
    #[inline(always)]
    fn solve(&mut self, top: f32, levels: &mut [Floats<S>; N]) {
        let Self { x, w, sum_w, sum_x, .. } = *self;
        let rounding = self.trial.rounding;
        // Positions are monotonic in the values, so the two ends speak for all.
        let (low, high) = (rounding.position(self.least), rounding.position(self.greatest));
        let [sum_l, sum_ll, sum_lx] = if !(low.is_tame() & high.is_tame() | self.flat).all() {
            sums(
                x,
                w,
                levels,
                #[inline(always)]
                |i| rounding.position(x[i]).level(0.0, top),
            )
        } else if low.max(high).lt(top + 0.5).all() {
            sums(
                x,
                w,
                levels,
                #[inline(always)]
                |i| rounding.position(x[i]).round().at_least_zero(),
            )
        } else {
            sums(
                x,
                w,
                levels,
                #[inline(always)]
                |i| rounding.position(x[i]).round().at_least_zero().at_most(top),
            )
        };

        let determinant = sum_w * sum_ll - sum_l * sum_l;
        let offset = (sum_ll * sum_x - sum_l * sum_lx) / determinant;
        let raised = offset.gt(0.0);
        self.trial.offset = offset.zero_where(raised);
        self.trial.scale = raised.select(sum_lx, sum_w * sum_lx - sum_x * sum_l)
            / raised.select(sum_ll, determinant);
        self.is_solved = determinant.gt(0.0);
    }

    /// Keeps the trial where it is the best so far.
    #[inline(always)]
    fn judge(&mut self, levels: &[Floats<S>; N]) {
        let Self { best, trial, .. } = self;
        let error = error::<S, N, ABSOLUTE>(self.x, self.w, levels, trial.scale, trial.offset);
        let better = self.is_solved & error.lt(self.least_error);
        self.least_error = better.select(error, self.least_error);
        best.scale = better.select(trial.scale, best.scale);
        best.offset = better.select(trial.offset, best.offset);
        best.rounding.origin = better.select(trial.rounding.origin, best.rounding.origin);
        best.rounding.density = better.select(trial.rounding.density, best.rounding.density);
    }

    #[inline(always)]
    fn finish(&self) -> Affine<S> {
        let Self { mut best, flat, least, .. } = *self;
        best.scale = best.scale.zero_where(flat);
        best.offset = flat.select(Floats::zero().min(least), best.offset);
        best.rounding.density = best.rounding.density.zero_where(flat);
        best
    }
}

/// Fills `levels`, and gives the weighted sums of `l`, `l * l` and `l * x`.
#[inline(always)]
fn sums<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    levels: &mut [Floats<S>; N],
    level: impl Fn(usize) -> Floats<S>,
) -> [Floats<S>; 3] {
    let [mut sum_l, mut sum_ll, mut sum_lx] = [Floats::zero(); 3];
    for_levels(
        levels,
        level,
        #[inline(always)]
        |i, level| {
            let weighted = w[i] * level;
            sum_l += weighted;
            sum_ll += weighted * level;
            sum_lx += weighted * x[i];
        },
    );
    [sum_l, sum_ll, sum_lx]
}

#[inline(always)]
fn error<S: Simd, const N: usize, const ABSOLUTE: bool>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    levels: &[Floats<S>; N],
    scale: Floats<S>,
    offset: Floats<S>,
) -> Floats<S> {
    let mut sum = Floats::zero();
    for i in 0..N {
        let miss = scale * levels[i] + offset - x[i];
        sum += w[i] * if ABSOLUTE { miss.abs() } else { miss * miss };
    }
    sum
}
