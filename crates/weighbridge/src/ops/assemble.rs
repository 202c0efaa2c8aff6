//! One tensor from the boxes of it that several processes saved.
//!
//! The boxes must cover the tensor exactly once, in bands along each axis in turn, as every
//! sharding of PyTorch does.

use super::concatenate;
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Digest, DigestAlgorithm, Fill, Inputs, Part, Stretch, Tensor, Type};

/// So much of the output is made at a time, to stay in cache.
const STEP: usize = 512 << 10;

/// A box of a tensor.
pub(crate) struct Piece {
    pub(crate) tensor: Tensor,
    /// The index of its first element in the whole.
    pub(crate) origin: Vec<u64>,
    /// Who saved it, such as `rank 3`.
    pub(crate) holder: String,
}

/// The tensor that `pieces` make up. A gap or an overlap is refused, naming the holders.
pub(crate) fn assemble(name: &str, dtype: Type, shape: &[u64], pieces: &[Piece]) -> Result<Tensor> {
    let build = || {
        let len = Tensor::dense_byte_len(dtype, shape).map_err(|e| e.into_malformed(MISFIT))?;
        let mut pieces = Vec::from_iter(pieces.iter().filter(|piece| piece.tensor.elements() > 0));
        pieces.iter().try_for_each(|piece| piece.check_within(dtype, shape))?;
        match len {
            0 => Ok(Tensor::dense(name, shape.to_vec(), Part::inline(dtype, []))),
            _ => Ok(join(shape, 0, &mut pieces)?.renamed(name)),
        }
    };
    build().map_err(|error: Error| error.in_tensor(name))
}

const MISFIT: &str = "pieces.misfit";

impl Piece {
    fn check_within(&self, dtype: Type, shape: &[u64]) -> Result<()> {
        let Self { tensor, origin, holder } = self;
        let ends = origin.iter().zip(&tensor.shape).map(|(start, len)| start.saturating_add(*len));
        let is_within = [origin.len(), tensor.shape.len()] == [shape.len(); 2]
            && ends.zip(shape).all(|(end, &axis)| end <= axis);
        if is_within && tensor.dtype == dtype {
            return Ok(());
        }
        let own = format!("{} {:?} at {origin:?}", tensor.dtype, tensor.shape);
        let message = format!("the piece of {holder}, {own}, does not fit in {dtype} {shape:?}");
        Err(Error::malformed(MISFIT, message))
    }
}

/// Joins `pieces`, which agree on the axes before `axis`, along that one and all later ones.
fn join(shape: &[u64], axis: usize, pieces: &mut [&Piece]) -> Result<Tensor> {
    let overlap = |a: &Piece, b: &Piece| {
        let message = format!("the pieces of {} and {} overlap", a.holder, b.holder);
        Error::malformed("pieces.overlap", message)
    };
    let gap = |start: u64, end: u64, beside: &Piece| {
        let beside = &beside.holder;
        let message =
            format!("a piece is missing beside that of {beside}: {start}..{end} of axis {axis}");
        Error::malformed("pieces.missing", message)
    };
    match *pieces {
        [] => return Err(Error::malformed("pieces.missing", "no rank has a piece of it")),
        [only] if axis == shape.len() => return Ok(only.tensor.clone()),
        [a, b, ..] if axis == shape.len() => return Err(overlap(a, b)),
        _ => {}
    }
    let span = |piece: &Piece| (piece.origin[axis], piece.origin[axis] + piece.tensor.shape[axis]);
    pieces.sort_by_key(|piece| span(piece));
    let (mut bands, mut covered, mut previous) = (Vec::new(), 0, pieces[0]);
    for band in pieces.chunk_by_mut(|a, b| span(a) == span(b)) {
        let (start, end) = span(band[0]);
        if start < covered {
            return Err(overlap(previous, band[0]));
        }
        if start > covered {
            return Err(gap(covered, start, previous));
        }
        (covered, previous) = (end, band[0]);
        bands.push(join(shape, axis + 1, band)?);
    }
    if covered < shape[axis] {
        return Err(gap(covered, shape[axis], previous));
    }
    if bands.len() == 1 { Ok(bands.remove(0)) } else { side_by_side(&bands, axis, shape[axis]) }
}

