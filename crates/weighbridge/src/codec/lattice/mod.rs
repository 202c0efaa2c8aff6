//! The i-quants below four bits. A run of 4 or 8 values is one point of a fixed grid.

mod decode;
mod grids;

pub(super) struct Iq1S;
pub(super) struct Iq1M;
pub(super) struct Iq2Xxs;
pub(super) struct Iq2Xs;
pub(super) struct Iq2S;
pub(super) struct Iq3Xxs;
pub(super) struct Iq3S;

/// How far the `iq1` types shift their levels -1, 0 and 1, up or down.
const IQ1_SHIFT: f32 = 0.125;
