//! Model weight files.

#[cfg(target_endian = "big")]
compile_error!("weighbridge needs a little-endian machine");

mod codec;
mod error;
mod format;
mod io;
mod model;
mod ops;

pub use codec::{decode, encode, encode_weighted};
pub use error::{Error, ErrorKind, Result, escape};
pub use io::{ByteSource, View};
pub use model::{
    Array, Digest, DigestAlgorithm, Format, Metadata, Model, Part, SideFile, Tensor, Type, Value,
};
