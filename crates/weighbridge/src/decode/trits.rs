//! A matrix's trits in row-major order, whatever they are packed as, and their packings.

use std::sync::Arc;

use crate::decode::{PIECE, Values};
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::planes::{self, BEAT_BYTES, BEAT_COLUMNS};
use crate::model::{Data, Fill, Name, Part, Tensor, Type};

type Produce = dyn Fn(u64, &mut [i8]) -> Result<()> + Send + Sync;

/// A lazy sequence of -1, 0 and 1, readable at any position.
#[derive(Clone)]
pub(crate) struct Trits {
    name: Name,
    rows: u64,
    columns: u64,
    produce: Arc<Produce>,
}

/// The 2-bit code of each of -1, 0 and 1.
pub(crate) type Codes = [u8; 3];

/// `trit + 1`.
pub(crate) const OFFSET_CODES: Codes = [0, 1, 2];

/// Replaces 2-bit codes, read `from` a part, by their trits. The fourth code is an error.
pub(crate) fn decode_in_place(codes: Codes, fields: &mut [i8], from: &Part) -> Result<()> {
    let [minus, zero, plus] = codes.map(|code| code as i8);
    // The four codes add up to 6.
    let unused = 6 - minus - zero - plus;
    if fields.iter().fold(false, |any, &field| any | (field == unused)) {
        let message = format!("it has the code {unused:02b}, which stands for no ternary weight");
        let error = Error::malformed("ternary.code", message);
        return Err(match &from.data {
            Data::Extent { source, .. } => error.in_file(source),
            _ => error,
        });
    }
    fields
        .iter_mut()
        .for_each(|field| *field = i8::from(*field == plus) - i8::from(*field == minus));
    Ok(())
}

