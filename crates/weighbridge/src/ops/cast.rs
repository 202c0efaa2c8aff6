//! Casting and quantizing: decode to `f32`, then round once to the new type.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::values::{PIECE, Values};
use crate::codec;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Block, Fill, Inputs, Name, Notes, Part, Stretch, Tensor, Type};

/// A weighted row is encoded in one piece, which must stay small.
const LONGEST_WEIGHTED_ROW: u64 = 1 << 20;

/// The values of `tensor` as a dense tensor of `dtype`. Values that overflow are counted in `notes`.
pub(crate) fn cast(tensor: &Tensor, dtype: Type, notes: &mut Notes) -> Result<Tensor> {
    if tensor.is_plain() && tensor.dtype == dtype {
        return Ok(tensor.clone());
    }
    let name = tensor.name.clone();
    let (block, len) = geometry(tensor, dtype)?;
    let values = match tensor.data() {
        Ok(part) if part.dtype == Type::F64 => {
            narrowed(part, count_overflows(&name, Type::F32, notes))
        }
        _ => Values::of(tensor)?,
    };
    if dtype == Type::F32 {
        return Ok(tensor.with_data(values.into_part()?));
    }
    let overflows = overflowing(dtype)
        .map(|magnitudes| Overflows { magnitudes, count: count_overflows(&name, dtype, notes) });
    let encoder = Encoder { name, values, dtype, block, overflows };
    Ok(tensor.with_data(Part::computed(dtype, len, encoder)))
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
    let Some(block) = dtype.block().filter(|_| codec::can_encode(dtype)) else {
        let message = format!("cannot encode type {dtype}");
        return Err(Error::unsupported("codec.no_encoder", message).in_tensor(&tensor.name));
    };
    let len = Tensor::dense_byte_len(dtype, &tensor.shape);
    Ok((block, len.map_err(|error| error.in_tensor(&tensor.name))?))
}

/// A counter whose total, if it is not zero, becomes a note.
fn count_overflows(name: &Name, dtype: Type, notes: &mut Notes) -> Arc<AtomicU64> {
    let counter = Arc::new(AtomicU64::new(0));
    let (name, total) = (name.clone(), counter.clone());
    let advice = match dtype {
        Type::F32 => "f64",
        Type::BF16 => "f32",
        _ => "bf16",
    };
    notes.push_finding(move || {
        let count = total.load(Ordering::Relaxed);
        (count > 0).then(|| {
            format!("tensor '{name}': {count} values overflowed {dtype}; {advice} holds them")
        })
    });
    counter
}

/// `f64` values as `f32`, counting those that become infinite on the way.
fn narrowed(part: &Part, overflows: Arc<AtomicU64>) -> Values {
    let part = part.clone();
    Values::from_fn(part.len / 8, move |start, out| {
        let mut stored = Scratch::new(8 * out.len());
        part.read_at(8 * start, stored.bytes())?;
        codec::decode(Type::F64, stored.bytes(), out)?;
        let wide = stored.bytes().as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
        let lost =
            wide.zip(&*out).filter(|(wide, narrow)| wide.is_finite() && narrow.is_infinite());
        overflows.fetch_add(lost.count() as u64, Ordering::Relaxed);
        Ok(())
    })
}

/// The magnitudes that round past the type's largest finite value. Infinity is one of them for a
/// type that lacks it.
fn overflowing(dtype: Type) -> Option<(f32, f32)> {
    match dtype {
        Type::BF16 => Some((f32::from_bits(0x7f7f_8000), f32::MAX)),
        Type::F16 => Some((65520.0, f32::MAX)),
        Type::F8_E4M3 => Some((464_f32.next_up(), f32::INFINITY)),
        Type::F8_E4M3FNUZ => Some((248.0, f32::INFINITY)),
        Type::F8_E5M2 => Some((61440.0, f32::MAX)),
        Type::F8_E5M2FNUZ => Some((61440.0, f32::INFINITY)),
        _ => None,
    }
}

struct Overflows {
    /// The least and the greatest.
    magnitudes: (f32, f32),
    count: Arc<AtomicU64>,
}

struct Encoder {
    name: Name,
    values: Values,
    dtype: Type,
    block: Block,
    overflows: Option<Overflows>,
}

impl Encoder {
    fn encode_piece(&self, start: u64, out: &mut [u8]) -> Result<()> {
        let mut scratch = Scratch::for_floats(out.len() / self.block.bytes * self.block.elements);
        let values = scratch.floats();
        self.values.read(start, values)?;
        if let Some(Overflows { magnitudes: (least, greatest), count }) = &self.overflows {
            let too_large = |value: &f32| (value.abs() >= *least) & (value.abs() <= *greatest);
            let found: u32 = values.iter().map(|value| u32::from(too_large(value))).sum();
            count.fetch_add(found.into(), Ordering::Relaxed);
        }
        codec::encode(self.dtype, values, out)?;
        codec::check_range(self.dtype, values, out)
    }
}

impl Fill for Encoder {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.values.inputs(stretch, inputs);
    }

    fn granule(&self) -> usize {
        self.block.bytes
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let Block { elements, bytes } = self.block;
        let starts = (offset / bytes as u64 * elements as u64..).step_by(PIECE);
        starts
            .zip(out.chunks_mut(PIECE / elements * bytes))
            .try_for_each(|(start, piece)| self.encode_piece(start, piece))
            .map_err(|error| error.in_tensor(&self.name))
    }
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
