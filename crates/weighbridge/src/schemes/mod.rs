//! The decoded view: stored entries that make up one weight, joined into that weight.
//!
//! A joined weight has the name and shape that it has in the unquantized checkpoint. Packed words
//! are never passed on as values, nor a scaled type without its scale: what cannot be joined is
//! refused, by its scheme's name.

mod bitnet;
mod bitsandbytes;
mod blocks;
mod codes;
mod compressed;
mod foreign;
mod fp4;
mod fp8;
mod ggml;
mod grouped;
mod mlx;
mod mxfp4;
mod ptqtp;
mod rotation;
mod settings;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::HashSet;

pub(crate) use ggml::{decoded_where, with_original_shapes};
use indexmap::IndexMap;
pub(crate) use mlx::is_weight as is_mlx_weight;
pub(crate) use rotation::is_rotated;
use settings::Settings;
pub(crate) use settings::remove_from as remove_settings_from;

use crate::decode::{Values, made_from};
use crate::error::{Error, Result};
use crate::model::{Model, Name, Tensor};

/// Makes a weight of a stored tensor and its companions. `None` if it leads no weight of this scheme.
type Joiner = fn(&Stored<'_>, &Tensor) -> Result<Option<Joined>>;

const JOINERS: &[Joiner] = &[
    bitnet::join,
    bitsandbytes::join,
    compressed::join,
    fp4::join,
    fp8::join,
    grouped::join,
    mlx::join,
    mxfp4::join,
    ptqtp::join,
];

/// Scales for activations and the key-value cache. They say nothing about weights, and mean nothing
/// once the weights are floats.
const RUNTIME_SCALES: [&str; 12] = [
    "input_global_scale",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "activation_scale",
    "scale_input",
    "qscale_act",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "scaled_fp8",
];

const NEEDS_CONFIG: &str = "put the checkpoint's config.json beside its weights";

/// What a [`Joiner`] may look at.
struct Stored<'a> {
    model: &'a Model,
    settings: &'a Settings,
    /// Whether a weight that ggml has a block type for is wanted in that type.
    as_ggml_blocks: bool,
}

impl<'a> Stored<'a> {
    /// The tensor whose name is `stem` and then `end`.
    fn get(&self, stem: &str, end: &str) -> Option<&'a Tensor> {
        self.model.get(&[stem, end].concat())
    }

    /// The same, where a weight of `scheme` cannot do without it.
    fn find(&self, scheme: &str, stem: &str, end: &str) -> Result<&'a Tensor> {
        self.get(stem, end).ok_or_else(|| missing(scheme, &[stem, end].concat()))
    }
}

struct Joined {
    /// It takes the place of the leading tensor.
    weight: Tensor,
    /// The other stored tensors that went into it.
    companions: Vec<Name>,
    /// The width of the codes that a weight of floats was decoded from.
    code_bits: Option<u32>,
}

impl Joined {
    /// A weight of `values`, which were decoded from codes of `bits` bits.
    fn of<'a>(
        name: &str,
        shape: Vec<u64>,
        values: Values,
        companions: impl IntoIterator<Item = &'a Tensor>,
        bits: u64,
    ) -> Result<Self> {
        let (name, len) = (Name::from(name), values.len());
        let label = name.clone();
        let named = Values::from_fn(len, move |start, out| {
            values.read(start, out).map_err(|error| error.in_tensor(&label))
        });
        let companions = companions.into_iter().map(|tensor| tensor.name.clone()).collect();
        let weight = Tensor::dense(name, shape, named.into_part()?);
        Ok(Self { weight, companions, code_bits: Some(bits as u32) })
    }
}

/// `model` with each quantized weight as one lazy `f32` or ternary tensor, without the settings that
/// described them. A model that has none comes back as it is.
pub(crate) fn decoded(model: Model) -> Result<Model> {
    let stored_count = model.tensors().len();
    let mut model = decoded_where(model, |_| true)?;
    if model.tensors().len() < stored_count {
        drop_runtime_scales(&mut model)?;
    }
    joined(model)
}

/// Like [`decoded`], for a GGUF that is to stay one: the scales and keys that llama.cpp applies by
/// itself are left as they are.
pub(crate) fn joined(model: Model) -> Result<Model> {
    join_all(model, false)
}

/// Like [`joined`], but MXFP4 weights are repacked into ggml's type, without a change of value.
/// They keep their stored axes, with the inputs last.
pub(crate) fn decoded_for_ggml(model: Model) -> Result<Model> {
    join_all(model, true)
}

