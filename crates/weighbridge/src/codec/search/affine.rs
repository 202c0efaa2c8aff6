//! Fits `x ≈ scale * level + offset`, with levels from 0 up and an offset of at most zero.
//!
//! Each trial rounds the values with a slightly different step and solves least squares for those
//! levels. A trial starts from the best offset so far, so trials cannot run side by side.

use crate::codec::blocks::range;
use crate::codec::simd::{Floats, Ints, Simd};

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

/// Minimises the weighted squared error, or with `ABSOLUTE` the absolute one.
pub(in crate::codec) fn fit_affine<S: Simd, const N: usize, const ABSOLUTE: bool>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    sweep: Sweep,
) -> Affine<S> {
    S::enable(
        #[inline(always)]
        || search::<S, N, ABSOLUTE>(x, w, sweep),
    )
}

#[inline(always)]
fn search<S: Simd, const N: usize, const ABSOLUTE: bool>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    Sweep { top, first, step, trials }: Sweep,
) -> Affine<S> {
    let (mut sum_w, mut sum_x) = (w[0], w[0] * x[0]);
    for i in 1..N {
        sum_w += w[i];
        sum_x += w[i] * x[i];
    }
    let (least, greatest) = range(x);
    let floor = Floats::zero().min(least);
    let flat = greatest.eq(floor);

    let rounding = Rounding { origin: floor, density: (greatest - floor).divides(top) };
    let mut best = Affine { scale: rounding.density.divides(1.0), offset: floor, rounding };
    let mut levels = *x;
    for level in &mut levels {
        *level = rounding.position(*level).level(0.0, top);
    }
    let mut least_error = error::<S, N, ABSOLUTE>(x, w, &levels, best.scale, best.offset);

    for trial in 0..trials {
        let span = first + step * f32::from(trial) + top;
        let origin = best.offset;
        let rounding = Rounding { origin, density: (greatest - origin).divides(span) };
        // Positions are monotonic in the values, so the two ends speak for all.
        let (low, high) = (rounding.position(least), rounding.position(greatest));
        let [sum_l, sum_ll, sum_lx] = if !(low.is_tame() & high.is_tame() | flat).all() {
            assign(
                x,
                w,
                &mut levels,
                #[inline(always)]
                |x| rounding.position(x).level(0.0, top),
            )
        } else if low.max(high).lt(top + 0.5).all() {
            assign(
                x,
                w,
                &mut levels,
                #[inline(always)]
                |x| rounding.position(x).round().at_least_zero(),
            )
        } else {
            assign(
                x,
                w,
                &mut levels,
                #[inline(always)]
                |x| rounding.position(x).round().at_least_zero().at_most(top),
            )
        };

        let determinant = sum_w * sum_ll - sum_l * sum_l;
        let offset = (sum_ll * sum_x - sum_l * sum_lx) / determinant;
        let raised = offset.gt(0.0);
        let offset = offset.zero_where(raised);
        let scale = raised.select(sum_lx / sum_ll, (sum_w * sum_lx - sum_x * sum_l) / determinant);

        let error = error::<S, N, ABSOLUTE>(x, w, &levels, scale, offset);
        let better = determinant.gt(0.0) & error.lt(least_error);
        least_error = better.select(error, least_error);
        best.scale = better.select(scale, best.scale);
        best.offset = better.select(offset, best.offset);
        best.rounding.origin = better.select(origin, best.rounding.origin);
        best.rounding.density = better.select(rounding.density, best.rounding.density);
    }

    best.scale = best.scale.zero_where(flat);
    best.offset = flat.select(floor, best.offset);
    best.rounding.density = best.rounding.density.zero_where(flat);
    best
}

/// Fills `levels`, and gives the weighted sums of `l`, `l * l` and `l * x`.
#[inline(always)]
fn assign<S: Simd, const N: usize>(
    x: &[Floats<S>; N],
    w: &[Floats<S>; N],
    levels: &mut [Floats<S>; N],
    level_of: impl Fn(Floats<S>) -> Floats<S>,
) -> [Floats<S>; 3] {
    let [mut sum_l, mut sum_ll, mut sum_lx] = [Floats::zero(); 3];
    for i in 0..N {
        let level = level_of(x[i]);
        levels[i] = level;
        let weighted = w[i] * level;
        sum_l += weighted;
        sum_ll += weighted * level;
        sum_lx += weighted * x[i];
    }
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
