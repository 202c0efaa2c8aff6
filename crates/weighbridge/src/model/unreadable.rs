//! Weights that a file holds in a form that nothing here can read, such as a tensor subclass in a
//! pickle. They are listed like any tensor, so that no copy or comparison passes over them unseen.

use super::{Fill, Layout, Part, Tensor, Type};
use crate::error::{Error, Result};

const ROLE: &str = "unreadable";

impl Tensor {
    /// `cause` names the class or the function that would make it. `len` is about its stored size.
    pub(crate) fn unreadable(name: &str, cause: String, len: u64) -> Self {
        let error = refusal(&cause);
        Self::unreadable_for(name, cause, len, error)
    }

    /// The same for any other `cause`, where reading fails with `error`.
    pub(crate) fn unreadable_for(name: &str, cause: String, len: u64, error: Error) -> Self {
        // An empty part would never be read, and so never fail.
        let (len, fill) = (len.max(1), Unreadable(error.in_tensor(name)));
        let part = Part::computed(Type::U8, len, fill).with_role(ROLE);
        Self::laid_out(name, Vec::new(), Type::U8, Layout::Opaque { name: cause }, vec![part])
    }

    pub(crate) fn why_unreadable(&self) -> Option<&str> {
        match self.parts() {
            [part] if part.role() == ROLE => Some(self.layout.name()),
            _ => None,
        }
    }

    pub(crate) fn check_readable(&self) -> Result<()> {
        self.why_unreadable().map_or(Ok(()), |_| self.parts[0].read_at(0, &mut [0]))
    }
}

fn refusal(cause: &str) -> Error {
    let message = format!("it is made by {cause}, and nothing is run here");
    Error::unsupported("pickle.unreadable", message)
        .with_hint("if you trust the file, load it in PyTorch and save plain dense tensors")
}

struct Unreadable(Error);

impl Fill for Unreadable {
    fn fill(&self, _offset: u64, _out: &mut [u8]) -> Result<()> {
        Err(self.0.restated())
    }
}
