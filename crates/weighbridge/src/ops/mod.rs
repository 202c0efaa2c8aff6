//! Lazy operations: each takes tensors and returns one that computes its bytes when they are read.
//!
//! Nothing here reads data until a range is asked for, and then only what that range needs, in
//! pieces that stay in cache. So a chain of operations fuses into one pass.

mod access;
mod arrays;
mod cast;
mod contents;
mod decoded;
mod dequantize;
mod elements;
mod folded;
mod loss;
mod low_rank;
mod pieces;
mod planes;
mod repack;
mod rows;
pub(crate) mod ternary;
mod transpose;
mod values;

pub(crate) use cast::{cast, quantize};
pub(crate) use contents::{check_contents, check_exponents};
pub(crate) use decoded::{decoded, decoded_for_ggml, is_runtime_scale};
pub(crate) use loss::Original;
pub(crate) use low_rank::{Lines, LowRank, Shelf, rescale};
pub(crate) use pieces::pieces;
pub(crate) use planes::{PTQTP_TIED, PTQTP_VERSION, PlaneSolver};
pub(crate) use repack::{densified, repack};
pub(crate) use rows::{concatenate, gather_rows, slice};
pub(crate) use transpose::transpose;
pub(crate) use values::Values;