/// `bands` in a row along `axis`, whose lengths there add up to `len`.
fn side_by_side(bands: &[Tensor], axis: usize, len: u64) -> Result<Tensor> {
    let bands = bands.iter().map(|band| Ok(band.unstrided()?.into_owned()));
    let bands: Vec<_> = bands.collect::<Result<_>>()?;
    let (name, dtype, mut shape) = (bands[0].name(), bands[0].dtype, bands[0].shape.clone());
    shape[axis] = len;
    if shape[..axis].iter().all(|&outer| outer == 1) {
        let joined = concatenate(name, shape, &bands)?;
        let mut part = joined.data()?.clone().with_digest(joined_crc(&bands));
        part.owner = Some(joined.name.clone().into());
        return Ok(joined.with_data(part));
    }
    let mut interleaved = Interleaved { columns: Vec::new(), row: 0 };
    for band in &bands {
        let run = Tensor::dense_byte_len(dtype, &band.shape[axis..])?;
        interleaved.columns.push(Column {
            part: band.data()?.clone(),
            start: interleaved.row,
            run,
        });
        interleaved.row += run;
    }
    let part = Part::computed(dtype, Tensor::dense_byte_len(dtype, &shape)?, interleaved);
    Ok(Tensor::dense(name, shape, part))
}

/// The CRC-32 of `bands` end to end, if each states its own. With it, a copy checks the bytes as
/// they go by, and need not read them twice.
fn joined_crc(bands: &[Tensor]) -> Option<Digest> {
    let mut whole = crc32fast::Hasher::new();
    for part in bands.iter().flat_map(Tensor::parts) {
        (part.stated_algorithm()? == DigestAlgorithm::CRC32).then_some(())?;
        let crc = u32::from_str_radix(part.digest()?.hex(), 16).ok()?;
        whole.combine(&crc32fast::Hasher::new_with_initial_len(crc, part.len));
    }
    Some(Digest::crc32(whole.finalize()))
}

/// Rows of `row` bytes, each with one run from every column.
struct Interleaved {
    columns: Vec<Column>,
    row: u64,
}

struct Column {
    part: Part,
    /// Where its run starts in a row.
    start: u64,
    run: u64,
}

impl Column {
    /// How many of its bytes come before `offset` of the output.
    fn before(&self, offset: u64, row: u64) -> u64 {
        offset / row * self.run + (offset % row).saturating_sub(self.start).min(self.run)
    }
}

impl Fill for Interleaved {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        for column in &self.columns {
            let [start, end] = [stretch.start, stretch.end].map(|at| column.before(at, self.row));
            column.part.inputs(start..end, inputs);
        }
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let mut buffer = Scratch::new(out.len().min(STEP));
        for (offset, out) in (offset..).step_by(STEP).zip(out.chunks_mut(STEP)) {
            for column in &self.columns {
                let mut at = column.before(offset, self.row);
                let len = column.before(offset + out.len() as u64, self.row) - at;
                let bytes = &mut buffer.bytes()[..len as usize];
                column.part.read_at(at, bytes)?;
                let mut bytes = &*bytes;
                while !bytes.is_empty() {
                    let (row, within) = (at / column.run, at % column.run);
                    let len = (column.run - within).min(bytes.len() as u64) as usize;
                    let to = (row * self.row + column.start + within - offset) as usize;
                    out[to..][..len].copy_from_slice(&bytes[..len]);
                    (bytes, at) = (&bytes[len..], at + len as u64);
                }
            }
        }
        Ok(())
    }
}
