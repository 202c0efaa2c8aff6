//! From scales to blocks. The trits are chosen once more, for the scales as they will be stored.

use super::search::{Levels, trit};
use super::{GROUP, LARGEST_HALF, PLANE_BYTES, Scales, WideSums, load_batch};
use crate::codec::packing::Packer;
use crate::codec::simd::{Floats, Ints, Kernel, MAX_LANES, Simd};

const SCALE_AT: usize = 64;

/// What the planes lose of some weights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Loss {
    pub(crate) squared_error: f64,
    pub(crate) squared_weights: f64,
}

impl std::ops::AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        self.squared_error += other.squared_error;
        self.squared_weights += other.squared_weights;
    }
}

pub(super) struct Pack<'a, const PLANES: usize> {
    pub(super) values: &'a [f32],
    pub(super) scales: &'a [Scales],
    pub(super) plane: usize,
    pub(super) out: &'a mut [u8],
}

impl<const PLANES: usize> Kernel for Pack<'_, PLANES> {
    type Output = Loss;

    #[inline(always)]
    fn run<S: Simd>(self) -> Loss {
        let mut loss = Loss::default();
        let mut x = [Floats::<S>::zero(); GROUP];
        let mut codes = [Ints::<S>::zero(); GROUP];
        let mut words = [Ints::zero(); PLANE_BYTES / 4 + 1];
        let mut blocks = [0; MAX_LANES * PLANE_BYTES];
        let batches = self.values.chunks(S::LANES * GROUP).zip(self.scales.chunks(S::LANES));
        for ((values, scales), out) in batches.zip(self.out.chunks_mut(S::LANES * PLANE_BYTES)) {
            load_batch(values, &mut x);
            let stored = as_stored::<S, PLANES>(scales);
            let levels = Levels::new(&stored);
            let (mut errors, mut squares) = (WideSums::default(), WideSums::default());
            for (code, &weight) in codes.iter_mut().zip(&x) {
                let mut decoded = Floats::zero();
                *code = levels.nearest(weight);
                for (plane, &scale) in stored.iter().enumerate() {
                    decoded += scale * trit(*code, plane);
                }
                errors.add_square(weight - decoded);
                squares.add_square(weight);
            }

            let mut packer = Packer::new(&mut words);
            packer.plane::<2, 32>(0, &codes, 2 * self.plane);
            packer.half(SCALE_AT, stored[self.plane]);
            packer.store::<PLANE_BYTES>(&mut blocks);
            out.copy_from_slice(&blocks[..out.len()]);
            for lane in 0..scales.len() {
                loss += Loss { squared_error: errors.0[lane], squared_weights: squares.0[lane] };
            }
        }
        loss
    }
}

/// The magnitude of each scale, rounded to a finite binary16.
#[inline(always)]
fn as_stored<S: Simd, const PLANES: usize>(scales: &[Scales]) -> [Floats<S>; PLANES] {
    let mut stored = [Floats::zero(); PLANES];
    for (plane, stored) in stored.iter_mut().enumerate() {
        let mut column = [0.0; MAX_LANES];
        for (to, scales) in column.iter_mut().zip(scales) {
            *to = scales[plane];
        }
        *stored = Floats::<S>::load(&column).abs().min(LARGEST_HALF).to_half().1;
    }
    stored
}
