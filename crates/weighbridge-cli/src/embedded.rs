//! Running a command inside another program, which gets its output instead of the terminal.
//!
//! The Python package turns its keyword options into flags and comes through here, so that both
//! take the same options and give the same reports.

use std::ffi::OsString;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use clap::{CommandFactory, Parser};
use weighbridge::Model;

use crate::commands::Cli;
use crate::console::Console;
pub use crate::failure::Failure;
use crate::secrets::Secrets;

/// Hears of bytes done and bytes in all, and may stop the work.
pub type Listener = Arc<dyn Fn(u64, u64) -> ControlFlow<()> + Send + Sync>;

/// What a command would have printed.
#[derive(Default)]
pub struct Printed {
    /// Its result.
    pub text: String,
    /// Its notes, not escaped.
    pub notes: Vec<String>,
}

pub(crate) struct Host {
    models: Vec<Model>,
    pub(crate) listener: Listener,
    printed: Mutex<Printed>,
}

impl Host {
    pub(crate) fn model(&self, source: &Path) -> Option<&Model> {
        self.models.get(source.to_str()?.strip_prefix('\0')?.parse::<usize>().ok()?)
    }

    pub(crate) fn printed(&self) -> MutexGuard<'_, Printed> {
        self.printed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Runs a command line. A source that is a NUL and a number, as no path can be, stands for that
/// one of `models`. No signal handler is installed.
pub fn run(
    arguments: Vec<OsString>,
    models: Vec<Model>,
    listener: Listener,
) -> Result<Printed, Failure> {
    let secrets = Secrets::among(&arguments);
    let cli = Cli::try_parse_from(arguments).map_err(|usage| {
        let text = secrets.removed_from(&usage.render().to_string());
        let fault = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        Failure::usage(Vec::from_iter(fault.lines().map(str::trim)).join(" "))
    })?;
    let host = Arc::new(Host { models, listener, printed: Mutex::default() });
    let mut console = Console::new(true, cli.opening());
    console.host = Some(host.clone());
    cli.command.run(&console).map_err(|failure| failure.without(&secrets))?;
    Ok(std::mem::take(&mut host.printed()))
}

/// The long flags that `command` takes, each with whether it needs a value.
pub fn flags(command: &str) -> Vec<(String, bool)> {
    let cli = Cli::command();
    let own = cli.find_subcommand(command).into_iter().flat_map(clap::Command::get_arguments);
    let flag =
        |arg: &clap::Arg| Some((arg.get_long()?.to_owned(), arg.get_action().takes_values()));
    own.chain(cli.get_arguments()).filter_map(flag).collect()
}
