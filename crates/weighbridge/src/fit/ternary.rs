//! Each format's own way to hold a ternary matrix.

use crate::error::Result;
use crate::model::{Format, Layout, Notes, Tensor, Type};
use crate::ops::ternary;

/// A matrix in bit planes as `target` holds it, with every trit kept. `None` for any other tensor,
/// or if the target has no such form.
pub(super) fn repack(tensor: &Tensor, target: Format, notes: &mut Notes) -> Option<Result<Tensor>> {
    if tensor.layout != Layout::BitPlanes {
        return None;
    }
    match target {
        Format::ZT => Some(ternary::as_groups(tensor)),
        Format::HURRAY | Format::HURRAY_STREAM => Some(ternary::as_int2(tensor)),
        Format::GGUF => Some(ternary::as_blocks(tensor, Type::TQ2_0, notes)),
        _ => None,
    }
}
