//! Casting and quantizing: decode to `f32`, then round once to the new type.

use crate::codec;
use crate::decode::{Overflow, PIECE, Values, encodable_block};
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Block, Fill, Inputs, Name, Part, Stretch, Tensor, Type};

/// A weighted row is encoded in one piece, which must stay small.
const LONGEST_WEIGHTED_ROW: u64 = 1 << 20;

/// The values of `tensor` as a dense tensor of `dtype`. Reading one that overflows is an error.
pub(crate) fn cast(tensor: &Tensor, dtype: Type) -> Result<Tensor> {
    cast_with(tensor, dtype, Overflow::Refuse)
}

pub(crate) fn cast_with(tensor: &Tensor, dtype: Type, overflow: Overflow) -> Result<Tensor> {
    if tensor.is_plain() && tensor.dtype == dtype {
        return Ok(tensor.clone());
    }
    geometry(tensor, dtype)?;
    let values = match tensor.data() {
        Ok(part) if part.dtype == Type::F64 => Values::narrowed(part, &tensor.name, overflow),
        _ => Values::of(tensor)?,
    };
    Ok(tensor.with_data(values.encoded(&tensor.name, dtype, overflow)?))
}

/// The values of `tensor` as `dtype`, with precision spent by `importances`: one number for each
/// column of each matrix in the stack.
pub(crate) fn quantize(tensor: &Tensor, dtype: Type, importances: Values) -> Result<Tensor> {
    let (block, len) = geometry(tensor, dtype)?;
    if tensor.row_len() > LONGEST_WEIGHTED_ROW {
        let message = format!("a weighted row may have at most {LONGEST_WEIGHTED_ROW} values");
        return Err(Error::over_limit("quantize.row", message).in_tensor(&tensor.name));
    }
    let elements = (tensor.row_len() as usize).max(block.elements);
    let encoder = WeightedEncoder {
        name: tensor.name.clone(),
        values: Values::of(tensor)?,
        importances,
        dtype,
        row: Block { elements, bytes: elements / block.elements * block.bytes },
        matrix_rows: tensor.shape.iter().rev().nth(1).copied().unwrap_or(1),
    };
    Ok(tensor.with_data(Part::computed(dtype, len, encoder)))
}

/// The block of `dtype` and the bytes that `tensor` takes in it, if it can be encoded so.
fn geometry(tensor: &Tensor, dtype: Type) -> Result<(Block, u64)> {
    let geometry = encodable_block(dtype)
        .and_then(|block| Ok((block, Tensor::dense_byte_len(dtype, &tensor.shape)?)));
    geometry.map_err(|error| error.in_tensor(&tensor.name))
}

/// Works in whole rows, since ggml's weights for a block depend on the variance of its row.
struct WeightedEncoder {
    name: Name,
    values: Values,
    importances: Values,
    dtype: Type,
    row: Block,
    matrix_rows: u64,
}

impl WeightedEncoder {
    /// Encodes rows that lie within one matrix.
    fn encode_rows(&self, first: u64, out: &mut [u8]) -> Result<()> {
        let columns = self.row.elements;
        let mut scratch = Scratch::for_floats(columns + out.len() / self.row.bytes * columns);
        let (importances, values) = scratch.floats().split_at_mut(columns);
        self.importances.read(first / self.matrix_rows * columns as u64, importances)?;
        self.values.read(first * columns as u64, values)?;
        codec::encode_weighted(self.dtype, values, importances, out)?;
        codec::check_range(self.dtype, values, out)
    }
}

impl Fill for WeightedEncoder {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.values.inputs(stretch, inputs);
    }

    fn granule(&self) -> usize {
        self.row.bytes
    }

    fn fill(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        let mut row = offset / self.row.bytes as u64;
        let at_once = (2 * PIECE).div_ceil(self.row.elements) as u64;
        while !out.is_empty() {
            let rows = at_once.min(self.matrix_rows - row % self.matrix_rows);
            let (piece, rest) = out.split_at_mut(out.len().min(rows as usize * self.row.bytes));
            self.encode_rows(row, piece).map_err(|error| error.in_tensor(&self.name))?;
            (row, out) = (row + rows, rest);
        }
        Ok(())
    }
}
