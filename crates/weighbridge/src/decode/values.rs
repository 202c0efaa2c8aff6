//! A tensor's values as row-major `f32`, whatever it is stored as.

use std::sync::Arc;

use super::dequantize;
use super::elements::Elements;
use crate::codec;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Data, Fill, Inputs, Layout, Name, Part, Stretch, Tensor, Type};

/// Values are produced in pieces of about this many, so that each step finds the last one's output
/// in cache.
pub(crate) const PIECE: usize = 32 << 10;

type Produce = dyn Fn(u64, &mut [f32]) -> Result<()> + Send + Sync;

/// A lazy sequence of `f32`, readable at any position.
#[derive(Clone)]
pub(crate) struct Values {
    len: u64,
    produce: Arc<Produce>,
    /// The parts that are known to be read in step with the values.
    parts: Box<[Part]>,
}

impl Values {
    /// `produce(start, out)` writes the values from index `start` on. It is given any range within
    /// `len` that is not empty, of at most [`PIECE`] values.
    pub(crate) fn from_fn(
        len: u64,
        produce: impl Fn(u64, &mut [f32]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { len, produce: Arc::new(produce), parts: Box::default() }
    }

    /// Says that the values come from `parts`, each read from front to back.
    pub(crate) fn reading(self, parts: &[Part]) -> Self {
        Self { parts: parts.into(), ..self }
    }

    /// The values of `tensor`, or an error if nothing here can decode them.
    pub(crate) fn of(tensor: &Tensor) -> Result<Self> {
        let values = match (&tensor.layout, tensor.quantization) {
            (_, Some(scheme)) => dequantize::dequantized(tensor, scheme),
            (Layout::RowMajor, _) if tensor.dtype == Type::TQ2_0_FX4 => {
                super::folded::values(tensor)
            }
            (Layout::RowMajor, _) => Self::of_part(tensor.data()?, tensor.elements()),
            (Layout::BitPlanes, _) => super::trits::values(tensor),
            _ => Elements::of(tensor).and_then(Elements::into_values),
        };
        values.map(|values| values.reading(tensor.parts())).map_err(|e| e.in_tensor(&tensor.name))
    }

    /// The first `len` values of `part`, in storage order.
    pub(crate) fn of_part(part: &Part, len: u64) -> Result<Self> {
        let dtype = part.dtype;
        if dtype.block().is_none() || !codec::can_decode(dtype) {
            let message = || format!("cannot decode type {dtype}");
            let stored = Elements::stored(part, len);
            return stored
                .map_err(|_| Error::unsupported("codec.no_decoder", message()))?
                .into_values();
        }
        if let (Data::Extent { source, offset }, None, None) = (&part.data, part.rule, &part.owner)
        {
            // A third of a part's size, and a large checkpoint has 100,000 of these.
            let (source, offset, bytes) = (source.clone(), *offset, part.len);
            return Ok(Self::from_fn(len, move |start, out| {
                decode_range(&Part::extent(dtype, &source, offset, bytes), start, out)
            }));
        }
        let part = part.clone();
        Ok(Self::from_fn(len, move |start, out| decode_range(&part, start, out)))
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// Fills `out` with the values from index `start` on.
    pub(crate) fn read(&self, mut start: u64, out: &mut [f32]) -> Result<()> {
        if start.checked_add(out.len() as u64).is_none_or(|end| end > self.len) {
            let (wanted, len) = (out.len(), self.len);
            return Err(Error::invalid(format!("cannot read {wanted} values at {start} of {len}")));
        }
        for piece in out.chunks_mut(PIECE) {
            (self.produce)(start, piece)?;
            start += piece.len() as u64;
        }
        Ok(())
    }

    /// Reads all values into memory. For small tensors, such as scales.
    pub(crate) fn to_vec(&self) -> Result<Vec<f32>> {
        let mut values = crate::io::zeroed(self.len)?;
        self.read(0, &mut values)?;
        Ok(values)
    }

    /// Applies `change(start, values)` to each range as it is read.
    pub(crate) fn map(self, change: impl Fn(u64, &mut [f32]) + Send + Sync + 'static) -> Self {
        let parts = self.parts.clone();
        let changed = Self::from_fn(self.len, move |start, out| {
            self.read(start, out)?;
            change(start, out);
            Ok(())
        });
        changed.reading(&parts)
    }

    /// The values as an `f32` part, to make a tensor of.
    pub(crate) fn into_part(self) -> Result<Part> {
        let len = Tensor::dense_byte_len(Type::F32, &[self.len])?;
        Ok(Part::computed(Type::F32, len, self))
    }
}

impl Fill for Values {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.parts.iter().for_each(|part| part.inputs(stretch.of(part), inputs));
    }

    fn granule(&self) -> usize {
        4
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        if let Ok(aligned) = bytemuck::try_cast_slice_mut(out) {
            return self.read(offset / 4, aligned);
        }
        for (start, piece) in (offset / 4..).step_by(PIECE).zip(out.chunks_mut(4 * PIECE)) {
            let mut aligned = Scratch::new(piece.len());
            self.read(start, aligned.floats())?;
            piece.copy_from_slice(aligned.bytes());
        }
        Ok(())
    }
}

fn decode_range(part: &Part, start: u64, out: &mut [f32]) -> Result<()> {
    if part.dtype == Type::F32 {
        return part.read_at(start * 4, bytemuck::cast_slice_mut(out));
    }
    let block = part.dtype.block().expect("a type with a decoder has blocks");
    let skip = (start % block.elements as u64) as usize;
    let blocks = (skip + out.len()).div_ceil(block.elements);
    let offset = start / block.elements as u64 * block.bytes as u64;
    let mut stored = Scratch::new(blocks * block.bytes);
    // Types narrower than a byte may end inside their last block.
    let present = match part.dtype.is_quantized() || block.elements == 1 {
        true => stored.bytes().len(),
        false => part.len.saturating_sub(offset).min(stored.bytes().len() as u64) as usize,
    };
    part.read_checked(offset, &mut stored.bytes()[..present])?;
    stored.bytes()[present..].fill(0);
    if blocks * block.elements == out.len() {
        return codec::decode(part.dtype, stored.bytes(), out);
    }
    let mut whole = Scratch::for_floats(blocks * block.elements);
    codec::decode(part.dtype, stored.bytes(), whole.floats())?;
    out.copy_from_slice(&whole.floats()[skip..][..out.len()]);
    Ok(())
}

/// An `f32` tensor whose `produce(row, first_column, out)` is given ranges within one row. Rows are
/// counted across all outer axes.
pub(crate) fn from_rows(
    name: &Name,
    shape: Vec<u64>,
    produce: impl Fn(u64, u64, &mut [f32]) -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    let len = Tensor::dense_byte_len(Type::F32, &shape)? / 4;
    let (columns, label) = (shape.last().copied().unwrap_or(1), name.clone());
    let values = Values::from_fn(len, move |mut start, mut out| {
        while !out.is_empty() {
            let in_row = (columns - start % columns).min(out.len() as u64);
            let (piece, rest) = out.split_at_mut(in_row as usize);
            produce(start / columns, start % columns, piece).map_err(|e| e.in_tensor(&label))?;
            (start, out) = (start + in_row, rest);
        }
        Ok(())
    });
    Ok(Tensor::dense(name.clone(), shape, values.into_part()?))
}