impl Trits {
    /// `produce(start, out)` is given ranges within the matrix, of 1 to [`PIECE`] trits.
    pub(crate) fn from_fn(
        name: &Name,
        [rows, columns]: [u64; 2],
        produce: impl Fn(u64, &mut [i8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.clone(), rows, columns, produce: Arc::new(produce) }
    }

    /// `classify(values, trits)` turns each run of `values` into trits.
    pub(crate) fn of_values(
        name: &Name,
        shape: [u64; 2],
        values: Values,
        classify: impl Fn(&[f32], &mut [i8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::from_fn(name, shape, move |start, out| {
            let mut scratch = Scratch::for_floats(out.len());
            values.read(start, scratch.floats())?;
            classify(scratch.floats(), out)
        })
    }

    /// From 2-bit codes over the flattened matrix, the lowest bits of a byte first.
    pub(crate) fn of_codes(name: &Name, shape: [u64; 2], packed: Part, codes: Codes) -> Self {
        Self::from_fn(name, shape, move |start, out| {
            let skip = (start % 4) as usize;
            let mut bytes = Scratch::new((skip + out.len()).div_ceil(4));
            packed.read_at(start / 4, bytes.bytes())?;
            let bytes = bytes.bytes();
            for (field, at) in out.iter_mut().zip(skip..) {
                *field = (bytes[at / 4] >> (at % 4 * 2) & 3) as i8;
            }
            decode_in_place(codes, out, &packed)
        })
    }

    /// From a matrix in bit planes, which are checked as they are read.
    pub(crate) fn of_planes(tensor: &Tensor, shape: [u64; 2]) -> Result<Self> {
        let stored = planes::checked(tensor)?;
        let columns = shape[1];
        Ok(Self::from_fn(&tensor.name, shape, move |start, mut out| {
            let first = beat_of(start, columns);
            let count = (beat_of(start + out.len() as u64 - 1, columns) + 1 - first) as usize;
            let mut scratch = Scratch::new(count * BEAT_BYTES);
            stored.read_at(first * BEAT_BYTES as u64, scratch.bytes())?;
            let mut column = start % columns;
            for beat in scratch.bytes().as_chunks().0 {
                let skip = column as usize % BEAT_COLUMNS;
                let len = (columns - column).min((BEAT_COLUMNS - skip).min(out.len()) as u64);
                let (run, rest) = out.split_at_mut(len as usize);
                match run.first_chunk_mut() {
                    Some(whole) => *whole = planes::unpack(beat),
                    None => run.copy_from_slice(&planes::unpack(beat)[skip..][..len as usize]),
                }
                column = if column + len == columns { 0 } else { column + len };
                out = rest;
            }
            Ok(())
        }))
    }

    pub(crate) fn len(&self) -> u64 {
        self.rows * self.columns
    }

    /// Gives `take` the `len` trits from `start` on: at most [`PIECE`].
    pub(crate) fn read<T>(
        &self,
        start: u64,
        len: usize,
        take: impl FnOnce(&[i8]) -> T,
    ) -> Result<T> {
        let mut scratch = Scratch::new(len);
        let trits = bytemuck::cast_slice_mut(scratch.bytes());
        (self.produce)(start, trits).map_err(|error| error.in_tensor(&self.name))?;
        Ok(take(trits))
    }

    pub(crate) fn into_planes(self) -> Result<Part> {
        let len = planes::byte_len(self.rows, self.columns).ok_or_else(|| {
            Error::over_limit("tensor.overflow", "its shape is too large").in_tensor(&self.name)
        })?;
        Ok(Part::computed(Type::TRIT, len, Planes(self)))
    }

    /// As blocks of `dtype`, each `bytes` long and made from `count` trits by `pack(trits, out)`.
    /// That is given many blocks at once. The last may lack trits.
    pub(crate) fn into_blocks(
        self,
        dtype: Type,
        (count, bytes): (usize, usize),
        pack: impl Fn(&[i8], &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Part {
        let len = self.len().div_ceil(count as u64) * bytes as u64;
        Part::computed(dtype, len, Blocks { trits: self, count, bytes, pack })
    }

    /// The inverse of [`of_codes`](Self::of_codes). Spare bits are zero.
    pub(crate) fn into_codes(self, dtype: Type, codes: Codes) -> Part {
        let byte = move |trits: &[i8]| {
            let code = |trit: i8| match trit {
                0 => codes[1],
                1 => codes[2],
                _ => codes[0],
            };
            trits.iter().rfold(0, |byte, &trit| byte << 2 | code(trit))
        };
        self.into_blocks(dtype, (4, 1), move |trits, out| {
            let (whole, rest) = trits.as_chunks::<4>();
            whole.iter().zip(&mut *out).for_each(|(trits, out)| *out = byte(trits));
            if let Some(last) = out.get_mut(whole.len()) {
                *last = byte(rest);
            }
            Ok(())
        })
    }
}

/// The number of the beat that holds trit `index`.
fn beat_of(index: u64, columns: u64) -> u64 {
    index / columns * planes::beats_per_row(columns) + index % columns / BEAT_COLUMNS as u64
}

struct Planes(Trits);

impl Fill for Planes {
    fn granule(&self) -> usize {
        BEAT_BYTES
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let columns = self.0.columns;
        let per_row = planes::beats_per_row(columns);
        let first_trit =
            |beat: u64| beat / per_row * columns + beat % per_row * BEAT_COLUMNS as u64;
        let mut number = offset / BEAT_BYTES as u64;
        for mut beats in out.as_chunks_mut().0.chunks_mut(PIECE / BEAT_COLUMNS) {
            let start = first_trit(number);
            number += beats.len() as u64;
            self.0.read(start, (first_trit(number) - start) as usize, |mut trits| {
                let mut left_in_row = columns - start % columns;
                while !trits.is_empty() {
                    let (run, later) = trits.split_at(left_in_row.min(trits.len() as u64) as usize);
                    let (packed, rest) = beats.split_at_mut(run.len().div_ceil(BEAT_COLUMNS));
                    planes::pack(run, packed);
                    (trits, beats, left_in_row) = (later, rest, columns);
                }
            })?;
        }
        Ok(())
    }
}

struct Blocks<F> {
    trits: Trits,
    count: usize,
    bytes: usize,
    pack: F,
}

impl<F: Fn(&[i8], &mut [u8]) -> Result<()> + Send + Sync> Fill for Blocks<F> {
    fn granule(&self) -> usize {
        self.bytes
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let starts = (offset / self.bytes as u64 * self.count as u64..).step_by(PIECE);
        for (start, piece) in starts.zip(out.chunks_mut(PIECE / self.count * self.bytes)) {
            let len =
                (self.trits.len() - start).min((piece.len() / self.bytes * self.count) as u64);
            self.trits.read(start, len as usize, |trits| (self.pack)(trits, piece))??;
        }
        Ok(())
    }
}

/// The values of a tensor in bit planes, of any rank.
pub(crate) fn values(tensor: &Tensor) -> Result<Values> {
    let columns = tensor.row_len();
    let trits = Trits::of_planes(tensor, [tensor.elements() / columns.max(1), columns])?;
    let tensor = tensor.clone();
    Ok(Values::from_fn(trits.len(), move |start, out| {
        let scale = planes::scale(&tensor)?;
        trits.read(start, out.len(), |trits| {
            out.iter_mut().zip(trits).for_each(|(value, &trit)| *value = f32::from(trit) * scale);
        })
    }))
}
