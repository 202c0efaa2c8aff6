//! Carrying out scripts: the one way in which bytes reach a file, a bucket or a stream.
//!
//! Workers read, compute and compress chunks. Hashing and writing happen as those are committed,
//! in order within each lane, and in several lanes at once.

use std::collections::HashMap;
use std::io::Write;
use std::ops::Range;

use super::commit::Committer;
use super::page_cache::PageCache;
use super::schedule::{Action, Stage, produced_len, schedule};
use super::workers::CHUNKS_PER_THREAD;
use super::{Meter, Workers};
use crate::codec::{self, Squares};
use crate::error::Result;
use crate::format::{Output, Script, Step};
use crate::model::{Part, PartIdentity};
use crate::ops::Original;
use crate::store::{
    Destination, Duty, FolderStore, Order, Publishing, Receipt, Replace, Store, StreamStore,
};

/// Three frames in flight, each also compressed, and the compressor's tables.
const MEMORY_TO_COMPRESS: u64 = 8 << 20;
/// What the operations behind a joint span hold while they run.
const JOINT_SCRATCH: u64 = 1 << 20;

/// The files of one destination, which are written one after another.
pub(crate) struct Lane<'a> {
    pub(crate) store: &'a mut dyn Store,
    /// One for each of the store's outputs.
    pub(crate) files: &'a [(&'a Script, Task)],
    /// No script may then have a hash field, which is written out of order.
    pub(crate) wants_sha256: bool,
}

/// What a run does about a file.
pub(crate) enum Task {
    Write,
    /// An earlier run has written it.
    Kept(Receipt),
    /// It is another worker's, or the finisher's. No file that depends on it is written.
    Elsewhere,
}

pub(crate) struct WrittenFile {
    /// 0 if it is written elsewhere.
    pub(crate) len: u64,
    /// In hex, if its lane wants that.
    pub(crate) sha256: Option<String>,
}

pub(crate) struct Outcome {
    /// Those of each lane.
    pub(crate) files: Vec<Vec<WrittenFile>>,
    /// The relative error of each encoded variant of the originals, if every file was written here.
    pub(crate) errors: Option<HashMap<PartIdentity, f64>>,
}

/// What a worker made of a range of a stage, beside the bytes in its buffer.
struct Product<'a> {
    stage: &'a Stage<'a>,
    range: Range<u64>,
    /// The chunk as a frame, if it is to be compressed.
    frame: Option<Vec<u8>>,
    /// One for each form of a joint stage.
    losses: Vec<Squares>,
}

/// Writes `lanes` side by side. Forms of `originals` are produced jointly, and their loss measured.
pub(crate) fn run(lanes: Vec<Lane>, originals: &[Original], workers: &Workers) -> Result<Outcome> {
    let files = Vec::from_iter(lanes.iter().map(|lane| lane.files));
    let is_whole = files.iter().copied().flatten().all(|(_, task)| matches!(task, Task::Write));
    let stages = schedule(&files, originals, is_whole);
    let total = stages.iter().map(|stage| stage.work().0).fold(0, u64::saturating_add);
    let mut meter = workers.meter(total).reading(stages.iter().map(Stage::work));

    let memory = stages.iter().map(memory_per_thread).max().unwrap_or(0);
    let affordable = (workers.budget() / memory.max(1)).clamp(1, 1024) as usize;
    let workers = workers.clone().threads(workers.thread_count().min(affordable));
    let chunk_len = workers.chunk_len();
    let caches = Vec::from_iter(lanes.iter().map(|_| PageCache::new(workers.thread_count())));
    let lanes = lanes.into_iter().zip(&caches);
    let lanes = lanes.map(|(lane, pages)| Committer::new(lane, pages, meter.watch()));
    let mut lanes = Vec::from_iter(lanes.enumerate());
    let mut losses = HashMap::<PartIdentity, Squares>::new();
    workers.in_lanes(
        stages.iter().flat_map(|stage| ranges(stage, chunk_len).map(move |range| (stage, range))),
        |(stage, range), buffer| {
            stage.lanes().for_each(|lane| caches[lane].tend());
            produce(stage, range, buffer)
        },
        &mut lanes,
        |(lane, committer), product, buffer| product.commit(*lane, committer, buffer),
        |product, _| product.count(&mut losses, &mut meter),
    )?;
    let errors = losses.into_iter().map(|(part, loss)| (part, loss.relative_error()));
    let files = lanes.into_iter().map(|(_, lane)| lane.into_files()).collect();
    Ok(Outcome { files, errors: is_whole.then(|| errors.collect()) })
}

