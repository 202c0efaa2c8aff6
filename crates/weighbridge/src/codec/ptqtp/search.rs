//! The nearest of the values that a group's scales can express.

use crate::codec::simd::{Floats, Ints, Simd};

/// Two bits for each plane, the first plane lowest. Each holds its trit plus one.
type Code = i32;

const ALL_ZERO: Code = 0b01_01_01;

/// Every tuple of three trits but zero, in the order that settles ties: by the number of nonzero
/// trits, then by their magnitudes, then by their values. Fewer planes take those that end in zeros.
#[rustfmt::skip]
const TUPLES: [[i8; 3]; 26] = [
    [0, 0, -1], [0, 0, 1], [0, -1, 0], [0, 1, 0], [-1, 0, 0], [1, 0, 0],
    [0, -1, -1], [0, -1, 1], [0, 1, -1], [0, 1, 1],
    [-1, 0, -1], [-1, 0, 1], [1, 0, -1], [1, 0, 1],
    [-1, -1, 0], [-1, 1, 0], [1, -1, 0], [1, 1, 0],
    [-1, -1, -1], [-1, -1, 1], [-1, 1, -1], [-1, 1, 1],
    [1, -1, -1], [1, -1, 1], [1, 1, -1], [1, 1, 1],
];

/// The nonzero values that `PLANES` scales can express, each with its code.
pub(super) struct Levels<S, const PLANES: usize>([(Floats<S>, Floats<S>); TUPLES.len()]);

impl<S: Simd, const PLANES: usize> Levels<S, PLANES> {
    const COUNT: usize = 3_usize.pow(PLANES as u32) - 1;

    #[inline(always)]
    pub(super) fn new(scales: &[Floats<S>; PLANES]) -> Self {
        let mut levels = [(Floats::zero(), Floats::zero()); TUPLES.len()];
        let tuples = TUPLES.iter().filter(|tuple| tuple[PLANES..].iter().all(|&trit| trit == 0));
        for (level, tuple) in levels.iter_mut().zip(tuples) {
            let (mut value, mut code) = (Floats::zero(), ALL_ZERO);
            for plane in 0..PLANES {
                value += scales[plane] * f32::from(tuple[plane]);
                code += Code::from(tuple[plane]) << (2 * plane);
            }
            *level = (value, Ints::splat(code).as_floats());
        }
        Self(levels)
    }

    /// The code of the first level with the least squared error.
    #[inline(always)]
    pub(super) fn nearest(&self, weight: Floats<S>) -> Ints<S> {
        let (mut least, mut best) = (weight * weight, Ints::splat(ALL_ZERO).as_floats());
        for &(value, code) in &self.0[..Self::COUNT] {
            let error = (weight - value) * (weight - value);
            best = error.lt(least).select(code, best);
            least = error.min(least);
        }
        best.bits()
    }
}

/// The trit that `code` has for `plane`.
#[inline(always)]
pub(super) fn trit<S: Simd>(code: Ints<S>, plane: usize) -> Floats<S> {
    (((code >> (2 * plane)) & 3) - 1).to_floats()
}