fn join_all(mut model: Model, as_ggml_blocks: bool) -> Result<Model> {
    // A view has the type and bits of a plain tensor, and whatever follows must treat it as one.
    if model.tensors().iter().any(|tensor| matches!(tensor.unstrided(), Ok(Cow::Owned(_)))) {
        let tensors = model.take_tensors();
        model.extend(tensors.into_iter().map(|tensor| match tensor.unstrided() {
            Ok(Cow::Owned(unstrided)) => Ok(unstrided),
            _ => Ok(tensor),
        }))?;
    }
    let mut settings = Settings::of(&model)?;
    if let Some(method) = settings.stale_method(&model) {
        model
            .notes
            .push(format!("ignored the settings for {method}, since no weight is quantized"));
        settings::remove(&mut model)?;
        settings = Settings::default();
    }
    settings.check_method()?;
    foreign::check_marks(&model)?;
    if !model.tensors().iter().any(|tensor| bitnet::is_decoded(&settings, tensor)) {
        settings.check_fields()?;
    }
    let stored = Stored { model: &model, settings: &settings, as_ggml_blocks };
    compressed::check_order(&stored)?;
    let (mut weights, mut used, mut faults) = (IndexMap::new(), HashSet::new(), Vec::new());
    let mut widths = Vec::new();
    for tensor in model.tensors() {
        match JOINERS.iter().find_map(|join| join(&stored, tensor).transpose()) {
            Some(Ok(Joined { mut weight, companions, code_bits })) => {
                if !bitnet::is_decoded(&settings, tensor) {
                    let others = companions.iter().filter_map(|name| model.get(name));
                    weight = made_from(weight, others.chain([tensor]));
                }
                // Boxed, they reuse the room that the shards' tables left, where one large table could not.
                weights.insert(tensor.name.clone(), Box::new(weight));
                used.extend(companions);
                widths.extend(code_bits);
            }
            Some(Err(fault)) => faults.push(fault.in_tensor(&tensor.name)),
            None if settings::is_marker(tensor) => drop(used.insert(tensor.name.clone())),
            None => {}
        }
    }
    Error::all(faults, "weights cannot be decoded")?;
    let is_left =
        |tensor: &&Tensor| !weights.contains_key(&tensor.name) && !used.contains(&tensor.name);
    let left: Vec<_> = model.tensors().iter().filter(is_left).collect();
    foreign::check_leftovers(&stored, &left, &weights)?;
    if weights.is_empty() && used.is_empty() {
        let unscaled = left.iter().find(|t| fp8::is_weight(t) && !is_ggml(&model));
        if let Some(name) = unscaled.map(|tensor| tensor.name.clone()) {
            let note = format!("no scale is stored or stated for FP8 weights such as '{name}'");
            model.notes.push(note + ", so their numbers are their values");
        }
        return Ok(model);
    }

    widths.into_iter().for_each(|bits| note_code_bits(&mut model, bits));
    // The caller may share the stored tensors, and only those that stay are copied.
    let stored = model.clone();
    model.clear_tensors();
    let kept = stored.tensors().iter().filter(|tensor| !used.contains(&tensor.name));
    model.extend(kept.map(|tensor| {
        Ok(weights.swap_remove(&tensor.name).map_or_else(|| tensor.clone(), |it| *it))
    }))?;
    drop_runtime_scales(&mut model)?;
    ptqtp::remove_keys(&mut model.metadata);
    if settings.method.is_some() {
        settings::remove(&mut model)?;
    }
    Ok(model)
}

fn drop_runtime_scales(model: &mut Model) -> Result<()> {
    if !model.tensors().iter().any(|tensor| is_runtime_scale(&tensor.name)) {
        return Ok(());
    }
    let (runtime, kept): (Vec<_>, Vec<_>) =
        model.take_tensors().into_iter().partition(|tensor| is_runtime_scale(&tensor.name));
    if let Some(first) = runtime.first() {
        let (count, name) = (runtime.len(), &first.name);
        model.notes.push(format!("left out {count} scales for activations, such as '{name}'"));
    }
    model.extend(kept.into_iter().map(Ok))
}

/// Records the narrowest codes that weights were decoded from.
fn note_code_bits(model: &mut Model, bits: u32) {
    if bits < model.provenance.code_bits.unwrap_or(8) {
        model.provenance.code_bits = Some(bits);
    }
}

/// Whether the model has a GGUF's keys, in whatever container.
fn is_ggml(model: &Model) -> bool {
    model.metadata.get("general.architecture").is_some()
}

/// Whether `tensor` is a matrix of integers or of very short floats, which may be codes.
fn is_narrow(tensor: &Tensor) -> bool {
    let is_short = tensor.dtype.is_float() && tensor.dtype.bits() <= Some(8);
    tensor.is_plain() && tensor.shape.len() >= 2 && (tensor.dtype.is_integer() || is_short)
}

pub(crate) fn is_runtime_scale(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| RUNTIME_SCALES.contains(&last))
}

/// The error for stored tensors whose types or shapes do not make up a weight of `scheme`.
fn misfit(scheme: &str, tensors: &[&Tensor]) -> Error {
    let described = tensors.iter().map(|t| format!("'{}' {} {:?}", t.name, t.dtype, t.shape));
    let list = described.collect::<Vec<_>>().join(", ");
    Error::malformed("decoded.shape", format!("these make no {scheme} weight: {list}"))
}

/// The error for a weight of `scheme` that lacks the stored tensor `name`.
fn missing(scheme: &str, name: &str) -> Error {
    Error::malformed("decoded.missing", format!("this {scheme} weight needs '{name}'"))
        .with_hint("if this file is one shard of a model, give the whole folder")
}
