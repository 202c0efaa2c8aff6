//! Moving stored bytes without decoding them: reordering rows, slicing and joining.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Fill, Inputs, Part, Stretch, Tensor, Type};

/// A group of rows up to this size is read in one piece, however its rows are ordered.
const LARGEST_SPAN: u64 = 1 << 20;

/// A tensor of `rows` entries along the first axis, whose entry `i` is entry `source_row(i)` of
/// `tensor`.
pub(crate) fn gather_rows(
    tensor: &Tensor,
    rows: u64,
    source_row: impl Fn(u64) -> u64 + Send + Sync + 'static,
) -> Result<Tensor> {
    let Some((_, inner)) = tensor.shape.split_first() else {
        return Err(Error::invalid("a scalar has no rows").in_tensor(&tensor.name));
    };
    let run = byte_len(tensor, inner)?;
    let shape = [&[rows], inner].concat();
    gather(tensor, shape, run, move |row| source_row(row).saturating_mul(run))
}

/// The box that `ranges` cuts from the leading axes. The other axes stay whole.
pub(crate) fn slice(tensor: &Tensor, ranges: &[Range<u64>]) -> Result<Tensor> {
    let whole = tensor.shape.clone();
    let fits = |(range, &axis): (&Range<u64>, &u64)| range.start <= range.end && range.end <= axis;
    if ranges.len() > whole.len() || !ranges.iter().zip(&whole).all(fits) {
        let error = Error::invalid(format!("{ranges:?} is no slice of shape {whole:?}"));
        return Err(error.with_rule("slice.range").in_tensor(&tensor.name));
    }
    let Some(last_cut) = ranges.iter().zip(&whole).rposition(|(range, &axis)| *range != (0..axis))
    else {
        return Ok(tensor.clone());
    };
    let mut shape = whole.clone();
    ranges.iter().zip(&mut shape).for_each(|(range, axis)| *axis = range.end - range.start);

    // Everything from the last cut axis inward is one run of bytes.
    let run = byte_len(tensor, &shape[last_cut..])?;
    let stride = byte_len(tensor, &whole[last_cut..])?;
    let before = byte_len(tensor, &[&[ranges[last_cut].start], &whole[last_cut + 1..]].concat())?;
    let outer = ranges[..last_cut].to_vec();
    gather(tensor, shape, run, move |mut index| {
        let (mut offset, mut stride) = (before, stride);
        for (range, axis) in outer.iter().zip(&whole).rev() {
            let len = range.end - range.start;
            offset += (range.start + index % len) * stride;
            index /= len;
            stride *= axis;
        }
        offset
    })
}

/// The bytes of `tensors` one after another, under `name` and `shape`. They must share one type.
pub(crate) fn concatenate(name: &str, shape: Vec<u64>, tensors: &[Tensor]) -> Result<Tensor> {
    let mut joined = Joined { parts: Vec::new(), ends: Vec::new() };
    let mut len = 0_u64;
    for tensor in tensors {
        len = len.saturating_add(tensor.data()?.len);
        joined.parts.push(tensor.data()?.clone());
        joined.ends.push(len);
    }
    let dtype = tensors.first().map(Tensor::dtype).filter(|&dtype| {
        tensors.iter().all(|tensor| tensor.dtype == dtype)
            && Tensor::dense_byte_len(dtype, &shape).is_ok_and(|expected| expected == len)
    });
    let dtype = dtype.ok_or_else(|| {
        let message = format!("its pieces differ in type or do not make up {shape:?}");
        Error::malformed("tensor.pieces", message).in_tensor(name)
    })?;
    Ok(Tensor::dense(name, shape, Part::computed(dtype, len, joined)))
}

