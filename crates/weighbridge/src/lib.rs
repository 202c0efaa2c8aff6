//! Model weight files.

mod error;
mod model;

pub use error::{Error, ErrorKind, Result, escape};
pub use model::Type;
