//! Finding each tensor's bytes.
//!
//! GGUF stores no lengths: they follow from type and shape. For a type that is unknown, or whose
//! number is shared or redefined, the room up to the next tensor is the only evidence.

use std::collections::HashSet;

use super::wire::{self, FP8_NUMBER, SHARED_NUMBER};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Name, Part, Tensor, Type, element_count};

pub(super) struct Entry {
    pub(super) name: Name,
    pub(super) shape: Vec<u64>,
    pub(super) type_number: u32,
    /// From the start of the data section.
    pub(super) offset: u64,
}

/// One part for each entry, inside the file. Parts are identical or disjoint.
pub(super) fn locate(
    entries: &[Entry],
    source: &Source,
    data_start: u64,
    alignment: u64,
    has_fucina_keys: bool,
) -> Result<Vec<Part>> {
    let data_len = source.len().saturating_sub(data_start);
    let mut starts: Vec<_> = entries.iter().map(|entry| entry.offset).collect();
    starts.sort_unstable();
    let room = |entry: &Entry| {
        let next = starts.get(starts.partition_point(|&start| start <= entry.offset));
        next.unwrap_or(&data_len).saturating_sub(entry.offset)
    };
    let meaning = |number, types| meaning(number, types, entries, alignment, room);
    let shared_type = meaning(SHARED_NUMBER, &[Type::Q2_0, Type::Q2_0_128]);
    let fp8_type = match meaning(FP8_NUMBER, &[Type::TQ2_0_FX4]) {
        // Wide padding can make room for either.
        Type::TQ2_0_FX4 if has_fucina_keys => Type::TQ2_0_FX4,
        _ => meaning(FP8_NUMBER, &[Type::F8_E4M3, Type::TQ2_0_FX4]),
    };
    let redefined = redefined_numbers(entries, source, data_start, alignment, room)?;

    let mut extents = Vec::with_capacity(entries.len());
    for entry in entries {
        let dtype = match entry.type_number {
            SHARED_NUMBER => shared_type,
            FP8_NUMBER => fp8_type,
            number if redefined.contains(&number) => Type::unknown_ggml(number),
            number => wire::tensor_type(number),
        };
        let len = byte_len(entry, dtype, alignment, room(entry));
        extents.push((entry, dtype, len.map_err(|error| error.in_tensor(&entry.name))?));
    }

    let mut by_offset: Vec<_> = extents.iter().map(|&(entry, _, len)| (entry, len)).collect();
    by_offset.sort_by_key(|&(entry, len)| (entry.offset, len));
    check_inside(&by_offset, data_start, source.len())?;
    check_disjoint(&by_offset)?;
    let part = |(entry, dtype, len): (&Entry, _, _)| {
        Part::extent(dtype, source, data_start + entry.offset, len)
    };
    Ok(extents.into_iter().map(part).collect())
}

fn byte_len(entry: &Entry, dtype: Type, alignment: u64, room: u64) -> Result<u64> {
    if !entry.offset.is_multiple_of(alignment) {
        let message = format!("its offset {} is no multiple of {alignment}", entry.offset);
        return Err(Error::malformed("gguf.offset", message));
    }
    match element_count(&entry.shape) {
        None => Err(Error::malformed("gguf.shape", format!("{:?} is too large", entry.shape))),
        Some(0) if dtype.block().is_none() => Ok(0),
        Some(_) if dtype.block().is_none() => Ok(room.max(1)),
        Some(_) => {
            Tensor::dense_byte_len(dtype, &entry.shape).map_err(|e| e.into_malformed("gguf.shape"))
        }
    }
}

/// The one of `types` that fits every tensor of this type `number`. Where several do, or none,
/// the type stays unknown: it can be listed and copied, but not decoded.
fn meaning(
    number: u32,
    types: &[Type],
    entries: &[Entry],
    alignment: u64,
    room: impl Fn(&Entry) -> u64,
) -> Type {
    let fits = |dtype| {
        entries.iter().filter(|entry| entry.type_number == number).all(|entry| {
            Tensor::dense_byte_len(dtype, &entry.shape).is_ok_and(|len| {
                len == 0 || room(entry).checked_sub(len).is_some_and(|slack| slack < alignment)
            })
        })
    };
    match Vec::from_iter(types.iter().copied().filter(|&dtype| fits(dtype)))[..] {
        [only] => only,
        _ => Type::unknown_ggml(number),
    }
}

/// The numbers of block types that a fork of ggml has given to larger blocks. Data follows where
/// such a tensor should have ended, and no sizeable tensor of that number ends where it should.
fn redefined_numbers(
    entries: &[Entry],
    source: &Source,
    data_start: u64,
    alignment: u64,
    room: impl Fn(&Entry) -> u64,
) -> Result<HashSet<u32>> {
    /// In a smaller tensor, padding could hide blocks of another size.
    const PADDINGS_OF_A_SIZEABLE_TENSOR: u64 = 64;
    const SAMPLE_LEN: u64 = 4096;
    let (mut confirmed, mut gaps) = (HashSet::new(), Vec::new());
    for entry in entries {
        let dtype = wire::tensor_type(entry.type_number);
        let len = Tensor::dense_byte_len(dtype, &entry.shape).unwrap_or(0);
        match room(entry).checked_sub(len).filter(|_| dtype.is_quantized() && len > 0) {
            Some(gap) if gap >= alignment => gaps.push((entry, len, gap)),
            Some(_) if len / alignment >= PADDINGS_OF_A_SIZEABLE_TENSOR => {
                confirmed.insert(entry.type_number);
            }
            _ => {}
        }
    }
    // The first gap of each number stands for all, so that opening stays a few reads.
    let mut redefined = HashSet::new();
    for (entry, len, gap) in gaps.into_iter().filter(|gap| confirmed.insert(gap.0.type_number)) {
        let start = data_start.saturating_add(entry.offset + len).min(source.len());
        let sample = source.read_vec(start, gap.min(SAMPLE_LEN).min(source.len() - start))?;
        if sample.iter().any(|&byte| byte != 0) {
            redefined.insert(entry.type_number);
        }
    }
    Ok(redefined)
}

fn check_inside(by_offset: &[(&Entry, u64)], data_start: u64, present: u64) -> Result<()> {
    let end = |&(entry, len): &(&Entry, u64)| {
        u128::from(data_start) + u128::from(entry.offset) + u128::from(len)
    };
    match by_offset.iter().find(|extent| end(extent) > present.into()) {
        None => Ok(()),
        Some((first_hit, _)) => {
            let expected = by_offset.iter().map(end).max().unwrap_or_default();
            Err(crate::format::cut_short("gguf.truncated", expected, present, &first_hit.name))
        }
    }
}

fn check_disjoint(by_offset: &[(&Entry, u64)]) -> Result<()> {
    let filled = by_offset.iter().filter(|(_, len)| *len > 0);
    for (&(earlier, earlier_len), &(later, len)) in filled.clone().zip(filled.skip(1)) {
        let is_alias = (earlier.offset, earlier_len) == (later.offset, len);
        if !is_alias && earlier.offset + earlier_len > later.offset {
            let message = format!("its bytes overlap those of '{}'", earlier.name);
            return Err(Error::malformed("gguf.overlap", message).in_tensor(&later.name));
        }
    }
    Ok(())
}
