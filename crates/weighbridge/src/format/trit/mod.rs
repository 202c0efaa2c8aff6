//! `.trit` version 1.

pub(crate) mod planes;
