//! Measuring what encoding a tensor has lost, from the encoded bytes.

use std::ops::Range;

use crate::codec::{self, SimdPath, Squares};
use crate::decode::Values;
use crate::error::Result;
use crate::io::Scratch;
use crate::model::{Tensor, Type};

/// Values decoded and summed at once: whole blocks of any type, which stay in the first cache.
const RUN: usize = 2048;
/// Original values read at once.
const PIECE: usize = 8 * RUN;
static EQUAL_WEIGHTS: [f32; RUN] = [1.0; RUN];

/// A tensor as it was before encoding.
#[derive(Clone)]
pub(crate) struct Original {
    pub(crate) tensor: Tensor,
    /// One for each column of each matrix in the stack.
    pub(crate) importances: Option<Values>,
}

impl Original {
    /// Compares the values of `span` with each of their `encodings`. The span is small, and whole
    /// blocks of every type.
    pub(crate) fn losses(
        &self,
        span: Range<u64>,
        encodings: &[(Type, &[u8])],
    ) -> Result<Vec<Squares>> {
        let mut losses = vec![Squares::default(); encodings.len()];
        if encodings.is_empty() {
            return Ok(losses);
        }
        let (path, values) = (SimdPath::current()?, Values::of(&self.tensor)?);
        let mut scratch = Scratch::for_floats(PIECE + 2 * RUN);
        let (piece, rest) = scratch.floats().split_at_mut(PIECE);
        let (decoded, weights) = rest.split_at_mut(RUN);
        let columns = self.importances.as_ref().map(|all| Columns::of(&self.tensor, all, &span));
        let columns = columns.transpose()?;
        for start in span.clone().step_by(PIECE) {
            let piece = &mut piece[..(span.end - start).min(PIECE as u64) as usize];
            values.read(start, piece)?;
            for (start, before) in (start..).step_by(RUN).zip(piece.chunks(RUN)) {
                let weights = match &columns {
                    Some(columns) => columns.spread(start, &mut weights[..before.len()]),
                    None => &EQUAL_WEIGHTS[..before.len()],
                };
                for (&(dtype, bytes), loss) in encodings.iter().zip(&mut losses) {
                    let byte_len = |values| dtype.byte_len(values).unwrap_or(0) as usize;
                    let bytes = &bytes[byte_len(start - span.start)..];
                    let after = &mut decoded[..before.len()];
                    codec::decode(dtype, &bytes[..byte_len(after.len() as u64)], after)?;
                    loss.add(Squares::of(path, before, after, weights));
                }
            }
        }
        Ok(losses)
    }
}

/// The importances of the matrices that a span touches.
struct Columns {
    importances: Vec<f32>,
    first_matrix: u64,
    matrix_len: u64,
    row_len: u64,
}

impl Columns {
    fn of(tensor: &Tensor, all: &Values, span: &Range<u64>) -> Result<Self> {
        let (row_len, matrix_len) = (tensor.row_len(), tensor.shape.iter().rev().take(2).product());
        let matrices = span.start / matrix_len..span.end.div_ceil(matrix_len);
        let mut importances = crate::io::zeroed((matrices.end - matrices.start) * row_len)?;
        all.read(matrices.start * row_len, &mut importances)?;
        Ok(Self { importances, first_matrix: matrices.start, matrix_len, row_len })
    }

    /// Gives each value from `start` on the importance of its column.
    fn spread<'a>(&self, start: u64, weights: &'a mut [f32]) -> &'a [f32] {
        let mut done = 0;
        while done < weights.len() {
            let index = start + done as u64;
            let (matrix, column) = (index / self.matrix_len, index % self.row_len);
            let from = ((matrix - self.first_matrix) * self.row_len + column) as usize;
            let len = ((self.row_len - column) as usize).min(weights.len() - done);
            weights[done..][..len].copy_from_slice(&self.importances[from..][..len]);
            done += len;
        }
        weights
    }
}
