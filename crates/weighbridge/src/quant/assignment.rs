//! Each tensor's stored form as plain data, and the lazy tensors that have those forms.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::mix::{Fallback, Mixer};
use super::runtime::Packer;
use super::ternary::{self, Rounding};
use crate::codec::ptqtp::Method;
use crate::codec::runtime::Scheme;
use crate::decode::{self, Encoder, NonFinite, Values};
use crate::error::{Error, Result};
use crate::model::{Metadata, Model, Name, Part, PartIdentity, Tensor, Type};
use crate::ops::{self, Original, PlaneSolver, Variant};

/// How one tensor is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    /// As it is.
    Stored,
    /// In its own type, as one row-major array.
    Dense,
    Encoded(Type),
    /// Encoded with its entry of the importance matrix.
    Weighted(Type),
    /// Likewise, and with error feedback.
    Calibrated(Type),
    /// Cast, with a note if that changes any value.
    Rounded(Type),
    /// A ternary matrix in ggml's blocks, with every trit kept.
    TritBlocks(Type),
    /// Rounded to ternary, as BitNet does.
    Absmean,
    /// As PTQTP planes, which are a tensor each.
    Planes {
        planes: usize,
        is_tied: bool,
    },
    /// As tensors of codes and of scales, for MLX or vLLM.
    Packed {
        scheme: Scheme,
        /// The same for the matrices that share a global scale, if the scheme has one.
        fused_with: Option<usize>,
    },
}

impl Form {
    /// `tensor` as a dense tensor of `dtype`.
    pub(super) fn of_type(tensor: &Tensor, dtype: Type) -> Self {
        if tensor.is_plain() && tensor.dtype == dtype { Self::Stored } else { Self::Encoded(dtype) }
    }
}

/// What a policy has decided for a model.
#[derive(Clone)]
pub(crate) struct Assignment {
    /// One for each tensor, in order.
    pub(crate) forms: Vec<Form>,
    /// The model's keys, with those that name its types brought up to date.
    pub(crate) keys: Metadata,
    pub(crate) fallbacks: Vec<Fallback>,
    pub(crate) notes: Vec<String>,
}

impl Assignment {
    pub(super) fn new(model: &Model, forms: Vec<Form>) -> Self {
        Self { forms, keys: model.metadata.clone(), fallbacks: Vec::new(), notes: Vec::new() }
    }

    /// Asks `choose` about each tensor in turn, and reports all its refusals together.
    pub(super) fn of(
        model: &Model,
        mut choose: impl FnMut(&Tensor) -> Result<Form>,
    ) -> Result<Self> {
        let (mut forms, mut faults) = (Vec::new(), Vec::new());
        for tensor in model.tensors() {
            match choose(tensor) {
                Ok(form) => forms.push(form),
                Err(fault) => faults.push(fault.in_tensor(&tensor.name)),
            }
        }
        Error::all(faults, "tensors cannot be converted")?;
        Ok(Self::new(model, forms))
    }
}

/// Gives the tensors of one model their forms, under one assignment or several.
pub(super) struct Applier<'a> {
    non_finite: NonFinite,
    /// One for each tensor, or none at all.
    importances: &'a [Option<Values>],
    /// Likewise, for error feedback.
    factors: &'a [Option<Values>],
    /// If losses are to be measured: one for each tensor, and the forms that it has been given.
    originals: Option<IndexMap<Origin, (Original, Forms)>>,
}

type Forms = HashMap<Form, Tensor>;

/// Tells a tensor from the others, in models that are laid out differently too.
type Origin = (Name, Option<PartIdentity>);

impl<'a> Applier<'a> {
    pub(super) fn new(non_finite: NonFinite) -> Self {
        Self { non_finite, importances: &[], factors: &[], originals: None }
    }

    pub(super) fn weighted(self, mixer: &'a Mixer) -> Self {
        Self { importances: &mixer.importances, factors: &mixer.factors, ..self }
    }

    pub(super) fn measured(self, is_measured: bool) -> Self {
        Self { originals: is_measured.then(IndexMap::new), ..self }
    }

