//! Walking values in pieces that stay in cache.

use std::ops::Range;

use crate::decode::{PIECE, Values};
use crate::error::Result;
use crate::io::Scratch;

/// The start and length of each piece of `span`.
pub(crate) fn pieces(span: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    let end = span.end;
    span.step_by(PIECE).map(move |start| (start, (end - start).min(PIECE as u64) as usize))
}

impl Values {
    /// Shows `visit` the values of `span`, a piece at a time.
    pub(crate) fn visit(&self, span: Range<u64>, mut visit: impl FnMut(&[f32])) -> Result<()> {
        let mut scratch = Scratch::for_floats(PIECE);
        for (start, len) in pieces(span) {
            let piece = &mut scratch.floats()[..len];
            self.read(start, piece)?;
            visit(piece);
        }
        Ok(())
    }
}
