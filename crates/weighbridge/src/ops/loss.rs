//! Measuring what encoding a tensor has lost, from the encoded bytes.

use std::ops::Range;

use crate::codec::{self, SimdPath, Squares};
use crate::decode::{Encoder, Values};
use crate::error::Result;
use crate::io::Scratch;
use crate::model::{Part, Tensor, Type};

/// Values decoded and summed at once: whole blocks of any type, which stay in the first cache.
const RUN: usize = 2048;
static EQUAL_WEIGHTS: [f32; RUN] = [1.0; RUN];

/// A tensor as it was before encoding, and the forms that the outputs give it.
pub(crate) struct Original {
    pub(crate) tensor: Tensor,
    /// One for each column of each matrix in the stack.
    pub(crate) importances: Option<Values>,
    /// Present once a form is encoded from them.
    pub(crate) values: Option<Values>,
    pub(crate) variants: Vec<Variant>,
}

/// One form of an [`Original`].
pub(crate) struct Variant {
    pub(crate) part: Part,
    /// What makes the part of the original's values. Without one it has the same values.
    pub(crate) encoder: Option<Encoder>,
}

impl Original {
    /// Compares `values`, which are those of `span`, with their `encoding`. The span is whole blocks.
    pub(crate) fn loss(
        &self,
        (span, values): (&Range<u64>, &[f32]),
        (dtype, encoding): (Type, &[u8]),
    ) -> Result<Squares> {
        let (path, mut loss) = (SimdPath::current()?, Squares::default());
        let mut scratch = Scratch::for_floats(2 * RUN);
        let (decoded, weights) = scratch.floats().split_at_mut(RUN);
        let columns = self.importances.as_ref().map(|all| Columns::of(&self.tensor, all, span));
        let columns = columns.transpose()?;
        let runs = values
            .chunks(RUN)
            .zip(encoding.chunks(dtype.byte_len(RUN as u64).unwrap_or(1) as usize));
        for (start, (before, bytes)) in span.clone().step_by(RUN).zip(runs) {
            let weights = match &columns {
                Some(columns) => columns.spread(start, &mut weights[..before.len()]),
                None => &EQUAL_WEIGHTS[..before.len()],
            };
            let after = &mut decoded[..before.len()];
            codec::decode(dtype, bytes, after)?;
            loss.add(Squares::of(path, before, after, weights));
        }
        Ok(loss)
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
