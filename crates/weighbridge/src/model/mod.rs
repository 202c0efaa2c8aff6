//! The neutral description of a model.

mod dtype;

pub use dtype::Type;
pub(crate) use dtype::{Block, Class};
