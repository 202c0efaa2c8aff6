//! What the Python package needs to hand a model to transformers.

use crate::arch::{self, MatrixOrigin};
use crate::error::Result;
use crate::model::Model;
use crate::{families, normalize, schemes};

/// `model` as a clean checkpoint of floats, and where the matrices of its GGUF come from.
pub fn to_calibrate(model: &Model) -> Result<(Model, Vec<MatrixOrigin>)> {
    let checkpoint = model.to_checkpoint()?;
    let origins = arch::origins(&families::REGISTRY, &checkpoint)?;
    Ok((checkpoint, origins))
}

impl Model {
    /// The model as a clean checkpoint, under the names that transformers saves.
    #[doc(hidden)]
    pub fn to_checkpoint(&self) -> Result<Model> {
        match arch::is_mapped(self) {
            true => families::from_gguf(schemes::decoded(self.clone())?, &arch::Options::default()),
            false => normalize::checkpoint(self.clone().with_neighbours())?.decoded(),
        }
    }
}