/// The size of a run of `tensor`'s elements, which must be whole blocks.
fn byte_len(tensor: &Tensor, shape: &[u64]) -> Result<u64> {
    if tensor.dtype == Type::TQ2_0_FX4 {
        let error = Error::invalid(format!("{} blocks span several rows", tensor.dtype));
        let hint = "decode the tensor first";
        return Err(error.with_rule("slice.alignment").with_hint(hint).in_tensor(&tensor.name));
    }
    Tensor::dense_byte_len(tensor.dtype, shape).map_err(|error| {
        let hint = "cut between blocks, or decode the tensor first";
        error.with_rule("slice.alignment").with_hint(hint).in_tensor(&tensor.name)
    })
}

fn gather(
    tensor: &Tensor,
    shape: Vec<u64>,
    run: u64,
    run_offset: impl Fn(u64) -> u64 + Send + Sync + 'static,
) -> Result<Tensor> {
    let len = byte_len(tensor, &shape)?;
    let runs = Runs { source: tensor.data()?.clone(), run, run_offset };
    let gathered = tensor.with_data(Part::computed(tensor.dtype, len, runs));
    Ok(Tensor { shape, ..gathered })
}

/// Runs of `run` bytes, each from its own offset in `source`.
struct Runs<F> {
    source: Part,
    run: u64,
    run_offset: F,
}

impl<F: Fn(u64) -> u64> Runs<F> {
    /// The source offset and length of each stretch that makes up `range` of the output.
    fn stretches(&self, range: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
        (range.start / self.run..range.end.div_ceil(self.run)).map(move |index| {
            let run_start = index * self.run;
            let (start, end) = (run_start.max(range.start), (run_start + self.run).min(range.end));
            ((self.run_offset)(index).saturating_add(start - run_start), (end - start) as usize)
        })
    }

    /// The least range of the source that holds all of `range` of the output.
    fn span(&self, range: Range<u64>) -> Range<u64> {
        let (low, high) = self.stretches(range).fold((u64::MAX, 0), |(low, high), (at, len)| {
            (low.min(at), high.max(at.saturating_add(len as u64)))
        });
        low..high
    }

    fn fill_piece(&self, offset: u64, mut out: &mut [u8]) -> Result<()> {
        let range = offset..offset + out.len() as u64;
        let Range { start: low, end: high } = self.span(range.clone());
        if range.start / self.run == (range.end - 1) / self.run {
            return self.source.read_at(low, out);
        }
        let mut span = (high - low <= LARGEST_SPAN).then(|| Scratch::new((high - low) as usize));
        if let Some(span) = &mut span {
            self.source.read_at(low, span.bytes())?;
        }
        for (at, len) in self.stretches(range) {
            let (stretch, rest) = out.split_at_mut(len);
            match &mut span {
                Some(span) => stretch.copy_from_slice(&span.bytes()[(at - low) as usize..][..len]),
                None => self.source.read_at(at, stretch)?,
            }
            out = rest;
        }
        Ok(())
    }
}

impl<F: Fn(u64) -> u64 + Send + Sync> Fill for Runs<F> {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.source.inputs(self.span(stretch.start..stretch.end), inputs);
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let piece_len = LARGEST_SPAN as usize / 2;
        let offsets = (offset..).step_by(piece_len);
        offsets
            .zip(out.chunks_mut(piece_len))
            .try_for_each(|(at, piece)| self.fill_piece(at, piece))
    }
}

struct Joined {
    parts: Vec<Part>,
    ends: Vec<u64>,
}

impl Fill for Joined {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        let first = self.ends.partition_point(|&end| end <= stretch.start);
        let starts =
            self.parts.iter().zip(&self.ends).skip(first).map(|(part, end)| (part, end - part.len));
        for (part, start) in starts.take_while(|(_, start)| *start < stretch.end) {
            part.inputs(stretch.start.saturating_sub(start)..stretch.end - start, inputs);
        }
    }

    fn fill(&self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let index = self.ends.partition_point(|&end| end <= offset);
            let (part, left) = (&self.parts[index], self.ends[index] - offset);
            let (piece, rest) = out.split_at_mut(left.min(out.len() as u64) as usize);
            part.read_at(part.len - left, piece)?;
            offset += piece.len() as u64;
            out = rest;
        }
        Ok(())
    }
}
