//! The i-quants below four bits. A run of 4 or 8 values is one point of a fixed grid.
//!
//! An encoder rounds each value alone, and then snaps each run to the grid. The methods are Iwan
//! Kawrakow's, from ggml, and keep its order of arithmetic.

mod cuts;
mod decode;
mod grids;
mod iq1;
mod magnitudes;
mod neighbours;
mod search;
mod snap;
mod sweep;

use super::blocks::greatest;
use super::simd::{Floats, Ints, Simd};

pub(super) struct Iq1S;
pub(super) struct Iq1M;
pub(super) struct Iq2Xxs;
pub(super) struct Iq2Xs;
pub(super) struct Iq2S;
pub(super) struct Iq3Xxs;
pub(super) struct Iq3S;

/// How far the `iq1` types shift their levels -1, 0 and 1, up or down.
const IQ1_SHIFT: f32 = 0.125;

/// Gives the unit whose multiples `2 * count + 1` are nearest to the scales, for counts to `top`.
#[inline(always)]
fn odd_multiples<S: Simd>(scales: &[Floats<S>], top: i32, counts: &mut [Ints<S>]) -> Floats<S> {
    let unit = greatest(scales) / (2 * top + 1) as f32;
    let density = unit.divides(1.0);
    for (count, &scale) in counts.iter_mut().zip(scales) {
        *count = nearest_odd(density * scale, top);
    }
    unit
}

/// The `code` up to `top` whose `2 * code + 1` is nearest to `position`.
#[inline(always)]
fn nearest_odd<S: Simd>(position: Floats<S>, top: i32) -> Ints<S> {
    ((position - 1.0) * 0.5).nearest().clamp(0, top)
}
