//! Ternary tensors: making them from floats, and moving them between packings with every trit kept.

mod absmean;
mod exact;

pub(crate) use absmean::{Loss, absmean};
pub(crate) use exact::{as_blocks, as_groups, as_int2, as_planes};
