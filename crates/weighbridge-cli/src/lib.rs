//! The `weigh` command: it parses flags, resolves them into the library's options, and prints.
//!
//! This crate has no API for programs, which use the `weighbridge` crate. The Python package
//! shares its `jobs`.

mod args;
mod commands;
mod console;
mod failure;
mod habits;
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

use self::console::Console;
use self::secrets::Secrets;

/// Parses a command line, and each of its words as a value, but runs nothing. It is for the fuzzer.
#[doc(hidden)]
pub fn parse_only(arguments: &[OsString]) {
    let shown = commands::Cli::parse_words(arguments).err().map(|usage| usage.render().to_string());
    Secrets::among(arguments).removed_from(&shown.unwrap_or_default());
    habits::hint(arguments);
    arguments.iter().filter_map(|word| word.to_str()).for_each(commands::parse_late_value);
}

/// Runs one command line and returns its exit code.
#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = Vec::from_iter(arguments);
    let secrets = Secrets::among(&arguments);
    let cli = match commands::Cli::parse_words(&arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            let text = usage.render().to_string();
            let hint = usage.use_stderr().then(|| habits::hint(&arguments)).flatten();
            let first_line = text.lines().next().unwrap_or_default();
            let shown = hint.map_or(text.clone(), |hint| format!("{first_line}\n{hint}\n"));
            let _ = match secrets.removed_from(&shown) {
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
    let fail = || {
        habits::hint(&arguments).inspect(|hint| _ = writeln!(io::stderr(), "{hint}"));
        failure::EXIT_FAILURE
    };
    match outcome {
        Ok(failure::Answer::Yes) => {
            console.notes(habits::note(&arguments).as_slice());
            0
        }
        Ok(failure::Answer::No) => failure::EXIT_NO,
        Ok(failure::Answer::Failed) => fail(),
        Err(failure) if failure.is_closed_pipe() => 0,
        Err(failure) => {
            console.error(&failure);
            if failure.is_cancelled() { failure::EXIT_FAILURE } else { fail() }
        }
    }
}
