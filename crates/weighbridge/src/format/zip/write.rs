//! Laying out an archive of stored entries (PKWARE's APPNOTE, section 4.3).
//!
//! Every entry is ZIP64, as in NumPy's own archives, and has the same date, so the bytes depend
//! only on the contents. A checksum follows its data, which lets one pass write to a pipe.

use std::sync::Arc;

use super::{END_MAGIC, ENTRY_MAGIC, crc_of};
use crate::format::{Committed, Script, Step};
use crate::model::{DigestAlgorithm, Part};

const ZIP64_VERSION: u16 = 45;
/// The checksum follows the data, and names are UTF-8.
const FLAGS: u16 = 1 << 3 | 1 << 11;
/// The first of January 1980, the earliest there is.
const DATE: u16 = 1 << 5 | 1;
const ZIP64_FIELD: u16 = 1;
/// Stands for a value that is in the ZIP64 field.
const ELSEWHERE: u32 = u32::MAX;
/// Made on Unix, as a regular file that all may read.
const ORIGIN: (u16, u32) = (3 << 8 | ZIP64_VERSION, 0o100_644 << 16);

macro_rules! little_endian {
    ($($number:expr),*) => { [$(&$number.to_le_bytes()[..]),*].concat() };
}

struct Entry {
    name: String,
    offset: u64,
    len: u64,
    /// The checksum of the bytes before the part, and the part's length.
    front: (u32, u64),
}

impl Entry {
    fn crc(&self, number: usize, committed: &Committed) -> u32 {
        let (front, part_len) = self.front;
        let mut crc = crc32fast::Hasher::new_with_initial(front);
        let part = crc_of(&committed.measured[number]);
        crc.combine(&crc32fast::Hasher::new_with_initial_len(part, part_len));
        crc.finalize()
    }

    /// The fields that both of an entry's headers have.
    fn fields(&self, crc: u32, extra_len: u16) -> Vec<u8> {
        let (method, time, name_len) = (0_u16, 0_u16, self.name.len() as u16);
        little_endian![
            ZIP64_VERSION,
            FLAGS,
            method,
            time,
            DATE,
            crc,
            ELSEWHERE,
            ELSEWHERE,
            name_len,
            extra_len
        ]
    }

    fn header(&self) -> Vec<u8> {
        let extra = little_endian![ZIP64_FIELD, 16_u16, self.len, self.len];
        [ENTRY_MAGIC, &self.fields(0, extra.len() as u16), self.name.as_bytes(), &extra].concat()
    }

    fn descriptor(&self, crc: u32) -> Vec<u8> {
        [&b"PK\x07\x08"[..], &little_endian![crc, self.len, self.len]].concat()
    }

    fn record(&self, crc: u32) -> Vec<u8> {
        let extra = little_endian![ZIP64_FIELD, 24_u16, self.len, self.len, self.offset];
        let (comment_len, disk, attributes) = (0_u16, 0_u16, 0_u16);
        let fields = [
            &b"PK\x01\x02"[..],
            &ORIGIN.0.to_le_bytes(),
            &self.fields(crc, extra.len() as u16),
            &little_endian![comment_len, disk, attributes, ORIGIN.1, ELSEWHERE],
            self.name.as_bytes(),
            &extra,
        ];
        fields.concat()
    }
}

/// An archive of `files`, each a name of at most 65,535 bytes, its first bytes, and the rest.
pub(in crate::format) fn script(files: Vec<(String, Vec<u8>, Part)>) -> Script {
    let mut script = Script::default();
    let mut entries = Vec::new();
    for (number, (name, front, part)) in files.into_iter().enumerate() {
        let len = part.len.saturating_add(front.len() as u64);
        let summed = (crc32fast::hash(&front), part.len);
        let entry = Arc::new(Entry { name, offset: script.len(), len, front: summed });
        script.push(Step::Bytes([entry.header(), front].concat()));
        script.push(Step::Hashed(part, DigestAlgorithm::CRC32));
        entries.push(entry.clone());
        script.push(Step::deferred(entry.descriptor(0).len() as u64, move |committed| {
            Ok(entry.descriptor(entry.crc(number, committed)))
        }));
    }
    let (count, start) = (entries.len() as u64, script.len());
    let len = entries.iter().map(|entry| entry.record(0).len() as u64).sum();
    script.push(Step::deferred(len, move |committed| {
        let records = entries.iter().enumerate();
        Ok(records.flat_map(|(number, entry)| entry.record(entry.crc(number, committed))).collect())
    }));
    script.push(Step::Bytes(ending(count, start, len)));
    script
}

/// What follows a directory of `count` records in `len` bytes from `start`.
fn ending(count: u64, start: u64, len: u64) -> Vec<u8> {
    let short = |value: u64| u32::try_from(value).unwrap_or(ELSEWHERE);
    let (few, disk, comment_len) = (u16::try_from(count).unwrap_or(u16::MAX), 0_u32, 0_u16);
    let end = [END_MAGIC, &little_endian![disk, few, few, short(len), short(start), comment_len]];
    // NumPy knows an empty archive by this record at its very start.
    if count == 0 {
        return end.concat();
    }
    let (rest_len, disks) = (44_u64, 1_u32);
    let zip64 = [
        &b"PK\x06\x06"[..],
        &little_endian![rest_len, ORIGIN.0, ZIP64_VERSION, disk, disk, count, count, len, start],
        b"PK\x06\x07",
        &little_endian![disk, start.saturating_add(len), disks],
    ];
    [zip64.concat(), end.concat()].concat()
}
