//! How a command ends.

use std::{fmt, io};

use crate::secrets::Secrets;

pub(crate) const EXIT_NO: u8 = 1;
pub(crate) const EXIT_FAILURE: u8 = 2;

pub(crate) type Outcome<T = Answer> = Result<T, Failure>;

/// A command that did its work. `No` is a difference found, or a file found wrong.
pub(crate) enum Answer {
    Yes,
    No,
}

impl Answer {
    /// The answer to a question. It stands even if the reader of the report went away.
    pub(crate) fn after(printed: Outcome<()>, is_yes: bool) -> Outcome {
        match printed {
            Err(failure) if !failure.is_closed_pipe() => Err(failure),
            _ => Ok(if is_yes { Self::Yes } else { Self::No }),
        }
    }
}

/// Why a command could not do its work.
pub enum Failure {
    /// The library said no.
    Library(weighbridge::Error),
    /// The flags do not fit together or do not fit the input.
    Usage(String),
}

impl Failure {
    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::Usage(message.into())
    }

    /// A library error keeps its fields. It has cleaned the name of its file.
    pub(crate) fn without(self, secrets: &Secrets) -> Self {
        match self {
            Self::Usage(message) => Self::Usage(secrets.removed_from(&message)),
            library => library,
        }
    }

    /// A reader that has seen enough, such as `head`, is no failure.
    pub(crate) fn is_closed_pipe(&self) -> bool {
        let Self::Library(error) = self else { return false };
        error.io_error().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    }
}

impl From<weighbridge::Error> for Failure {
    fn from(error: weighbridge::Error) -> Self {
        Self::Library(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Library(error.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Library(error) => f.write_str(&error.worded(as_flag)),
            Self::Usage(message) => f.write_str(&weighbridge::escape(message)),
        }
    }
}

/// One of the library's options as this command takes it.
pub(crate) fn as_flag(option: &str, value: Option<&str>) -> String {
    let flag = format!("--{}", option.replace('_', "-"));
    value.map_or_else(|| flag.clone(), |value| format!("{flag} {value}"))
}
