//! Choosing each tensor's stored type.

mod floats;
pub(crate) mod mix;

use crate::error::{Error, Result};
use crate::model::{Model, Tensor, Type};
use crate::ops;

/// A model that was mapped to llama.cpp's names, with the types that its converter gives.
pub(crate) fn typed_for_ggml(model: Model, dtype: Option<Type>) -> Result<Model> {
    let mut model = typed(model, dtype, floats::for_ggml)?;
    let file_type = floats::file_type(model.tensors());
    model.metadata.set("general.file_type", file_type);
    Ok(model)
}

pub(crate) fn typed_for_transformers(model: Model, dtype: Option<Type>) -> Result<Model> {
    typed(model, dtype, floats::for_transformers)
}

fn typed(
    mut model: Model,
    asked: Option<Type>,
    choose: fn(&Tensor, Option<Type>) -> Result<Type>,
) -> Result<Model> {
    if let Some(dtype) = asked.filter(|&dtype| !floats::is_plain_float(dtype)) {
        return Err(Error::invalid(format!("a model that is cast to {dtype} does not run")));
    }
    let tensors = model.take_tensors();
    model.extend(tensors.into_iter().map(|tensor| match choose(&tensor, asked)? {
        Type::TRIT => Ok(tensor),
        dtype => ops::cast(&tensor, dtype),
    }))?;
    Ok(model)
}
