//! Taking one lane's chunks in order: hashing them, and writing them to its store.
//!
//! A part that states a digest is checked as it goes by, so damage is never passed on.

use super::blobs::Blobs;
use super::page_cache::PageCache;
use super::run::{Lane, Task, WrittenFile};
use super::schedule::{Action, Ties};
use super::sink::Sink;
use crate::error::Result;
use crate::format::{Committed, Home, Script, Step};
use crate::io::remote::Watch;
use crate::model::{Digest, DigestAlgorithm, Hasher};
use crate::store::Placed;

/// A chunk's offset in its step, its bytes, and the same as a frame if it is compressed.
pub(super) type Chunk<'a> = (u64, &'a [u8], Option<&'a [u8]>);

pub(super) struct Committer<'a> {
    sink: Sink<'a>,
    files: &'a [(&'a Script, Task)],
    watch: Watch,
    committed: Committed,
    written: Vec<WrittenFile>,
    blobs: Blobs,
    /// For each blob of the lane, an earlier one that it is tied to.
    ties: Vec<Option<usize>>,
    /// Over the part that is going by.
    hashers: Vec<(DigestAlgorithm, Hasher)>,
}

impl<'a> Committer<'a> {
    pub(super) fn new<'lane: 'a>(lane: Lane<'lane>, pages: &'a PageCache, watch: Watch) -> Self {
        let (sink, files) = (Sink::new(lane.store, pages, lane.wants_sha256), lane.files);
        let ties = Ties::of(files.iter().map(|file| file.0));
        let (committed, written, blobs, hashers) = Default::default();
        Self { sink, files, watch, committed, written, blobs, ties, hashers }
    }

    pub(super) fn into_files(self) -> Vec<WrittenFile> {
        self.written
    }

    // `bench/serial.py` looks for this frame.
    #[inline(never)]
    pub(super) fn commit(&mut self, action: Action, chunk: Chunk) -> Result<()> {
        let output = self.committed.files.len();
        let address = |error, sink: &Sink| {
            sink.address(output).into_iter().fold(error, crate::error::Error::in_file)
        };
        self.act(action, chunk).map_err(|error| address(error, &self.sink))
    }

    fn act(&mut self, action: Action, chunk: Chunk) -> Result<()> {
        match action {
            Action::Begin(output) => {
                self.blobs = Blobs::new(self.files[output].0);
                self.sink.begin(output, self.files[output].0, &self.watch)?;
            }
            Action::Step(step) => self.step(step, chunk)?,
            Action::Tied(earlier, _) => {
                self.committed.blobs.push(self.committed.blobs[earlier].clone())
            }
            Action::End(output) => {
                let blobs = &self.committed.blobs;
                let own = &blobs[blobs.len() - self.files[output].0.blob_count()..];
                let own = own.iter().map(|(home, digest)| Placed(*home, digest.clone())).collect();
                let (file, digest) = self.sink.end(output, own)?;
                self.committed.files.push((file.len, digest));
                self.written.push(file);
            }
            Action::PassOver(output) => self.pass_over(output),
        }
        Ok(())
    }

    /// Goes on as if `output` had been written.
    fn pass_over(&mut self, output: usize) {
        let (Committed { blobs, files, .. }, (script, task)) =
            (&mut self.committed, &self.files[output]);
        let receipt = if let Task::Kept(receipt) = task { Some(receipt) } else { None };
        let unknown = Placed(Home::Existing(usize::MAX), DigestAlgorithm::XXH3.of(&[]));
        for number in 0..script.blob_count() {
            let Placed(home, digest) = receipt.map_or(&unknown, |receipt| &receipt.blobs[number]);
            // The worker that wrote the receipt may not have known where a tied blob lies.
            let tied = self.ties[blobs.len()].map(|earlier| blobs[earlier].clone());
            blobs.push(tied.unwrap_or((*home, digest.clone())));
        }
        let len = receipt.map_or(0, |receipt| receipt.len);
        files.push((len, receipt.map(|receipt| receipt.digest.clone())));
        self.written.push(WrittenFile { len, sha256: receipt.and_then(|it| it.sha256.clone()) });
    }

    fn step(&mut self, step: &Step, chunk @ (start, bytes, _): Chunk) -> Result<()> {
        let digest = self.hash(step, start, bytes)?;
        match step {
            Step::Clone(part) => self.sink.clone_part(part)?,
            Step::Align(alignment) => self.sink.align(*alignment)?,
            Step::Measure(..) => self.committed.measured.extend(digest),
            Step::Hashed(..) => {
                self.sink.write(bytes)?;
                self.committed.measured.extend(digest);
            }
            Step::Blob(blob) => {
                let file = self.committed.files.len();
                let home = self.blobs.commit(blob, chunk, (file, &mut self.sink))?;
                self.committed.blobs.extend(home.zip(digest));
            }
            Step::Deferred { make, .. } => {
                self.committed.position = self.sink.position();
                self.sink.write(&make(&self.committed)?)?;
            }
            _ => self.sink.write(bytes)?,
        }
        Ok(())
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
