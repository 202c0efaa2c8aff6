//! PTQTP (arXiv:2509.16989) as Fucina computes it: each group of 256 weights becomes the sum of
//! one to three planes of trits, each with a scale.
//!
//! There are two steps. [`Method::fit`] finds a group's scales, which is nearly all of the work.
//! [`Method::pack`] chooses the trits for those scales and writes one plane as `tq2_0` blocks. A
//! lane holds a group, so every sum keeps Fucina's order at any vector width.

mod folded;
mod free;
mod pack;
mod ridge;
mod search;
#[cfg(test)]
mod tests;
mod tied;

pub(crate) use folded::{FOLDED_BYTES, FOLDED_ROWS, unfold_row};
pub(crate) use pack::Loss;

use super::simd::{self, Floats, MAX_LANES, Simd, SimdPath};
use crate::error::{Error, Result};

/// The weights that share scales.
pub(crate) const GROUP: usize = 256;
/// One plane of one group: a `tq2_0` block.
pub(crate) const PLANE_BYTES: usize = 66;
pub(crate) const MOST_PLANES: usize = 3;
const LARGEST_HALF: f32 = 65504.0;

/// A group's scales before they are rounded. Those of absent planes are zero.
pub(crate) type Scales = [f32; MOST_PLANES];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Method {
    /// From 1 to [`MOST_PLANES`], and at least 2 if tied.
    pub(crate) planes: usize,
    /// Each plane's scale is three times the next one's.
    pub(crate) is_tied: bool,
}

impl Method {
    /// The scales of each group of `values`. Fucina makes zeros of NaN and infinity and clips a scale
    /// that binary16 cannot hold. Both would hide a broken model, so they are errors here.
    pub(crate) fn fit(self, path: SimdPath, values: &[f32]) -> Result<Vec<Scales>> {
        if !values.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(Error::refused("codec.non_finite", "PTQTP cannot hold NaN or infinity"));
        }
        let scales = match (self.planes, self.is_tied) {
            (planes, true) => simd::dispatch(path, tied::Fit { values, planes }),
            (1, _) => simd::dispatch(path, free::Fit::<1>(values)),
            (2, _) => simd::dispatch(path, free::Fit::<2>(values)),
            _ => simd::dispatch(path, free::Fit::<3>(values)),
        };
        // Far above any scale's reach, the search's sums overflow and can leave zeros.
        let is_vast = values.iter().fold(false, |any, value| any | (value.abs() > 1e9));
        if is_vast || scales.as_flattened().iter().any(|scale| scale.abs() > LARGEST_HALF) {
            return Err(Error::refused("codec.overflow", "some values are too large for PTQTP"));
        }
        Ok(scales)
    }

    /// Writes `plane` of each group to `out`, and says what all planes together lose.
    pub(crate) fn pack(
        self,
        path: SimdPath,
        values: &[f32],
        scales: &[Scales],
        plane: usize,
        out: &mut [u8],
    ) -> Loss {
        match self.planes {
            1 => simd::dispatch(path, pack::Pack::<1> { values, scales, plane, out }),
            2 => simd::dispatch(path, pack::Pack::<2> { values, scales, plane, out }),
            _ => simd::dispatch(path, pack::Pack::<3> { values, scales, plane, out }),
        }
    }
}

/// Gives each lane its group of `values`. Lanes without one get zeros.
#[inline(always)]
fn load_batch<S: Simd>(values: &[f32], x: &mut [Floats<S>; GROUP]) {
    let mut padded = Vec::new();
    if values.len() < S::LANES * GROUP {
        padded.extend_from_slice(values);
        padded.resize(S::LANES * GROUP, 0.0);
    }
    let values = if padded.is_empty() { values } else { &padded };
    for (i, x) in x.as_chunks_mut().0.iter_mut().enumerate() {
        *x = Floats::load_columns(&values[4 * i..], GROUP);
    }
}

/// The lanes, and zeros after them.
#[inline(always)]
fn lanes<S: Simd>(x: Floats<S>) -> [f32; MAX_LANES] {
    let mut lanes = [0.0; MAX_LANES];
    x.store(&mut lanes);
    lanes
}

/// An `f64` sum in each lane. The compiler turns these loops into the backend's instructions.
#[derive(Clone, Copy, Default)]
struct WideSums([f64; MAX_LANES]);

impl WideSums {
    #[inline(always)]
    fn add<S: Simd>(&mut self, x: Floats<S>) {
        for (sum, x) in self.0[..S::LANES].iter_mut().zip(&lanes(x)) {
            *sum += f64::from(*x);
        }
    }

    #[inline(always)]
    fn add_square<S: Simd>(&mut self, x: Floats<S>) {
        for (sum, x) in self.0[..S::LANES].iter_mut().zip(&lanes(x)) {
            *sum += f64::from(*x) * f64::from(*x);
        }
    }
}
