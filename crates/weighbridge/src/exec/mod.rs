//! Running work: threads, the memory budget, ordered commit and atomic publication.
//!
//! Workers fill chunks in parallel and the chunks are committed in order. That one scheme serves
//! files, pipes, hashes and sums, and makes every result independent of the thread count.

mod folder;
mod pipeline;
mod staging;
mod workers;
mod write;

use std::fs::File;
use std::io::Write;
use std::path::Path;

pub(crate) use workers::Meter;
pub use workers::{Progress, Workers};

use self::staging::Staging;
use crate::error::{Error, Result};
use crate::format::Script;
use crate::plan::{Destination, Output};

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
}

/// Writes `outputs` out of sight.
pub(crate) fn stage<'a>(
    destination: &'a Destination,
    outputs: &'a [Output],
    publishing: Publishing,
    workers: &Workers,
) -> Result<Staged<'a>> {
    let total = outputs.iter().fold(0_u64, |sum, output| sum.saturating_add(output.script.len()));
    let staging = Staging::create(&folder::staging_home(destination), publishing)
        .map_err(|error| error.in_file(destination))?;
    staging.check_space(total).map_err(|error| error.in_file(destination))?;
    let mut meter = workers.meter(total);
    for output in outputs {
        let mut write = || {
            let mut file = staging.create_file(&output.name)?;
            write::to_file(&output.script, &mut file, workers, &mut meter)?;
            staging.sync(&file)
        };
        write().map_err(|error| error.in_file(destination.folder.join(&output.name).display()))?;
    }
    let names = outputs.iter().map(|output| output.name.as_str()).collect();
    Ok(Staged { destination, names, staging })
}

impl Staged<'_> {
    /// Where the files lie meanwhile.
    pub(crate) fn folder(&self) -> std::path::PathBuf {
        self.staging.fresh()
    }

    /// Gives the files their names, the last one last, and removes what they replace.
    pub(crate) fn publish(self) -> Result<()> {
        let Self { destination, names, staging } = self;
        folder::publish(destination, &names, &staging).map_err(|error| error.in_file(destination))
    }
}

/// Writes one file's worth to a pipe or any other sink.
pub(crate) fn stream(
    script: &Script,
    out: &mut (dyn Write + Send),
    workers: &Workers,
) -> Result<()> {
    write::to_stream(script, out, workers, &mut workers.meter(script.len()))
}

/// Writes to a device or a named pipe, which can be neither staged nor replaced.
pub(crate) fn stream_to_path(script: &Script, path: &Path, workers: &Workers) -> Result<()> {
    let file = File::options().write(true).open(path).map_err(Error::from);
    file.and_then(|mut file| stream(script, &mut file, workers))
        .map_err(|error| error.in_file(path.display()))
}
