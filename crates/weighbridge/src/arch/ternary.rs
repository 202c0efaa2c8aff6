//! Training weights rounded to the three values that a ternary model computes with.

use std::sync::{Arc, Mutex};

use super::operation::Operation;
use crate::decode::{PIECE, Values};
use crate::error::{Error, Result};
use crate::io::{Scratch, locked};
use crate::model::{Fill, Inputs, Layout, Name, Notes, Part, Stretch, Tensor, Type};
use crate::ops;

const NOTE: &str = "projections that are not ternary yet are rounded as BitNet rounds them";

/// Rounds to -1, 0 or 1 times the mean magnitude. Weights that have only three values stay as they
/// are, so the way back has nothing to undo.
pub(crate) const ROUND_TO_TERNARY: Operation = Operation::Custom {
    shapes: None,
    forward: |sources, context| Ok(vec![round(&sources[0], &mut context.losses.notes)?]),
    inverse: Some(Ok),
};

fn round(tensor: &Tensor, notes: &mut Notes) -> Result<Tensor> {
    if !tensor.is_plain() || !matches!(tensor.dtype, Type::F32 | Type::F16 | Type::BF16) {
        // Trits in rows of whole blocks become TQ2_0, or what a mix asks for, without rounding.
        let fills_blocks = Type::TQ2_0.byte_len(tensor.row_len()).is_some();
        let stays = tensor.is_plain() || (tensor.layout == Layout::BitPlanes && fills_blocks);
        return if stays { Ok(tensor.clone()) } else { ops::cast(tensor, Type::F32) };
    }
    if !notes.known().iter().any(|note| note == NOTE) {
        notes.push(NOTE);
    }
    let (name, source) = (tensor.name.clone(), Values::of(tensor)?);
    let scale = Arc::new(Scale { name, source, inverse: Mutex::default() });
    let shared = scale.clone();
    let values = Values::from_fn(tensor.elements(), move |start, out| {
        shared.source.read(start, out)?;
        if let Some(inverse) = shared.inverse(&|_| Ok(()))? {
            for value in out {
                *value = (*value * inverse).round_ties_even().clamp(-1.0, 1.0) / inverse;
            }
        }
        Ok(())
    });
    let len = Tensor::dense_byte_len(Type::F32, &tensor.shape)?;
    let fill = Rounded { values: values.reading(tensor.parts()), scale };
    let widened_from = Some(tensor.dtype).filter(|&stored| stored != Type::F32);
    Ok(Tensor { widened_from, ..tensor.with_data(Part::computed(Type::F32, len, fill)) })
}

struct Scale {
    name: Name,
    source: Values,
    inverse: Mutex<Option<Option<f32>>>,
}

impl Scale {
    /// One over the mean magnitude, or `None` for values that are ternary. It is measured once.
    fn inverse(&self, advance: &dyn Fn(u64) -> Result<()>) -> Result<Option<f32>> {
        let mut measured = locked(&self.inverse);
        if let Some(known) = *measured {
            return Ok(known);
        }
        let (len, mut sum, mut least, mut most) = (self.source.len(), 0.0, f32::INFINITY, 0.0_f32);
        for start in (0..len).step_by(PIECE) {
            let count = (len - start).min(PIECE as u64);
            let mut piece = Scratch::for_floats(count as usize);
            self.source.read(start, piece.floats())?;
            for magnitude in piece.floats().iter().map(|value| value.abs()) {
                sum += f64::from(magnitude);
                most = most.max(magnitude);
                least = least.min(if magnitude == 0.0 { least } else { magnitude });
            }
            advance(count)?;
        }
        if !sum.is_finite() {
            let error = Error::refused("codec.finite", "NaN or infinity cannot be made ternary");
            return Err(error.in_tensor(&self.name));
        }
        let mean = ((sum / len as f64) as f32).max(1e-5);
        Ok(*measured.insert((least < most).then_some(1.0 / mean)))
    }
}

struct Rounded {
    values: Values,
    scale: Arc<Scale>,
}

impl Fill for Rounded {
    fn granule(&self) -> usize {
        self.values.granule()
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.values.fill(offset, out)
    }

    fn measure(&self, advance: &dyn Fn(u64) -> Result<()>) -> Result<()> {
        self.scale.inverse(advance).map(drop)
    }

    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.values.inputs(stretch, inputs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(values: &[f32]) -> Result<Vec<f32>> {
        let bytes = bytemuck::cast_slice(values).to_vec();
        let tensor = Tensor::new("t", Type::F32, &[values.len() as u64], bytes)?;
        Values::of(&round(&tensor, &mut Notes::default())?)?.to_vec()
    }

    #[test]
    fn only_training_weights_are_rounded() {
        assert_eq!(rounded(&[0.125, -0.375, 1.0, 0.5]).unwrap(), [0.0, -0.5, 0.5, 0.5]);
        let ternary = [0.0, -0.3, 0.3, 0.0];
        assert_eq!(rounded(&ternary).unwrap(), ternary);
        assert_eq!(rounded(&[1.0, f32::NAN]).unwrap_err().tensor(), Some("t"));
    }
}
