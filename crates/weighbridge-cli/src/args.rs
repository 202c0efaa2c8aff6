//! Arguments that several commands share.

use std::path::Path;

use weighbridge::Model;

use crate::console::Console;
use crate::failure::Outcome;
use crate::jobs::{Host, Source};
pub(crate) use crate::jobs::{Resources as WorkerArgs, SOURCE_HELP};

/// Opens a `SRC` of which little is read, so that an `hf://` one is not downloaded.
pub(crate) fn open(source: &Path, console: &Console) -> Outcome<Model> {
    Source::Path(source.into()).open(&console.opening().stream(true), console)
}
