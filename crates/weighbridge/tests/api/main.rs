//! The public API, without fixtures.

mod ztensor;
