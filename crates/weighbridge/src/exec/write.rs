//! Carrying out the scripts of one run, file after file.
//!
//! Workers read, compute and compress chunks. Hashing and writing happen as those are committed. A
//! part that states a digest is checked as it goes by, so damage is never passed on as it is.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};

use super::blobs::Blobs;
use super::receipt::{Identity, Placed, Receipt};
use super::sink::{Sink, clone_into};
use super::{Meter, Workers};
use crate::codec;
use crate::error::Result;
use crate::fit::Output;
use crate::format::zt::seekable;
use crate::format::{Committed, FileHash, Home, Script, Step, TieKey};
use crate::io::Source;
use crate::model::{Data, Digest, DigestAlgorithm, Hasher, Part};

/// Three frames in flight, each also compressed, and the compressor's tables.
const MEMORY_TO_COMPRESS: u64 = 8 << 20;

pub(super) struct Writer<'a> {
    workers: &'a Workers,
    ties: Ties,
    committer: Committer,
}

/// The blobs so far, by where they were read from: a tied one need not be read at all.
#[derive(Default)]
struct Ties {
    first: HashMap<TieKey, usize>,
    count: usize,
}

struct Committer {
    committed: Committed,
    blobs: Blobs,
    /// Over the part that is going by.
    hashers: Vec<(DigestAlgorithm, Hasher)>,
    meter: Meter,
}

#[derive(Clone, Copy)]
enum Job<'a> {
    Chunk {
        step: &'a Step,
        start: u64,
        len: usize,
    },
    /// A blob that is the same as the one of this number.
    Tied(usize, u64),
}

