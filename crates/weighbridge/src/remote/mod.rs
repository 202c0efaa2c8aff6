//! HTTP, and the services on it that hold files.
//!
//! No error or name made here has a token, a password or the query of an address in it.

mod http;
#[cfg(feature = "hub")]
pub(crate) mod hub;
mod ini;
mod pinned;
mod retry;
pub(crate) mod s3;
mod web;

pub(crate) use self::http::{Bearer, Http, Reply, denial, header, origin, patience, shown};
pub(crate) use self::pinned::{Known, Listener, Origin, Session};
pub(crate) use self::retry::{Attempt, Failure, persistently};
pub(crate) use self::web::{WebFile, encoded, encoded_path};

/// The first of the environment variables `names` that is set and not blank.
pub(crate) fn variable(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| std::env::var(name).ok());
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

pub(crate) fn is_on(names: &[&str]) -> bool {
    variable(names)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
