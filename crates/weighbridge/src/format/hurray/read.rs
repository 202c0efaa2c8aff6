//! Reading a file by its index, or a stream that can seek. No buffer is touched.

use super::describe::{self, Located};
use super::descriptor::{self, Descriptor, PREFIX_LEN};
use super::directory::{self, Directory, Place};
use super::wire::{TRAILER_LEN, WORD};
use super::{groups, sections};
use crate::error::{Error, Result, require};
use crate::io::Source;
use crate::model::{Format, Model, limits};

pub(super) fn file(source: &Source) -> Result<Model> {
    let directory = Directory::read(source)?;
    let entries = directory.entries()?;
    let first = directory.header.first_descriptor;
    let starts_right = entries.first().is_none_or(|(_, place)| place.descriptor == first);
    require(starts_right, "hurray.first_descriptor", "the header misplaces the first descriptor")?;

    let mut model = Model::read_from(Format::HURRAY, source);
    model.metadata = directory.metadata(source)?;
    let (mut entries, mut free) = (entries.into_iter(), first);
    let mut next = || {
        let Some((name, place)) = entries.next() else { return Ok(None) };
        let (located, end) =
            locate(source, &directory, name, place, free).map_err(|e| e.in_tensor(name))?;
        free = end;
        Ok(Some(located))
    };
    list_all(&mut next, model)
}

/// The keys, and the tensor called `name` if it stands alone. No other descriptor is read.
pub(super) fn one(source: &Source, name: &str) -> Result<Option<Model>> {
    let (directory, mut found) = (Directory::read(source)?, Vec::new());
    directory.for_each(|entry, place| found.extend((entry == name).then_some(place)))?;
    let place = match found[..] {
        [] => return Ok(None),
        [place] => place,
        _ => return Err(directory::duplicate(name)),
    };
    let free = directory.header.first_descriptor;
    let (located, _) =
        locate(source, &directory, name, place, free).map_err(|e| e.in_tensor(name))?;
    let Descriptor { payload, leftovers, .. } = &located.descriptor;
    if payload.layout.is_composite() || leftovers.get(sections::SHARD).is_some() {
        return Ok(None);
    }
    let (mut model, mut located) = (Model::read_from(Format::HURRAY, source), Some(located));
    model.metadata = directory.metadata(source)?;
    list_all(&mut || Ok(located.take()), model).map(Some)
}

/// Tensors are named by the number of their descriptor.
pub(super) fn stream(source: &Source) -> Result<Model> {
    let (mut position, mut number) = (0, 0_u64);
    let mut next = || {
        if position == source.len() {
            return Ok(None);
        }
        let name = number.to_string();
        number += 1;
        limits::TENSORS.check(number)?;
        let mut take = |len: u64| {
            let (start, end) = (position, u128::from(position) + u128::from(len));
            if end > source.len().into() {
                return Err(crate::format::cut_short("hurray.truncated", end, source.len(), &name));
            }
            position += len;
            Ok(start)
        };
        let start = take(PREFIX_LEN as u64)?;
        let mut read = || {
            let len = descriptor::stated_len(&source.read_vec(start, PREFIX_LEN as u64)?)? as u64;
            take(len - PREFIX_LEN as u64)?;
            let descriptor = Descriptor::parse(&source.read_vec(start, len)?)?;
            let offsets =
                descriptor.buffer_lens.iter().map(|&len| take(len)).collect::<Result<_>>()?;
            Ok(Some(Located {
                name: name.as_str().into(),
                descriptor,
                source: source.clone(),
                offsets,
            }))
        };
        read().map_err(|error: Error| error.in_tensor(&name))
    };
    list_all(&mut next, Model::read_from(Format::HURRAY_STREAM, source))
}

fn list_all(next: &mut dyn FnMut() -> Result<Option<Located>>, mut model: Model) -> Result<Model> {
    let tensors = std::iter::from_fn(|| describe::next_tensor(next).transpose());
    groups::flatten(tensors.collect::<Result<_>>()?, &mut model)?;
    Ok(model)
}

/// Reads one descriptor, which may not start before `free`. Also returns where its tensor ends.
fn locate(
    source: &Source,
    directory: &Directory,
    name: &str,
    place: Place,
    free: u64,
) -> Result<(Located, u64)> {
    let (alignment, limit) = (directory.header.alignment, directory.tensors_end());
    let within = |start: u64, len: u64| {
        let end = start.checked_add(len).filter(|&end| end <= limit);
        end.ok_or_else(|| Error::malformed("hurray.bounds", "it lies outside the tensor region"))
    };
    require(
        place.descriptor.is_multiple_of(WORD),
        "hurray.descriptor_place",
        "its descriptor is unaligned",
    )?;
    require(place.descriptor >= free, "hurray.overlap", "it starts inside what comes before it")?;
    descriptor::check_len(place.descriptor_len)?;
    let mut end = within(place.descriptor, place.descriptor_len.into())?;
    let descriptor =
        Descriptor::parse(&source.read_vec(place.descriptor, place.descriptor_len.into())?)?;

    // A head's data offset is undefined, and upstream's differs from the text's.
    let (mut offsets, mut data_len) = (Vec::with_capacity(descriptor.buffer_lens.len()), 0);
    if !descriptor.buffer_lens.is_empty() {
        require(
            place.data.is_multiple_of(alignment),
            "hurray.data_place",
            "its data is unaligned",
        )?;
        require(place.data >= end, "hurray.overlap", "its data starts before its descriptor ends")?;
        end = within(place.data, 0)?;
        for &len in &descriptor.buffer_lens {
            let start = end.checked_next_multiple_of(alignment).unwrap_or(u64::MAX);
            end = within(start, len)?;
            offsets.push(start);
        }
        data_len = end - place.data;
    }
    require(
        place.data_len == data_len,
        "hurray.data_length",
        "the index and its descriptor differ on its size",
    )?;
    Ok((Located { name: name.into(), descriptor, source: source.clone(), offsets }, end))
}

/// Checks that every byte outside the file's structures and buffers is zero. Returns whether the
/// index has a CRC, which has then been checked too.
pub(super) fn check_padding(source: &Source) -> Result<bool> {
    const STEP: u64 = 1 << 20;
    let (directory, mut used) = (Directory::read(source)?, Vec::new());
    for (name, place) in directory.entries()? {
        let (located, _) = locate(source, &directory, name, place, 0)?;
        used.push(place.descriptor..place.descriptor + u64::from(place.descriptor_len));
        let buffers = located.offsets.iter().zip(&located.descriptor.buffer_lens);
        used.extend(buffers.map(|(&start, len)| start..start + len));
    }
    used.extend(directory.keys.clone());
    used.extend([directory.index.clone(), source.len() - TRAILER_LEN..source.len()]);
    let mut free = super::wire::HEADER_LEN;
    for range in used {
        for start in (free..range.start).step_by(STEP as usize) {
            let padding = source.read_vec(start, STEP.min(range.start - start))?;
            if let Some(at) = padding.iter().position(|&byte| byte != 0) {
                let message = format!("the padding byte at {} is not zero", start + at as u64);
                return Err(Error::malformed("hurray.padding", message));
            }
        }
        free = range.end;
    }
    Ok(directory.header.flags & super::wire::HAS_CRC != 0)
}
