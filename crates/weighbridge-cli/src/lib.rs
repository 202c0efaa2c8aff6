//! The `weigh` command: it parses flags, resolves them into the library's options, and prints.
//!
//! This crate has no API. Programs use the `weighbridge` crate.

mod args;
mod commands;
mod console;
#[doc(hidden)]
pub mod embedded;
mod failure;
mod table;
mod units;

use std::ffi::OsString;

use clap::Parser;

use self::console::Console;

/// Runs one command line and returns its exit code.
#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let cli = match commands::Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { failure::EXIT_FAILURE } else { 0 };
        }
    };
    let console = Console::new(cli.quiet, cli.opening());
    let outcome = cli.command.run(&console);
    console.finish();
    match outcome {
        Ok(failure::Answer::Yes) => 0,
        Ok(failure::Answer::No) => failure::EXIT_NO,
        Err(failure) if failure.is_closed_pipe() => 0,
        Err(failure) => {
            console.error(&failure);
            failure::EXIT_FAILURE
        }
    }
}
