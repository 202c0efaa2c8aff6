//! Arguments that several commands share.

use std::path::Path;

use clap::Args;
use weighbridge::{ConvertOptions, Model, Workers};
use wildmatch::WildMatch;

use crate::console::Console;
use crate::failure::{Failure, Outcome};
use crate::units;

pub(crate) const SOURCE_HELP: &str = "A file, any part of a split model, an index, a folder, hf://OWNER/NAME[@REV][/FILE], an https:// or s3:// address, or - for standard input";
pub(crate) const PATTERN_HELP: &str =
    "Only tensors whose name contains this, or matches it if it has * or ?";

/// Opens a `SRC` argument and prints what opening had to say.
pub(crate) fn open(source: &Path, console: &Console) -> Outcome<Model> {
    if let Some(model) = console.host.as_ref().and_then(|host| host.model(source)) {
        return Ok(model.clone());
    }
    let options = console.opening.clone().on_download(console.download_listener());
    let model = match source.to_str() {
        Some("-") => options.open_reader("standard input", std::io::stdin().lock())?,
        _ => options.open(source)?,
    };
    console.downloads_ended();
    console.notes(model.notes());
    Ok(model)
}

/// A test of tensor names against a `PATTERN` argument.
pub(crate) fn name_filter(pattern: Option<&str>) -> impl Fn(&str) -> bool {
    let pattern = pattern.unwrap_or("");
    let wildcard = pattern.contains(['*', '?']).then(|| WildMatch::new(pattern));
    move |name| wildcard.as_ref().map_or_else(|| name.contains(pattern), |glob| glob.matches(name))
}

#[derive(Args)]
pub(crate) struct OutputArgs {
    /// Replace an existing output
    #[arg(long)]
    force: bool,

    /// Do not wait until the output is on the disk
    #[arg(long)]
    no_sync: bool,

    /// Print the summary as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

impl OutputArgs {
    pub(crate) fn options(&self) -> ConvertOptions {
        ConvertOptions::new().force(self.force).sync(!self.no_sync)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Resources")]
pub(crate) struct WorkerArgs {
    /// Use at most this many threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,

    /// Keep tensor data in memory to about this much [default: 160MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    memory: Option<u64>,
}

impl WorkerArgs {
    pub(crate) fn workers(&self, console: &Console) -> Workers {
        let workers =
            Workers::new().threads(self.threads.unwrap_or(0)).progress(console.listener());
        match self.memory {
            Some(bytes) => workers.memory(bytes),
            None => workers,
        }
    }
}

/// The text of a file that a flag names: UTF-8 or, after a byte order mark, UTF-16.
pub(crate) fn read_text(path: &Path) -> Outcome<String> {
    let problem =
        |text: &dyn std::fmt::Display| Failure::usage(format!("{}: {text}", path.display()));
    let bytes = std::fs::read(path).map_err(|error| problem(&error))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        // UTF-32, and UTF-16 without its mark, can decode without an error, but begin with a NUL.
        (text, _, false) if !text.chars().take(2).any(|c| c == '\0') => Ok(text.into()),
        (_, encoding, _) => {
            Err(problem(&format!("this is not {} text; save it as UTF-8", encoding.name())))
        }
    }
}
