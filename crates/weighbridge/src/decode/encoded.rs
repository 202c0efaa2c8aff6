//! Values as a part of another type, rounded once.

use std::sync::Arc;

use super::{PIECE, Values};
use crate::codec::{self, FEEDBACK_ROWS, Feedback};
use crate::error::{Error, Result};
use crate::io::{Cached, Scratch};
use crate::model::{Block, Fill, Inputs, Name, Part, Stretch, Tensor, Type};

/// A weighted row is encoded in one piece, which must stay small.
pub(crate) const LONGEST_WEIGHTED_ROW: u64 = 1 << 20;

/// What a cast to a float type does about NaN and infinity. No block type takes either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) enum NonFinite {
    /// They pass, and a value that is too large becomes what the type makes of it.
    Allow,
    /// Those of the source pass, as a mask needs. A value that is too large is an error.
    Carry,
    /// Any is an error, as in `llama-quantize`.
    Refuse,
}

/// Turns the values of one tensor into a type.
#[derive(Clone)]
pub(crate) struct Encoder {
    name: Name,
    dtype: Type,
    block: Block,
    non_finite: NonFinite,
    row_len: u64,
    matrix_len: u64,
    /// One for each column of each matrix in the stack.
    importances: Option<Values>,
    /// With it, errors are fed back along each row.
    correlation: Option<(Values, Arc<Cached<Feedback>>)>,
}

impl Encoder {
    pub(crate) fn new(tensor: &Tensor, dtype: Type, non_finite: NonFinite) -> Result<Self> {
        let Some(block) = dtype.block().filter(|_| codec::can_encode(dtype)) else {
            let message = format!("cannot encode type {dtype}");
            return Err(Error::unsupported("codec.no_encoder", message).in_tensor(&tensor.name));
        };
        Tensor::dense_byte_len(dtype, &tensor.shape).map_err(|e| e.in_tensor(&tensor.name))?;
        let (name, row_len) = (tensor.name.clone(), tensor.row_len());
        let matrix_len = tensor.shape.iter().rev().take(2).product();
        Ok(Self {
            name,
            dtype,
            block,
            non_finite,
            row_len,
            matrix_len,
            importances: None,
            correlation: None,
        })
    }

    /// Spends precision by `importances`. It then takes whole rows, since ggml's weights for a
    /// block depend on the variance of its row.
    pub(crate) fn weighted(self, importances: Values) -> Result<Self> {
        if self.row_len > LONGEST_WEIGHTED_ROW {
            let message = format!("a weighted row may have at most {LONGEST_WEIGHTED_ROW} values");
            return Err(Error::over_limit("quantize.row", message).in_tensor(&self.name));
        }
        Ok(Self { importances: Some(importances), ..self })
    }

    /// Lets later blocks of a weighted row make up for earlier ones. `factor` has the same number of
    /// values for each column: the low-rank part of the inputs' correlation.
    pub(crate) fn with_feedback(self, factor: Values) -> Self {
        Self { correlation: Some((factor, Arc::default())), ..self }
    }

    /// A part that encodes `values` as it is read.
    pub(crate) fn part(&self, values: Values) -> Result<Part> {
        if self.dtype == Type::F32 && self.non_finite != NonFinite::Refuse {
            return values.into_part();
        }
        let len = Tensor::dense_byte_len(self.dtype, &[values.len()])?;
        Ok(Part::computed(self.dtype, len, Encoded { encoder: self.clone(), values }))
    }

    /// Encodes `values`, the first of which has the index `start` in the tensor.
    pub(crate) fn encode(&self, start: u64, values: &[f32], out: &mut [u8]) -> Result<()> {
        let encoded = match &self.importances {
            Some(importances) => self.encode_weighted(importances, start, values, out),
            None => self.check(values).and_then(|()| codec::encode(self.dtype, values, out)),
        };
        let checked = encoded.and_then(|()| codec::check_range(self.dtype, values, out));
        checked.map_err(|error| error.in_tensor(&self.name))
    }

    fn encode_weighted(
        &self,
        importances: &Values,
        mut start: u64,
        mut values: &[f32],
        mut out: &mut [u8],
    ) -> Result<()> {
        let mut columns = Scratch::for_floats(self.row_len as usize);
        while !values.is_empty() {
            let len = values.len().min((self.matrix_len - start % self.matrix_len) as usize);
            let (rows, later) = values.split_at(len);
            let (bytes, rest) = out.split_at_mut(len / self.block.elements * self.block.bytes);
            importances.read(start / self.matrix_len * self.row_len, columns.floats())?;
            match &self.correlation {
                None => codec::encode_weighted(self.dtype, rows, columns.floats(), bytes)?,
                Some((factor, gains)) => {
                    let gains = gains.get(0, || {
                        let rank = (factor.len() / self.row_len) as usize;
                        let gains = Feedback::new(&factor.to_vec()?, rank, self.block.elements)?;
                        let len = gains.byte_len();
                        Ok((gains, len))
                    })?;
                    to_scales(columns.floats());
                    gains.encode((self.dtype, self.block), rows, columns.floats(), bytes)?;
                }
            }
            (start, values, out) = (start + len as u64, later, rest);
        }
        Ok(())
    }

