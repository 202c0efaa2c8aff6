//! Zip archives as PyTorch and NumPy use them: stored or deflated entries, ZIP64 included.
//!
//! Nothing is ever extracted under an entry's name.

mod inflate;
mod write;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;
use rawzip::{CompressionMethod, ZipLocator};
pub(super) use write::script;

use self::inflate::{Inflated, Spool};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Digest, Name, Part, Type};

const ENTRY_MAGIC: &[u8] = b"PK\x03\x04";
const END_MAGIC: &[u8] = b"PK\x05\x06";
/// The fixed part of an entry's own header.
const ENTRY_HEADER_LEN: u64 = 30;
/// The directory ends an archive, and a distributed checkpoint has thousands of archives.
const SEARCHED_AT_ONCE: usize = 4096;
/// Deflate cannot expand its input more than this.
const MOST_EXPANSION: u64 = 1032;

/// The name of the first entry, as far as `head` shows it, if `head` starts an archive.
pub(super) fn first_name(head: &[u8]) -> Option<&[u8]> {
    if head.starts_with(END_MAGIC) {
        return Some(b"");
    }
    let (header, rest) = head.split_at_checked(ENTRY_HEADER_LEN as usize)?;
    // Zeros where the version belongs make it the length of a safetensors header.
    (header.starts_with(ENTRY_MAGIC) && header[4..10] != *b"\0\0\0\0{\"").then_some(())?;
    let len = usize::from(u16::from_le_bytes([header[26], header[27]]));
    Some(&rest[..len.min(rest.len())])
}

/// The archive's files in order, each with its CRC-32 as its digest. Only headers are read.
pub(super) fn entries(source: &Source) -> Result<IndexMap<Name, Part>> {
    entries_within(source, 0..source.len())
}

/// The same, for an archive that is only `range` of `source`.
pub(super) fn entries_within(source: &Source, range: Range<u64>) -> Result<IndexMap<Name, Part>> {
    let (base, size) = (range.start, range.end - range.start);
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let tail = &mut buffer[..SEARCHED_AT_ONCE];
    let archive = ZipLocator::new().locate_in_reader(Positional(source, range), tail, size);
    let archive = archive.map_err(|(_, error)| match error.kind() {
        rawzip::ErrorKind::MissingEndOfCentralDirectory => {
            let message = format!(
                "it is cut short: its {size} bytes do not end in a zip archive's directory"
            );
            Error::malformed("zip.truncated", message).with_hint("download or copy it again")
        }
        _ => fault(error),
    })?;
    let spool = Arc::new(Spool::default());
    let (mut entries, mut claimed, mut count) = (IndexMap::new(), 0_u64, 0_u64);
    let mut records = archive.entries(&mut buffer);
    while let Some(record) = records.next_entry().map_err(fault)? {
        count += 1;
        crate::model::limits::TENSORS.check(count)?;
        if record.is_dir() {
            continue;
        }
        let name = Name::from_bytes(record.file_path().as_bytes());
        let problem = |rule, text: &str| Error::malformed(rule, format!("entry '{name}' {text}"));
        let entry = archive.get_entry(record.wayfinder()).map_err(fault)?;
        let (start, end) = entry.compressed_data_range();
        // Entries that overlap would make a small file cost any amount of work.
        claimed = claimed.saturating_add(end - start).saturating_add(ENTRY_HEADER_LEN);
        if end > archive.directory_offset().min(size) || claimed > size {
            return Err(problem("zip.bounds", "overlaps another or the directory"));
        }
        if record.flags().is_encrypted() {
            return Err(Error::unsupported("zip.encrypted", format!("'{name}' is encrypted")));
        }
        let stored = Part::extent(Type::U8, source, base + start, end - start);
        let (len, crc) = (record.uncompressed_size_hint(), record.crc32());
        let part = match record.compression_method() {
            CompressionMethod::STORE if len == stored.len => stored,
            CompressionMethod::DEFLATE if len <= stored.len.saturating_mul(MOST_EXPANSION) => {
                let label = format!("{source}: {name}");
                Part::computed(Type::U8, len, Inflated::new(label, stored, len, crc, &spool))
            }
            CompressionMethod::STORE | CompressionMethod::DEFLATE => {
                return Err(problem("zip.size", "states a size that its bytes cannot have"));
            }
            other => {
                let message = format!("'{name}' is compressed with {other}, not with deflate");
                return Err(Error::unsupported("zip.method", message));
            }
        };
        // PyTorch writes zero when it is told not to compute checksums.
        let part = part.with_digest((crc != 0).then(|| Digest::crc32(crc)));
        if entries.insert(name.clone(), part).is_some() {
            return Err(problem("zip.duplicate", "is there twice"));
        }
    }
    // Without ZIP64, writers let the count wrap.
    if count as u16 != archive.entries_hint() as u16 {
        let message = format!("the directory has {count} of {} entries", archive.entries_hint());
        return Err(Error::malformed("zip.directory", message));
    }
    Ok(entries)
}

/// The value of a CRC-32 digest.
fn crc_of(digest: &Digest) -> u32 {
    u32::from_str_radix(digest.hex(), 16).unwrap_or(0)
}

/// The CRC-32 that what follows `front` must have for `entry` to have its own.
pub(super) fn digest_after(entry: &Part, front: &[u8]) -> Option<Digest> {
    let rest = crc32fast::Hasher::new_with_initial_len(0, entry.len - front.len() as u64);
    let mut shifted = crc32fast::Hasher::new();
    shifted.update(front);
    shifted.combine(&rest);
    Some(Digest::crc32(crc_of(entry.digest()?) ^ shifted.finalize()))
}

fn fault(error: rawzip::Error) -> Error {
    let text = error.to_string();
    match error.into_kind() {
        rawzip::ErrorKind::IO(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
            error.into()
        }
        _ => Error::malformed("zip.directory", format!("the zip archive is damaged: {text}")),
    }
}

struct Positional<'a>(&'a Source, Range<u64>);

impl rawzip::ReaderAt for Positional<'_> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let offset = self.1.start.saturating_add(offset);
        let len = self.1.end.saturating_sub(offset).min(buffer.len() as u64) as usize;
        if len > 0 {
            self.0.read_at(offset, &mut buffer[..len]).map_err(io::Error::other)?;
        }
        Ok(len)
    }
}
