//! Single rows of the embeddings or the head that an adapter has trained.

use std::collections::HashMap;

use crate::decode::{Values, from_rows};
use crate::error::{Error, Result};
use crate::model::Tensor;

/// Replaces some rows of a matrix.
#[derive(Clone)]
pub(super) struct Rows {
    pub target: String,
    /// Which row each of `tensor`'s replaces.
    pub indices: Vec<u64>,
    pub tensor: Tensor,
}

impl Rows {
    /// `matrix` with these rows, in `f32`.
    pub(super) fn put_in(&self, matrix: &Tensor) -> Result<Tensor> {
        let (count, columns) = (self.indices.len() as u64, matrix.row_len());
        let last = self.indices.iter().copied().max().unwrap_or(0);
        if self.tensor.shape != [count, columns]
            || !matches!(matrix.shape[..], [rows, _] if last < rows)
        {
            let message = format!(
                "it is {:?}, but '{}' is {:?}, for {count} rows up to number {last}",
                matrix.shape, self.tensor.name, self.tensor.shape
            );
            let hint =
                "if the embeddings were resized, have peft save them (save_embedding_layers)";
            return Err(Error::malformed("lora.shape", message).with_hint(hint));
        }
        let positions = HashMap::<u64, u64>::from_iter(self.indices.iter().copied().zip(0..));
        let (old, new) = (Values::of(matrix)?, Values::of(&self.tensor)?);
        from_rows(&matrix.name, matrix.shape.clone(), move |row, column, out| {
            match positions.get(&row) {
                Some(position) => new.read(position * columns + column, out),
                None => old.read(row * columns + column, out),
            }
        })
    }
}
