//! Hurray, and conversions between any two formats.

pub mod build;
mod chains;
pub mod kinds;
mod matrix;
mod rules;
mod streams;
mod values;

use weighbridge::{ConvertOptions, Format, Model, OpenOptions, Result, Tensor};

use crate::support::model_of;

fn open(bytes: Vec<u8>) -> Result<Model> {
    OpenOptions::new().open_bytes(bytes)
}

/// The model's file. A refusal must come before the first byte.
fn written(model: &Model, format: Format, wrap: bool) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let outcome =
        weighbridge::write(model, format, &mut bytes, &ConvertOptions::new().raw(true).wrap(wrap));
    assert!(outcome.is_ok() || bytes.is_empty(), "{outcome:?} came after output had begun");
    outcome.map(|_| bytes)
}

/// How a tensor is stored, to the last byte.
fn stored(tensor: &Tensor) -> String {
    let mut parts = Vec::from_iter(tensor.parts());
    parts.sort_by_key(|part| part.role());
    let parts = parts.iter().map(|part| (part.role(), part.dtype(), part.to_vec().unwrap()));
    let members = Vec::from_iter(tensor.members().iter().map(stored));
    format!("{} {:?} {:?} {members:?}", tensor.storage(), tensor.shape(), Vec::from_iter(parts))
}
