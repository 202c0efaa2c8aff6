//! The `weigh` command: it parses flags, resolves them into the library's options, and prints.
//!
//! This crate has no API for programs, which use the `weighbridge` crate. The Python package
//! shares its `jobs`.

mod args;
mod commands;
mod console;
mod failure;
#[doc(hidden)]
pub mod jobs;
mod layers;
mod secrets;
mod several;
mod signals;
mod table;
mod units;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

use self::console::Console;
use self::secrets::Secrets;

/// Runs one command line and returns its exit code.
#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = Vec::from_iter(arguments);
    let secrets = Secrets::among(&arguments);
    let cli = match commands::Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            let text = usage.render().to_string();
            let _ = match secrets.removed_from(&text) {
                // Only clap's own printing has colours.
                same if same == text => usage.print(),
                safe => io::stderr().write_all(safe.as_bytes()),
            };
            return if usage.use_stderr() { failure::EXIT_FAILURE } else { 0 };
        }
    };
    let console = Console::new(cli.quiet, cli.opening(), secrets);
    let outcome =
        signals::survive_size_limit().map_err(Into::into).and_then(|()| cli.run(&console));
    console.finish();
    match outcome {
        Ok(failure::Answer::Yes) => 0,
        Ok(failure::Answer::No) => failure::EXIT_NO,
        Ok(failure::Answer::Failed) => failure::EXIT_FAILURE,
        Err(failure) if failure.is_closed_pipe() => 0,
        Err(failure) => {
            console.error(&failure);
            failure::EXIT_FAILURE
        }
    }
}
