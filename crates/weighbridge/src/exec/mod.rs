//! Running passes over a model: threads, the memory budget, and ordered commit.
//!
//! Workers fill chunks in parallel and the chunks are committed in order. That one scheme serves
//! files, pipes, hashes and sums, and makes every result independent of the thread count.

mod blobs;
mod commit;
mod digests;
mod forecast;
mod joint;
mod measure;
mod page_cache;
mod pipeline;
mod run;
mod schedule;
mod sharing;
mod sink;
mod spans;
mod workers;

pub(crate) use measure::measure;
pub(crate) use run::{Lane, Task, WrittenFile, run, save, stream};
pub(crate) use workers::Meter;
pub use workers::{Progress, Workers};
