//! Serving any range of a deflated entry.
//!
//! Deflate can only be read forward, and ranges are asked for in any order. So an entry is inflated
//! once, as far as has been needed, into a temporary file that its archive shares.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Mutex};

use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZFlush, MZStatus};

use crate::error::{Error, Result};
use crate::io::locked;
use crate::model::{Fill, Part};

/// A range that ends within this is inflated afresh, so that listing needs no temporary file.
const HEAD_LEN: u64 = 16 << 10;
const PIECE_LEN: u64 = 128 << 10;

/// The temporary file, made when first needed, and how much of it has been given out.
#[derive(Default)]
pub(super) struct Spool(Mutex<(Option<File>, u64)>);

impl Spool {
    fn reserve(&self, len: u64) -> u64 {
        let end = &mut locked(&self.0).1;
        std::mem::replace(end, end.saturating_add(len))
    }

    fn at(&self, offset: u64, access: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let mut guard = locked(&self.0);
        let file = match &mut guard.0 {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        file.seek(SeekFrom::Start(offset))?;
        access(file).map_err(|error| {
            Error::from(error).with_hint("inflating needs room in the temporary folder: set TMPDIR")
        })
    }
}

pub(super) struct Inflated {
    label: String,
    stored: Part,
    len: u64,
    crc: u32,
    spool: Arc<Spool>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// Where the entry starts in the spool.
    start: Option<u64>,
    spooled: u64,
    /// Absent before the start, after the end, and after a failure.
    stream: Option<Stream>,
}

struct Stream {
    state: Box<InflateState>,
    consumed: u64,
    produced: u64,
    crc: crc32fast::Hasher,
}

impl Stream {
    fn new() -> Self {
        let state = InflateState::new_boxed(DataFormat::Raw);
        Self { state, consumed: 0, produced: 0, crc: crc32fast::Hasher::new() }
    }
}

impl Inflated {
    pub(super) fn new(label: String, stored: Part, len: u64, crc: u32, spool: &Arc<Spool>) -> Self {
        Self { label, stored, len, crc, spool: spool.clone(), progress: Mutex::default() }
    }

    /// Inflates the next `len` bytes. The last ones are given only if the checksum is right.
    fn next(&self, stream: &mut Stream, len: u64) -> Result<Vec<u8>> {
        let damaged = |rule, text| Error::malformed(rule, text).in_file(&self.label);
        let (mut out, mut filled) = (vec![0; len as usize], 0);
        let mut input = Vec::new();
        while filled < out.len() {
            let wanted = ((out.len() - filled) as u64).max(4096);
            input.resize((self.stored.len - stream.consumed).min(wanted) as usize, 0);
            self.stored.read_at(stream.consumed, &mut input)?;
            let step = inflate(&mut stream.state, &input, &mut out[filled..], MZFlush::None);
            stream.consumed += step.bytes_consumed as u64;
            filled += step.bytes_written;
            let goes_on =
                step.status == Ok(MZStatus::Ok) && step.bytes_consumed + step.bytes_written > 0;
            if filled < out.len() && !goes_on {
                return Err(damaged("zip.deflate", "the compressed data is damaged"));
            }
        }
        stream.produced += len;
        stream.crc.update(&out);
        if stream.produced == self.len && stream.crc.clone().finalize() != self.crc {
            return Err(damaged("zip.crc", "the data is damaged: its CRC-32 is wrong"));
        }
        Ok(out)
    }

    /// Spools everything before `end`, and returns where the entry starts in the spool.
    fn spool_to(&self, end: u64) -> Result<u64> {
        let mut progress = locked(&self.progress);
        let start = *progress.start.get_or_insert_with(|| self.spool.reserve(self.len));
        if progress.spooled < end {
            let mut stream = progress.stream.take().unwrap_or_else(Stream::new);
            while stream.produced < end {
                let offset = stream.produced;
                let piece = self.next(&mut stream, PIECE_LEN.min(self.len - offset))?;
                self.spool.at(start.saturating_add(offset), |file| file.write_all(&piece))?;
            }
            progress.spooled = stream.produced;
            progress.stream = (stream.produced < self.len).then_some(stream);
        }
        Ok(start)
    }
}

impl Fill for Inflated {
    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let end = offset + out.len() as u64;
        if end <= HEAD_LEN {
            out.copy_from_slice(&self.next(&mut Stream::new(), end)?[offset as usize..]);
            return Ok(());
        }
        let start = self.spool_to(end)?;
        self.spool.at(start + offset, |file| file.read_exact(out))
    }
}
