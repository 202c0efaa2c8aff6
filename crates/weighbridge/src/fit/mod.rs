//! Fitting a model to a target and laying out its files. Nothing here writes.
//!
//! Every refusal is found here, before the first byte of output.

mod choose_form;
pub(crate) mod envelope;
mod repack;
mod shards;
mod tensors;
mod ternary;

pub(crate) use shards::lay_out;
pub(crate) use tensors::{FitOptions, fit};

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
