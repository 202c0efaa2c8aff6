//! Where a script's bytes go, and how some of them can be read back.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};

use super::WrittenFile;
use super::page_cache::PageCache;
use crate::error::Result;
use crate::format::{FileHash, Script, SerialHash};
use crate::io::Source;
use crate::io::fault::{self, Operation};
use crate::io::remote::Watch;
use crate::model::{Data, Digest, DigestAlgorithm, Hasher, Part, Type};
use crate::store::{Begun, Placed, Store, Written};

/// Small steps are gathered to this size; chunks pass straight through.
const GATHERED: usize = 32 << 10;

/// A store's files, each written from front to back.
pub(super) struct Sink<'a> {
    out: BufWriter<&'a mut dyn Store>,
    position: u64,
    pages: &'a PageCache,
    whole: Option<Hasher>,
    wants_sha256: bool,
    /// If that is wanted, and `whole` is another hash.
    sha256: Option<Hasher>,
    field: Option<Field>,
    begun: Begun,
    written: Option<Source>,
}

/// A hash that a file states of its own bytes.
struct Field {
    at: u64,
    from: u64,
    hasher: Box<dyn SerialHash>,
}

impl<'a> Sink<'a> {
    pub(super) fn new(store: &'a mut dyn Store, pages: &'a PageCache, wants_sha256: bool) -> Self {
        let out = BufWriter::with_capacity(GATHERED, store);
        let (position, whole, sha256, field, begun, written) = Default::default();
        Self { out, position, pages, whole, wants_sha256, sha256, field, begun, written }
    }

    pub(super) fn begin(&mut self, output: usize, script: &Script, watch: &Watch) -> Result<()> {
        self.begun = self.out.get_mut().begin(output, script, watch)?;
        if let Some(file) = &self.begun.file {
            self.pages.begin(file, script.is_exact().then(|| script.len()), self.begun.will_sync);
        }
        self.position = 0;
        let whole;
        (whole, self.field) = match script.hash {
            Some(FileHash::Whole(algorithm)) => (Some(algorithm), None),
            Some(FileHash::Field { at, from, start }) => {
                (None, Some(Field { at, from, hasher: start() }))
            }
            None => (self.begun.wants_digest.then_some(DigestAlgorithm::XXH3), None),
        };
        self.whole = whole.map(DigestAlgorithm::hasher);
        let is_second_hash = self.wants_sha256 && whole != Some(DigestAlgorithm::SHA256);
        self.sha256 = is_second_hash.then(|| DigestAlgorithm::SHA256.hasher());
        Ok(())
    }

    /// Also returns the digest that the script or the store asked for.
    pub(super) fn end(
        &mut self,
        output: usize,
        blobs: Vec<Placed>,
    ) -> Result<(WrittenFile, Option<Digest>)> {
        self.out.flush()?;
        self.pages.end();
        (self.begun, self.written) = (Begun::default(), None);
        let (len, digest) = (self.position, self.whole.take().map(Hasher::finish));
        let sha256 = self.sha256.take().map(Hasher::finish).or(digest.clone());
        let sha256 = sha256.filter(|_| self.wants_sha256).map(|digest| digest.hex().to_owned());
        let patch = self.field.take().map(|field| (field.at, field.hasher.finish()));
        let written = Written { len, digest: digest.clone(), sha256: sha256.clone(), blobs, patch };
        self.out.get_mut().end(output, written)?;
        Ok((WrittenFile { len, sha256 }, digest))
    }

    pub(super) fn address(&self, output: usize) -> Option<String> {
        self.out.get_ref().address(output)
    }

    pub(super) fn may_spool(&self) -> bool {
        self.begun.may_spool
    }

    /// Copies `part` within the kernel where it can, which lets the file system share its blocks.
    pub(super) fn clone_part(&mut self, part: &Part) -> Result<()> {
        self.out.flush()?;
        let is_hashed = self.whole.is_some() || self.field.is_some() || self.wants_sha256;
        if let (Data::Extent { source, offset }, Some(mut to)) =
            (&part.data, self.begun.file.as_ref())
            && let Some(from) = source.file().filter(|_| !is_hashed)
        {
            let mut from = &*from;
            from.seek(SeekFrom::Start(*offset))?;
            if io::copy(&mut from.take(part.len), &mut to)? < part.len {
                return Err(
                    io::Error::other("the file became shorter while it was being copied").into()
                );
            }
            self.position += part.len;
            return Ok(());
        }
        part.scan(|piece| self.write(piece))
    }

    pub(super) fn position(&self) -> u64 {
        self.position
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        fault::before(Operation::Write)?;
        self.whole.iter_mut().chain(&mut self.sha256).for_each(|hasher| hasher.update(bytes));
        if let Some(Field { from, hasher, .. }) = &mut self.field {
            let skipped = from.saturating_sub(self.position).min(bytes.len() as u64);
            hasher.update(&bytes[skipped as usize..]);
        }
        self.position += bytes.len() as u64;
        self.out.write_all(bytes)?;
        self.pages.has_written(self.position - self.out.buffer().len() as u64);
        Ok(())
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
        self.begun.file.is_some()
    }

    /// Everything from `offset` on, as written so far. `None` for a pipe.
    pub(super) fn read_back(&mut self, offset: u64) -> Result<Option<Part>> {
        let Some(file) = &self.begun.file else { return Ok(None) };
        self.out.flush()?;
        let source = match &self.written {
            Some(source) => source,
            None => self.written.insert(Source::growing(file.try_clone()?)),
        };
        Ok(Some(Part::extent(Type::U8, source, offset, self.position - offset)))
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
