//! Checking an output before it is published.

use std::path::Path;

use super::plan::{Job, Target};
use crate::error::{Error, Result};
use crate::fit::envelope;
use crate::inspect::{diff, verify};
use crate::open::OpenOptions;

/// Opens what was written at `path`, verifies it, and compares its tensors with those planned,
/// which are computed a second time for this.
pub(super) fn check(path: &Path, target: &Target, job: &Job) -> Result<()> {
    // The files that an overlay or a new generation refers to do not lie beside it yet.
    let folders = job.earlier.iter().filter_map(|file| Some(file.path()?.with_file_name(".")));
    let written = folders
        .chain([target.destination.folder.clone()])
        .fold(OpenOptions::new(), OpenOptions::store)
        .open(path)?;
    let workers = &job.running.workers;
    // Planning has settled whether a runtime must be able to load it.
    let faults = verify::verify_data(&written, workers)?.faults;
    Error::all(faults, "faults were found in the output")?;

    let mut planned = target.forecast.model.clone();
    envelope::restore(&mut planned)?;
    let diff = diff::compare_tensors(&planned, &written, workers)?.0;
    let changed = diff.changed.iter().map(|change| &change.before);
    let faults = changed.chain(&diff.removed).chain(&diff.added).map(|tensor| {
        Error::malformed("output.read_back", "it does not read back as it was written")
            .in_tensor(tensor.name())
    });
    Error::all(faults.collect(), "tensors of the output are wrong")
}
