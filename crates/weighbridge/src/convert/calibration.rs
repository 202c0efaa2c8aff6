//! What the Python package needs to calibrate a model.

use crate::arch::{self, MatrixOrigin};
use crate::error::Result;
use crate::model::Model;
use crate::{families, normalize, schemes};

/// `model` as a clean checkpoint of floats, and where the matrices of its GGUF come from.
pub fn to_calibrate(model: &Model) -> Result<(Model, Vec<MatrixOrigin>)> {
    let checkpoint = match arch::is_mapped(model) {
        true => families::from_gguf(schemes::decoded(model.clone())?, &arch::Options::default())?,
        false => normalize::checkpoint(model.clone().with_neighbours())?.decoded()?,
    };
    let origins = arch::origins(&families::REGISTRY, &checkpoint)?;
    Ok((checkpoint, origins))
}