    fn check(&self, values: &[f32]) -> Result<()> {
        if self.non_finite == NonFinite::Allow || self.dtype.is_quantized() {
            return Ok(());
        }
        if self.non_finite == NonFinite::Refuse {
            check_finite(values)?;
        }
        let Some((least, greatest)) = overflowing(self.dtype) else { return Ok(()) };
        let found = find(values, |value| (value.abs() >= least) & (value.abs() <= greatest));
        found.map_or(Ok(()), |value| Err(too_large(value.into(), self.dtype)))
    }
}

/// Mean squares become their roots, relative to the median. A floor keeps a column that calibration
/// found idle from taking on the errors of all others.
fn to_scales(importances: &mut [f32]) {
    let (mut sorted, middle) = (importances.to_vec(), importances.len() / 2);
    let median = *sorted.select_nth_unstable_by(middle, f32::total_cmp).1;
    let typical = median.max(1e-9 * importances.iter().copied().fold(f32::MIN_POSITIVE, f32::max));
    importances.iter_mut().for_each(|value| *value = (*value / typical + 0.01).sqrt());
}

impl Values {
    /// The values of `tensor`, ready for an [`Encoder`]. Narrowing an `f64` can overflow too.
    pub(crate) fn to_encode(tensor: &Tensor, non_finite: NonFinite) -> Result<Self> {
        let stored = tensor.data().ok().filter(|part| part.dtype == Type::F64).cloned();
        let Some(stored) = stored.filter(|_| non_finite != NonFinite::Allow) else {
            return Self::of(tensor);
        };
        let name = tensor.name.clone();
        let values = Self::from_fn(tensor.elements(), move |start, out| {
            let mut bytes = Scratch::new(8 * out.len());
            stored.read_at(8 * start, bytes.bytes())?;
            codec::decode(Type::F64, bytes.bytes(), out)?;
            let wide = bytes.bytes().as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
            let lost =
                wide.zip(&*out).find(|(wide, narrow)| wide.is_finite() && !narrow.is_finite());
            lost.map_or(Ok(()), |(wide, _)| Err(too_large(wide, Type::F32).in_tensor(&name)))
        });
        Ok(values.reading(tensor.parts()))
    }
}

pub(crate) fn check_finite(values: &[f32]) -> Result<()> {
    find(values, |value| !value.is_finite()).map_or(Ok(()), |value| {
        Err(Error::refused("cast.non_finite", format!("it holds {value}, so the model cannot run")))
    })
}

/// The first of `values` that is wrong. The fold vectorises, and the search does not.
fn find(values: &[f32], is_wrong: impl Fn(f32) -> bool) -> Option<f32> {
    let has_any = values.iter().fold(false, |any, &value| any | is_wrong(value));
    has_any.then(|| values.iter().copied().find(|&value| is_wrong(value)))?
}

fn too_large(value: f64, dtype: Type) -> Error {
    let wider = match dtype {
        Type::F32 => "f64",
        Type::BF16 => "f32",
        _ => "bf16",
    };
    Error::refused("cast.overflow", format!("the value {value:e} is too large for {dtype}"))
        .with_hint(format!("choose a type with a wider range, such as {wider}"))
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

struct Encoded {
    encoder: Encoder,
    values: Values,
}

impl Encoded {
    /// The least that is encoded at once: a block, or a row if it is weighted.
    fn unit(&self) -> Block {
        let Encoder { block, row_len, importances, .. } = &self.encoder;
        let blocks =
            importances.as_ref().map_or(1, |_| (*row_len as usize / block.elements).max(1));
        Block { elements: blocks * block.elements, bytes: blocks * block.bytes }
    }
}

impl Fill for Encoded {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.values.inputs(stretch, inputs);
    }

    fn granule(&self) -> usize {
        self.unit().bytes
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let Block { elements, bytes } = self.unit();
        // Rows may not fill the encoder's vectors, so more of them make less waste.
        let piece = if self.encoder.importances.is_some() { 2 * PIECE } else { PIECE };
        let least = if self.encoder.correlation.is_some() { FEEDBACK_ROWS / 2 } else { 1 };
        let units = piece.div_ceil(elements).max(least);
        let starts = (offset / bytes as u64 * elements as u64..).step_by(units * elements);
        for (start, out) in starts.zip(out.chunks_mut(units * bytes)) {
            let mut values = Scratch::for_floats(out.len() / bytes * elements);
            self.values
                .read(start, values.floats())
                .map_err(|e| e.in_tensor(&self.encoder.name))?;
            self.encoder.encode(start, values.floats(), out)?;
        }
        Ok(())
    }
}
