//! Checks of a file's data, and their result.

use super::{Digest, DigestAlgorithm, Hasher, Part};
use crate::error::{Error, ErrorKind, Result};

/// What [`verify`](crate::verify) checked and found.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// A line for each check that ran. The text may quote the input, here and in `warnings`:
    /// [`escape`](crate::escape) it for a terminal.
    pub checks: Vec<String>,
    /// What is wrong.
    pub faults: Vec<Error>,
    /// What could not be checked, and what is legal but looks like damage.
    pub warnings: Vec<String>,
    /// Whether a digest vouches for every tensor's bytes. Without one, damage can go unseen.
    pub content_checked: bool,
    /// For a `.zt`, whether it is in canonical form.
    pub canonical: Option<bool>,
}

impl Verification {
    /// Whether nothing is wrong. There may be warnings.
    pub fn is_ok(&self) -> bool {
        self.faults.is_empty()
    }

    /// Notes a fault of the file. Any other error means that the check could not run.
    pub(crate) fn record<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(error) if error.kind() == ErrorKind::Malformed => self.faults.push(error),
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    || error.rule() == Some("tensor.expansion") =>
            {
                self.warnings.push(format!("not checked: {error}"));
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }
}

/// A check that must see its bytes in order, such as a hash of a whole file.
pub(crate) trait SerialCheck: Send {
    /// The bytes come in pieces of any length.
    fn update(&mut self, bytes: &[u8]);

    /// Adds the result to `found`. Returns whether a digest covered the bytes.
    fn finish(&mut self, found: &mut Verification) -> bool;
}

/// A stored extent, and the check that is to see it.
pub(crate) struct ExtentCheck {
    pub(crate) extent: Part,
    pub(crate) check: Box<dyn SerialCheck>,
}

impl ExtentCheck {
    /// Holds `extent` to the digest that it states. `report` is given the outcome.
    pub(crate) fn of_digest(
        extent: Part,
        report: impl Fn(Result<()>, &mut Verification) + Send + 'static,
    ) -> Option<Self> {
        let (algorithm, part) = (extent.stated_algorithm()?, extent.clone());
        let check = DigestCheck { algorithm, part, seen: 0, hasher: None, found: None, report };
        Some(Self { extent, check: Box::new(check) })
    }
}

struct DigestCheck<F> {
    algorithm: DigestAlgorithm,
    part: Part,
    seen: u64,
    /// Only while the bytes go by: a hasher is large, and a model has many parts.
    hasher: Option<Hasher>,
    found: Option<Digest>,
    report: F,
}

impl<F: Fn(Result<()>, &mut Verification) + Send> SerialCheck for DigestCheck<F> {
    fn update(&mut self, bytes: &[u8]) {
        self.hasher.get_or_insert_with(|| self.algorithm.hasher()).update(bytes);
        self.seen += bytes.len() as u64;
        if self.seen == self.part.len {
            self.found = self.hasher.take().map(Hasher::finish);
        }
    }

    fn finish(&mut self, found: &mut Verification) -> bool {
        let digest = self.found.take().unwrap_or_else(|| self.algorithm.of(&[]));
        (self.report)(self.part.check_digest(&digest), found);
        true
    }
}
