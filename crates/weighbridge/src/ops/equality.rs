//! Whether two tensors are one weight.

use crate::decode::{PIECE, Values};
use crate::error::Result;
use crate::io::Scratch;
use crate::model::Tensor;

/// Whether two tensors hold the same values. Unless they are one extent, it reads both.
pub(crate) fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    if are_aliases(a, b) || a.shape != b.shape {
        return Ok(a.shape == b.shape);
    }
    let (a, b) = (Values::of(a)?, Values::of(b)?);
    for start in (0..a.len()).step_by(PIECE) {
        let len = (a.len() - start).min(PIECE as u64) as usize;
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
