//! Where a script's bytes go, and how some of them can be read back.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};

use crate::error::Result;
use crate::format::{FileHash, SerialHash};
use crate::io::Source;
use crate::io::fault::{self, Operation};
use crate::model::{Digest, Hasher, Part, Type};

/// Small steps are gathered to this size; chunks pass straight through.
const GATHERED: usize = 32 << 10;

/// One file, written from front to back.
pub(super) struct Sink<'a> {
    out: BufWriter<&'a mut (dyn Write + Send)>,
    position: u64,
    whole: Option<Hasher>,
    /// With the offset that it starts from.
    field: Option<(u64, Box<dyn SerialHash>)>,
    /// What `out` writes to, unless that is a pipe.
    file: Option<&'a File>,
    written: Option<Source>,
    /// Whether what cannot be read back may be copied to a temporary file.
    pub(super) may_spool: bool,
}

impl<'a> Sink<'a> {
    /// `position` bytes are there already, and `hash` starts no earlier.
    pub(super) fn new(
        out: &'a mut (dyn Write + Send),
        file: Option<&'a File>,
        position: u64,
        hash: Option<FileHash>,
    ) -> Self {
        let out = BufWriter::with_capacity(GATHERED, out);
        let (whole, field) = match hash {
            Some(FileHash::Whole(algorithm)) => (Some(algorithm.hasher()), None),
            Some(FileHash::Field { from, start, .. }) => (None, Some((from, start()))),
            None => (None, None),
        };
        Self { out, position, whole, field, file, written: None, may_spool: true }
    }

    pub(super) fn position(&self) -> u64 {
        self.position
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        fault::before(Operation::Write)?;
        self.whole.iter_mut().for_each(|hasher| hasher.update(bytes));
        if let Some((from, hasher)) = &mut self.field {
            let skipped = from.saturating_sub(self.position).min(bytes.len() as u64);
            hasher.update(&bytes[skipped as usize..]);
        }
        self.position += bytes.len() as u64;
        Ok(self.out.write_all(bytes)?)
    }

    pub(super) fn align(&mut self, alignment: u64) -> Result<()> {
        static ZEROS: [u8; 2 * GATHERED] = [0; 2 * GATHERED];
        let end = self.position.next_multiple_of(alignment);
        while self.position < end {
            self.write(&ZEROS[..(end - self.position).min(ZEROS.len() as u64) as usize])?;
        }
        Ok(())
    }

    pub(super) fn can_read_back(&self) -> bool {
        self.file.is_some()
    }

    /// Everything from `offset` on, as written so far. `None` for a pipe.
    pub(super) fn read_back(&mut self, offset: u64) -> Result<Option<Part>> {
        let Some(file) = self.file else { return Ok(None) };
        self.out.flush()?;
        let source = match &self.written {
            Some(source) => source,
            None => self.written.insert(Source::growing(file.try_clone()?)),
        };
        Ok(Some(Part::extent(Type::U8, source, offset, self.position - offset)))
    }

    /// The value of the hash field, if the file has one.
    pub(super) fn field(&self) -> Option<Vec<u8>> {
        self.field.as_ref().map(|(_, hasher)| hasher.finish())
    }

    /// Returns the file's length, and its digest if one was asked for.
    pub(super) fn finish(mut self) -> Result<(u64, Option<Digest>)> {
        self.out.flush()?;
        Ok((self.position, self.whole.map(Hasher::finish)))
    }
}

/// A temporary file that keeps what a pipe cannot give back.
pub(super) struct Spool {
    file: File,
    source: Source,
    len: u64,
}

impl Spool {
    pub(super) fn new() -> Result<Self> {
        let file = tempfile::tempfile()?;
        Ok(Self { source: Source::growing(file.try_clone()?), file, len: 0 })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        Ok(self.file.write_all(bytes)?)
    }

    /// The last `len` bytes that were written.
    pub(super) fn last(&self, len: u64) -> Part {
        Part::extent(Type::U8, &self.source, self.len - len, len)
    }
}

/// Copies `len` bytes within the kernel, which shares their blocks where the file system can.
pub(super) fn clone_into(mut to: &File, mut from: &File, offset: u64, len: u64) -> Result<()> {
    io::Seek::seek(&mut from, io::SeekFrom::Start(offset))?;
    if io::copy(&mut from.take(len), &mut to)? < len {
        return Err(io::Error::other("the file became shorter while it was being copied").into());
    }
    Ok(())
}
