//! The policies for MLX and for compressed-tensors, which vLLM, SGLang and transformers load.
//!
//! Each makes a folder in which a matrix is several plain tensors, and `config.json` says how they
//! belong together. Every matrix first gets a float type, as a checkpoint that the reference tools
//! could read would have, because they compute in that type.

mod compressed;
mod global_scale;
mod linear;
mod mlx;
mod mlx_losses;
mod packed;

use std::collections::HashMap;

use serde_json::Value as Json;

pub(crate) use self::packed::Packed;
pub(super) use self::packed::Packer;
use super::floats::{is_plain, type_named};
use super::mix::Quantization;
use super::{Applier, Assignment, Floats, Form, Typed};
use crate::codec::runtime::Scheme;
use crate::decode::NonFinite;
use crate::error::{Error, Result};
use crate::model::{Data, Model, SideFile, Tensor, Type, abridged};
use crate::normalize;

/// One output for each scheme.
pub(crate) struct Runtimes {
    pub(crate) schemes: Vec<Scheme>,
    pub(crate) settings: Box<Quantization>,
    pub(crate) allow_loss: Vec<String>,
}

impl Runtimes {
    pub(super) fn assign(
        &self,
        model: Model,
        floats: &Floats,
        applier: &mut Applier,
    ) -> Result<Vec<Result<Typed>>> {
        let mut model = normalize::checkpoint(model)?;
        // These files have an order of their own.
        model.provenance.is_ordered = false;
        let quantized_as = model.tensors().iter().find(|it| is_quantized(it)).map(Tensor::storage);
        let (model, casts) = with_float_types(model, floats)?;
        let (mut for_mlx, mut for_vllm) = (None, None);
        let mut typed = Vec::new();
        for &scheme in &self.schemes {
            self.check_not_requantized(&model, quantized_as.as_deref(), scheme)?;
            let (model, assignment) = if scheme.is_mlx() {
                once(&mut for_mlx, || mlx::Checkpoint::new(model.clone(), &self.allow_loss))?
                    .assign(scheme, &self.settings)?
            } else {
                let allows = self.allow_loss.iter().any(|loss| loss == linear::UNTESTED_FAMILY);
                once(&mut for_vllm, || compressed::Checkpoint::new(model.clone(), allows))?
                    .assign(scheme, &self.settings)?
            };
            typed.push(applier.apply(model, &assignment).map(|model| Typed {
                model,
                assignments: vec![casts.clone(), assignment],
                split: None,
            }));
        }
        Ok(typed)
    }

    fn check_not_requantized(
        &self,
        model: &Model,
        quantized_as: Option<&str>,
        scheme: Scheme,
    ) -> Result<()> {
        let bits = model.provenance.code_bits.filter(|&bits| scheme.bits() <= bits as usize);
        let form = quantized_as.map(str::to_owned).or(bits.map(|bits| format!("in {bits} bits")));
        let Some(form) = form.filter(|_| !self.settings.allow_requantize) else { return Ok(()) };
        let fault = format!("the weights are {form} already, and this would add a second error");
        Err(Error::refused("mix.requantize", fault)
            .with_switch("start from unquantized weights, or to accept that", "allow_requantize"))
    }
}

fn once<T>(slot: &mut Option<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    Ok(match slot {
        Some(made) => made,
        None => slot.insert(make()?),
    })
}

fn is_quantized(tensor: &Tensor) -> bool {
    tensor.dtype.is_quantized() || tensor.quantization.is_some()
}

/// Gives the model's own float type to what has none: merged, decoded and quantized tensors.
fn with_float_types(model: Model, floats: &Floats) -> Result<(Model, Assignment)> {
    let config = config_of(&model)?;
    let is_computed = |tensor: &Tensor| {
        let is_lazy = tensor.data().is_ok_and(|part| matches!(part.data, Data::Computed(_)));
        tensor.dtype == Type::F32 && is_lazy
    };
    let mut weights = HashMap::<Type, u64>::new();
    for tensor in model.tensors().iter().filter(|it| it.shape.len() > 1 && !is_computed(it)) {
        let sum = weights.entry(tensor.dtype).or_default();
        *sum = sum.saturating_add(tensor.elements());
    }
    let most = weights.into_iter().max_by_key(|&(dtype, count)| (count, dtype.to_string()));
    let stated = ["dtype", "torch_dtype"].iter().find_map(|&key| type_named(&config[key]));
    let own = (floats.dtype)
        .or(most.map(|it| it.0))
        .filter(|&dtype| is_plain(dtype))
        .or(stated.filter(|_| !floats.is_mapped_here))
        .unwrap_or(Type::BF16);

    let casts = Assignment::of(&model, |tensor| {
        // A GGUF has its norms and routers as `f32`, which would make MLX compute in that.
        let is_recast = floats.dtype.is_some() || floats.is_mapped_here || is_computed(tensor);
        Ok(match tensor.dtype {
            _ if !tensor.holds_floats() => Form::Stored,
            Type::F32 if floats.dtype.is_none() && needs_f32(tensor) => Form::Stored,
            dtype if is_plain(dtype) && !is_recast => Form::of_type(tensor, dtype),
            _ => Form::of_type(tensor, own),
        })
    })?;
    let mut model = Applier::new(NonFinite::Carry).apply(model, &casts)?;
    if floats.dtype.is_some() || floats.is_mapped_here {
        floats.state_in_config(&mut model)?;
    }
    Ok((model, casts))
}

/// A router's bias and a state space's decay, which checkpoints keep as `f32`.
fn needs_f32(tensor: &Tensor) -> bool {
    ["e_score_correction_bias", "expert_bias", "A_log"].iter().any(|end| tensor.name.ends_with(end))
}

fn config_of(model: &Model) -> Result<Json> {
    model.config()?.filter(Json::is_object).ok_or_else(|| {
        let message = format!("its runtime needs a {}, and the model has none", SideFile::CONFIG);
        Error::refused("runtime.config", message).with_hint("name the model's whole folder")
    })
}

fn with_config(model: &Model, config: &Json) -> Model {
    let mut model = model.clone();
    model.side_files.retain(|file| file.name != SideFile::CONFIG);
    model.side_files.push(SideFile::of_json(SideFile::CONFIG, config));
    model
}

fn divides(tensor: &Tensor, scheme: Scheme) -> bool {
    tensor.row_len().is_multiple_of(scheme.group().unwrap_or(1) as u64)
}

/// Says which matrices are left as floats because of their `ragged` rows. A model with no other
/// matrices is refused.
fn report_ragged(assignment: &mut Assignment, ragged: &[&str], scheme: Scheme) -> Result<()> {
    let (group, names) = (scheme.group().unwrap_or(1), abridged(ragged, "matrices"));
    let fault = format!("their row length is not a multiple of the group size, {group}");
    if assignment.forms.iter().any(|form| matches!(form, Form::Packed { .. })) {
        let note = format!("not quantized, since {fault}: {names}");
        assignment.notes.extend((!ragged.is_empty()).then_some(note));
        return Ok(());
    }
    let reason = if ragged.is_empty() { "it has no linear layers left" } else { &fault };
    let message = format!("none of the model's matrices would be quantized: {reason}");
    Err(with_smaller_groups(Error::refused("runtime.nothing", message), scheme))
}

fn with_smaller_groups(error: Error, scheme: Scheme) -> Error {
    match scheme.with_group(32) {
        Some(least) if least != scheme => error.with_option("for smaller groups", "group_size", 32),
        _ => error,
    }
}
