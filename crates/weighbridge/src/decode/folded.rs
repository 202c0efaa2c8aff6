//! The values of a `tq2_0_fx4` tensor, the one type whose blocks span several rows.

use super::Values;
use crate::codec::ptqtp::{FOLDED_BYTES, FOLDED_ROWS, GROUP, unfold_row};
use crate::decode::from_rows;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::Tensor;

pub(crate) fn values(tensor: &Tensor) -> Result<Values> {
    if !matches!(tensor.shape[..], [.., rows, _] if rows.is_multiple_of(FOLDED_ROWS as u64)) {
        let message = format!("{} needs its rows in sets of {FOLDED_ROWS}", tensor.dtype);
        return Err(Error::malformed("tensor.blocks", message));
    }
    let (part, columns) = (tensor.data()?.clone(), tensor.row_len());
    let unfolded = from_rows(&tensor.name, tensor.shape.clone(), move |row, column, out| {
        let first = (row / FOLDED_ROWS as u64 * columns + column) / GROUP as u64;
        let skip = column as usize % GROUP;
        let mut blocks = Scratch::new((skip + out.len()).div_ceil(GROUP) * FOLDED_BYTES);
        part.read_at(first * FOLDED_BYTES as u64, blocks.bytes())?;
        let blocks = blocks.bytes().as_chunks().0.iter();
        let values = blocks.flat_map(|block| unfold_row(block, row as usize % FOLDED_ROWS));
        out.iter_mut().zip(values.skip(skip)).for_each(|(out, value)| *out = value);
        Ok(())
    });
    Values::of(&unfolded?)
}
