//! What a file says about itself: the header, the trailer, the index and where the keys are.

use std::ops::Range;

use super::keys;
use super::wire::{self, Fields, HEADER_LEN, Put, TRAILER_LEN, WORD};
use crate::error::{Error, Result, require};
use crate::io::Source;
use crate::model::{Metadata, limits};

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) flags: u32,
    pub(super) alignment: u64,
    pub(super) first_descriptor: u64,
}

/// Where one tensor lies.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    pub(super) descriptor: u64,
    pub(super) descriptor_len: u32,
    pub(super) data: u64,
    pub(super) data_len: u64,
}

pub(super) struct Directory {
    pub(super) header: Header,
    pub(super) keys: Option<Range<u64>>,
    pub(super) index: Range<u64>,
    index_bytes: Vec<u8>,
}

impl Header {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        require(
            bytes.starts_with(wire::FILE_MAGIC),
            "hurray.magic",
            "it does not start with HRRYFILE",
        )?;
        let mut fields = Fields::new(&bytes[wire::FILE_MAGIC.len()..], "hurray.truncated");
        wire::check_major(fields.take(2)?[0], "file")?;
        fields.reserved(2)?;
        let (flags, alignment) = (fields.get::<u32>()?, u64::from(fields.get::<u32>()?));
        let (first_descriptor, _count_hint) = (fields.get::<u64>()?, fields.get::<u64>()?);
        fields.reserved(28)?;
        let known = wire::HAS_KEYS | wire::IS_SORTED | wire::HAS_CRC;
        require(flags & !known == 0, "hurray.flags", "the header sets an unknown flag")?;
        if !is_alignment(alignment) {
            let message = format!("alignment {alignment} is no power of two from 4 KiB to 2 MiB");
            return Err(Error::malformed("hurray.alignment", message));
        }
        let is_placed = first_descriptor >= HEADER_LEN && first_descriptor.is_multiple_of(WORD);
        require(is_placed, "hurray.first_descriptor", "the first descriptor is misplaced")?;
        Ok(Self { flags, alignment, first_descriptor })
    }

    pub(super) fn encode(self, count: u64) -> Vec<u8> {
        let mut bytes = wire::FILE_MAGIC.to_vec();
        bytes.put_all(&wire::VERSION).put_zeros(2).put(self.flags).put(self.alignment as u32);
        bytes.put(self.first_descriptor).put(count).put_zeros(28);
        bytes
    }
}

pub(super) fn is_alignment(bytes: u64) -> bool {
    bytes.is_power_of_two() && wire::ALIGNMENTS.contains(&bytes)
}

/// The index, sorted by name, and the trailer after it.
pub(super) fn encode_tail(entries: &[(&str, Place)], start: u64, keys: Range<u64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes.put(entries.len() as u64);
    for (name, place) in entries {
        bytes.put_name(name).put(place.descriptor).put(place.descriptor_len);
        bytes.put(place.data).put(place.data_len).put(0_u32);
    }
    let (len, crc) = (bytes.len() as u64, crc32c::crc32c(&bytes));
    bytes.put(start).put(len).put(keys.start).put((keys.end - keys.start) as u32).put(crc);
    bytes.put_zeros(4).put_all(wire::MAGIC);
    bytes
}

impl Directory {
    pub(super) fn read(source: &Source) -> Result<Self> {
        let header = Header::parse(&source.read_vec(0, source.len().min(HEADER_LEN))?)?;
        let end = source.len() - TRAILER_LEN;
        let trailer = source.read_vec(end, TRAILER_LEN)?;
        if end < HEADER_LEN || !trailer.ends_with(wire::MAGIC) {
            let message = format!(
                "its {} bytes do not end in a trailer: it is cut short, or has bytes appended",
                source.len()
            );
            return Err(
                Error::malformed("hurray.trailer", message).with_hint("download or copy it again")
            );
        }
        let mut fields = Fields::new(&trailer, "hurray.trailer");
        let (index_start, index_len) = (fields.get()?, fields.get()?);
        let (keys_start, keys_len) = (fields.get()?, u64::from(fields.get::<u32>()?));
        let stated_crc = fields.get::<u32>()?;
        fields.reserved(4)?;

        let section = |start: u64, len: u64, limit: u64| {
            let end = start.checked_add(len).filter(|&end| end <= limit)?;
            (start >= HEADER_LEN && start.is_multiple_of(WORD)).then_some(start..end)
        };
        let index = section(index_start, index_len, end).ok_or_else(|| {
            Error::malformed(
                "hurray.index_place",
                "the index is unaligned or runs into the trailer",
            )
        })?;
        // Upstream never sets the flag, so only a false promise is a fault.
        let keys = match (keys_start, keys_len, header.flags & wire::HAS_KEYS) {
            (0, 0, 0) => None,
            _ => Some(section(keys_start, keys_len, index.start).ok_or_else(|| {
                Error::malformed(
                    "hurray.kv_place",
                    "the keys are unaligned or not before the index",
                )
            })?),
        };

        limits::HEADER.check(index_len.max(keys_len))?;
        let index_bytes = source.read_vec(index_start, index_len)?;
        if header.flags & wire::HAS_CRC == 0 {
            require(stated_crc == 0, "hurray.crc_flag", "it has a CRC but not the flag for one")?;
        } else {
            let is_intact = crc32c::crc32c(&index_bytes) == stated_crc;
            require(is_intact, "hurray.crc", "the index does not match its CRC-32C")?;
        }
        Ok(Self { header, keys, index, index_bytes })
    }

    /// Where the tensors must end.
    pub(super) fn tensors_end(&self) -> u64 {
        self.keys.as_ref().unwrap_or(&self.index).start
    }

    pub(super) fn metadata(&self, source: &Source) -> Result<Metadata> {
        match &self.keys {
            Some(keys) => keys::parse(&source.read_vec(keys.start, keys.end - keys.start)?),
            None => Ok(Metadata::new()),
        }
    }

    /// Goes through the index in its own order.
    pub(super) fn for_each<'a>(&'a self, mut visit: impl FnMut(&'a str, Place)) -> Result<()> {
        let mut fields = Fields::new(&self.index_bytes, "hurray.index_length");
        let (is_sorted, mut last) = (self.header.flags & wire::IS_SORTED != 0, "");
        for count in 1..=fields.get::<u64>()? {
            limits::TENSORS.check(count)?;
            let name = fields.name("hurray.name")?;
            let place = Place {
                descriptor: fields.get()?,
                descriptor_len: fields.get()?,
                data: fields.get()?,
                data_len: fields.get()?,
            };
            let fault = |rule, problem| Err(Error::malformed(rule, problem).in_tensor(name));
            if fields.get::<u32>()? != 0 {
                return fault("hurray.reserved", "its index entry sets a flag");
            }
            if is_sorted && name < last {
                return fault("hurray.sorted", "the index claims to be sorted, and is not here");
            }
            last = name;
            visit(name, place);
        }
        fields.finish()
    }

    /// The entries in the order of their descriptors, which is the order of writing.
    pub(super) fn entries(&self) -> Result<Vec<(&str, Place)>> {
        let mut entries = Vec::new();
        self.for_each(|name, place| entries.push((name, place)))?;
        entries.sort_unstable_by_key(|&(name, _)| name);
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(duplicate(pair[0].0));
        }
        entries.sort_by_key(|(_, place)| place.descriptor);
        Ok(entries)
    }
}

pub(super) fn duplicate(name: &str) -> Error {
    Error::malformed("hurray.duplicate", "two entries of the index have this name").in_tensor(name)
}
