//! Running work: threads, the memory budget, ordered commit and atomic publication.
//!
//! Workers fill chunks in parallel and the chunks are committed in order. That one scheme serves
//! files, pipes, hashes and sums, and makes every result independent of the thread count.

mod blobs;
#[cfg(feature = "remote")]
mod bucket_shelf;
mod digests;
mod folder;
mod forecast;
mod pipeline;
mod receipt;
mod set;
mod sharing;
mod shelf;
mod sink;
mod spans;
mod staging;
#[cfg(feature = "remote")]
mod upload;
mod workers;
mod write;

use std::fs::File;
use std::io::Write;
use std::path::Path;

#[cfg(feature = "remote")]
pub(crate) use bucket_shelf::BucketShelf;
pub(crate) use receipt::Identity;
pub(crate) use set::{Member, stage_set};
pub(crate) use shelf::{Shards, Shelf};
#[cfg(feature = "remote")]
pub(crate) use upload::Prefix;
pub(crate) use workers::Meter;
pub use workers::{Progress, Workers};

use self::staging::Staging;
use self::write::Writer;
use crate::error::{Error, Result};
use crate::fit::Output;
use crate::format::Script;
use crate::store::{Destination, journal};

/// How outputs are published.
#[derive(Clone, Copy)]
pub(crate) struct Publishing {
    /// Whether what exists may be replaced.
    pub(crate) replace: bool,
    pub(crate) sync: bool,
}

/// Files that are whole but not yet under their names. Dropping this removes them.
pub(crate) struct Staged<'a> {
    destination: &'a Destination,
    names: Vec<&'a str>,
    staging: Staging,
    /// Of the outputs, in their order.
    pub(crate) sizes: Vec<u64>,
}

/// Refuses outputs that cannot fit, ahead of any long pass. What dead runs hold is freed first.
pub(crate) fn check_space(destination: &Destination, outputs: &[Output]) -> Result<()> {
    let home = folder::staging_home(destination);
    journal::sweep(&destination.folder);
    journal::sweep(&home);
    let total = outputs.iter().map(|output| output.script.least_len()).fold(0, u64::saturating_add);
    staging::check_space(&home, total).map_err(|error| error.in_file(destination))
}

/// Writes `outputs` out of sight. `resumable` is the plan's identity and its shards' places among
/// them, for a run that is to be continued if it is killed.
pub(crate) fn stage<'a>(
    destination: &'a Destination,
    outputs: &'a [Output],
    resumable: Option<(&Identity, &[usize])>,
    publishing: Publishing,
    workers: &Workers,
) -> Result<Staged<'a>> {
    let scripts = outputs.iter().map(|output| &output.script);
    let total = scripts.clone().map(Script::least_len).fold(0, u64::saturating_add);
    let staging = begin(destination, publishing)?;
    staging.check_space(total).map_err(|error| error.in_file(destination))?;
    let mut writer = Writer::new(scripts, workers);
    for (number, output) in outputs.iter().enumerate() {
        let file = write_output(destination, output, &staging, &mut writer)?;
        if let Some((plan, _)) = resumable.filter(|(_, shards)| shards.contains(&number)) {
            shelf::leave_receipt(
                destination,
                &staging,
                &writer.receipt(plan, output, Some(&file))?,
            )
            .map_err(|error| error.in_file(destination))?;
        }
    }
    Ok(Staged::new(destination, outputs, staging, &writer))
}

fn begin(destination: &Destination, publishing: Publishing) -> Result<Staging> {
    // Staging sweeps only where it builds, which may be beside the folder.
    if destination.is_folder() {
        journal::sweep(&destination.folder);
    }
    Staging::create(&folder::staging_home(destination), publishing)
        .map_err(|error| error.in_file(destination))
}

fn write_output(
    destination: &Destination,
    output: &Output,
    staging: &Staging,
    writer: &mut Writer,
) -> Result<File> {
    let mut write = || {
        let file = staging.create_file(&output.name)?;
        writer.write_file(&output.script, &file)?;
        staging.sync(&file).map(|()| file)
    };
    write().map_err(|error| error.in_file(destination.folder.join(&output.name).display()))
}

impl<'a> Staged<'a> {
    fn new(
        destination: &'a Destination,
        outputs: &'a [Output],
        staging: Staging,
        writer: &Writer,
    ) -> Self {
        let names = Output::names(outputs);
        Self { destination, names, staging, sizes: writer.sizes() }
    }

    /// Where the files lie meanwhile.
    pub(crate) fn folder(&self) -> std::path::PathBuf {
        self.staging.fresh()
    }

    /// Gives the files their names, the last one last, and removes what they replace.
    pub(crate) fn publish(self) -> Result<()> {
        let Self { destination, names, mut staging, .. } = self;
        folder::publish(destination, &names, &mut staging)
            .map_err(|error| error.in_file(destination))
    }
}

/// Writes one file's worth to a pipe or any other sink, and returns its length.
pub(crate) fn stream(
    script: &Script,
    out: &mut (dyn Write + Send),
    workers: &Workers,
) -> Result<u64> {
    let mut writer = Writer::new([script].into_iter(), workers);
    writer.write_stream(script, out)?;
    Ok(writer.sizes().into_iter().sum())
}

/// Writes to a device or a named pipe, which can be neither staged nor replaced.
pub(crate) fn stream_to_path(script: &Script, path: &Path, workers: &Workers) -> Result<u64> {
    let file = File::options().write(true).open(path).map_err(Error::from);
    file.and_then(|mut file| stream(script, &mut file, workers))
        .map_err(|error| error.in_file(path.display()))
}
