//! The name of a tensor or a key.

use std::borrow::Borrow;
use std::fmt::{self, Write as _};
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

/// A name as text. GGUF does not enforce UTF-8, so a name that is none reads with `\xNN` for its
/// stray bytes and keeps the original for writing.
#[derive(Clone)]
pub(crate) struct Name {
    text: Arc<str>,
    /// Behind a thin pointer, since a model may have a million names and hardly any has this.
    raw: Option<Arc<Vec<u8>>>,
}

impl Name {
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        if let Ok(text) = str::from_utf8(bytes) {
            return text.into();
        }
        Self { text: with_stray_bytes_escaped(bytes).into(), raw: Some(bytes.to_vec().into()) }
    }

    /// The bytes as stored.
    pub(crate) fn stored(&self) -> &[u8] {
        self.raw.as_deref().map_or(self.text.as_bytes(), Vec::as_slice)
    }

    pub(crate) fn is_utf8(&self) -> bool {
        self.raw.is_none()
    }
}

pub(super) fn with_stray_bytes_escaped(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self { text: text.into(), raw: None }
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self { text: text.into(), raw: None }
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.text
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Name {}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&*self.text, f)
    }
}
