//! How a command ends.

use std::{fmt, io};

use weighbridge::{ErrorKind, Spelling};

pub(crate) const EXIT_NO: u8 = 1;
pub(crate) const EXIT_FAILURE: u8 = 2;

/// What a job or a command gives.
pub type Outcome<T = Answer> = Result<T, Failure>;

/// A command that did its work. `No` is a difference found, or a file found wrong.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    /// Exit code 0.
    Yes,
    /// Exit code 1.
    No,
    /// Exit code 2: one of several models failed, and its error has been printed.
    Failed,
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
    /// An argument does not fit the input.
    Usage(String),
    /// An option cannot act as it was given. Each front end spells the names for itself.
    Option {
        /// Such as `allow_loss`.
        name: &'static str,
        /// What follows the name, such as "needs".
        problem: String,
        /// The options that end the sentence, with "or" between them.
        others: Vec<&'static str>,
    },
}

impl Failure {
    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::Usage(message.into())
    }

    /// Blames one option.
    pub fn option(name: &'static str, problem: impl Into<String>) -> Self {
        Self::Option { name, problem: problem.into(), others: Vec::new() }
    }

    /// Its text, escaped, with options as `spelling` writes them.
    pub fn worded(&self, spelling: Spelling) -> String {
        let bare = |name: &&str| spelling(name, None).split('=').take(1).collect::<String>();
        match self {
            Self::Library(error) => error.worded(spelling),
            Self::Usage(message) => weighbridge::escape(message).into(),
            Self::Option { name, problem, others } => {
                let others = Vec::from_iter(others.iter().map(bare)).join(" or ");
                let text = format!("{} {problem} {others}", bare(name));
                weighbridge::escape(text.trim_end()).into()
            }
        }
    }

    /// Its text, which starts with the name of its `source` unless it names a file there already.
    pub(crate) fn naming(&self, source: &str) -> String {
        let (text, source) = (self.to_string(), weighbridge::escape(source));
        if text.starts_with(&*source) { text } else { format!("{source}: {text}") }
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        matches!(self, Self::Library(error) if error.kind() == ErrorKind::Cancelled)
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
        f.write_str(&self.worded(as_flag))?;
        match self {
            Self::Library(error) if error.rule() == Some("trit.v0") => {
                // The name goes into a command to copy, so only one that needs no quoting does.
                let is_plain = |c: char| c.is_alphanumeric() || "._-/".contains(c);
                let old = error.file().filter(|name| name.chars().all(is_plain));
                let old = old.unwrap_or("OLD.trit");
                write!(f, "\nhint: run `weigh upgrade --input {old} --output NEW.trit`")
            }
            _ => Ok(()),
        }
    }
}

/// One of the library's options as this command takes it.
pub(crate) fn as_flag(option: &str, value: Option<&str>) -> String {
    let flag = format!("--{}", option.replace('_', "-"));
    value.map_or_else(|| flag.clone(), |value| format!("{flag} {value}"))
}

/// An option's name, and whether it was given.
type Given = (&'static str, bool);

/// Refuses each of `options` that is given without any of `needed`.
pub(crate) fn need(options: &[Given], needed: &[Given]) -> Outcome<()> {
    match options.iter().find(|option| option.1) {
        Some(&(name, _)) if !needed.iter().any(|other| other.1) => {
            let others = needed.iter().map(|other| other.0).collect();
            Err(Failure::Option { name, problem: "needs".into(), others })
        }
        _ => Ok(()),
    }
}

/// Refuses an option that is given with one of `rivals`.
pub(crate) fn exclude((name, is_given): Given, rivals: &[Given]) -> Outcome<()> {
    rivals.iter().find(|rival| is_given && rival.1).map_or(Ok(()), |rival| {
        Err(Failure::Option { name, problem: "cannot be used with".into(), others: vec![rival.0] })
    })
}
