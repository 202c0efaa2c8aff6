//! The commands, a file each.

mod architectures;
mod calibrate;
mod cat;
mod convert;
mod diff;
mod export_gguf;
mod help;
mod help_files;
mod id;
mod info;
mod ls;
mod meta;
mod stats;
mod summary;
mod upgrade;
mod verify;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use weighbridge::OpenOptions;

use crate::console::Console;
use crate::failure::{Failure, Outcome};

/// Inspect, verify, compare, quantize and convert model weight files
#[derive(Parser)]
#[command(name = "weigh", bin_name = "weigh", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print no progress, notes or closing summary
    #[arg(short, long, global = true, help_heading = help::EVERYWHERE, display_order = 1000)]
    pub(crate) quiet: bool,

    /// Also search this folder for the files that a .zt refers to, such as its shards or its base
    #[arg(long, value_name = "FOLDER", global = true)]
    #[arg(help_heading = help::EVERYWHERE, display_order = 1001)]
    store: Vec<PathBuf>,
}

impl Cli {
    /// The commands and flags, with their help in order.
    pub(crate) fn described() -> clap::Command {
        help::arranged(Self::command())
    }

    /// `words` start with the program's name.
    pub(crate) fn parse_words(
        words: impl IntoIterator<Item: Into<OsString> + Clone>,
    ) -> Result<Self, clap::Error> {
        Self::from_arg_matches(&Self::described().try_get_matches_from(words)?)
    }

    pub(crate) fn opening(&self) -> OpenOptions {
        self.store.iter().fold(OpenOptions::new(), OpenOptions::store)
    }

    pub(crate) fn run(self, console: &Console) -> Outcome {
        let opens_nothing = matches!(
            self.command,
            Command::Architectures(_)
                | Command::Upgrade(_)
                | Command::Completions(_)
                | Command::Man(_)
        );
        if opens_nothing && !self.store.is_empty() {
            return Err(Failure::option("store", "has no use in a command that opens no .zt"));
        }
        if let Some(path) = self.store.iter().find(|path| !path.is_dir()) {
            let problem = format!("needs a folder, and {} is none", path.display());
            return Err(Failure::option("store", problem));
        }
        self.command.run(console)
    }
}

/// Gives `word` to the parsers that need the model first, and so run after clap's.
pub(crate) fn parse_late_value(word: &str) {
    let _ = cat::parse_slice(word, &[4, 0, u64::MAX]);
    let mut keys = weighbridge::Metadata::new();
    keys.set("general.architecture", "llama");
    let _ = meta::parse::assignment(word, &keys);
}

#[derive(Subcommand)]
enum Command {
    Convert(Box<convert::Convert>),
    Merge(Box<convert::Merge>),
    Calibrate(calibrate::Calibrate),
    Info(info::Info),
    Ls(ls::Ls),
    Cat(cat::Cat),
    Verify(verify::Verify),
    Id(id::Id),
    ExportGguf(Box<export_gguf::ExportGguf>),
    Diff(diff::Diff),
    Stats(stats::Stats),
    Meta(meta::Meta),
    Architectures(architectures::Architectures),
    Upgrade(upgrade::Upgrade),
    Completions(help_files::Completions),
    Man(help_files::Man),
}

impl Command {
    fn run(self, console: &Console) -> Outcome {
        match self {
            Self::Convert(command) => command.run(console),
            Self::Merge(command) => command.run(console),
            Self::Calibrate(command) => command.run(),
            Self::Info(command) => command.run(console),
            Self::Ls(command) => command.run(console),
            Self::ExportGguf(command) => command.run(console),
            Self::Id(command) => command.run(console),
            Self::Cat(command) => command.run(console),
            Self::Upgrade(command) => command.run(console),
            Self::Verify(command) => command.run(console),
            Self::Diff(command) => command.run(console),
            Self::Stats(command) => command.run(console),
            Self::Meta(command) => command.run(console),
            Self::Architectures(command) => command.run(console),
            Self::Completions(command) => command.run(Cli::described(), console),
            Self::Man(command) => command.run(Cli::described(), console),
        }
    }
}
