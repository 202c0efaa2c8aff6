//! The library's one error type.
//!
//! An error says what is wrong, where, by which rule, and what to do next. Its text is safe for a
//! terminal: whatever came from a file is escaped.

use std::borrow::Cow;
use std::fmt::{self, Write as _};
use std::io;

/// The result of anything that can fail here.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The system or the network failed a read or a write.
    Io,
    /// A file, tensor or key does not exist.
    NotFound,
    /// The destination exists and may not be replaced.
    AlreadyExists,
    /// The content is in no format that this library knows.
    Unrecognized,
    /// The format is known, but not this version of it.
    UnknownVersion,
    /// The input breaks a rule of its format.
    Malformed,
    /// The input is valid, but this library cannot do the work on it.
    Unsupported,
    /// The work would lose or change something that the caller did not give up.
    Refused,
    /// The input is past one of the stated limits.
    OverLimit,
    /// The caller's arguments make no sense.
    InvalidArgument,
    /// The caller stopped the work.
    Cancelled,
}

/// What went wrong, and where.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    rule: Option<&'static str>,
    message: String,
    file: Option<String>,
    tensor: Option<String>,
    key: Option<String>,
    option: Option<&'static str>,
    hints: Vec<Hint>,
    causes: Vec<Error>,
    io: Option<io::Error>,
}

/// What to do about an [`Error`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Hint {
    advice: String,
    /// The option that does it, with its value unless it is a switch.
    option: Option<(&'static str, Option<String>)>,
}

/// How a front end spells an option, given its name, such as `allow_loss`, and its value. A switch
/// has none.
pub type Spelling = fn(&str, Option<&str>) -> String;

/// More causes than this are counted in the text, not listed.
const CAUSES_SHOWN: usize = 20;

impl Error {
    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The stable name of the rule that was broken, such as `gguf.alignment`.
    pub fn rule(&self) -> Option<&str> {
        self.0.rule
    }

    /// The file or address concerned.
    pub fn file(&self) -> Option<&str> {
        self.0.file.as_deref()
    }

    /// The tensor concerned.
    pub fn tensor(&self) -> Option<&str> {
        self.0.tensor.as_deref()
    }

    /// The single faults, where several were found together. Otherwise empty.
    pub fn causes(&self) -> &[Error] {
        &self.0.causes
    }

