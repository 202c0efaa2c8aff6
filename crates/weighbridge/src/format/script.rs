//! A file's contents as a list of steps, which `exec` carries out in order.
//!
//! Most steps have a fixed length. A [`Blob`] has none until it is committed, since it may be
//! shared or compressed; a deferred step can then say what became of it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::{ContentRule, Digest, DigestAlgorithm, Part, PartIdentity};

type Make = dyn Fn(&Committed) -> Result<Vec<u8>> + Send + Sync;

pub(crate) enum Step {
    Bytes(Vec<u8>),
    Zeros(u64),
    Part(Part),
    /// Like `Part`. As a file's first step it may share its blocks with its source on the disk.
    Clone(Part),
    /// Zeros up to the next multiple of this, where the offset is not known beforehand.
    Align(u64),
    Blob(Blob),
    /// Writes nothing, and adds the part's digest to [`Committed::measured`].
    Measure(Part, DigestAlgorithm),
    /// Like `Measure`, but the part is written too.
    Hashed(Part, DigestAlgorithm),
    /// At most `most` bytes, made from what was committed before.
    Deferred {
        most: u64,
        make: Box<Make>,
    },
}

impl Step {
    pub(crate) fn deferred(
        most: u64,
        make: impl Fn(&Committed) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        Self::Deferred { most, make: Box::new(make) }
    }

    /// The part that the step reads, if any.
    pub(crate) fn part(&self) -> Option<&Part> {
        match self {
            Step::Part(part) | Step::Clone(part) => Some(part),
            Step::Measure(part, _) | Step::Hashed(part, _) => Some(part),
            Step::Blob(blob) => Some(&blob.part),
            _ => None,
        }
    }

    pub(crate) fn compression(&self) -> Option<&'static Compression> {
        if let Step::Blob(blob) = self { blob.compression } else { None }
    }

    /// `None` if only committing will tell.
    fn fixed_len(&self) -> Option<u64> {
        match self {
            Step::Bytes(bytes) => Some(bytes.len() as u64),
            Step::Zeros(len) => Some(*len),
            Step::Part(part) | Step::Clone(part) | Step::Hashed(part, _) => Some(part.len),
            Step::Measure(..) => Some(0),
            Step::Align(_) | Step::Blob(_) | Step::Deferred { .. } => None,
        }
    }
}

/// A part that is written, after padding, unless an earlier blob of its file has the same bytes,
/// or one of the run is tied to it.
pub(crate) struct Blob {
    pub(crate) part: Part,
    pub(crate) alignment: u64,
    pub(crate) compression: Option<&'static Compression>,
}

/// A format's way to compress a blob, in frames that are independent of each other.
pub(crate) struct Compression {
    /// The content of every frame but the last.
    pub(crate) frame_len: usize,
    pub(crate) frame: fn(&[u8]) -> Result<Vec<u8>>,
    /// What follows the frames, given the stored length and the content length of each.
    pub(crate) table: fn(&[[u32; 2]]) -> Vec<u8>,
    /// The most that so many bytes can take.
    pub(crate) stored_bound: fn(u64) -> u64,
    /// The content, of this length, of what was stored.
    pub(crate) decoded: fn(Part, u64) -> Part,
}

/// Where a blob is read from, and what it must be checked against. It is equal for tied blobs.
pub(crate) type TieKey = (PartIdentity, Option<ContentRule>, Option<Digest>);

impl Blob {
    pub(crate) fn tie_key(&self) -> TieKey {
        (self.part.identity(), self.part.rule, self.part.digest().cloned())
    }

    /// The furthest that it can end if the step before it ends at `start`.
    pub(crate) fn end_bound(&self, start: u64) -> u64 {
        let len = self.compression.map_or(self.part.len, |way| (way.stored_bound)(self.part.len));
        aligned(start, self.alignment).saturating_add(len)
    }
}

/// Where a blob's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Home {
    /// `file` counts the files of the run. `len` is the stored length.
    Written { file: usize, offset: u64, len: u64, compressed: bool },
    /// An index into [`Script::existing`].
    Existing(usize),
}

/// What a run has done so far, over all of its files.
#[derive(Default)]
pub(crate) struct Committed {
    /// The length of the current file.
    pub(crate) position: u64,
    /// For each blob step, where its bytes are and their XXH3.
    pub(crate) blobs: Vec<(Home, Digest)>,
    pub(crate) measured: Vec<Digest>,
    /// For each finished file, its length and the digest that its script asked for.
    pub(crate) files: Vec<(u64, Option<Digest>)>,
}

/// A hash that is taken of a file as it is written.
#[derive(Clone, Copy)]
pub(crate) enum FileHash {
    /// Of all of it, for [`Committed::files`].
    Whole(DigestAlgorithm),
    /// Of everything from `from` to the end. It is written at `at`, over a placeholder that ends by
    /// `from`. Such a file reaches a pipe by way of a temporary file.
    Field { at: u64, from: u64, start: fn() -> Box<dyn SerialHash> },
}

/// A format's own hash function, which must see its bytes in order.
pub(crate) trait SerialHash: Send {
    fn update(&mut self, bytes: &[u8]);

    /// The bytes of the field.
    fn finish(&self) -> Vec<u8>;
}

/// Everything in one file, from its first byte to its last.
#[derive(Default)]
pub(crate) struct Script {
    steps: Vec<Step>,
    len: u64,
    fixed_len: u64,
    is_bound: bool,
    pub(crate) hash: Option<FileHash>,
    /// Bytes that lie elsewhere already, which blobs may share. The same in all scripts of a run.
    pub(crate) existing: Arc<[Part]>,
}

impl Script {
    pub(crate) fn of(step: Step) -> Self {
        let mut script = Self::default();
        script.push(step);
        script
    }

    pub(crate) fn push(&mut self, step: Step) {
        let fixed = step.fixed_len();
        self.len = match &step {
            Step::Align(alignment) => aligned(self.len, *alignment),
            Step::Blob(blob) => blob.end_bound(self.len),
            Step::Deferred { most, .. } => self.len.saturating_add(*most),
            _ => self.len.saturating_add(fixed.unwrap_or(0)),
        };
        self.fixed_len = self.fixed_len.saturating_add(fixed.unwrap_or(0));
        self.is_bound |= fixed.is_none();
        self.steps.push(step);
    }

    /// Adds zeros up to the next multiple of `alignment`.
    pub(crate) fn align(&mut self, alignment: u64) {
        let zeros = Step::Zeros(aligned(self.len, alignment) - self.len);
        self.push(if self.is_bound { Step::Align(alignment) } else { zeros });
    }

    /// The size so far, which is the offset of the next step; or a bound on it, unless exact.
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn is_exact(&self) -> bool {
        !self.is_bound
    }

    /// The file cannot be smaller than this.
    pub(crate) fn least_len(&self) -> u64 {
        self.fixed_len
    }

    pub(crate) fn blob_count(&self) -> usize {
        self.steps.iter().filter(|step| matches!(step, Step::Blob(_))).count()
    }

    pub(crate) fn steps(&self) -> &[Step] {
        &self.steps
    }
}

fn aligned(offset: u64, alignment: u64) -> u64 {
    offset.checked_next_multiple_of(alignment).unwrap_or(u64::MAX)
}
