//! BitNet's absmean quantization, with the arithmetic of the `.trit` reference converter.
//!
//! The scale comes from one `f64` sum in storage order, so no tensor is split between threads to
//! find it. It is found when first needed, once; reading the `scales` part does just that.

use std::sync::{Arc, Mutex};

use crate::decode::trits::Trits;
use crate::decode::{PIECE, Values};
use crate::error::{Error, Result};
use crate::io::{Scratch, locked};
use crate::model::{Fill, Name, Part, Tensor, Type, planes};

/// Keeps the scale of a matrix of zeros positive.
const EPSILON: f32 = 1e-8;

/// Sums of squares over the weights that have been ternarized so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct Loss {
    pub(crate) error: f64,
    pub(crate) weights: f64,
}

/// The matrix `tensor`, which has columns, as bit planes. Producing them adds to `loss`.
pub(crate) fn absmean(tensor: &Tensor, shape: [u64; 2], loss: Arc<Mutex<Loss>>) -> Result<Tensor> {
    let values = Values::of(tensor)?;
    let scale = Scale { name: tensor.name.clone(), values: values.clone(), found: Arc::default() };
    let scale_part = Part::computed(Type::F32, 4, scale.clone());
    let trits = Trits::of_values(&tensor.name, shape, values, move |values, trits| {
        let scale = scale.get()?;
        round(values, scale, trits);
        let piece = Loss::of(values, scale);
        let mut loss = locked(&loss);
        *loss = loss.plus(piece);
        Ok(())
    });
    let ternary =
        planes::tensor(tensor.name.clone(), shape.to_vec(), trits.into_planes()?, scale_part);
    Ok(Tensor { attributes: tensor.attributes.clone(), ..ternary })
}

/// `clamp(round(value / scale), -1, 1)` with ties away from zero. Half the scale is exact, and the
/// quotient of the float below it cannot round up to a half, so a comparison does.
fn round(values: &[f32], scale: f32, trits: &mut [i8]) {
    let half = scale / 2.0;
    for (trit, &value) in trits.iter_mut().zip(values) {
        *trit = i8::from(value >= half) - i8::from(value <= -half);
    }
}

impl Loss {
    fn of(values: &[f32], scale: f32) -> Self {
        const LANES: usize = 16;
        // In units of the scale, squares neither overflow nor vanish.
        let inverse = 1.0 / scale;
        let [mut error, mut weights] = [[0.0_f32; LANES]; 2];
        let mut add = |values: &[f32; LANES]| {
            for lane in 0..LANES {
                let size = values[lane].abs() * inverse;
                let miss = size.min((size - 1.0).abs());
                error[lane] += miss * miss;
                weights[lane] += size * size;
            }
        };
        let (whole, rest) = values.as_chunks();
        whole.iter().for_each(&mut add);
        add(&std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(0.0)));
        let total =
            |lanes: [f32; LANES]| f64::from(lanes.iter().sum::<f32>()) * f64::from(scale).powi(2);
        Self { error: total(error), weights: total(weights) }
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self { error: self.error + other.error, weights: self.weights + other.weights }
    }

    /// The root mean square of the error over that of the weights.
    pub(crate) fn relative(self) -> f64 {
        if self.weights > 0.0 { (self.error / self.weights).sqrt() } else { 0.0 }
    }
}

#[derive(Clone)]
struct Scale {
    name: Name,
    values: Values,
    /// Locked while summing, so that other threads wait for the sum and do not repeat it.
    found: Arc<Mutex<Option<f32>>>,
}

impl Scale {
    fn get(&self) -> Result<f32> {
        self.get_watched(&|_| Ok(()))
    }

    fn get_watched(&self, advance: &dyn Fn(u64) -> Result<()>) -> Result<f32> {
        let mut found = locked(&self.found);
        match *found {
            Some(scale) => Ok(scale),
            None => {
                Ok(*found.insert(self.find(advance).map_err(|error| error.in_tensor(&self.name))?))
            }
        }
    }

    fn find(&self, advance: &dyn Fn(u64) -> Result<()>) -> Result<f32> {
        let len = self.values.len();
        if len == 0 {
            return Ok(1.0);
        }
        let (mut sum, mut scratch) = (0.0_f64, Scratch::for_floats(PIECE));
        for start in (0..len).step_by(PIECE) {
            let values = &mut scratch.floats()[..(len - start).min(PIECE as u64) as usize];
            self.values.read(start, values)?;
            sum = values.iter().fold(sum, |sum, value| sum + f64::from(value.abs()));
            if !sum.is_finite()
                && let Some((value, index)) = values.iter().zip(start..).find(|v| !v.0.is_finite())
            {
                let message = format!("its weight {index} is {value}, so it has no ternary scale");
                return Err(Error::refused("ternary.non_finite", message));
            }
            advance(values.len() as u64)?;
        }
        Ok((sum / len as f64) as f32 + EPSILON)
    }
}

impl Fill for Scale {
    fn granule(&self) -> usize {
        4
    }

    fn fill(&self, _: u64, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.get()?.to_le_bytes());
        Ok(())
    }

    fn measure(&self, advance: &dyn Fn(u64) -> Result<()>) -> Result<()> {
        self.get_watched(advance).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comparing_with_half_the_scale_equals_dividing_and_rounding() {
        let scales = (EPSILON.to_bits()..f32::MAX.to_bits()).step_by(9973).map(f32::from_bits);
        for scale in scales.chain([1.0, 1_f32.next_down(), 1_f32.next_up(), f32::MAX]) {
            let half = scale / 2.0;
            let near = [0.0, half.next_down(), half, half.next_up(), f32::MAX];
            let values = [near, near.map(|value| -value)].concat();
            let mut trits = [9; 10];
            round(&values, scale, &mut trits);
            let defined = values.iter().map(|value| (value / scale).round().clamp(-1.0, 1.0) as i8);
            assert_eq!(trits.to_vec(), Vec::from_iter(defined), "scale {scale}");
        }
    }

    #[test]
    fn the_loss_is_that_of_the_trits() {
        // The trits are 1, 0 and -1, which miss by 3, 0.5 and 1.
        let loss = Loss::of(&[5.0, 0.5, -1.0].repeat(7), 2.0);
        assert_eq!((loss.error, loss.weights), (7.0 * 10.25, 7.0 * 26.25));
    }
}
