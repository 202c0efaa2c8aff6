//! What the user should be told although the work succeeds.

use std::sync::Arc;

type Finding = Arc<dyn Fn() -> Option<String> + Send + Sync>;

/// Warnings and remarks. They travel with a model through every transform.
#[derive(Clone, Default)]
pub(crate) struct Notes {
    known: Vec<String>,
    findings: Vec<Finding>,
}

impl std::fmt::Debug for Notes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.known.fmt(f)
    }
}

impl Notes {
    pub(crate) fn push(&mut self, note: impl Into<String>) {
        self.known.push(note.into());
    }

    /// Adds a note that can be written only after the data has been produced, such as a count of
    /// overflows.
    pub(crate) fn push_finding(
        &mut self,
        note: impl Fn() -> Option<String> + Send + Sync + 'static,
    ) {
        self.findings.push(Arc::new(note));
    }

    pub(crate) fn append(&mut self, other: Notes) {
        self.known.extend(other.known);
        self.findings.extend(other.findings);
    }

    pub(crate) fn known(&self) -> &[String] {
        &self.known
    }

    pub(crate) fn findings(&self) -> Vec<String> {
        self.findings.iter().filter_map(|finding| finding()).collect()
    }
}

/// The first few of `names`, and a count of the rest as `what`.
pub(crate) fn abridged(names: &[&str], what: &str) -> String {
    const SHOWN: usize = 4;
    match names.len().saturating_sub(SHOWN) {
        0 | 1 => names.join(", "),
        rest => format!("{} and {rest} more {what}", names[..SHOWN].join(", ")),
    }
}
