//! Where outputs go: staging them, keeping finished shards, and publishing.

mod destination;
pub(crate) mod journal;
#[cfg(test)]
pub(crate) mod scenario_tests;

pub(crate) use destination::Destination;
