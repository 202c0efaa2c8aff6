//! The containers. Each finds bytes and gives them no meaning: that is `codec`'s job.
//!
//! A reader turns a source into a [`Model`] and touches headers only. A writer says what its
//! format holds and turns a fitted model into a [`Script`]; it does no I/O. A new format is one
//! folder and one row of [`CONTAINERS`].

mod script;

pub(crate) use script::{Script, Step};

use crate::error::Result;
use crate::io::Source;
use crate::model::{Format, Model, Name, Tensor, Value};

/// In the order in which content is tried: formats without a magic number come last.
pub(crate) const CONTAINERS: &[&dyn Container] = &[];

/// How many bytes [`Container::recognizes`] is shown, if the source has that many.
pub(crate) const HEAD_LEN: u64 = 256;

/// The caller's wishes for a file's layout. A format refuses those that it cannot meet.
#[derive(Clone, Debug, Default)]
pub(crate) struct WriteOptions {
    pub(crate) alignment: Option<u64>,
}

pub(crate) trait Container: Sync {
    fn format(&self) -> Format;

    /// File name extensions without the dot, the usual one first.
    fn extensions(&self) -> &'static [&'static str];

    fn recognizes(&self, head: &[u8]) -> bool;

    /// Reads one file. The caller adds the file's name to errors.
    fn read(&self, source: &Source) -> Result<Model>;

    /// Succeeds if the format holds `tensor` as it is. The error says why not.
    fn check_tensor(&self, tensor: &Tensor) -> Result<()>;

    /// What reading would give back for this key if it were written: `value` itself, something
    /// wider or looser, or `None` if the format has no place for it. Whatever differs from `value`
    /// travels in the envelope as well.
    fn stored_value(&self, key: &Name, value: &Value) -> Option<Value>;

    /// Lays out a model whose tensors and keys have passed the two checks above.
    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script>;
}
