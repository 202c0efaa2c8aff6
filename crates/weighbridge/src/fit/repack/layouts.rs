//! Steps that move or widen elements and indices.

use crate::decode::dequantize;
use crate::decode::elements::{Elements, Listing};
use crate::error::Result;
use crate::model::{Class, Layout, Metadata, Part, Tensor, Type};

/// `tensor` in `layout`, with `new` in place of its parts of the same roles.
fn with_parts(
    tensor: &Tensor,
    layout: Layout,
    new: Vec<(&'static str, Elements)>,
) -> Result<Option<Tensor>> {
    let mut changed = Tensor { layout, leftovers: Metadata::new(), ..tensor.clone() };
    changed.parts.retain(|part| new.iter().all(|(role, _)| part.role() != *role));
    for (role, elements) in new {
        let part = elements.into_part()?.with_role(role);
        if matches!(role, Part::DATA | Part::VALUES) {
            changed.dtype = part.dtype;
        }
        changed.parts.push(part);
    }
    let roles = changed.layout.roles().unwrap_or_default();
    let place =
        |part: &Part| roles.iter().position(|role| *role == part.role).unwrap_or(usize::MAX);
    changed.parts.sort_by_key(place);
    Ok(Some(changed))
}

pub(super) fn row_major(tensor: &Tensor) -> Result<Option<Tensor>> {
    if !matches!(tensor.layout, Layout::Placed { .. }) || tensor.dtype.is_opaque() {
        return Ok(None);
    }
    if let Some(scheme) = tensor.quantization {
        // Codes whose places are in doubt must not be moved.
        dequantize::dequantized(tensor, scheme)?;
    }
    with_parts(tensor, Layout::RowMajor, vec![(Part::DATA, Elements::of(tensor)?)])
}

/// The same layout over one-byte cells of `dtype`.
fn retyped(tensor: &Tensor, dtype: Type, change: fn(i128) -> u8) -> Result<Option<Tensor>> {
    let (role, len) = match &tensor.layout {
        _ if tensor.quantization.is_some() => return Ok(None),
        Layout::RowMajor => (Part::DATA, tensor.elements()),
        layout if layout.is_sparse() => (Part::VALUES, tensor.listed_count()?),
        _ => return Ok(None),
    };
    let old = tensor.dtype;
    let elements = Elements::stored(tensor.part(role)?, len)?.map(dtype, move |cell, new| {
        new[0] = change(Elements::integer(old, cell));
        Ok(())
    })?;
    with_parts(tensor, tensor.layout.clone(), vec![(role, elements)])
}

/// A bool is a bit in Hurray, and a byte everywhere else.
pub(super) fn other_bool(tensor: &Tensor) -> Result<Option<Tensor>> {
    match tensor.dtype {
        Type::BOOL => retyped(tensor, Type::BIT, |byte| u8::from(byte != 0)),
        Type::BIT => retyped(tensor, Type::BOOL, |bit| bit as u8),
        _ => Ok(None),
    }
}

pub(super) fn whole_bytes(tensor: &Tensor) -> Result<Option<Tensor>> {
    match (tensor.dtype.class(), tensor.dtype.bits()) {
        (Class::Signed, Some(..8)) => retyped(tensor, Type::I8, |number| number as u8),
        (Class::Unsigned, Some(..8)) => retyped(tensor, Type::U8, |number| number as u8),
        _ => Ok(None),
    }
}

fn wide(indices: &Part) -> Result<Elements> {
    Elements::stored(indices, indices.count())?.map(Type::U64, |old, new| {
        new.fill(0);
        new[..old.len()].copy_from_slice(old);
        Ok(())
    })
}

pub(super) fn wide_indices(tensor: &Tensor) -> Result<Option<Tensor>> {
    if tensor.layout != Layout::Csr || tensor.part(Part::INDICES)?.dtype != Type::U32 {
        return Ok(None);
    }
    let widened = [Part::INDICES, Part::POINTERS].map(|role| Ok((role, wide(tensor.part(role)?)?)));
    with_parts(tensor, Layout::Csr, widened.into_iter().collect::<Result<_>>()?)
}

/// zTensor's COO as Hurray's, and whatever of Hurray's zTensor lacks as zTensor's COO.
pub(super) fn other_coo(tensor: &Tensor) -> Result<Option<Tensor>> {
    if !tensor.layout.is_sparse() || tensor.layout == Layout::Csr || tensor.quantization.is_some() {
        return Ok(None);
    }
    let (listed, rank) = (tensor.listed_count()?, tensor.shape.len() as u64);
    let (layout, [rows, columns]) = match tensor.layout {
        Layout::CooByAxis => (Layout::CooByEntry { sorted: false }, [rank, listed]),
        Layout::CooByEntry { .. } => (Layout::CooByAxis, [listed, rank]),
        _ => {
            let listing = Listing::of(tensor)?;
            let parts = vec![
                (Part::VALUES, listing.values()?),
                (Part::COORDS, listing.coordinates_by_axis()),
            ];
            return with_parts(
                &Tensor { parts: Vec::new(), ..tensor.clone() },
                Layout::CooByAxis,
                parts,
            );
        }
    };
    let transposed =
        wide(tensor.part(Part::COORDS)?)?.rearranged(listed * rank, move |start, count| {
            Ok((start..start + count as u64).map(|at| at % rows * columns + at / rows).collect())
        });
    with_parts(tensor, layout, vec![(Part::COORDS, transposed)])
}