    /// The system's own error, where there is one.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.0.io.as_ref()
    }

    /// The error's text, with the options that it points to as `spelling` writes them.
    ///
    /// ```
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("taken.gguf");
    /// # std::fs::write(&path, "")?;
    /// # let (model, options) = (weighbridge::Model::new(), weighbridge::ConvertOptions::new());
    /// let error = weighbridge::convert(&model, &path, &options).unwrap_err();
    /// assert!(error.worded(|name, _| format!("--{name}")).ends_with("pass --force"));
    /// # Ok::<(), weighbridge::Error>(())
    /// ```
    pub fn worded(&self, spelling: Spelling) -> String {
        let mut text = String::new();
        let _ = self.write(&mut text, spelling);
        text
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            rule: None,
            message: message.into(),
            file: None,
            tensor: None,
            key: None,
            option: None,
            hints: Vec::new(),
            causes: Vec::new(),
            io: None,
        }))
    }

    pub(crate) fn malformed(rule: &'static str, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Malformed, message).with_rule(rule)
    }

    pub(crate) fn unsupported(rule: &'static str, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message).with_rule(rule)
    }

    pub(crate) fn refused(rule: &'static str, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused, message).with_rule(rule)
    }

    pub(crate) fn over_limit(rule: &'static str, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::OverLimit, message).with_rule(rule)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// Succeeds if there are no `faults`. Several become one error with the first one's kind and
    /// rule, whose text counts them as `what`.
    pub(crate) fn all(mut faults: Vec<Error>, what: &str) -> Result<()> {
        if faults.len() < 2 {
            return faults.pop().map_or(Ok(()), Err);
        }
        let mut error = Self::new(faults[0].kind(), format!("{} {what}", faults.len()));
        error.0.rule = faults[0].0.rule;
        error.0.causes = faults;
        Err(error)
    }

    pub(crate) fn with_rule(mut self, rule: &'static str) -> Self {
        self.0.rule = Some(rule);
        self
    }

    /// Blames the input for what would otherwise be the caller's mistake.
    pub(crate) fn into_malformed(mut self, rule: &'static str) -> Self {
        self.0.kind = ErrorKind::Malformed;
        self.with_rule(rule)
    }

    /// The same fault once more, without its causes or the system's own error.
    pub(crate) fn restated(&self) -> Self {
        let mut copy = Self::new(self.kind(), self.0.message.clone());
        copy.0.rule = self.0.rule;
        (copy.0.file, copy.0.tensor) = (self.0.file.clone(), self.0.tensor.clone());
        (copy.0.option, copy.0.hints) = (self.0.option, self.0.hints.clone());
        copy
    }

    /// Says what to do next. The text names no option, since each front end has its own spelling.
    pub(crate) fn with_hint(mut self, advice: impl Into<String>) -> Self {
        self.0.hints.push(Hint { advice: advice.into(), option: None });
        self
    }

    /// Points to the switch `option`. `purpose` reads like "to replace it".
    pub(crate) fn with_switch(mut self, purpose: impl Into<String>, option: &'static str) -> Self {
        self.0.hints.push(Hint { advice: purpose.into(), option: Some((option, None)) });
        self
    }

    /// Points to a `value` of `option`. `purpose` reads like "to decode it".
    pub(crate) fn with_option(
        mut self,
        purpose: impl Into<String>,
        option: &'static str,
        value: impl fmt::Display,
    ) -> Self {
        let option = Some((option, Some(value.to_string())));
        self.0.hints.push(Hint { advice: purpose.into(), option });
        self
    }

    /// Drops the hints, where a caller knows that they do not apply.
    pub(crate) fn without_hints(mut self) -> Self {
        self.0.hints.clear();
        self
    }

    /// Names the option that is at fault.
    pub(crate) fn about_option(mut self, option: &'static str) -> Self {
        self.0.option = Some(option);
        self
    }

    /// Names the file, unless a lower layer already has.
    pub(crate) fn in_file(mut self, file: impl fmt::Display) -> Self {
        self.0.file.get_or_insert_with(|| without_secrets(file.to_string()));
        self
    }

    /// Names the tensor, unless a lower layer already has.
    pub(crate) fn in_tensor(mut self, name: &str) -> Self {
        self.0.tensor.get_or_insert_with(|| name.to_owned());
        self
    }

    /// Names the metadata key, unless a lower layer already has.
    pub(crate) fn at_key(mut self, key: &str) -> Self {
        self.0.key.get_or_insert_with(|| key.to_owned());
        self
    }

    fn write_fault(&self, f: &mut dyn fmt::Write, spelling: Spelling) -> fmt::Result {
        if let Some(file) = &self.0.file {
            write!(f, "{}: ", escape(file))?;
        }
        if let Some(tensor) = &self.0.tensor {
            write!(f, "tensor '{}': ", escape(tensor))?;
        }
        if let Some(key) = &self.0.key {
            write!(f, "key '{}': ", escape(key))?;
        }
        if let Some(option) = self.0.option {
            write!(f, "{}: ", spelling(option, None).split('=').next().unwrap_or(option))?;
        }
        f.write_str(&escape(&self.0.message))?;
        match self.0.rule {
            Some(rule) if self.0.causes.is_empty() => write!(f, " [{rule}]"),
            _ => Ok(()),
        }
    }

    fn write(&self, f: &mut dyn fmt::Write, spelling: Spelling) -> fmt::Result {
        self.write_fault(f, spelling)?;
        let causes = self.causes();
        for cause in causes.iter().take(CAUSES_SHOWN) {
            f.write_str("\n  ")?;
            cause.write_fault(f, spelling)?;
            // A count of faults gives no reason.
            if let Some(example) = cause.causes().first() {
                f.write_str(", such as\n    ")?;
                example.write_fault(f, spelling)?;
            }
        }
        if causes.len() > CAUSES_SHOWN {
            write!(f, "\n  and {} more", causes.len() - CAUSES_SHOWN)?;
        }
        let inner = causes.iter().flat_map(|cause| cause.causes().iter().chain([cause]));
        let hints = inner.chain([self]).flat_map(|error| &error.0.hints);
        for hint in hints.collect::<indexmap::IndexSet<_>>().iter().take(CAUSES_SHOWN) {
            write!(f, "\nhint: {}", escape(&hint.advice))?;
            if let Some((option, value)) = &hint.option {
                write!(f, ", pass {}", escape(&spelling(option, value.as_deref())))?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, |option, value| match value {
            Some(value) => format!("the option `{option}` as {value}"),
            None => format!("the option `{option}`"),
        })
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    /// Unwraps an [`Error`] that crossed an `io::Read` or `io::Write` boundary.
    fn from(error: io::Error) -> Self {
        let error = match error.downcast::<Error>() {
            Ok(ours) => return ours,
            Err(error) => error,
        };
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            _ => ErrorKind::Io,
        };
        let mut wrapped = Self::new(kind, error.to_string());
        wrapped.0.io = Some(error);
        wrapped
    }
}

/// Calls the input malformed, under `rule`, unless `holds`.
pub(crate) fn require(holds: bool, rule: &'static str, problem: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::malformed(rule, problem)) }
}

/// Makes text from a file safe for a terminal.
///
/// Control characters, and the invisible ones that reorder or break a line, become Rust escapes.
///
/// ```
/// assert_eq!(weighbridge::escape("a\x1b[2J\n"), r"a\u{1b}[2J\n");
/// ```
pub fn escape(text: &str) -> Cow<'_, str> {
    fn is_active(c: char) -> bool {
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
            || matches!(c, '\u{2066}'..='\u{2069}')
    }
    if !text.chars().any(is_active) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_active(c) {
            let _ = write!(escaped, "{}", c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

/// A web address may be given where only a path is taken. It loses its login and its query.
fn without_secrets(file: String) -> String {
    let is_web =
        |scheme: &str| ["http", "https"].iter().any(|web| web.eq_ignore_ascii_case(scheme));
    let Some((scheme, rest)) = file.split_once("://").filter(|halves| is_web(halves.0)) else {
        return file;
    };
    let rest = rest.split('?').next().unwrap_or_default();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    format!("{scheme}://{}{path}", authority.rsplit('@').next().unwrap_or_default())
}
