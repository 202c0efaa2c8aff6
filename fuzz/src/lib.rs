//! The targets' bodies. They live with the library's tests, which run them too.

#[path = "../../crates/weighbridge/tests/api/mutation/targets/mod.rs"]
mod targets;

pub use targets::*;