    pub(super) fn apply(&mut self, mut model: Model, assignment: &Assignment) -> Result<Model> {
        model.metadata = assignment.keys.clone();
        assignment.notes.iter().for_each(|note| model.notes.push(note));
        let (mut solver, mut rounding, mut stored) = (None, Rounding::default(), Vec::new());
        let mut packer = Packer::default();
        for (place, (tensor, &form)) in
            model.take_tensors().iter().zip(&assignment.forms).enumerate()
        {
            let notes = &mut model.notes;
            match form {
                Form::Stored | Form::Encoded(_) | Form::Weighted(_) | Form::Calibrated(_) => {
                    stored.push(self.encoded(place, tensor, form));
                }
                Form::Dense => stored.push(decode::densified(tensor)),
                Form::Rounded(dtype) => stored.push(ternary::rounded(tensor, dtype, notes)),
                Form::TritBlocks(dtype) => {
                    stored.push(ops::ternary::as_blocks(tensor, dtype, notes))
                }
                Form::Absmean => stored.push(rounding.absmean(tensor)),
                Form::Planes { planes, is_tied } => {
                    let method = Method { planes, is_tied };
                    let solver = solver.get_or_insert_with(|| PlaneSolver::new(method, notes));
                    stored.extend(solver.planes(tensor)?.into_iter().map(Ok));
                }
                Form::Packed { scheme, fused_with } => {
                    let codes = packer.codes(tensor, scheme, fused_with);
                    stored.push(codes.and_then(|codes| self.packed(tensor, codes)));
                    stored.extend(packer.due(false).map(Ok));
                }
            }
        }
        stored.extend(packer.due(true).map(Ok));
        rounding.report_in(&mut model.notes);
        model.extend(stored)?;
        Ok(model)
    }

    pub(super) fn into_originals(self) -> Vec<Original> {
        self.originals.into_iter().flatten().map(|(_, (original, _))| original).collect()
    }

    /// The tensor at `place` in `form`, which is the one that an earlier assignment made if any has.
    fn encoded(&mut self, place: usize, tensor: &Tensor, form: Form) -> Result<Tensor> {
        let non_finite = self.non_finite;
        let importances = self.importances.get(place).cloned().flatten();
        let encoder = match (form, importances.clone()) {
            (Form::Weighted(dtype) | Form::Calibrated(dtype), Some(importances)) => {
                let encoder = Encoder::new(tensor, dtype, non_finite)?.weighted(importances)?;
                let factor =
                    self.factors[place].clone().filter(|_| form == Form::Calibrated(dtype));
                Some(factor.into_iter().fold(encoder, Encoder::with_feedback))
            }
            (Form::Weighted(dtype) | Form::Encoded(dtype), _) => {
                Some(Encoder::new(tensor, dtype, non_finite)?)
            }
            _ => None,
        };
        let values = encoder.as_ref().map(|_| Values::to_encode(tensor, non_finite)).transpose()?;
        let made = match encoder.as_ref().zip(values.clone()) {
            Some((encoder, values)) => tensor.with_data(encoder.part(values)?),
            None if non_finite == NonFinite::Refuse => ops::finite(tensor),
            None => tensor.clone(),
        };
        let Some((original, forms)) = self.original(tensor) else { return Ok(made) };
        let shared = forms.entry(form).or_insert_with(|| {
            original.importances = importances;
            original.values = original.values.take().or(values);
            original
                .variants
                .extend(made.data().ok().map(|part| Variant { part: part.clone(), encoder }));
            made
        });
        Ok(shared.clone())
    }

    /// Lets `codes` be encoded from the same reading of `tensor` as its other forms.
    fn packed(&mut self, tensor: &Tensor, codes: Tensor) -> Result<Tensor> {
        if let Some((original, _)) = self.original(tensor) {
            original.values = Some(Values::of(tensor)?);
            original.variants.push(Variant { part: codes.data()?.clone(), encoder: None });
        }
        Ok(codes)
    }

    fn original(&mut self, tensor: &Tensor) -> Option<&mut (Original, HashMap<Form, Tensor>)> {
        let origin = (tensor.name.clone(), tensor.parts.first().map(Part::identity));
        Some(self.originals.as_mut()?.entry(origin).or_insert_with(|| {
            let (tensor, variants) = (tensor.clone(), Vec::new());
            (Original { tensor, importances: None, values: None, variants }, HashMap::new())
        }))
    }
}
