//! The tied fit: scales in the ratio 3 make one uniform grid, and the best of 65 steps is taken.

use super::{GROUP, Scales, WideSums, lanes, load_batch};
use crate::codec::blocks::magnitude;
use crate::codec::simd::{Floats, Kernel, MAX_LANES, Simd};

const STEPS_TRIED: u8 = 65;

pub(super) struct Fit<'a> {
    pub(super) values: &'a [f32],
    pub(super) planes: usize,
}

impl Kernel for Fit<'_> {
    type Output = Vec<Scales>;

    #[inline(always)]
    fn run<S: Simd>(self) -> Vec<Scales> {
        let ratios = if self.planes == 2 { [3.0, 1.0, 0.0] } else { [9.0, 3.0, 1.0] };
        let top_level: f32 = ratios.iter().sum();
        let mut scales = Vec::with_capacity(self.values.len() / GROUP);
        let mut x = [Floats::<S>::zero(); GROUP];
        for batch in self.values.chunks(S::LANES * GROUP) {
            load_batch(batch, &mut x);
            // The grid is symmetric, so signs change no error.
            for x in &mut x {
                *x = x.abs();
            }
            let largest = magnitude(&x);
            let mut best = [(f64::INFINITY, 0.0); MAX_LANES];
            for attempt in 0..STEPS_TRIED {
                let step = largest / (top_level - 0.75 + f32::from(attempt) / 32.0);
                let errors = S::enable(
                    #[inline(always)]
                    || squared_errors(&x, step, top_level),
                );
                let steps = lanes(step);
                for lane in 0..S::LANES {
                    if errors.0[lane] < best[lane].0 {
                        best[lane] = (errors.0[lane], steps[lane]);
                    }
                }
            }
            let best = best[..batch.len() / GROUP].iter();
            scales.extend(best.map(|&(_, step)| ratios.map(|ratio| ratio * step)));
        }
        scales
    }
}

#[inline(always)]
fn squared_errors<S: Simd>(x: &[Floats<S>; GROUP], step: Floats<S>, top_level: f32) -> WideSums {
    let mut errors = WideSums::default();
    for &x in x {
        let level = (x / step).min(top_level).round_away().to_floats();
        errors.add_square(x - step * level);
    }
    errors
}
