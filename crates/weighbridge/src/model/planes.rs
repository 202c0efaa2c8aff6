//! Ternary weights as bit planes (section 2.3 of `.trit`'s specification): their geometry,
//! packing and two invariants.
//!
//! A *beat* is 64 columns of one row: a `u64` that marks each +1, then one that marks each -1.

use super::{Data, Fill, Inputs, Layout, Name, Part, Stretch, Tensor, Type};
use crate::error::{Error, Result};

pub(crate) const BEAT_COLUMNS: usize = 64;
pub(crate) const BEAT_BYTES: usize = 16;

pub(crate) type Beat = [u8; BEAT_BYTES];

/// The positive and the negative plane.
#[inline]
pub(crate) fn split_beat(beat: &Beat) -> (u64, u64) {
    let both = u128::from_le_bytes(*beat);
    (both as u64, (both >> 64) as u64)
}

#[inline]
pub(crate) fn join_beat(positive: u64, negative: u64) -> Beat {
    (u128::from(positive) | u128::from(negative) << 64).to_le_bytes()
}

pub(crate) fn beats_per_row(columns: u64) -> u64 {
    columns.div_ceil(BEAT_COLUMNS as u64)
}

/// The size of a matrix's planes, unless it overflows.
pub(crate) fn byte_len(rows: u64, columns: u64) -> Option<u64> {
    rows.checked_mul(beats_per_row(columns))?.checked_mul(BEAT_BYTES as u64)
}

/// Packs a run of one row's trits, each -1, 0 or 1, that starts on a beat.
pub(crate) fn pack(trits: &[i8], out: &mut [Beat]) {
    /// Gathers the lowest bit of each byte.
    fn gather(word: u64) -> u64 {
        (word & 0x0101_0101_0101_0101).wrapping_mul(0x0102_0408_1020_4080) >> 56
    }
    fn pack_beat(trits: &[i8; BEAT_COLUMNS]) -> Beat {
        let (mut nonzero, mut negative) = (0, 0);
        for (index, word) in bytemuck::cast::<_, [u64; 8]>(*trits).into_iter().enumerate() {
            nonzero |= gather(word) << (8 * index);
            negative |= gather(word >> 1) << (8 * index);
        }
        join_beat(nonzero ^ negative, negative)
    }
    let (whole, rest) = trits.as_chunks();
    whole.iter().zip(&mut *out).for_each(|(trits, beat)| *beat = pack_beat(trits));
    if !rest.is_empty() {
        let mut padded = [0; BEAT_COLUMNS];
        padded[..rest.len()].copy_from_slice(rest);
        out[whole.len()] = pack_beat(&padded);
    }
}

#[cfg(test)]
pub(crate) fn pack_rows(trits: &[i8], columns: usize) -> Vec<u8> {
    let per_row = columns.div_ceil(BEAT_COLUMNS);
    let mut beats = vec![[0; BEAT_BYTES]; trits.len() / columns * per_row];
    trits.chunks(columns).zip(beats.chunks_mut(per_row)).for_each(|(row, out)| pack(row, out));
    beats.into_flattened()
}

/// The trits of a valid beat.
#[inline]
pub(crate) fn unpack(beat: &Beat) -> [i8; BEAT_COLUMNS] {
    /// Byte `k` of entry `bits` is bit `k` of `bits`.
    static SPREAD: [u64; 256] = {
        let (mut table, mut bits) = ([0; 256], 1);
        while bits < 256 {
            table[bits] = table[bits >> 1] << 8 | bits as u64 & 1;
            bits += 1;
        }
        table
    };
    let word = |i: usize| SPREAD[usize::from(beat[i])] | (SPREAD[usize::from(beat[8 + i])] * 0xff);
    bytemuck::cast(std::array::from_fn::<u64, 8, _>(word))
}

