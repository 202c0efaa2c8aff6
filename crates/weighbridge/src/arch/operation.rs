//! The operations that rules are made of. Each has its effect on shapes, its inverse and its effect
//! on an adapter defined here, and nowhere else. All are lazy.

use super::config::{Config, Dim};
use super::rearrange::{Interleaving, chain, join, split, unblocked};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Notes, SideFile, Tensor};
use crate::ops;

pub(super) type Shape = Vec<u64>;

/// A step from a checkpoint's tensors towards GGUF's. Those that take one tensor apply to each.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    /// This many tensors of one shape become one, with a new first axis.
    Stack(Dim),
    /// All tensors become one, along the first axis.
    Concatenate,
    /// One tensor becomes pieces of these lengths along this axis.
    Split(usize, &'static [Dim]),
    Reshape(&'static [Dim]),
    /// Swaps the last two axes.
    Transpose,
    /// After the first `skip` entries of `axis`, each `block` of entries holds `groups` equal
    /// groups. They are reordered to take `unit` entries from each group in turn.
    Interleave {
        axis: usize,
        skip: Dim,
        block: Dim,
        groups: Dim,
        unit: Dim,
    },
    /// Cuts off the rows that a source has beyond its stated shape. It must come first.
    Trim,
    Add(f32),
    Scale(f32),
    Exp,
    /// Applies an operation to only the tensor with this index.
    On(usize, &'static Operation),
    /// Code for what the others cannot say. It keeps the shape and, if it comes first, gets the
    /// source in whatever layout that has. Without an `inverse`, the way back is refused.
    Custom {
        forward: fn(&Tensor, &mut Notes) -> Result<Tensor>,
        inverse: Option<fn(&Tensor) -> Result<Tensor>>,
    },
}

/// An operation with the sizes that it has in one layer of one model.
pub(super) struct Step {
    pub operation: Operation,
    /// The one tensor that it applies to, if not all.
    only: Option<usize>,
    before: Vec<Shape>,
    pub after: Vec<Shape>,
    order: Option<Interleaving>,
}

impl Step {
    /// `operation` on tensors of the shapes `before`. A stack's pieces count as one.
    pub(super) fn new(
        operation: Operation,
        before: Vec<Shape>,
        config: &Config,
        layer: u64,
    ) -> Result<Self> {
        let (only, operation) = match operation {
            Operation::On(index, inner) => (Some(index), *inner),
            _ => (None, operation),
        };
        let (mut after, mut order) = (before.clone(), None);
        let range = only.map_or(0..before.len(), |index| index..index + 1);
        let first = &before[range.start];
        let along = |axis: usize, len| [&first[..axis], &[len], &first[axis + 1..]].concat();
        let sum = |lengths: &[u64]| lengths.iter().copied().fold(0, u64::saturating_add);
        let product = |shape: &[u64]| shape.iter().copied().fold(1, u64::saturating_mul);
        let mut fits = true;
        match operation {
            Operation::Stack(count) => after[0].insert(0, config.dims(&[count], layer)?[0]),
            Operation::Concatenate => {
                after = vec![along(0, sum(&Vec::from_iter(before.iter().map(|shape| shape[0]))))];
            }
            Operation::Split(axis, lengths) => {
                let lengths = config.dims(lengths, layer)?;
                fits = sum(&lengths) == first[axis];
                after = lengths.into_iter().map(|len| along(axis, len)).collect();
            }
            Operation::Reshape(dims) => {
                let shape = config.dims(dims, layer)?;
                fits = product(&shape) == product(first);
                after[range].fill(shape);
            }
            Operation::Transpose => after[range].iter_mut().for_each(|shape| {
                let rank = shape.len();
                shape.swap(rank - 2, rank - 1);
            }),
            Operation::Interleave { axis, skip, block, groups, unit } => {
                let sizes = config.dims(&[skip, block, groups, unit], layer)?;
                let (skip, block, groups, unit) = (sizes[0], sizes[1], sizes[2], sizes[3]);
                fits = first[axis].checked_sub(skip).is_some_and(|rest| rest.is_multiple_of(block))
                    && block.is_multiple_of(groups.saturating_mul(unit))
                    && skip.is_multiple_of(unit);
                let (skip, members) = (skip / unit, block / unit / groups);
                order = Some(Interleaving { axis, skip, groups, members, unit });
            }
            _ => {}
        }
        if !fits {
            let message = format!("the settings do not divide its shape {first:?} evenly");
            return Err(Error::malformed("arch.config", message).in_file(SideFile::CONFIG));
        }
        Ok(Self { operation, only, before, after, order })
    }

    pub(super) fn apply(&self, tensors: Vec<Tensor>, notes: &mut Notes) -> Result<Vec<Tensor>> {
        match self.operation {
            Operation::Stack(_) | Operation::Concatenate => {
                Ok(vec![chain(tensors, self.after[0].clone())?])
            }
            Operation::Split(axis, _) => split(&tensors[0], axis, &lengths(&self.after, axis)),
            Operation::Trim => self.each(tensors, |tensor, index| {
                let rows = self.after[index][0];
                if tensor.shape[0] > rows {
                    let excess = tensor.shape[0] - rows;
                    notes.push(format!("cut {excess} embedding rows past the vocabulary"));
                }
                ops::slice(tensor, std::slice::from_ref(&(0..rows)))
            }),
            Operation::Custom { forward, .. } => self.each(tensors, |one, _| forward(one, notes)),
            _ => self.each(tensors, |tensor, index| self.change(tensor, index, true)),
        }
    }

    pub(super) fn invert(&self, tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
        match self.operation {
            Operation::Stack(_) => {
                let pieces = split(&tensors[0], 0, &vec![1; self.after[0][0] as usize])?;
                let shape = &self.before[0];
                Ok(pieces.into_iter().map(|one| Tensor { shape: shape.clone(), ..one }).collect())
            }
            Operation::Concatenate => split(&tensors[0], 0, &lengths(&self.before, 0)),
            Operation::Split(axis, _) => Ok(vec![join(tensors, axis, &self.before[0])?]),
            Operation::Custom { inverse, .. } => self.each(tensors, |tensor, _| {
                let error = Error::unsupported("arch.inverse", "its conversion cannot be undone");
                inverse.ok_or_else(|| error.in_tensor(&tensor.name))?(tensor)
            }),
            _ => self.each(tensors, |tensor, index| self.change(tensor, index, false)),
        }
    }

    /// Whether an adapter's factors can follow the weight through this step. The factor that has
    /// a [reordered axis](Self::reorders) takes the step too. Otherwise they stay as they are.
    pub(super) fn suits_adapters(&self) -> bool {
        match self.operation {
            Operation::Stack(_) | Operation::Trim | Operation::Add(_) => true,
            // An adapter's factors have the same order whichever way its matrix is stored.
            Operation::Transpose | Operation::Interleave { .. } => self.before[0].len() <= 2,
            _ => false,
        }
    }

    pub(super) fn reorders(&self, axis: usize) -> bool {
        self.order.is_some_and(|order| order.axis == axis)
    }

    /// Whether a lone tensor, such as a module that an adapter replaces, can take this step.
    pub(super) fn suits_lone_tensors(&self) -> bool {
        self.before.len() == self.after.len() && !matches!(self.operation, Operation::Custom { .. })
    }

    /// The operations that turn one tensor into one, in either direction.
    pub(super) fn change(&self, tensor: &Tensor, index: usize, is_forward: bool) -> Result<Tensor> {
        match (self.operation, self.order, is_forward) {
            (_, Some(order), true) => order.apply(tensor),
            (_, Some(order), false) => order.inverse().apply(tensor),
            (Operation::Reshape(_), _, true) => tensor.reshaped(&self.after[index]),
            (Operation::Reshape(_), _, false) => tensor.reshaped(&self.before[index]),
            (Operation::Transpose, ..) => ops::transpose(&unblocked(tensor)?),
            (Operation::Add(term), _, true) => map(tensor, move |x| Some(x + term)),
            (Operation::Add(term), _, false) => map(tensor, move |x| Some(x - term)),
            (Operation::Scale(factor), _, true) => map(tensor, move |x| Some(x * factor)),
            (Operation::Scale(factor), _, false) => map(tensor, move |x| Some(x / factor)),
            // Rounded from f64, the results do not depend on the system's `expf` and `logf`.
            (Operation::Exp, _, true) => map(tensor, |x| Some(f64::from(x).exp() as f32)),
            (Operation::Exp, _, false) => {
                map(tensor, |x| (x >= 0.0).then(|| f64::from(x).ln() as f32))
            }
            _ => Ok(tensor.clone()),
        }
    }

    fn each(
        &self,
        mut tensors: Vec<Tensor>,
        mut change: impl FnMut(&Tensor, usize) -> Result<Tensor>,
    ) -> Result<Vec<Tensor>> {
        for (index, tensor) in tensors.iter_mut().enumerate() {
            if self.only.is_none_or(|only| only == index) {
                *tensor = change(tensor, index)?;
            }
        }
        Ok(tensors)
    }
}

fn lengths(shapes: &[Shape], axis: usize) -> Vec<u64> {
    shapes.iter().map(|shape| shape[axis]).collect()
}

/// `tensor` as `f32`, with `function` applied to each value. `None` is outside its domain.
fn map(
    tensor: &Tensor,
    function: impl Fn(f32) -> Option<f32> + Send + Sync + 'static,
) -> Result<Tensor> {
    let (source, name) = (Values::of(tensor)?, tensor.name.clone());
    let values = Values::from_fn(source.len(), move |start, out| {
        source.read(start, out)?;
        for value in out {
            let fault = || Error::malformed("arch.decay", "no checkpoint gives these values");
            *value = function(*value).ok_or_else(|| fault().in_tensor(&name))?;
        }
        Ok(())
    });
    Ok(tensor.with_data(values.reading(tensor.parts()).into_part()?))
}