impl<'a> Writer<'a> {
    pub(super) fn new<'s>(scripts: impl Iterator<Item = &'s Script>, workers: &'a Workers) -> Self {
        let steps = Vec::from_iter(scripts.flat_map(Script::steps));
        let total = steps.iter().map(|step| work_len(step)).fold(0, u64::saturating_add);
        let committer = Committer {
            committed: Committed::default(),
            blobs: Blobs::default(),
            hashers: Vec::new(),
            meter: workers.meter(total).reading(steps.iter().map(|s| (work_len(s), s.part()))),
        };
        Self { workers, ties: Ties::default(), committer }
    }

    /// Writes to an empty file that can also be read.
    pub(super) fn write_file(&mut self, script: &Script, mut file: &File) -> Result<()> {
        let (mut steps, mut position) = (script.steps(), 0);
        if let ([Step::Clone(part), rest @ ..], None) = (steps, script.hash)
            && let Data::Extent { source, offset } = &part.data
            && let Some(from) = source.file()
        {
            clone_into(file, &from, *offset, part.len)?;
            self.committer.meter.advance(part.len)?;
            (steps, position) = (rest, part.len);
        }
        let field =
            self.run(script, steps, Sink::new(&mut { file }, Some(file), position, script.hash))?;
        if let (Some(FileHash::Field { at, .. }), Some(field)) = (script.hash, field) {
            file.seek(SeekFrom::Start(at))?;
            file.write_all(&field)?;
        }
        Ok(())
    }

    pub(super) fn write_stream(
        &mut self,
        script: &Script,
        out: &mut (dyn Write + Send),
    ) -> Result<()> {
        if !matches!(script.hash, Some(FileHash::Field { .. })) {
            return self
                .run(script, script.steps(), Sink::new(out, None, 0, script.hash))
                .map(drop);
        }
        let mut whole = tempfile::tempfile()?;
        self.write_file(script, &whole)?;
        whole.rewind()?;
        io::copy(&mut whole, out)?;
        Ok(out.flush()?)
    }

    /// Writes to a sink that cannot go back, with no temporary file. Returns the offset and the
    /// bytes of the file's hash field, if it has one, for the caller to put in place.
    #[cfg(feature = "remote")]
    pub(super) fn write_forward(
        &mut self,
        script: &Script,
        out: &mut (dyn Write + Send),
    ) -> Result<Option<(u64, Vec<u8>)>> {
        let mut sink = Sink::new(out, None, 0, script.hash);
        sink.may_spool = false;
        Ok(match (self.run(script, script.steps(), sink)?, script.hash) {
            (Some(field), Some(FileHash::Field { at, .. })) => Some((at, field)),
            _ => None,
        })
    }

    #[cfg(feature = "remote")]
    pub(super) fn watch(&self) -> crate::io::remote::Watch {
        self.committer.meter.watch()
    }

    /// Goes on as if `script` had been written. Without its `receipt`, no deferred step may follow
    /// that depends on it.
    pub(super) fn pass_over(&mut self, script: &Script, receipt: Option<&Receipt>) {
        let Committed { blobs, files, .. } = &mut self.committer.committed;
        let mut placed = receipt.into_iter().flat_map(|receipt| &receipt.blobs);
        let unknown = Placed(Home::Existing(usize::MAX), DigestAlgorithm::XXH3.of(&[]));
        for step in script.steps().iter().filter(|step| matches!(step, Step::Blob(_))) {
            let Placed(home, digest) = placed.next().unwrap_or(&unknown);
            // The worker that wrote the receipt may not have known where a tied blob lies.
            let tied = self.ties.earlier(step).map(|earlier| blobs[earlier].clone());
            blobs.push(tied.unwrap_or((*home, digest.clone())));
        }
        files.push(receipt.map_or((0, None), |whole| (whole.len, Some(whole.digest.clone()))));
    }

    /// The receipt for `output`, which has just been written: to `file`, unless to a store that
    /// checks it by its own means.
    pub(super) fn receipt(
        &self,
        plan: &Identity,
        output: &Output,
        file: Option<&File>,
    ) -> Result<Receipt> {
        let Committed { blobs, files, .. } = &self.committer.committed;
        let (len, digest) = files.last().cloned().unwrap_or_default();
        let read_back = || -> Result<Digest> {
            let Some(file) = file else { return Ok(DigestAlgorithm::XXH3.of(&[])) };
            let written = Source::from_file(file.try_clone()?, output.name.as_ref())?;
            Part::whole(&written).hash(DigestAlgorithm::XXH3)
        };
        let own = &blobs[blobs.len() - output.script.blob_count()..];
        Ok(Receipt {
            plan: plan.clone(),
            name: output.name.clone(),
            len,
            digest: digest.map_or_else(read_back, Ok)?,
            blobs: own.iter().map(|(home, digest)| Placed(*home, digest.clone())).collect(),
        })
    }

    /// The sizes of the files so far.
    pub(super) fn sizes(&self) -> Vec<u64> {
        self.committer.committed.files.iter().map(|file| file.0).collect()
    }

    /// Returns the value of the file's hash field, if it has one.
    fn run(&mut self, script: &Script, steps: &[Step], mut sink: Sink) -> Result<Option<Vec<u8>>> {
        let Self { workers, ties, committer } = self;
        committer.blobs = Blobs::new(script);
        let mut workers = workers.clone();
        if steps.iter().any(compresses) {
            let affordable = (workers.budget() / MEMORY_TO_COMPRESS).clamp(1, 1024) as usize;
            workers = workers.clone().threads(workers.thread_count().min(affordable));
        }
        let chunk_len = workers.chunk_len();
        workers.in_order(
            steps.iter().flat_map(|step| jobs(step, ties.earlier(step), chunk_len)),
            |job, buffer| Ok((job, produce(job, buffer)?)),
            |(job, frame), bytes| committer.commit(job, bytes, frame.as_deref(), &mut sink),
        )?;
        let field = sink.field();
        committer.committed.files.push(sink.finish()?);
        Ok(field)
    }
}

impl Ties {
    fn earlier(&mut self, step: &Step) -> Option<usize> {
        let Step::Blob(blob) = step else { return None };
        let number = self.count;
        self.count += 1;
        Some(*self.first.entry(blob.tie_key()).or_insert(number)).filter(|&first| first != number)
    }
}

fn compresses(step: &Step) -> bool {
    matches!(step, Step::Blob(blob) if blob.compress)
}

