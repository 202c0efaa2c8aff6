//! The types of a projector, which no mix touches.

use super::assignment::Applier;
use super::floats::{FILE_TYPE, FILE_TYPES, llama_cpp_needs_f32};
use super::{Assignment, Form, Typed};
use crate::decode::{NonFinite, PIECE, Values};
use crate::error::Result;
use crate::model::{Model, Precision, Tensor, Type};

/// What a projector's matrices can be.
pub(crate) const TYPES: [Type; 4] = [Type::F32, Type::F16, Type::BF16, Type::Q8_0];

/// `projector` with matrices of the type that is `asked` for. The default is `f16`, and `bf16` for a
/// matrix that would overflow that, which takes reading them.
pub(crate) fn assign(
    projector: Model,
    asked: Option<Type>,
    allows_non_finite: bool,
) -> Result<Typed> {
    let usual = asked.unwrap_or(Type::F16);
    let mut assignment = Assignment::of(&projector, |tensor| {
        let dtype = match tensor.precision {
            Some(Precision::F16) if tensor.shape.len() > 1 => Type::F16,
            Some(Precision::F16OrF32) if usual == Type::F16 && !llama_cpp_needs_f32(tensor) => {
                usual
            }
            Some(_) => Type::F32,
            None if llama_cpp_needs_f32(tensor) => Type::F32,
            None if usual.byte_len(tensor.row_len()).is_none() => Type::F16,
            None => usual,
        };
        let wider = match tensor.precision {
            None => Some(Type::BF16),
            Some(Precision::F16OrF32) => Some(Type::F32),
            Some(_) => None,
        };
        Ok(Form::of_type(
            tensor,
            match wider {
                Some(wider)
                    if dtype == Type::F16 && asked != Some(dtype) && overflows_f16(tensor)? =>
                {
                    wider
                }
                _ => dtype,
            },
        ))
    })?;
    let stated = FILE_TYPES.iter().find(|row| row.0 == usual);
    assignment.keys.set(FILE_TYPE, stated.map_or(0, |row| row.1));
    let non_finite = if allows_non_finite { NonFinite::Allow } else { NonFinite::Refuse };
    let model = Applier::new(non_finite).apply(projector, &assignment)?;
    Ok(Typed { model, assignments: vec![assignment], split: None })
}

fn overflows_f16(tensor: &Tensor) -> Result<bool> {
    /// Halfway from the largest `f16` to the next power of two.
    const ROUNDS_TO_INFINITY: f32 = 65_520.0;
    if tensor.dtype == Type::F16 {
        return Ok(false);
    }
    let (values, mut buffer) = (Values::of(tensor)?, vec![0.0; PIECE]);
    for start in (0..values.len()).step_by(PIECE) {
        let piece = &mut buffer[..(values.len() - start).min(PIECE as u64) as usize];
        values.read(start, piece)?;
        if piece.iter().fold(false, |found, value| found | (value.abs() >= ROUNDS_TO_INFINITY)) {
            return Ok(true);
        }
    }
    Ok(false)
}
