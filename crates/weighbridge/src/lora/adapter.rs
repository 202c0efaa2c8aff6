//! An adapter of any kind, as the changes that it makes.

use super::rows::Rows;
use super::{kohya, mlx, peft, suffixed};
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Tensor, Type};
use crate::ops::{self, Lines};

#[derive(Default)]
pub(super) struct Adapter {
    /// Whether targets have GGUF's names and row order, or else a checkpoint's.
    pub is_gguf: bool,
    /// Whether targets may have underscores for dots, as kohya's do.
    pub is_flat: bool,
    /// The `general.architecture` that it claims.
    pub architecture: Option<String>,
    /// PEFT's word on whether the base has its matrices as `[in, out]`.
    pub fan_in_fan_out: bool,
    /// What it does to the embeddings, it does to a tied head too.
    pub keeps_tie: bool,
    /// Stacks that it changes as a whole, with their number of experts.
    pub stacks: Vec<(String, u64)>,
    pub updates: Vec<Update>,
    pub saved: Vec<Saved>,
    pub rows: Vec<Rows>,
}

/// Adds `scale * left * right` to a matrix.
#[derive(Clone)]
pub(super) struct Update {
    pub target: String,
    /// Which matrix, if the target is a stack.
    pub expert: Option<u64>,
    pub left: Tensor,
    pub right: Tensor,
    pub scale: f32,
    /// DoRA's magnitudes, and the lines of the sum that they are the lengths of.
    pub lengths: Option<(Tensor, Lines)>,
    /// The product is `[tokens, hidden]`, not `[out, in]`.
    pub is_embedding: bool,
}

/// Replaces a tensor.
#[derive(Clone)]
pub(super) struct Saved {
    pub target: String,
    pub tensor: Tensor,
    /// It was trained as a copy, so whatever is tied to the target did not change with it.
    pub is_own_copy: bool,
}

impl Adapter {
    /// Tells the kind by content. `scale` multiplies every update.
    pub(super) fn read(
        model: &Model,
        scale: f32,
        allow_loss: &[String],
        notes: &mut Notes,
    ) -> Result<Self> {
        let has = |piece| model.tensors().iter().any(|tensor| tensor.name.contains(piece));
        let adapter = if mlx::is_mlx(model)? {
            mlx::read(model, scale)?
        } else if peft::is_peft(model) {
            peft::read(model, scale, allow_loss, notes)?
        } else if suffixed::is_gguf_adapter(model) {
            suffixed::read_gguf(model, scale)?
        } else if kohya::is_kohya(model) && !suffixed::is_fucina(model) {
            kohya::read(model, scale)?
        } else if has(".lora_A") || has(".lora_embedding_A") || has("_proj.lora_a") {
            let message = format!("a PEFT or MLX adapter needs its {}", peft::CONFIG);
            return Err(Error::malformed("lora.config", message).with_hint("name its folder"));
        } else {
            suffixed::read_fucina(model, scale)?
        };
        if adapter.updates.is_empty() {
            return Err(Self::empty());
        }
        Ok(adapter)
    }

    /// The target of each change, and the tensor that stands for the change in errors.
    pub(super) fn targets(&mut self) -> impl Iterator<Item = (&mut String, &Tensor)> {
        let updates = self.updates.iter_mut().map(|update| (&mut update.target, &update.left));
        let saved = self.saved.iter_mut().map(|saved| (&mut saved.target, &saved.tensor));
        updates
            .chain(saved)
            .chain(self.rows.iter_mut().map(|rows| (&mut rows.target, &rows.tensor)))
    }

    pub(super) fn empty() -> Error {
        Error::malformed("lora.empty", "there are no LoRA pairs in it")
    }
}

impl Update {
    /// The update `scale(rank) * left * right`, once the two are known to have a product.
    pub(super) fn new(
        target: String,
        (left, right): (Tensor, Tensor),
        scale: impl FnOnce(u64) -> Result<f64>,
    ) -> Result<Self> {
        let rank = match (&left.shape[..], &right.shape[..]) {
            (&[_, rank @ (1..)], &[terms, _]) if rank == terms => rank,
            _ => {
                let (shape, other) = (&left.shape, &right.name);
                let message = format!(
                    "its shape {shape:?} cannot be multiplied with '{other}' {:?}",
                    right.shape
                );
                return Err(Error::malformed("lora.shape", message).in_tensor(&left.name));
            }
        };
        let scale = scale(rank).map_err(|error| error.in_tensor(&left.name))? as f32;
        if !scale.is_finite() {
            let error = Error::malformed("lora.config", format!("its scale is {scale}"));
            return Err(error.in_tensor(&left.name));
        }
        Ok(Self { target, expert: None, left, right, scale, lengths: None, is_embedding: false })
    }

    /// The product's.
    pub(super) fn shape(&self) -> [u64; 2] {
        [self.left.shape[0], self.right.shape[1]]
    }

    pub(super) fn rank(&self) -> u64 {
        self.right.shape[0]
    }

    /// DoRA's `lengths` as floats, if there is one for each row of the product.
    pub(super) fn checked_lengths(&self, lengths: &Tensor) -> Result<Tensor> {
        if lengths.shape != self.left.shape[..1] {
            let message = format!("it is {:?}, for {} outputs", lengths.shape, self.left.shape[0]);
            return Err(Error::malformed("lora.shape", message).in_tensor(&lengths.name));
        }
        floats(lengths)
    }

    /// The same change to the transposed matrix.
    pub(super) fn transposed(self) -> Result<Self> {
        let lengths = self.lengths.map(|(lengths, lines)| match lines {
            Lines::Rows => (lengths, Lines::Columns),
            Lines::Columns => (lengths, Lines::Rows),
        });
        let (left, right) = (ops::transpose(&self.right)?, ops::transpose(&self.left)?);
        Ok(Self { left, right, lengths, ..self })
    }

    pub(super) fn misfit(&self, target: &[u64]) -> Error {
        let expert = self.expert.map_or(String::new(), |expert| format!(" for expert {expert}"));
        let (name, shape) = (&self.left.name, self.shape());
        let message = format!("it is {target:?}, but the pair of '{name}' gives {shape:?}{expert}");
        Error::malformed("lora.shape", message).with_hint(OTHER_BASE).in_tensor(&self.target)
    }
}

pub(super) const OTHER_BASE: &str = "check that the adapter was trained on this base";

/// `tensor` as plain floats, which can be transposed and reordered.
pub(super) fn floats(tensor: &Tensor) -> Result<Tensor> {
    if !tensor.holds_floats() {
        let message = format!("an adapter holds weights, not {}", tensor.storage());
        return Err(Error::malformed("lora.type", message).in_tensor(&tensor.name));
    }
    match tensor.dtype {
        Type::F16 | Type::BF16 if tensor.is_plain() => Ok(tensor.clone()),
        _ => ops::cast(tensor, Type::F32),
    }
}

/// One matrix of a stack, which has three axes.
pub(super) fn matrix_of(stack: &Tensor, index: u64) -> Result<Tensor> {
    let matrix = ops::slice(stack, std::slice::from_ref(&(index..index + 1)))?;
    Ok(Tensor { shape: stack.shape[1..].to_vec(), ..matrix })
}

pub(super) fn half_pair(present: &Tensor, absent: &str) -> Error {
    Error::malformed("lora.pair", format!("it has no matching {absent}")).in_tensor(&present.name)
}

/// An error for a setting that is in effect.
pub(super) fn not_implemented(setting: &str, effect: &str) -> Error {
    Error::unsupported("lora.option", format!("{effect}, which is not supported")).at_key(setting)
}