/// The bytes that workers produce for a step.
fn work_len(step: &Step) -> u64 {
    match step {
        Step::Bytes(bytes) => bytes.len() as u64,
        Step::Zeros(len) => *len,
        _ => step.part().map_or(0, |part| part.len),
    }
}

/// Every step has a job, even if an empty one.
fn jobs(step: &Step, tied: Option<usize>, chunk_len: usize) -> impl Iterator<Item = Job<'_>> {
    let granule = step.part().map_or(1, Part::granule);
    let stride = codec::whole_batches(chunk_len / granule) * granule;
    let stride = if compresses(step) { seekable::FRAME_LEN } else { stride };
    let total = work_len(step);
    let starts = (0..if tied.is_some() { 1 } else { total.max(1) }).step_by(stride);
    starts.map(move |start| match tied {
        Some(earlier) => Job::Tied(earlier, total),
        None => Job::Chunk { step, start, len: (total - start).min(stride as u64) as usize },
    })
}

/// Fills the front of `buffer`, and returns the same bytes as a frame if they are to be compressed.
fn produce(job: Job, buffer: &mut Vec<u8>) -> Result<Option<Vec<u8>>> {
    let Job::Chunk { step, start, len } = job else { return Ok(None) };
    buffer.resize(len.max(buffer.len()), 0);
    let chunk = &mut buffer[..len];
    match (step, step.part()) {
        (_, Some(part)) => part.read_checked(start, chunk)?,
        (Step::Bytes(bytes), _) => chunk.copy_from_slice(&bytes[start as usize..][..len]),
        _ => chunk.fill(0),
    }
    (compresses(step) && len > 0).then(|| seekable::compress(chunk)).transpose()
}

impl Committer {
    fn commit(
        &mut self,
        job: Job,
        buffer: &[u8],
        frame: Option<&[u8]>,
        sink: &mut Sink,
    ) -> Result<()> {
        let (step, start, bytes) = match job {
            Job::Chunk { step, start, len } => (step, start, &buffer[..len]),
            Job::Tied(earlier, len) => {
                self.committed.blobs.push(self.committed.blobs[earlier].clone());
                return self.meter.advance(len);
            }
        };
        let digest = self.hash(step, start, bytes)?;
        match step {
            Step::Align(alignment) => sink.align(*alignment)?,
            Step::Measure(..) => self.committed.measured.extend(digest),
            Step::Hashed(..) => {
                sink.write(bytes)?;
                self.committed.measured.extend(digest);
            }
            Step::Blob(blob) => {
                let file = self.committed.files.len();
                let home = self.blobs.commit(blob, (start, bytes, frame), (file, sink))?;
                self.committed.blobs.extend(home.zip(digest));
            }
            Step::Deferred { make, .. } => {
                self.committed.position = sink.position();
                sink.write(&make(&self.committed)?)?;
            }
            _ => sink.write(bytes)?,
        }
        self.meter.advance(bytes.len() as u64)
    }

    /// After a part's last chunk, checks its stated digest and returns the one that `step` needs.
    fn hash(&mut self, step: &Step, start: u64, bytes: &[u8]) -> Result<Option<Digest>> {
        let Some(part) = step.part() else { return Ok(None) };
        let needed = match step {
            Step::Blob(_) => Some(DigestAlgorithm::XXH3),
            Step::Measure(_, algorithm) | Step::Hashed(_, algorithm) => Some(*algorithm),
            _ => None,
        };
        if start == 0 {
            let stated = part.stated_algorithm().filter(|&a| Some(a) != needed);
            self.hashers = needed.into_iter().chain(stated).map(|a| (a, a.hasher())).collect();
        }
        self.hashers.iter_mut().for_each(|(_, hasher)| hasher.update(bytes));
        if start + (bytes.len() as u64) < part.len {
            return Ok(None);
        }
        let mut wanted = None;
        for (algorithm, hasher) in self.hashers.drain(..) {
            let digest = hasher.finish();
            part.check_digest(&digest)?;
            if Some(algorithm) == needed {
                wanted = Some(digest);
            }
        }
        Ok(wanted)
    }
}
