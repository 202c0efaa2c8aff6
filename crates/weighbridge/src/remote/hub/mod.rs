//! The Hugging Face Hub's protocol, and the cache that its own tools keep.

mod address;
mod cache;
mod client;
pub(crate) mod download;
pub(crate) mod environment;
mod login;

pub(crate) use self::address::Address;
pub(crate) use self::cache::Cache;
pub(crate) use self::client::{Client, RemoteFile};
