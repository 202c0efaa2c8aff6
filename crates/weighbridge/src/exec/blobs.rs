//! Committing blobs: each is produced once, and written only if no earlier one is the same.
//!
//! While a blob's bytes agree with an earlier blob's, nothing is written. If they then part, the
//! stretch that agreed is copied from the earlier one. So the output never has to be taken back.

use std::collections::HashMap;

use super::sharing::{Search, Sharing};
use super::sink::{Sink, Spool};
use crate::error::Result;
use crate::format::{Blob, Home, Script, Step};
use crate::io::Scratch;
use crate::model::{Fill, Part};

/// Blobs that differ at all nearly always do so by here.
const HEAD_LEN: usize = 256;

/// The blobs of one file. None is compared with another shard's, which may be written elsewhere.
#[derive(Default)]
pub(super) struct Blobs {
    sharing: Sharing,
    /// How many blobs of each length are still to come. Only those can be duplicates.
    coming: HashMap<u64, usize>,
    spool: Option<Spool>,
    current: Option<Current>,
}

/// The blob that is going by.
struct Current {
    search: Search,
    /// Where it starts in the file, once it is known to be new.
    offset: Option<u64>,
    frames: Vec<[u32; 2]>,
    is_spooled: bool,
    head: Vec<u8>,
}

/// A blob of which only the start is kept. The rest is produced again, should a twin come.
struct Again {
    head: Vec<u8>,
    whole: Part,
}

impl Fill for Again {
    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match self.head.get(offset as usize..offset as usize + out.len()) {
            Some(kept) => out.copy_from_slice(kept),
            None => self.whole.read_at(offset, out)?,
        }
        Ok(())
    }
}

impl Blobs {
    pub(super) fn new(script: &Script) -> Self {
        let mut coming = HashMap::new();
        for step in script.steps() {
            if let Step::Blob(blob) = step {
                *coming.entry(blob.part.len).or_default() += 1;
            }
        }
        Self { sharing: Sharing::new(&script.existing), coming, spool: None, current: None }
    }

    /// Takes a blob's next chunk, and the same as a frame if it is to be compressed. After the last
    /// chunk, returns where the blob is.
    pub(super) fn commit(
        &mut self,
        blob: &Blob,
        (start, bytes, frame): super::commit::Chunk,
        (file, sink): (usize, &mut Sink),
    ) -> Result<Option<Home>> {
        let mut current = match self.current.take() {
            Some(current) => current,
            None => self.begin(&blob.part, sink)?,
        };
        if start == 0 && !sink.may_spool() {
            current.head = bytes[..bytes.len().min(HEAD_LEN)].to_vec();
        }
        let before = current.search;
        current.search = self.sharing.advance(before, start, bytes)?;
        if let Search::New(_) = current.search {
            if current.offset.is_none() {
                sink.align(blob.alignment)?;
                current.offset = Some(sink.position());
            }
            if let Search::Following(earlier) = before {
                self.catch_up(blob, earlier, start, &mut current, sink)?;
            }
            self.write(bytes, frame, &mut current, sink)?;
        }
        if start + (bytes.len() as u64) < blob.part.len {
            self.current = Some(current);
            return Ok(None);
        }
        self.end(blob, current, file, sink).map(Some)
    }

    fn begin(&mut self, part: &Part, sink: &Sink) -> Result<Current> {
        let coming = self.coming.entry(part.len).or_default();
        *coming = coming.saturating_sub(1);
        let is_spooled =
            *coming > 0 && !part.is_local_extent() && !sink.can_read_back() && sink.may_spool();
        if is_spooled && self.spool.is_none() {
            self.spool = Some(Spool::new()?);
        }
        let search = self.sharing.begin(part.len)?;
        Ok(Current { search, offset: None, frames: Vec::new(), is_spooled, head: Vec::new() })
    }

    /// Writes the first `len` bytes, which are those of the blob `earlier`.
    fn catch_up(
        &mut self,
        blob: &Blob,
        earlier: usize,
        len: u64,
        current: &mut Current,
        sink: &mut Sink,
    ) -> Result<()> {
        let step = blob.compression.map_or(1 << 20, |compression| compression.frame_len);
        for start in (0..len).step_by(step) {
            let mut piece = Scratch::new((len - start).min(step as u64) as usize);
            self.sharing.blob(earlier).0.read_at(start, piece.bytes())?;
            let frame = blob.compression.map(|way| (way.frame)(piece.bytes())).transpose()?;
            self.write(piece.bytes(), frame.as_deref(), current, sink)?;
        }
        Ok(())
    }

    fn write(
        &mut self,
        bytes: &[u8],
        frame: Option<&[u8]>,
        current: &mut Current,
        sink: &mut Sink,
    ) -> Result<()> {
        if let Some(spool) = self.spool.as_mut().filter(|_| current.is_spooled) {
            spool.write(bytes)?;
        }
        current.frames.extend(frame.map(|frame| [frame.len() as u32, bytes.len() as u32]));
        sink.write(frame.unwrap_or(bytes))
    }

    fn end(&mut self, blob: &Blob, current: Current, file: usize, sink: &mut Sink) -> Result<Home> {
        let fork = match current.search {
            Search::Following(earlier) => return Ok(self.sharing.blob(earlier).1),
            Search::New(fork) => fork,
        };
        if let Some(compression) = blob.compression {
            sink.write(&(compression.table)(&current.frames))?;
        }
        let offset = current.offset.expect("a new blob has been placed");
        let len = sink.position() - offset;
        let home = Home::Written { file, offset, len, compressed: blob.compression.is_some() };
        let again = match &self.spool {
            _ if blob.part.is_local_extent() => Some(blob.part.clone()),
            _ if !sink.may_spool() => {
                let again = Again { head: current.head, whole: blob.part.clone() };
                Some(Part::computed(blob.part.dtype, blob.part.len, again))
            }
            Some(spool) if current.is_spooled => Some(spool.last(blob.part.len)),
            _ => sink.read_back(offset)?.map(|stored| match blob.compression {
                Some(compression) => (compression.decoded)(stored, blob.part.len),
                None => stored,
            }),
        };
        // There is no way back only to the last blob of its length.
        if let Some(again) = again {
            self.sharing.add(fork, again, home);
        }
        Ok(home)
    }
}
