//! Lazy moves of a tensor's elements along any axis.

use crate::error::Result;
use crate::model::{Tensor, Type};
use crate::ops;

/// `tensor` in a type whose rows can be cut anywhere, which blocks cannot.
pub(super) fn unblocked(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype.is_float() { Ok(tensor.clone()) } else { ops::cast(tensor, Type::F32) }
}

/// `tensor` cut along `axis` into pieces of these `lengths`.
pub(super) fn split(tensor: &Tensor, axis: usize, lengths: &[u64]) -> Result<Vec<Tensor>> {
    let mut ranges =
        Vec::from_iter(tensor.shape[..axis].iter().map(|&len| 0..len).chain(std::iter::once(0..0)));
    let next_piece = |len: &u64| {
        ranges[axis] = ranges[axis].end..ranges[axis].end + len;
        ops::slice(tensor, &ranges)
    };
    lengths.iter().map(next_piece).collect()
}

/// The elements of `pieces` one after another, in `shape`. Pieces of several types become `f32`.
pub(super) fn chain(mut pieces: Vec<Tensor>, shape: Vec<u64>) -> Result<Tensor> {
    if pieces.iter().any(|piece| piece.dtype != pieces[0].dtype) {
        pieces = pieces.iter().map(|piece| ops::cast(piece, Type::F32)).collect::<Result<_>>()?;
    }
    ops::concatenate(&pieces[0].name, shape, &pieces)
}

/// `pieces` joined along `axis`, which gives `shape`.
pub(super) fn join(pieces: Vec<Tensor>, axis: usize, shape: &[u64]) -> Result<Tensor> {
    let (outer, len) = (shape[..axis].iter().product::<u64>(), shape[axis]);
    let lengths = Vec::from_iter(pieces.iter().map(|piece| piece.shape[axis]));
    let chained = chain(pieces, shape.to_vec())?;
    if outer == 1 {
        return Ok(chained);
    }
    gather(&chained, axis, 1, move |index| {
        let (mut piece, mut start, within) = (0, 0, index % len);
        while within >= start + lengths[piece] {
            start += lengths[piece];
            piece += 1;
        }
        outer * start + index / len * lengths[piece] + within - start
    })
}

/// An order of the entries along an axis. After the first `skip`, they come in blocks. Each block
/// has `groups` groups of `members`, and the new order takes one member from each group in turn.
/// A member is `unit` entries that stay together, and `skip` counts in members too.
#[derive(Clone, Copy)]
pub(super) struct Interleaving {
    pub axis: usize,
    pub skip: u64,
    pub groups: u64,
    pub members: u64,
    pub unit: u64,
}

impl Interleaving {
    pub(super) fn inverse(self) -> Self {
        Self { groups: self.members, members: self.groups, ..self }
    }

    pub(super) fn apply(self, tensor: &Tensor) -> Result<Tensor> {
        let Self { axis, skip, groups, members, unit } = self;
        if groups == 1 || members == 1 {
            return Ok(tensor.clone());
        }
        let len = tensor.shape[axis] / unit;
        let cuts_rows = axis + 1 == tensor.shape.len();
        let tensor = if cuts_rows { &unblocked(tensor)? } else { tensor };
        gather(tensor, axis, unit, move |index| {
            let Some(position) = (index % len).checked_sub(skip) else { return index };
            let within = position % (groups * members);
            index - within + within % groups * members + within / groups
        })
    }
}

/// Reorders runs of `unit` entries of `axis`, which are numbered across the outer axes too.
fn gather(
    tensor: &Tensor,
    axis: usize,
    unit: u64,
    source: impl Fn(u64) -> u64 + Send + Sync + 'static,
) -> Result<Tensor> {
    let runs = tensor.shape[..=axis].iter().product::<u64>() / unit;
    let shape = [&[runs, unit], &tensor.shape[axis + 1..]].concat();
    let gathered = ops::gather_rows(&Tensor { shape, ..tensor.clone() }, runs, source)?;
    Ok(Tensor { shape: tensor.shape.clone(), ..gathered })
}
