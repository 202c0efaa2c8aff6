//! The operations that rules are made of. Each has its effect on shapes, its inverse and its effect
//! on an adapter defined here, and nowhere else. All are lazy.

use super::config::{Config, Dim, check_shape};
use super::keys::KeyWriter;
use super::rearrange::{Interleaving, chain, join, permute, reorder, slice, split, unblocked};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Losses, Model, SideFile, Tensor, Type};
use crate::ops;

pub(super) type Shape = Vec<u64>;

/// A step from a checkpoint's tensors towards GGUF's. Those that take one tensor apply to each.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    /// This many tensors of one shape become one, with a new first axis.
    Stack(Dim),
    /// All tensors become one, along this axis.
    Concatenate(usize),
    /// One tensor becomes pieces of these lengths along this axis.
    Split(usize, &'static [Dim]),
    Reshape(&'static [Dim]),
    /// Swaps the last two axes.
    Transpose,
    /// The new axes, each by its old number.
    Permute(&'static [usize]),
    /// After the first `skip` entries of `axis`, each `block` of entries holds `groups` equal
    /// groups. They are reordered to take `unit` entries from each group in turn.
    Interleave {
        axis: usize,
        skip: Dim,
        block: Dim,
        groups: Dim,
        unit: Dim,
    },
    /// Reorders an axis by a table, which has the old index of each entry. A table that is shorter
    /// than the axis is for each stretch of its length, such as a head. It is made only once the
    /// tensor has confirmed the sizes.
    Reorder(usize, fn(&Config, u64) -> Result<Vec<u64>>),
    /// Keeps `len` entries of `axis`, from `start` on. It cannot be undone.
    Slice {
        axis: usize,
        start: Dim,
        len: Dim,
    },
    /// Cuts off the rows that a source has beyond its stated shape. It must come first.
    Trim,
    Add(f32),
    Scale(f32),
    /// Multiplies by a function of the config and the layer.
    ScaleBy(fn(&Config, u64) -> Result<f64>),
    Exp,
    /// Applies an operation that makes one tensor of one to only the tensor with this index.
    On(usize, &'static Operation),
    /// Code for what the others cannot say. It may take no tensors or give none, and write keys.
    Custom {
        /// Those of the results. If none are stated, they stay as they are, and code that comes
        /// first gets its sources in whatever layout they have.
        shapes: Option<&'static [&'static [Dim]]>,
        forward: Forward,
        /// Without it, the way back is refused.
        inverse: Option<Inverse>,
    },
}

type Forward = fn(Vec<Tensor>, &mut Context) -> Result<Vec<Tensor>>;
type Inverse = fn(Vec<Tensor>) -> Result<Vec<Tensor>>;

/// Custom code that gives tensors of these `shapes`, and cannot be undone.
pub(crate) const fn code(shapes: &'static [&'static [Dim]], forward: Forward) -> Operation {
    Operation::Custom { shapes: Some(shapes), forward, inverse: None }
}

/// What an operation may use besides its tensors.
pub(crate) struct Context<'a> {
    pub config: &'a Config,
    pub layer: u64,
    /// The whole checkpoint, with its side files.
    pub model: &'a Model,
    pub keys: KeyWriter<'a>,
    pub losses: &'a mut Losses,
}

