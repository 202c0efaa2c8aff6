//! Model weight files.

mod codec;
mod error;
mod model;

pub use codec::{decode, encode, encode_weighted};
pub use error::{Error, ErrorKind, Result, escape};
pub use model::Type;
