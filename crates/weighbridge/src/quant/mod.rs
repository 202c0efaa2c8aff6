//! Choosing each tensor's stored type.
//!
//! A policy looks at names and shapes and gives an [`Assignment`], which is plain data. Applying
//! that is the only place where a conversion's tensors get their encoders. Only a size,
//! and a projector's range, take reading weights.

mod assignment;
mod floats;
mod fucina;
pub(crate) mod mix;
pub(crate) mod projector;
pub(crate) mod runtime;
mod ternary;

pub(crate) use self::assignment::Assignment;
use self::assignment::{Applier, Form};
pub(crate) use self::floats::{Floats, Loader};
pub use self::fucina::Ptqtp;
pub(crate) use self::fucina::Transcode;
use self::mix::{Mix, Mixer, Quantization};
pub use self::ternary::EmbedType;
pub(crate) use self::ternary::{TERNARY, Ternary};
use crate::decode::NonFinite;
use crate::error::Result;
use crate::model::Model;
use crate::ops::Original;

/// The loss to allow for a model that is to hold NaN or infinity.
pub(crate) const NON_FINITE: &str = "non_finite";

/// How a conversion chooses types: floats are cast first, and a policy may then go further.
pub(crate) struct Types {
    pub(crate) floats: Floats,
    pub(crate) policy: Policy,
    pub(crate) allows_non_finite: bool,
}

pub(crate) enum Policy {
    Keep,
    /// One output for each of these mixes, which share the other settings.
    Mixes {
        mixes: Vec<Mix>,
        settings: Box<Quantization>,
        is_for_llama_cpp: bool,
        /// For measuring the candidates of a size.
        threads: usize,
    },
    Runtimes(runtime::Runtimes),
    Transcode(Transcode),
    Planes(Ptqtp),
    Ternary(Ternary),
}

/// A model with its stored types.
pub(crate) struct Typed {
    pub(crate) model: Model,
    /// Those that it has been through, in order.
    pub(crate) assignments: Vec<Assignment>,
    /// How many tensors each file takes, if the output is to be split like the source.
    pub(crate) split: Option<Vec<usize>>,
}

impl Types {
    /// One model for each output. With `is_measured`, also the originals of the tensors that mixes
    /// encode, which outputs of one type then share.
    pub(crate) fn assign(
        &self,
        model: Model,
        is_measured: bool,
    ) -> Result<(Vec<Result<Typed>>, Vec<Original>)> {
        let non_finite = |refuses: bool| match (self.allows_non_finite, refuses) {
            (true, _) => NonFinite::Allow,
            (false, true) => NonFinite::Refuse,
            (false, false) => NonFinite::Carry,
        };
        if let Policy::Runtimes(runtimes) = &self.policy {
            let mut applier = Applier::new(non_finite(true)).measured(is_measured);
            let typed = runtimes.assign(model, &self.floats, &mut applier)?;
            return Ok((typed, applier.into_originals()));
        }
        let (mut model, mut earlier) = (model, Vec::new());
        if let Some(casts) = self.floats.assign(&model)? {
            // A policy that follows looks at every value anyway.
            let is_last =
                matches!(self.policy, Policy::Keep) && self.floats.is_cast_for_llama_cpp();
            model = Applier::new(non_finite(is_last)).apply(model, &casts)?;
            self.floats.state_in_config(&mut model)?;
            earlier.push(casts);
        }
        let assignment = match &self.policy {
            Policy::Keep | Policy::Runtimes(_) => None,
            Policy::Transcode(transcode) => Some(transcode.assign(&model)?),
            Policy::Planes(ptqtp) => Some(ptqtp.assign(&model)?),
            Policy::Ternary(ternary) => Some(ternary.assign(&mut model)?),
            Policy::Mixes { mixes, settings, is_for_llama_cpp, threads } => {
                let mixer = Mixer::new(model, settings, *is_for_llama_cpp, *threads)?;
                let mut applier =
                    Applier::new(non_finite(true)).weighted(&mixer).measured(is_measured);
                let typed = Vec::from_iter(mixes.iter().map(|&mix| {
                    let assignment = mixer.assign(mix)?;
                    let mut model = applier.apply(mixer.model.clone(), &assignment)?;
                    self.floats.state_in_config(&mut model)?;
                    let assignments = earlier.iter().cloned().chain([assignment]).collect();
                    Ok(Typed { model, assignments, split: mixer.split.clone() })
                }));
                return Ok((typed, applier.into_originals()));
            }
        };
        if let Some(assignment) = assignment {
            // Laying tensors out as a `.trit` is a plain copy, unless some are rounded to trits.
            let is_copy = matches!(self.policy, Policy::Ternary(_))
                && !assignment.forms.contains(&Form::Absmean);
            model = Applier::new(non_finite(!is_copy)).apply(model, &assignment)?;
            earlier.push(assignment);
        }
        Ok((vec![Ok(Typed { model, assignments: earlier, split: None })], Vec::new()))
    }
}

/// A model that was mapped to llama.cpp's names, with the types that a plain conversion gives it.
pub(crate) fn typed_for_ggml(model: Model, dtype: Option<crate::model::Type>) -> Result<Model> {
    let floats = Floats { dtype, loader: Loader::LlamaCpp, is_mapped_here: true };
    match floats.assign(&model)? {
        Some(casts) => Applier::new(NonFinite::Carry).apply(model, &casts),
        None => Ok(model),
    }
}
