//! Checking an output before it is published.

use std::path::Path;

use super::ConvertOptions;
use crate::error::{Error, Result};
use crate::fit::envelope;
use crate::inspect::{diff, verify};
use crate::model::Model;
use crate::open::OpenOptions;
use crate::store::Destination;

/// Opens what was written at `path`, verifies it, and compares its tensors with those `planned`,
/// which are computed a second time for this.
pub(super) fn check(
    path: &Path,
    destination: &Destination,
    planned: &Model,
    options: &ConvertOptions,
) -> Result<()> {
    // The files that an overlay or a new generation refers to do not lie beside it yet.
    let earlier = options.write.earlier.iter().flat_map(|earlier| &earlier.files);
    let folders = earlier.filter_map(|file| Some(file.path()?.with_file_name(".")));
    let written = folders
        .chain([destination.folder.clone()])
        .fold(OpenOptions::new(), OpenOptions::store)
        .open(path)?;
    let workers = &options.workers;
    Error::all(verify::verify(&written, workers)?.faults, "faults were found in the output")?;

    let mut planned = planned.clone();
    envelope::restore(&mut planned)?;
    let diff = diff::compare_tensors(&planned, &written, workers)?;
    let changed = diff.changed.iter().map(|change| &change.before);
    let faults = changed.chain(&diff.removed).chain(&diff.added).map(|tensor| {
        Error::malformed("output.read_back", "it does not read back as it was written")
            .in_tensor(tensor.name())
    });
    Error::all(faults.collect(), "tensors of the output are wrong")
}

pub(super) fn impossible() -> Error {
    Error::invalid("a stream cannot be read back, so --verify needs a file")
}
