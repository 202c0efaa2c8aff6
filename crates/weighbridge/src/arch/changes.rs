//! The few operations that architectures share, each beside its inverse. All are lazy.

use std::sync::Mutex;

use crate::decode::Values;
use crate::error::{Error, Result};
use crate::io::{Scratch, locked};
use crate::model::{Tensor, Type};
use crate::ops;

/// Values that a pass over a whole tensor holds at a time.
const VALUES_PER_READ: u64 = 1 << 16;

/// In each head, row `2i` becomes the old row `i`, and row `2i + 1` the old `i + head / 2`.
pub(super) fn pair_rotary(tensor: &Tensor, head: u64) -> Result<Tensor> {
    ops::gather_rows(tensor, tensor.shape[0], move |row| {
        let within = row % head;
        row - within + within / 2 + within % 2 * (head / 2)
    })
}

pub(super) fn unpair_rotary(tensor: &Tensor, head: u64) -> Result<Tensor> {
    ops::gather_rows(tensor, tensor.shape[0], move |row| {
        let within = row % head;
        row - within + within % (head / 2) * 2 + within / (head / 2)
    })
}

pub(super) fn add(tensor: &Tensor, amount: f32) -> Result<Tensor> {
    let add = move |_, values: &mut [f32]| values.iter_mut().for_each(|value| *value += amount);
    Ok(tensor.with_data(Values::of(tensor)?.map(add).into_part()?))
}

/// The first two axes as one.
pub(super) fn flatten(tensor: &Tensor) -> Tensor {
    let shape = [&[tensor.shape[0] * tensor.shape[1]], &tensor.shape[2..]].concat();
    Tensor { shape, ..tensor.clone() }
}

/// Every second entry along the second axis, from `parity` on.
pub(super) fn alternate(tensor: &Tensor, parity: u64) -> Result<Tensor> {
    let flat = flatten(tensor);
    let picked = ops::gather_rows(&flat, flat.shape[0] / 2, move |row| 2 * row + parity)?;
    let mut shape = tensor.shape.clone();
    shape[1] /= 2;
    Ok(Tensor { shape, ..picked })
}

/// Two tensors of one shape and type, their entries along the second axis taken in turn.
pub(super) fn interleave(even: &Tensor, odd: &Tensor) -> Result<Tensor> {
    let mut flat = flatten(even).shape;
    let rows = flat[0];
    flat[0] *= 2;
    let both = ops::concatenate(&even.name, flat, &[even.clone(), odd.clone()])?;
    let mixed = ops::gather_rows(&both, 2 * rows, move |row| row / 2 + row % 2 * rows)?;
    let mut shape = even.shape.clone();
    shape[1] *= 2;
    Ok(Tensor { shape, ..mixed })
}

/// BitNet's weights as it computes with them: rounded to -1, 0 or 1 times their mean magnitude.
/// Weights that have only three values already stay as they are.
pub(super) fn ternarize(tensor: &Tensor) -> Result<Tensor> {
    let (source, name) = (Values::of(tensor)?, tensor.name.clone());
    let measured = Mutex::new(None);
    let values = Values::from_fn(source.len(), move |start, out| {
        let inverse_scale = {
            let mut measured = locked(&measured);
            match *measured {
                Some(known) => known,
                None => *measured.insert(inverse_scale(&source).map_err(|e| e.in_tensor(&name))?),
            }
        };
        source.read(start, out)?;
        if let Some(inverse) = inverse_scale {
            for value in out {
                *value = (*value * inverse).round_ties_even().clamp(-1.0, 1.0) / inverse;
            }
        }
        Ok(())
    });
    Ok(tensor.with_data(values.into_part()?))
}

/// One over the mean magnitude, or `None` for values that are ternary.
fn inverse_scale(values: &Values) -> Result<Option<f32>> {
    let (mut sum, mut least, mut most) = (0.0, f32::INFINITY, 0.0_f32);
    for start in (0..values.len()).step_by(VALUES_PER_READ as usize) {
        let mut piece = Scratch::for_floats(VALUES_PER_READ.min(values.len() - start) as usize);
        values.read(start, piece.floats())?;
        for magnitude in piece.floats().iter().map(|value| value.abs()) {
            sum += f64::from(magnitude);
            most = most.max(magnitude);
            least = least.min(if magnitude == 0.0 { least } else { magnitude });
        }
    }
    if !sum.is_finite() {
        return Err(Error::refused("codec.finite", "NaN or infinity cannot be made ternary"));
    }
    Ok((least < most).then(|| 1.0 / ((sum / values.len() as f64) as f32).max(1e-5)))
}

/// Whether two tensors hold the same values. Unless they are one extent, it reads both.
pub(crate) fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    if are_aliases(a, b) || a.shape != b.shape {
        return Ok(a.shape == b.shape);
    }
    let (a, b) = (Values::of(a)?, Values::of(b)?);
    for start in (0..a.len()).step_by(VALUES_PER_READ as usize) {
        let len = VALUES_PER_READ.min(a.len() - start) as usize;
        let (mut left, mut right) = (Scratch::for_floats(len), Scratch::for_floats(len));
        a.read(start, left.floats())?;
        b.read(start, right.floats())?;
        if left.bytes() != right.bytes() {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(crate) fn are_aliases(a: &Tensor, b: &Tensor) -> bool {
    a.dtype == b.dtype
        && !a.parts.is_empty()
        && a.parts.iter().map(|p| p.identity()).eq(b.parts.iter().map(|p| p.identity()))
}

/// Whether llama.cpp computes with this element type.
pub(super) fn is_plain_float(dtype: Type) -> bool {
    matches!(dtype, Type::F32 | Type::F16 | Type::BF16)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(shape: &[u64], values: &[f32]) -> Tensor {
        Tensor::new("t", Type::F32, shape, bytemuck::cast_slice(values).to_vec()).unwrap()
    }

    fn values(tensor: Result<Tensor>) -> Vec<f32> {
        Values::of(&tensor.unwrap()).unwrap().to_vec().unwrap()
    }

    #[test]
    fn rotary_rows_are_paired_within_each_head() {
        let rows: Vec<f32> = (0..12_u8).map(f32::from).collect();
        let paired = pair_rotary(&tensor(&[12], &rows), 6);
        let restored = unpair_rotary(paired.as_ref().unwrap(), 6);
        assert_eq!(
            values(paired),
            [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11].map(|i: u8| f32::from(i))
        );
        assert_eq!(values(restored), rows);
    }

    #[test]
    fn only_training_weights_are_ternarized() {
        let trained = tensor(&[4], &[0.125, -0.375, 1.0, 0.5]);
        assert_eq!(values(ternarize(&trained)), [0.0, -0.5, 0.5, 0.5]);
        let ternary = [0.0, -0.3, 0.3, 0.0];
        assert_eq!(values(ternarize(&tensor(&[4], &ternary))), ternary);
        let spoilt = ternarize(&tensor(&[2], &[1.0, f32::NAN])).unwrap();
        assert_eq!(spoilt.data().unwrap().to_vec().unwrap_err().tensor(), Some("t"));
    }
}
