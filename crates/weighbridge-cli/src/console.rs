//! Everything that reaches the user. Results go to standard output; progress, notes and errors go
//! to standard error, with bars and colour only on a terminal.

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};
use weighbridge::{OpenOptions, Progress, escape};

use crate::embedded::Host;
use crate::failure::Outcome;

const BAR: &str = "{msg}{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left";

pub(crate) struct Console {
    /// How the global flags ask for every source to be opened.
    pub(crate) opening: OpenOptions,
    /// The program that the command runs inside. It gets the results, notes and progress.
    pub(crate) host: Option<Arc<Host>>,
    quiet: bool,
    bar: ProgressBar,
    interrupted: Arc<AtomicBool>,
}

impl Console {
    pub(crate) fn new(quiet: bool, opening: OpenOptions) -> Self {
        let target =
            if quiet { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() };
        let style = ProgressStyle::with_template(BAR).expect("the template is valid");
        let bar = ProgressBar::with_draw_target(None, target).with_style(style);
        Self { opening, host: None, quiet, bar, interrupted: Arc::default() }
    }

    /// Draws a job's progress, and stops the job after an interrupt.
    pub(crate) fn listener(&self) -> impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static {
        let (bar, interrupted) = (self.bar.clone(), self.interrupted.clone());
        let host = self.host.clone();
        move |progress| {
            if let Some(host) = &host {
                return (host.listener)(progress.done, progress.total);
            }
            if bar.length() != Some(progress.total) || progress.done < bar.position() {
                bar.set_length(progress.total);
                bar.reset();
            }
            bar.set_position(progress.done);
            if interrupted.load(Ordering::Relaxed) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        }
    }

    /// Draws a download's progress. Ctrl-C may kill one, since the next run resumes it.
    pub(crate) fn download_listener(
        &self,
    ) -> impl Fn(&str, u64, u64) -> ControlFlow<()> + Send + Sync + 'static {
        let (bar, host) = (self.bar.clone(), self.host.clone());
        move |file, done, total| {
            if let Some(host) = &host {
                return (host.listener)(done, total);
            }
            let label = format!("{} ", escape(file));
            if bar.message() != label {
                bar.set_length(total);
                bar.set_message(label);
                bar.reset();
            }
            bar.set_position(done);
            ControlFlow::Continue(())
        }
    }

    pub(crate) fn downloads_ended(&self) {
        if !self.bar.message().is_empty() {
            self.bar.set_message("");
            self.bar.unset_length();
            self.finish();
        }
    }

    /// From now on the first Ctrl-C lets the job remove its temporary files. A second one kills.
    pub(crate) fn stop_cleanly_on_interrupt(&self) -> io::Result<()> {
        if self.host.is_some() {
            return Ok(());
        }
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, self.interrupted.clone())?;
            signal_hook::flag::register(signal, self.interrupted.clone())?;
        }
        Ok(())
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    /// Takes the bar off the screen.
    pub(crate) fn finish(&self) {
        self.bar.finish_and_clear();
    }

    pub(crate) fn notes(&self, notes: &[String]) {
        if let Some(host) = &self.host {
            host.printed().notes.extend_from_slice(notes);
        }
        for note in notes.iter().filter(|_| !self.quiet) {
            self.labelled("note", AnsiColor::Yellow, &escape(note));
        }
    }

    /// `error` must be escaped already.
    pub(crate) fn error(&self, error: &dyn Display) {
        self.labelled("error", AnsiColor::Red, error);
    }

    /// Prints a result, which must be escaped already.
    pub(crate) fn print(&self, text: &str) -> Outcome<()> {
        if let Some(host) = &self.host {
            host.printed().text.push_str(text);
            return Ok(());
        }
        self.finish();
        let mut out = io::stdout().lock();
        out.write_all(text.as_bytes())?;
        Ok(out.flush()?)
    }

    /// Prints a result as one line of JSON, in which nothing can steer a terminal.
    pub(crate) fn json(&self, report: &impl serde::Serialize) -> Outcome<()> {
        let json = serde_json::to_string(report).map_err(io::Error::from)?;
        let mut safe = String::with_capacity(json.len() + 1);
        for (at, c) in json.char_indices() {
            if (' '..='~').contains(&c)
                || escape(&json[at..at + c.len_utf8()]).len() == c.len_utf8()
            {
                safe.push(c);
            } else {
                let _ = write!(safe, "\\u{:04x}", u32::from(c));
            }
        }
        self.print(&(safe + "\n"))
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

/// Standard output for binary data, past the line buffer that would split every write.
pub(crate) fn binary_stdout() -> Outcome<Box<dyn Write + Send>> {
    if io::stdout().is_terminal() {
        return Err(crate::failure::Failure::usage(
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