/// An operation with the sizes that it has in one layer of one model.
pub(super) struct Step {
    pub operation: Operation,
    /// The one tensor that it applies to, if not all.
    only: Option<usize>,
    layer: u64,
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
        let first = before.get(range.start).map_or(&[][..], Vec::as_slice);
        let along = |axis: usize, len| [&first[..axis], &[len], &first[axis + 1..]].concat();
        let sum = |lengths: &[u64]| lengths.iter().copied().fold(0, u64::saturating_add);
        let product = |shape: &[u64]| shape.iter().copied().fold(1, u64::saturating_mul);
        let mut fits = true;
        match operation {
            Operation::Stack(count) => after[0].insert(0, config.dims(&[count], layer)?[0]),
            Operation::Concatenate(axis) => {
                let lengths = lengths(&before, axis);
                fits = before.iter().zip(&lengths).all(|(shape, &len)| *shape == along(axis, len));
                after = vec![along(axis, sum(&lengths))];
            }
            Operation::Permute(axes) => after[range].iter_mut().for_each(|shape| {
                *shape = axes.iter().map(|&axis| shape[axis]).collect();
            }),
            Operation::Slice { axis, start, len } => {
                let sizes = config.dims(&[start, len], layer)?;
                fits = after[range.clone()].iter().all(|shape| sum(&sizes) <= shape[axis]);
                after[range].iter_mut().for_each(|shape| shape[axis] = sizes[1]);
            }
            Operation::Custom { shapes: Some(shapes), .. } => {
                let shapes = shapes.iter().map(|dims| config.dims(dims, layer));
                after = shapes.collect::<Result<_>>()?;
            }
            Operation::Split(axis, lengths) => {
                let lengths = config.dims(lengths, layer)?;
                fits = sum(&lengths) == first[axis];
                after = lengths.into_iter().map(|len| along(axis, len)).collect();
            }
            Operation::Reshape(dims) => {
                let shape = config.dims(dims, layer)?;
                fits = before[range.clone()].iter().all(|own| product(own) == product(&shape));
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
                let unit = unit.max(1);
                let (skip, members) = (skip / unit, block / unit / groups.max(1));
                order = Some(Interleaving { axis, skip, groups, members, unit });
            }
            _ => {}
        }
        if !fits {
            return Err(uneven(first));
        }
        Ok(Self { operation, only, layer, before, after, order })
    }

    pub(super) fn apply(&self, tensors: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
        match self.operation {
            Operation::Stack(_) => Ok(vec![chain(tensors, self.after[0].clone())?]),
            Operation::Concatenate(axis) => Ok(vec![join(tensors, axis, &self.after[0])?]),
            Operation::Split(axis, _) => split(&tensors[0], axis, &lengths(&self.after, axis)),
            Operation::Trim => self.each(tensors, |tensor, index| {
                let rows = self.after[index][0];
                if tensor.shape[0] > rows {
                    let note = format!(
                        "cut {} embedding rows past the vocabulary",
                        tensor.shape[0] - rows
                    );
                    context.losses.notes.push(note);
                }
                slice(tensor, 0, 0..rows)
            }),
            Operation::Custom { forward, .. } => {
                context.layer = self.layer;
                let made = forward(tensors, context)?;
                debug_assert_eq!(made.len(), self.after.len());
                let mut pairs = made.iter().zip(&self.after);
                pairs.try_for_each(|(tensor, shape)| check_shape(tensor, shape)).map(|()| made)
            }
            _ => self.each(tensors, |one, index| self.change(one, index, context.config, true)),
        }
    }

    pub(super) fn invert(&self, tensors: Vec<Tensor>, config: &Config) -> Result<Vec<Tensor>> {
        match self.operation {
            Operation::Stack(_) => {
                let pieces = split(&tensors[0], 0, &vec![1; self.after[0][0] as usize])?;
                let shape = &self.before[0];
                Ok(pieces.into_iter().map(|one| Tensor { shape: shape.clone(), ..one }).collect())
            }
            Operation::Concatenate(axis) => split(&tensors[0], axis, &lengths(&self.before, axis)),
            Operation::Split(axis, _) => Ok(vec![join(tensors, axis, &self.before[0])?]),
            Operation::Custom { inverse, .. } => inverse.ok_or_else(irreversible)?(tensors),
            _ => self.each(tensors, |tensor, index| self.change(tensor, index, config, false)),
        }
    }

    /// Whether an adapter's factors can follow the weight through this step. The factor that has
    /// a [reordered axis](Self::reorders) takes the step too. Otherwise they stay as they are.
    pub(super) fn suits_adapters(&self) -> bool {
        match self.operation {
            Operation::Stack(_) | Operation::Trim | Operation::Add(_) => true,
            // An adapter's factors have the same order whichever way its matrix is stored.
            Operation::Transpose | Operation::Interleave { .. } | Operation::Reorder(..) => {
                self.before[0].len() <= 2
            }
            _ => false,
        }
    }

    /// This step on the left factors of an adapter, which have the rows of the matrices that it is
    /// for. `None` if it does more than move or scale whole rows of one matrix.
    pub(super) fn on_rows(
        &self,
        factors: &[Tensor],
        config: &Config,
    ) -> Option<Result<Vec<Tensor>>> {
        let joins = matches!(self.operation, Operation::Concatenate(_) | Operation::Stack(_));
        if joins || !self.operation.acts_on_rows() || self.before.iter().any(|it| it.len() != 2) {
            return None;
        }
        Some(match self.operation {
            Operation::Split(..) => split(&factors[0], 0, &lengths(&self.after, 0)),
            _ => self.each(factors.to_vec(), |one, index| self.change(one, index, config, true)),
        })
    }

    pub(super) fn reorders(&self, axis: usize) -> bool {
        matches!(self.operation, Operation::Interleave { axis: own, .. } | Operation::Reorder(own, _) if own == axis)
    }

    /// Whether a lone tensor, such as a module that an adapter replaces, can take this step.
    pub(super) fn suits_lone_tensors(&self) -> bool {
        self.before.len() == self.after.len() && !matches!(self.operation, Operation::Custom { .. })
    }

    /// The operations that turn one tensor into one, in either direction.
    pub(super) fn change(
        &self,
        tensor: &Tensor,
        index: usize,
        config: &Config,
        is_forward: bool,
    ) -> Result<Tensor> {
        match (self.operation, self.order, is_forward) {
            (_, Some(order), true) => order.apply(tensor),
            (_, Some(order), false) => order.inverse().apply(tensor),
            (Operation::Reshape(_), _, true) => tensor.reshaped(&self.after[index]),
            (Operation::Reshape(_), _, false) => tensor.reshaped(&self.before[index]),
            (Operation::Transpose, ..) => ops::transpose(&unblocked(tensor)?),
            (Operation::Permute(axes), _, true) => permute(tensor, axes),
            (Operation::Permute(axes), _, false) => permute(tensor, &inverse_order(axes)),
            (Operation::Reorder(axis, table), ..) => {
                let table =
                    Vec::from_iter(table(config, self.layer)?.into_iter().map(|at| at as usize));
                let is_order = inverse_order(&inverse_order(&table)) == table;
                if !is_order || !tensor.shape[axis].is_multiple_of(table.len() as u64) {
                    return Err(uneven(&tensor.shape).in_tensor(&tensor.name));
                }
                reorder(tensor, axis, if is_forward { table } else { inverse_order(&table) })
            }
            (Operation::Slice { axis, start, .. }, _, true) => {
                let start = config.dim_in_layer(start, self.layer)?;
                slice(tensor, axis, start..start + self.after[index][axis])
            }
            (Operation::Slice { .. }, _, false) => Err(irreversible().in_tensor(&tensor.name)),
            (Operation::ScaleBy(factor), ..) => match factor(config, self.layer)? as f32 {
                1.0 => Ok(tensor.clone()),
                factor => {
                    map(tensor, move |x| Some(if is_forward { x * factor } else { x / factor }))
                }
            },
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

impl Operation {
    /// Whether it moves or scales whole rows, so that a weight's bias must take it too.
    pub(super) fn acts_on_rows(&self) -> bool {
        match *self {
            Self::Stack(_) | Self::Scale(_) | Self::ScaleBy(_) => true,
            Self::Concatenate(axis)
            | Self::Split(axis, _)
            | Self::Reorder(axis, _)
            | Self::Interleave { axis, .. }
            | Self::Slice { axis, .. } => axis == 0,
            Self::On(_, inner) => inner.acts_on_rows(),
            _ => false,
        }
    }
}

pub(super) fn irreversible() -> Error {
    Error::unsupported("arch.inverse", "this architecture's conversion cannot be undone")
        .with_switch("for the tensors under GGUF's names", "raw")
}

fn uneven(shape: &[u64]) -> Error {
    let message =
        format!("its shape {shape:?} cannot be split evenly by the sizes in the model's config");
    Error::malformed("arch.config", message).in_file(SideFile::CONFIG)
}

/// The order that undoes `order`.
fn inverse_order(order: &[usize]) -> Vec<usize> {
    let mut inverse = Vec::from_iter(0..order.len());
    inverse.sort_by_key(|&index| order[index]);
    inverse
}

fn lengths(shapes: &[Shape], axis: usize) -> Vec<u64> {
    shapes.iter().map(|shape| shape[axis]).collect()
}

/// `tensor` as `f32`, with `function` applied to each value. `None` is outside its domain.
pub(crate) fn map(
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

/// An `f32` tensor that custom code has worked out. Its rule gives it a name.
pub(crate) fn from_values(shape: &[u64], values: impl IntoIterator<Item = f32>) -> Result<Tensor> {
    let bytes = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
    Tensor::new("computed", Type::F32, shape, bytes)
}