impl Product<'_> {
    /// Commits what there is for `lane`, if anything.
    fn commit(&self, lane: usize, committer: &mut Committer, mut buffer: &[u8]) -> Result<()> {
        let mut chunk = |range: &Range<u64>| {
            buffer.split_off(..(range.end - range.start) as usize).unwrap_or_default()
        };
        match self.stage {
            Stage::Joint(joint) => {
                for ((_, takers), range) in joint.forms.iter().zip(joint.ranges(&self.range)) {
                    let chunk = chunk(&range);
                    if let Some(&(_, step)) = takers.iter().find(|taker| taker.0 == lane) {
                        return committer.commit(Action::Step(step), (range.start, chunk, None));
                    }
                }
                Ok(())
            }
            &Stage::Lane(own, action) if own == lane => {
                let chunk = (self.range.start, chunk(&self.range), self.frame.as_deref());
                committer.commit(action, chunk)
            }
            Stage::Lane(..) => Ok(()),
        }
    }

    /// Adds it to the sums of losses and to the progress, once every lane has committed it.
    fn count(self, sums: &mut HashMap<PartIdentity, Squares>, meter: &mut Meter) -> Result<()> {
        match self.stage {
            Stage::Joint(joint) => {
                for ((variant, _), loss) in joint.forms.iter().zip(self.losses) {
                    let sum = sums.entry(variant.part.identity()).or_default();
                    // A tied tensor comes by again.
                    if self.range.start == 0 {
                        *sum = Squares::default();
                    }
                    sum.add(loss);
                }
                meter.advance(joint.ranges(&self.range).map(|range| range.end - range.start).sum())
            }
            Stage::Lane(_, Action::Step(Step::Clone(_)) | Action::Tied(..)) => {
                meter.advance(self.stage.work().0)
            }
            Stage::Lane(_, Action::Step(_)) => meter.advance(self.range.end - self.range.start),
            Stage::Lane(..) => Ok(()),
        }
    }
}

/// Writes one script to a pipe or any other sink, and returns its length.
pub(crate) fn stream(
    script: &Script,
    out: &mut (dyn Write + Send),
    workers: &Workers,
) -> Result<u64> {
    let (store, files) = (&mut StreamStore::new(out), &[(script, Task::Write)]);
    Ok(run(vec![Lane { store, files, wants_sha256: false }], &[], workers)?.files[0][0].len)
}

/// Writes and syncs `outputs`, in place of what is at `destination`.
pub(crate) fn save(destination: &Destination, outputs: &[Output], workers: &Workers) -> Result<()> {
    let publishing = &Publishing { replace: Replace::Anything, sync: true, resume: false };
    let order = Order { destination, outputs, publishing, duty: Duty::Whole, plan: None };
    let mut store = FolderStore::open(order)?;
    store
        .check_space(outputs.iter().map(|it| it.script.least_len()).fold(0, u64::saturating_add))?;
    let files = Vec::from_iter(outputs.iter().map(|output| (&output.script, Task::Write)));
    run(vec![Lane { store: &mut store, files: &files, wants_sha256: false }], &[], workers)?;
    FolderStore::publish(vec![store])
}

/// What a stage needs beyond the chunks that the workers reckon with anyway.
fn memory_per_thread(stage: &Stage) -> u64 {
    match stage {
        Stage::Joint(joint) => {
            let (chunks, values) = joint.memory();
            JOINT_SCRATCH + values + CHUNKS_PER_THREAD as u64 * chunks
        }
        Stage::Lane(_, Action::Step(step)) if step.compression().is_some() => MEMORY_TO_COMPRESS,
        Stage::Lane(..) => 0,
    }
}

/// The jobs of a stage: ranges of bytes, or of values if it is joint. Every stage has one, even if
/// an empty one.
fn ranges(stage: &Stage, chunk_len: usize) -> Box<dyn Iterator<Item = Range<u64>> + Send> {
    let step = match stage {
        Stage::Joint(joint) => return Box::new(joint.spans()),
        Stage::Lane(_, Action::Step(step)) if !matches!(step, Step::Clone(_)) => step,
        Stage::Lane(..) => return Box::new(std::iter::once(0..0)),
    };
    let (len, granule) = (produced_len(step), step.part().map_or(1, Part::granule));
    let stride = codec::whole_batches(chunk_len / granule) * granule;
    let stride = step.compression().map_or(stride, |compression| compression.frame_len);
    let starts = (0..len.max(1)).step_by(stride);
    Box::new(starts.map(move |start| start..len.min(start.saturating_add(stride as u64))))
}

/// Fills the front of `buffer`.
fn produce<'a>(stage: &'a Stage, range: Range<u64>, buffer: &mut Vec<u8>) -> Result<Product<'a>> {
    let (frame, losses) = match stage {
        Stage::Joint(joint) => {
            let losses = joint.produce(&range, buffer);
            (None, losses.map_err(|error| error.in_tensor(&joint.original.tensor.name))?)
        }
        Stage::Lane(_, Action::Step(step)) => (produce_step(step, &range, buffer)?, Vec::new()),
        Stage::Lane(..) => (None, Vec::new()),
    };
    Ok(Product { stage, range, frame, losses })
}

/// Returns the chunk as a frame, if it is to be compressed.
fn produce_step(step: &Step, range: &Range<u64>, buffer: &mut Vec<u8>) -> Result<Option<Vec<u8>>> {
    let len = (range.end - range.start) as usize;
    buffer.resize(len.max(buffer.len()), 0);
    let chunk = &mut buffer[..len];
    match (step, step.part()) {
        (_, Some(part)) => part.read_checked(range.start, chunk)?,
        (Step::Bytes(bytes), _) => chunk.copy_from_slice(&bytes[range.start as usize..][..len]),
        _ => chunk.fill(0),
    }
    let frame =
        step.compression().filter(|_| len > 0).map(|compression| (compression.frame)(chunk));
    frame.transpose()
}
