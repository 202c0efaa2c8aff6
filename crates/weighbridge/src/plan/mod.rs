//! Fitting a model to a target and laying out its files. Nothing here writes.
//!
//! Every refusal is found here, before the first byte of output.

mod destination;
mod fit;
mod repack;
mod shards;
mod ternary;

pub(crate) use destination::Destination;
pub(crate) use fit::{FitOptions, fit};
pub(crate) use shards::lay_out;

use crate::format::Script;

/// One file to write.
pub(crate) struct Output {
    /// Relative to the destination's folder.
    pub(crate) name: String,
    pub(crate) script: Script,
}

impl Output {
    pub(crate) fn names(outputs: &[Self]) -> Vec<&str> {
        outputs.iter().map(|output| output.name.as_str()).collect()
    }
}
