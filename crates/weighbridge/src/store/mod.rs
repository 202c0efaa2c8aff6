//! Where outputs go: a folder, a bucket or a stream.
//!
//! A store builds files out of sight, keeps finished shards for a later run, and publishes.

#[cfg(feature = "remote")]
mod bucket;
mod destination;
mod disk;
mod folder;
pub(crate) mod journal;
mod lock;
mod receipt;
#[cfg(test)]
pub(crate) mod scenario_tests;
mod shelf;
mod staging;
mod stream;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

#[cfg(feature = "remote")]
pub(crate) use self::bucket::BucketStore;
pub(crate) use self::destination::{Destination, Medium};
pub(crate) use self::folder::FolderStore;
pub(crate) use self::receipt::{Identity, Placed, Receipt};
pub(crate) use self::shelf::damaged;
pub(crate) use self::stream::StreamStore;
use crate::error::Result;
use crate::format::{Output, Script};
use crate::io::Source;
use crate::io::remote::Watch;
use crate::model::{Digest, Part};

/// The files of one destination. They are known by their places among its outputs, and written one
/// at a time: begun, filled through [`Write`], and ended.
pub(crate) trait Store: Write + Send {
    /// Refuses to go on if `bytes` more cannot fit.
    fn check_space(&self, _bytes: u64) -> Result<()> {
        Ok(())
    }

    /// For each of `shards`, what an earlier run left of it, or else why it cannot be used.
    fn finished(&mut self, shards: &[usize]) -> Result<Vec<Result<Finished>>> {
        Ok(shards.iter().map(|_| Err(shelf::unfinished())).collect())
    }

    /// `watch` is to be asked during any long wait.
    fn begin(&mut self, output: usize, script: &Script, watch: &Watch) -> Result<Begun>;

    fn end(&mut self, output: usize, written: Written) -> Result<()>;

    /// The name of an output, for errors.
    fn address(&self, output: usize) -> Option<String>;

    /// Where the model can be read before it is published, if anywhere.
    fn staged(&self) -> Option<PathBuf> {
        None
    }

    /// Gives the files of all these stores their names, or none of them. Dropping a store instead
    /// removes all but its finished shards.
    fn publish(set: Vec<Self>) -> Result<()>
    where
        Self: Sized;
}

/// What a store is to hold.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    pub(crate) destination: &'a Destination,
    pub(crate) outputs: &'a [Output],
    pub(crate) publishing: &'a Publishing,
    pub(crate) duty: Duty,
    /// Without it, no shard is kept for a later run.
    pub(crate) plan: Option<&'a Identity>,
}

/// The part that one run has in a conversion.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Duty {
    /// It writes everything and publishes. Its shards outlast it only if it is killed.
    Whole,
    /// It leaves some shards for another run to publish.
    Worker,
    /// It publishes shards that outlast its failure, whoever wrote them.
    Finish,
}

#[derive(Clone)]
pub(crate) struct Publishing {
    pub(crate) replace: Replace,
    pub(crate) sync: bool,
    /// Whether to take over the shards of a killed run.
    pub(crate) resume: bool,
}

/// What may be at the destination already.
#[derive(Clone)]
pub(crate) enum Replace {
    Nothing,
    Anything,
    /// The file that the new one was made from, which no other run may have replaced since.
    Only(Source),
}

/// What the runner may do with a file that has been begun.
#[derive(Default)]
pub(crate) struct Begun {
    /// What the store writes to, if that can be read back.
    pub(crate) file: Option<File>,
    /// Whether what cannot be read back may be copied to a temporary file.
    pub(crate) may_spool: bool,
    pub(crate) wants_digest: bool,
    /// Whether the store waits for the disk when the file ends.
    pub(crate) will_sync: bool,
}

/// What became of a file's script.
pub(crate) struct Written {
    pub(crate) len: u64,
    pub(crate) digest: Option<Digest>,
    /// In hex, if the run was asked for it.
    pub(crate) sha256: Option<String>,
    pub(crate) blobs: Vec<Placed>,
    /// The offset and the bytes of a hash field, which the store has yet to put in place.
    pub(crate) patch: Option<(u64, Vec<u8>)>,
}

pub(crate) struct Finished {
    pub(crate) receipt: Receipt,
    /// The bytes to hold to the receipt's digest, unless the store has checked them its own way.
    pub(crate) content: Option<Part>,
}

impl Order<'_> {
    /// The outputs' places, in the order to publish them.
    fn in_publishing_order(&self) -> Vec<usize> {
        let mut places = Vec::from_iter(0..self.outputs.len());
        places.sort_by_key(|&place| self.outputs[place].is_entry);
        places
    }

    fn names(&self) -> Vec<&str> {
        self.in_publishing_order().into_iter().map(|at| self.outputs[at].name.as_str()).collect()
    }

    fn may_replace(&self) -> bool {
        !matches!(self.publishing.replace, Replace::Nothing)
    }

    fn address(&self, output: usize) -> String {
        self.destination.path_of(&self.outputs[output].name).display().to_string()
    }

    /// The plan to record with `output`, if that is a shard that is to be kept.
    fn plan_of(&self, output: usize) -> Option<&Identity> {
        self.plan.filter(|_| self.outputs[output].is_shard)
    }
}
