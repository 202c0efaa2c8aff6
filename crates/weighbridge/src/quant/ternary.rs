//! What a `.trit` target asks of a model: ternary projections, and `f32` or `bf16` for the rest.

use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::{Assignment, Form};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::io::locked;
use crate::model::{Layout, Model, Name, Notes, Tensor, Type};
use crate::ops;
use crate::ops::ternary::{self, Loss};

/// The loss to allow for a model that was not trained as ternary.
pub(crate) const TERNARY: &str = "ternary";

/// A bare test of the name's end, as in the reference converter: `qkv_proj.weight` passes too.
const PROJECTIONS: [&str; 7] = [
    "q_proj.weight",
    "k_proj.weight",
    "v_proj.weight",
    "o_proj.weight",
    "gate_proj.weight",
    "up_proj.weight",
    "down_proj.weight",
];

/// How a `.trit` file stores its dense matrices, such as the embeddings. Its other dense tensors
/// are always `f32`. It parses from `f32`, `bf16` or `keep`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EmbedType {
    /// As `f32`. This is the default, unless the source is a `.trit` file.
    F32,
    /// As `bf16`. The report names each matrix that this rounds.
    Bf16,
    /// As `bf16` where the source is, and otherwise as `f32`. A `.trit` source defaults to this.
    Keep,
}

impl FromStr for EmbedType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.parse() {
            Ok(Type::F32) => Ok(Self::F32),
            Ok(Type::BF16) => Ok(Self::Bf16),
            _ if name.eq_ignore_ascii_case("keep") => Ok(Self::Keep),
            _ => Err(Error::invalid(format!("'{name}' is none of f32, bf16 and keep"))),
        }
    }
}

pub(crate) struct Ternary {
    pub(crate) embed: Option<EmbedType>,
    /// Whether the source is in a ternary format too. Its tensors are then as its author wanted them.
    pub(crate) is_copy: bool,
    /// The source's config, which says how it was trained.
    pub(crate) config: Option<serde_json::Value>,
    pub(crate) allows_loss: bool,
}

impl Ternary {
    /// Matrices that are ternary already, in another packing, are put in bit planes on the way.
    pub(super) fn assign(&self, model: &mut Model) -> Result<Assignment> {
        let tensors = model.take_tensors();
        model.extend(tensors.into_iter().map(|tensor| match tensor.layout {
            Layout::BitPlanes => Ok(tensor),
            _ if !tensor.holds_floats() => Ok(tensor),
            _ => Ok(ternary::as_planes(&tensor)?.unwrap_or(tensor)),
        }))?;
        let embed =
            self.embed.unwrap_or(if self.is_copy { EmbedType::Keep } else { EmbedType::F32 });
        let mut assignment = Assignment::of(model, |tensor| {
            let is_matrix = tensor.shape.len() == 2;
            let is_projection = PROJECTIONS.iter().any(|end| tensor.name.ends_with(end));
            let is_bf16 = tensor.dtype == Type::BF16 && tensor.quantization.is_none();
            Ok(match embed {
                _ if tensor.layout == Layout::BitPlanes || !tensor.holds_floats() => Form::Stored,
                _ if is_matrix && is_projection && !self.is_copy => Form::Absmean,
                EmbedType::Bf16 | EmbedType::Keep if is_matrix && is_bf16 => {
                    Form::of_type(tensor, Type::BF16)
                }
                EmbedType::Bf16 if is_matrix => Form::Rounded(Type::BF16),
                _ if tensor.dtype == Type::F64 => Form::Rounded(Type::F32),
                _ => Form::of_type(tensor, Type::F32),
            })
        })?;
        let is_rounded = assignment.forms.contains(&Form::Absmean);
        if is_rounded && !self.allows_loss && self.config.as_ref().is_some_and(names_another_kind) {
            let message = "its config shows that it was not trained for ternary weights, so rounding to them would ruin it";
            return Err(Error::refused("ternary.untrained", message).with_option(
                "to round it all the same",
                "allow_loss",
                TERNARY,
            ));
        }
        let has_planes = model.tensors().iter().any(|tensor| tensor.layout == Layout::BitPlanes);
        if !(self.is_copy || is_rounded || has_planes) {
            let note = "nothing is ternary: no matrix has a name such as '*.q_proj.weight'";
            assignment.notes.push(note.into());
        }
        Ok(assignment)
    }
}

/// Whether `config` says what kind of model it is, and that is not BitNet.
fn names_another_kind(config: &serde_json::Value) -> bool {
    let marks = ["/model_type", "/architectures/0", "/quantization_config/quant_method"];
    let marks = Vec::from_iter(marks.iter().filter_map(|mark| config.pointer(mark)?.as_str()));
    !marks.is_empty() && !marks.iter().any(|mark| mark.to_ascii_lowercase().contains("bitnet"))
}

/// The matrices that are rounded to ternary, and what each loses as it is read.
#[derive(Default)]
pub(super) struct Rounding(Vec<(Name, Arc<Mutex<Loss>>)>);

impl Rounding {
    pub(super) fn absmean(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let loss = Arc::<Mutex<Loss>>::default();
        self.0.push((tensor.name.clone(), loss.clone()));
        ternary::absmean(tensor, [tensor.shape[0], tensor.shape[1]], loss)
    }

    pub(super) fn report_in(self, notes: &mut Notes) {
        notes.push_finding(move || {
            let each = || self.0.iter().map(|(name, loss)| (name, *locked(loss)));
            let (name, worst) = each().max_by(|a, b| a.1.relative().total_cmp(&b.1.relative()))?;
            let all = each().fold(Loss::default(), |all, (_, loss)| all.plus(loss));
            Some(format!(
                "ternarized {} of the tensors with a relative RMS error of {:.1}%, at worst {:.1}% in '{name}'",
                self.0.len(),
                100.0 * all.relative(),
                100.0 * worst.relative(),
            ))
        });
    }
}

/// `tensor` as `dtype`, which is `bf16` unless the tensor is `f64`. `notes` tell if a value changed.
pub(super) fn rounded(tensor: &Tensor, dtype: Type, notes: &mut Notes) -> Result<Tensor> {
    let note = format!("tensor '{}' is rounded from {} to {dtype}", tensor.name, tensor.dtype);
    if tensor.dtype == Type::F64 {
        notes.push(note);
        return ops::cast(tensor, dtype);
    }
    let was_rounded = Arc::new(AtomicBool::new(false));
    let seen = was_rounded.clone();
    let watched = Values::of(tensor)?.map(move |_, values| {
        if values.iter().fold(0, |any, value| any | (value.to_bits() & 0xffff)) != 0 {
            seen.store(true, Ordering::Relaxed);
        }
    });
    notes.push_finding(move || was_rounded.load(Ordering::Relaxed).then(|| note.clone()));
    ops::cast(&tensor.with_data(watched.into_part()?), dtype)
}
