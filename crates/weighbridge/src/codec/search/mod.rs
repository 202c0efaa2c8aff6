//! The searches for a group's scale that ggml's encoders share.
//!
//! The methods are Iwan Kawrakow's, from ggml. Their bytes depend on every rounding, so each sum
//! and product here keeps ggml's order, and each comparison its answer for NaN.

mod affine;
mod descent;
mod symmetric;

pub(super) use affine::{Affine, Sweep, fit_affine};
pub(super) use descent::{descend_signed, descend_unsigned};
pub(super) use symmetric::{Symmetric, fit_symmetric};

use super::simd::{Floats, Mask, Simd};

/// A group whose values are all smaller than this counts as zeros.
pub(super) const NEGLIGIBLE: f32 = 1e-15;

/// The weighted sums that give the least-squares scale of levels `l` for values `x`.
#[derive(Clone, Copy)]
pub(super) struct Sums<S> {
    pub(super) lx: Floats<S>,
    pub(super) ll: Floats<S>,
}

impl<S: Simd> Sums<S> {
    #[inline(always)]
    pub(super) fn zero() -> Self {
        Self { lx: Floats::zero(), ll: Floats::zero() }
    }

    /// The scale, or zero if no level has weight.
    #[inline(always)]
    pub(super) fn scale(self) -> Floats<S> {
        (self.lx / self.ll).zero_where(!self.ll.gt(0.0))
    }
}

/// The best scale so far, and how much of the squared error it removes.
#[derive(Clone, Copy)]
pub(super) struct Best<S> {
    pub(super) scale: Floats<S>,
    pub(super) gain: Floats<S>,
}

impl<S: Simd> Best<S> {
    /// Takes the scale of `sums` in the lanes where it gains more, and says which those are.
    #[inline(always)]
    pub(super) fn consider(&mut self, sums: Sums<S>) -> Mask<S> {
        let better = sums.ll.gt(0.0) & (sums.lx * sums.lx).gt(self.gain * sums.ll);
        let scale = sums.lx / sums.ll;
        self.scale = better.select(scale, self.scale);
        self.gain = better.select(scale * sums.lx, self.gain);
        better
    }
}

/// Fills `levels`, and has `add` take each in order, with its place.
#[inline(always)]
fn for_levels<S: Simd, const N: usize>(
    levels: &mut [Floats<S>; N],
    level: impl Fn(usize) -> Floats<S>,
    mut add: impl FnMut(usize, Floats<S>),
) {
    if !S::SPLITS_LOOPS {
        for (i, own) in levels.iter_mut().enumerate() {
            *own = level(i);
            add(i, *own);
        }
        return;
    }
    const { assert!(N.is_multiple_of(4)) };
    for (i, four) in levels.as_chunks_mut().0.iter_mut().enumerate() {
        *four = [level(4 * i), level(4 * i + 1), level(4 * i + 2), level(4 * i + 3)];
    }
    // Or the compiler would merge the loops again.
    for (i, &own) in std::hint::black_box(levels).iter().enumerate() {
        add(i, own);
    }
}
