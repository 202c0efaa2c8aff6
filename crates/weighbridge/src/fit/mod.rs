//! Making a model storable in a format. Nothing here writes.
//!
//! Every refusal is found here, before the first byte of output.

mod choose_form;
pub(crate) mod envelope;
mod repack;
mod tensors;

pub(crate) use tensors::{FitOptions, fit};
