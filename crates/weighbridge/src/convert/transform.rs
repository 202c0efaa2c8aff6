//! The changes that the caller asked for, as one lazy model.

use super::ConvertOptions;
use crate::error::{Error, Result};
use crate::model::{Class, Format, Model, Tensor, Type};
use crate::ops;

pub(super) fn apply(model: Model, _format: Format, options: &ConvertOptions) -> Result<Model> {
    if let Some(dtype) = options.dtype.filter(|dtype| !dtype.is_float()) {
        return Err(Error::invalid(format!("--dtype takes a float type, not {dtype}"))
            .with_hint("to quantize, pass --quant"));
    }
    match options.dtype {
        Some(dtype) => cast_floats(ops::decoded(model)?, dtype),
        None => Ok(model),
    }
}

fn cast_floats(mut model: Model, dtype: Type) -> Result<Model> {
    let tensors = model.take_tensors();
    let cast = |tensor: Tensor| match tensor.dtype.class() {
        Class::Bool | Class::Signed | Class::Unsigned | Class::Complex if tensor.is_plain() => {
            Ok(tensor)
        }
        _ => ops::cast(&tensor, dtype, &mut model.notes),
    };
    let tensors = Vec::from_iter(tensors.into_iter().map(cast));
    model.extend(tensors)?;
    Ok(model)
}
