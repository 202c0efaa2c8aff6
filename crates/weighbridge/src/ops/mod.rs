//! Lazy operations: each takes tensors and returns one that computes its bytes when they are read.
//!
//! Nothing here reads data until a range is asked for, and then only what that range needs, in
//! pieces that stay in cache. So a chain of operations fuses into one pass.

mod access;
mod arrays;
mod assemble;
mod cast;
mod equality;
mod loss;
mod low_rank;
mod merge;
pub(crate) mod planes;
mod prune;
mod rows;
pub(crate) mod ternary;
mod transpose;

pub(crate) use assemble::{Piece, assemble};
pub(crate) use cast::{cast, finite, quantize};
pub(crate) use equality::{are_aliases, are_equal};
pub(crate) use loss::{Original, Variant};
pub(crate) use low_rank::{Lines, LowRank, rescale};
pub(crate) use merge::{Angle, slerp, task_sum, unanimous, weighted_sum};
pub(crate) use planes::{PTQTP_TIED, PTQTP_VERSION, PlaneSolver};
pub(crate) use prune::{MTP_COUNT, Pruned};
pub(crate) use rows::{concatenate, gather_rows, slice};
pub(crate) use transpose::transpose;
