//! What every job needs: its front end, its sources, and its share of the machine.

use std::ffi::OsString;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use weighbridge::{ConvertOptions, Model, OpenOptions, Workers};
use wildmatch::WildMatch;

use crate::failure::Outcome;
use crate::units;

pub(crate) const SOURCE_HELP: &str = "A model: a file or any of its shards, a folder, \
    hf://OWNER/NAME[@REV][/FILE], an https:// or s3:// address, or - for standard input";
pub(crate) const PATTERN_HELP: &str =
    "Only tensors whose name contains this, or matches it if it has * or ?";

/// Hears of bytes done and bytes in all, and may stop the work.
pub type Listener = Arc<dyn Fn(u64, u64) -> ControlFlow<()> + Send + Sync>;

/// The front end that a job runs in.
pub trait Host {
    /// How to open every source.
    fn opening(&self) -> OpenOptions;

    /// What hears of the job's progress.
    fn listener(&self) -> Listener;

    /// Takes notes as soon as they are known. The text is not escaped.
    fn notes(&self, notes: &[String]);

    /// Called once a source is open.
    fn opened(&self) {}

    /// Called before the first byte goes to `destination`.
    fn before_writing(&self, _destination: &Path) -> Outcome<()> {
        Ok(())
    }

    /// Where the destination `-` leads.
    fn standard_output(&self) -> Outcome<Box<dyn Write + Send>>;
}

/// A model that a job reads.
#[derive(Clone)]
pub enum Source {
    /// A path, an address, or `-` for standard input.
    Path(PathBuf),
    /// One that is open already.
    Model(Arc<Model>),
}

impl From<OsString> for Source {
    fn from(path: OsString) -> Self {
        Self::Path(path.into())
    }
}

impl Source {
    /// `options` start from the host's.
    pub(crate) fn open(&self, options: &OpenOptions, host: &dyn Host) -> Outcome<Model> {
        let model = match self {
            Self::Model(model) => return Ok(Model::clone(model)),
            _ if self.is_standard_input() => {
                options.open_reader("standard input", std::io::stdin().lock())?
            }
            Self::Path(path) => options.open(path)?,
        };
        host.opened();
        host.notes(model.notes());
        Ok(model)
    }

    /// Keeps an output from replacing this source, also where it is a file on standard input.
    pub(crate) fn protected_in(&self, options: ConvertOptions) -> ConvertOptions {
        match self {
            _ if self.is_standard_input() => options.protect("/dev/stdin"),
            Self::Path(path) => options.protect(path),
            Self::Model(_) => options,
        }
    }

    /// As it was given. An address still has its login and its query.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Path(path) => path.display().to_string(),
            Self::Model(_) => "a model in memory".into(),
        }
    }

    pub(crate) fn is_standard_input(&self) -> bool {
        matches!(self, Self::Path(path) if path == Path::new("-"))
    }
}

/// Whether a job that reads tensors holds them to their digests.
#[derive(Args)]
pub struct Digests {
    /// Skip the checksums that the input has, so that a damaged file may pass
    #[arg(long)]
    pub no_digests: bool,
}

impl Digests {
    pub(crate) fn opening(&self, host: &dyn Host) -> OpenOptions {
        host.opening().check_digests(!self.no_digests)
    }
}

/// Which files of a folder belong to its model, beyond those that loaders read.
#[derive(Args)]
pub struct SideFiles {
    /// Count these files of a folder as part of its model, like its config and tokenizer. It may
    /// have * or ?, and be repeated
    #[arg(long, value_name = "PATTERN")]
    pub side_file: Vec<String>,
}

impl SideFiles {
    pub(crate) fn added_to(&self, options: OpenOptions) -> OpenOptions {
        self.side_file.iter().fold(options, OpenOptions::side_file)
    }
}

/// How much of the machine a job may use.
#[derive(Args)]
pub struct Resources {
    /// Use at most this many threads [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<usize>,

    /// Keep tensor data in memory to about this much [default: 160MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub memory: Option<u64>,
}

impl Resources {
    pub(crate) fn workers(&self, host: &dyn Host) -> Workers {
        let listener = host.listener();
        let workers = Workers::new()
            .threads(self.threads.unwrap_or(0))
            .progress(move |progress| listener(progress.done, progress.total));
        self.memory.into_iter().fold(workers, Workers::memory)
    }
}

/// A test of tensor names against a `PATTERN` argument.
pub(crate) fn name_filter(pattern: Option<&str>) -> impl Fn(&str) -> bool {
    let pattern = pattern.unwrap_or("");
    let wildcard = pattern.contains(['*', '?']).then(|| WildMatch::new(pattern));
    move |name| wildcard.as_ref().map_or_else(|| name.contains(pattern), |glob| glob.matches(name))
}