/// Checks that no bit is set in both planes or in the padding, for the beats from number `first` on,
/// of a matrix with `columns` columns.
pub(crate) fn check(planes: &[u8], first: u64, columns: u64) -> Result<()> {
    let (beats, per_row) = (planes.as_chunks().0, beats_per_row(columns));
    let clash = |beat: &Beat| split_beat(beat).0 & split_beat(beat).1;
    // The search is apart from the sweep, which can then be vectorised.
    if beats.iter().fold(0, |any, beat| any | clash(beat)) != 0
        && let Some((beat, number)) = beats.iter().zip(first..).find(|(beat, _)| clash(beat) != 0)
    {
        let (row, index) = (number / per_row, number % per_row);
        let column = index * BEAT_COLUMNS as u64 + u64::from(clash(beat).trailing_zeros());
        let message = format!("row {row}, beat {index}, column {column} is set in both planes");
        return Err(Error::malformed("trit.planes_overlap", message));
    }
    let used = columns % BEAT_COLUMNS as u64;
    if used == 0 {
        return Ok(());
    }
    let to_row_end = (per_row - 1 - first % per_row) as usize;
    for (beat, number) in beats.iter().zip(first..).skip(to_row_end).step_by(per_row as usize) {
        let (positive, negative) = split_beat(beat);
        if (positive | negative) >> used != 0 {
            let row = number / per_row;
            let message = format!("row {row} has a bit set past its {columns} columns");
            return Err(Error::malformed("trit.padding_bits", message));
        }
    }
    Ok(())
}

pub(crate) fn check_scale(scale: f32) -> Result<f32> {
    if scale.is_finite() && scale > 0.0 {
        return Ok(scale);
    }
    Err(Error::malformed("trit.scale", format!("its scale is {scale}, not finite and positive")))
}

pub(crate) fn scale_part(scale: f32) -> Part {
    Part::inline(Type::F32, scale.to_le_bytes())
}

/// A ternary tensor. The caller has checked that `planes` fits `shape`.
pub(crate) fn tensor(name: impl Into<Name>, shape: Vec<u64>, planes: Part, scale: Part) -> Tensor {
    let parts = vec![planes.with_role(Part::DATA), scale.with_role(Part::SCALES)];
    Tensor::laid_out(name, shape, Type::TRIT, Layout::BitPlanes, parts)
}

/// Reads and checks a ternary tensor's scale.
pub(crate) fn scale(tensor: &Tensor) -> Result<f32> {
    let mut bytes = [0; 4];
    tensor.part(Part::SCALES)?.read_at(0, &mut bytes)?;
    check_scale(f32::from_le_bytes(bytes)).map_err(|error| error.in_tensor(&tensor.name))
}

/// A ternary tensor's planes, which [`check`] themselves as they are read. The specification asks
/// that of every consumer.
pub(crate) fn checked(tensor: &Tensor) -> Result<Part> {
    let planes = tensor.part(Part::DATA)?.clone();
    let (name, columns) = (tensor.name.clone(), tensor.row_len());
    Ok(Part::computed(Type::TRIT, planes.len, Checked { name, columns, planes }))
}

struct Checked {
    name: Name,
    columns: u64,
    planes: Part,
}

impl Fill for Checked {
    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.planes.inputs(stretch.start..stretch.end, inputs);
    }

    fn granule(&self) -> usize {
        BEAT_BYTES
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.planes.read_at(offset, out)?;
        check(out, offset / BEAT_BYTES as u64, self.columns).map_err(|error| {
            match &self.planes.data {
                Data::Extent { source, .. } => error.in_tensor(&self.name).in_file(source),
                _ => error.in_tensor(&self.name),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trits_pack_as_the_specification_says_and_come_back() {
        let planes = pack_rows(&[1, -1, 0, 0, 1, 1], 3);
        assert_eq!(planes, [join_beat(1, 2), join_beat(6, 0)].as_flattened());
        let trits: [i8; 64] = std::array::from_fn(|i| (i * i / 7 % 3) as i8 - 1);
        assert_eq!(unpack(&pack_rows(&trits, 64).try_into().unwrap()), trits);
    }

    #[test]
    fn a_fault_is_placed_wherever_the_range_starts() {
        let mut beats = [join_beat(0, 0); 9];
        beats[5] = join_beat(0, 1 << 2);
        for first in 0..=5 {
            let error = check(beats[first..].as_flattened(), first as u64, 130).unwrap_err();
            assert!(error.to_string().starts_with("row 1 has a bit"), "{error}");
            check(beats[first..].as_flattened(), first as u64, 131).unwrap();
        }
        check(beats[6..].as_flattened(), 6, 130).unwrap();
    }
}
