//! Fitting a tensor by storing its values in another way.

use crate::decode;
use crate::error::{Error, ErrorKind, Result};
use crate::format::{TernaryForm, Writable};
use crate::model::{Layout, Metadata, Notes, Tensor, Type};
use crate::ops::ternary;

/// The nearest exact form of `tensor` that `container` holds, if there is one.
pub(super) fn repack(
    tensor: &Tensor,
    container: &dyn Writable,
    notes: &mut Notes,
) -> Option<Result<Tensor>> {
    match container.ternary_form().filter(|_| tensor.layout == Layout::BitPlanes) {
        Some(TernaryForm::Groups) => return Some(ternary::as_groups(tensor)),
        Some(TernaryForm::Int2) => return Some(ternary::as_int2(tensor)),
        Some(TernaryForm::Blocks) => return Some(ternary::as_blocks(tensor, Type::TQ2_0, notes)),
        None => {}
    }
    let is_held = |form: &Tensor| {
        // The envelope takes care of attributes, and of a scalar's rank.
        let mut bare = Tensor { attributes: Metadata::new(), ..form.clone() };
        if bare.shape.is_empty() && bare.is_plain() {
            bare.shape.push(1);
        }
        container.check_tensor(&bare).is_ok()
    };
    let repacked = super::repack::repack(tensor, is_held)?;
    Some(repacked.and_then(|form| check_values(&form, container).map(|()| form)))
}

/// Refuses elements that the container has a type for, yet forbids.
pub(super) fn check_values(tensor: &Tensor, container: &dyn Writable) -> Result<()> {
    if !container.forbids_extreme_exponents() {
        return Ok(());
    }
    decode::check_exponents(tensor).map_err(|error| match error.kind() {
        ErrorKind::Malformed => {
            Error::refused("hurray.exponent", "it has an exponent byte that Hurray forbids")
        }
        _ => error,
    })
}

/// One note for each kind of change, from the tensors before and after fitting.
pub(super) fn notes(before: &[Tensor], after: &[Tensor]) -> Vec<String> {
    let mut changes = indexmap::IndexMap::<_, (&str, usize)>::new();
    for (old, new) in before.iter().zip(after) {
        // Bit planes have notes of their own.
        if old.dtype != Type::TRIT
            && (old.dtype, &old.layout, old.quantization)
                != (new.dtype, &new.layout, new.quantization)
        {
            changes.entry((old.storage(), new.storage())).or_insert((old.name(), 0)).1 += 1;
        }
    }
    let note = |((old, new), (first, count)): ((String, String), (&str, usize))| {
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("repacked exactly from {old} to {new}: {first}{others}")
    };
    changes.into_iter().map(note).collect()
}
