//! Lazy moves of a tensor's elements along any axis.

use std::ops::Range;

use crate::error::Result;
use crate::model::{Tensor, Type};
use crate::ops;

/// `tensor` in a type whose rows can be cut anywhere, which blocks cannot.
pub(super) fn unblocked(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype.is_float() { Ok(tensor.clone()) } else { ops::cast(tensor, Type::F32) }
}

/// The entries of `tensor` in this `range` of `axis`.
pub(crate) fn slice(tensor: &Tensor, axis: usize, range: Range<u64>) -> Result<Tensor> {
    let tensor = if axis + 1 == tensor.shape.len() { &unblocked(tensor)? } else { tensor };
    let whole = tensor.shape[..axis].iter().map(|&len| 0..len);
    ops::slice(tensor, &Vec::from_iter(whole.chain([range])))
}

/// `tensor` cut along `axis` into pieces of these `lengths`.
pub(super) fn split(tensor: &Tensor, axis: usize, lengths: &[u64]) -> Result<Vec<Tensor>> {
    let mut end = 0;
    let next_piece = |len: &u64| {
        end += len;
        slice(tensor, axis, end - len..end)
    };
    lengths.iter().map(next_piece).collect()
}

/// `tensor` with its axes in the order `axes`.
pub(crate) fn permute(tensor: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let (mut tensor, mut order) = (tensor.clone(), Vec::from_iter(0..axes.len()));
    let shape = Vec::from_iter(axes.iter().map(|&axis| tensor.shape[axis]));
    let (last, old) = (axes[axes.len() - 1], tensor.shape.clone());
    // A transposition brings the new last axis into place. After that, whole rows move.
    if last + 1 < axes.len() {
        let [outer, inner] = [&old[..last], &old[last + 1..]].map(|part| part.iter().product());
        tensor = ops::transpose(&unblocked(&tensor)?.reshaped(&[outer, old[last], inner])?)?;
        order[last..].rotate_left(1);
    }
    tensor.shape = order.iter().map(|&axis| old[axis]).collect();
    if order != axes {
        let outer = &order[..order.len() - 1];
        let stride =
            |axis| outer.iter().rev().take_while(|&it| it != axis).map(|&it| old[it]).product();
        let steps = axes[..outer.len()].iter().rev().map(|axis| (old[*axis], stride(axis)));
        let steps: Vec<(u64, u64)> = steps.collect();
        tensor = gather(&tensor, outer.len() - 1, 1, move |index| {
            let add =
                |(rest, sum), (len, stride): &(u64, u64)| (rest / len, sum + rest % len * stride);
            steps.iter().fold((index, 0), add).1
        })?;
    }
    Ok(Tensor { shape, ..tensor })
}

/// `tensor` with each stretch of `axis` in the order of `table`, which has the old indices.
pub(super) fn reorder(tensor: &Tensor, axis: usize, table: Vec<usize>) -> Result<Tensor> {
    let tensor = if axis + 1 == tensor.shape.len() { &unblocked(tensor)? } else { tensor };
    gather(tensor, axis, 1, move |index| {
        let within = index % table.len() as u64;
        index - within + table[within as usize] as u64
    })
}

/// The elements of `pieces` one after another, in `shape`. Pieces of several types become `f32`.
pub(super) fn chain(mut pieces: Vec<Tensor>, shape: Vec<u64>) -> Result<Tensor> {
    if pieces.iter().any(|piece| piece.dtype != pieces[0].dtype) {
        pieces = pieces.iter().map(|piece| ops::cast(piece, Type::F32)).collect::<Result<_>>()?;
    }
    ops::concatenate(&pieces[0].name, shape, &pieces)
}

/// `pieces` joined along `axis`, which gives `shape`.
pub(crate) fn join(mut pieces: Vec<Tensor>, axis: usize, shape: &[u64]) -> Result<Tensor> {
    if axis + 1 == shape.len() {
        pieces = pieces.iter().map(unblocked).collect::<Result<_>>()?;
    }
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
