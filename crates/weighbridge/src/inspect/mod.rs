//! Read-only reports on a model.

pub(crate) mod diff;
pub(crate) mod digests;
pub(crate) mod identity;
pub(crate) mod overview;
pub(crate) mod stats;
pub(crate) mod unchanged;
pub(crate) mod verify;
