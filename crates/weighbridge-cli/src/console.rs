//! Everything that reaches the user. Results go to standard output; progress, notes and errors go
//! to standard error, with bars and colour only on a terminal.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use weighbridge::{OpenOptions, escape};

use crate::failure::{Failure, Outcome};
use crate::jobs::{Host, Listener};
use crate::secrets::Secrets;
use crate::signals::Interrupt;

const BAR: &str = "{msg}{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left";

pub(crate) struct Console {
    /// How the global flags ask for every source to be opened.
    opening: OpenOptions,
    quiet: bool,
    bar: ProgressBar,
    interrupt: Interrupt,
    secrets: Secrets,
}

impl Host for Console {
    /// Draws a download's progress. Ctrl-C may kill one, since the next run resumes it.
    fn opening(&self) -> OpenOptions {
        let (bar, interrupt) = (self.bar.clone(), self.interrupt.clone());
        self.opening.clone().stop_when(move || interrupt.has_come()).on_download(
            move |file, done, total| {
                let label = format!("{} ", escape(file));
                if bar.message() != label {
                    bar.set_length(total);
                    bar.set_message(label);
                    bar.reset();
                }
                bar.set_position(done);
                ControlFlow::Continue(())
            },
        )
    }

    /// Draws a job's progress, and stops the job after an interrupt.
    fn listener(&self) -> Listener {
        let (bar, interrupt) = (self.bar.clone(), self.interrupt.clone());
        Arc::new(move |done, total| {
            if bar.length() != Some(total) || done < bar.position() {
                bar.set_length(total);
                bar.reset();
            }
            bar.set_position(done);
            if interrupt.has_come() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
    }

    fn notes(&self, notes: &[String]) {
        Self::notes(self, notes);
    }

    fn opened(&self) {
        if !self.bar.message().is_empty() {
            self.bar.set_message("");
            self.bar.unset_length();
            self.finish();
        }
    }

    /// A pipe or a device leaves nothing to clean up and may block for ever, so there a signal
    /// kills as usual.
    fn before_writing(&self, destination: &Path) -> Outcome<()> {
        let is_device = destination.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir());
        Ok(if is_device { Ok(()) } else { self.interrupt.catch() }?)
    }

    /// Past the line buffer that would split every write.
    fn standard_output(&self) -> Outcome<Box<dyn Write + Send>> {
        if io::stdout().is_terminal() {
            return Err(Failure::usage(
                "this is binary data, and standard output is a terminal: redirect it or name a file",
            ));
        }
        #[cfg(unix)]
        return Ok(Box::new(std::fs::File::from(
            std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?,
        )));
        #[cfg(not(unix))]
        return Ok(Box::new(io::stdout()));
    }
}

impl Console {
    pub(crate) fn new(quiet: bool, opening: OpenOptions, secrets: Secrets) -> Self {
        let target =
            if quiet { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar = ProgressBar::with_draw_target(None, target).with_style(style);
        Self { opening, quiet, bar, interrupt: Interrupt::default(), secrets }
    }

    /// `text` without the logins and queries of the addresses that were typed.
    pub(crate) fn without_secrets(&self, text: &str) -> String {
        self.secrets.removed_from(text)
    }

    pub(crate) fn stop_cleanly_on_interrupt(&self) -> io::Result<()> {
        self.interrupt.catch()
    }

    /// Takes the bar off the screen.
    pub(crate) fn finish(&self) {
        self.bar.finish_and_clear();
    }

    pub(crate) fn notes(&self, notes: &[String]) {
        for note in notes.iter().filter(|_| !self.quiet) {
            self.labelled("note", AnsiColor::Yellow, &escape(note));
        }
    }

    /// `error` must be escaped already.
    pub(crate) fn error(&self, error: &dyn Display) {
        self.labelled("error", AnsiColor::Red, &self.without_secrets(&error.to_string()));
    }

    /// Prints a result, which must be escaped already.
    pub(crate) fn print(&self, text: &(impl Display + ?Sized)) -> Outcome<()> {
        self.write(|out| write!(out, "{text}"))
    }

    /// Prints a result as one line of JSON, in which nothing can steer a terminal.
    pub(crate) fn json(&self, report: &impl serde::Serialize) -> Outcome<()> {
        self.write(|out| {
            report.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, SafeJson))?;
            writeln!(out)
        })
    }

    fn write(
        &self,
        fill: impl FnOnce(&mut BufWriter<StdoutLock>) -> io::Result<()>,
    ) -> Outcome<()> {
        self.finish();
        let mut out = BufWriter::new(io::stdout().lock());
        fill(&mut out)?;
        Ok(out.flush()?)
    }

    /// Prints a closing summary: on standard error if standard output carries the model.
    pub(crate) fn summary(&self, text: &str, stdout_is_taken: bool) -> Outcome<()> {
        self.finish();
        match (self.quiet, stdout_is_taken) {
            (true, _) => Ok(()),
            (false, true) => Ok(io::stderr().write_all(text.as_bytes())?),
            (false, false) => self.print(text),
        }
    }

    fn labelled(&self, label: &str, colour: AnsiColor, text: &dyn Display) {
        let wants_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let is_coloured = wants_colour && io::stderr().is_terminal();
        let style = if is_coloured { colour.on_default().bold() } else { Style::new() };
        // With standard error gone there is nobody left to tell.
        let _ = self.bar.suspend(|| writeln!(io::stderr(), "{style}{label}:{style:#} {text}"));
    }
}

/// Compact JSON, with `\u` escapes for all that [`escape`] would change.
struct SafeJson;

impl serde_json::ser::Formatter for SafeJson {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if escape(text).len() == text.len() {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match escape(c.encode_utf8(&mut [0; 4])).len() {
            len if len == c.len_utf8() => write!(out, "{c}"),
            _ => write!(out, "\\u{:04x}", u32::from(c)),
        })
    }
}
