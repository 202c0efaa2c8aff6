//! What a `.trit` target asks of a model: ternary projections, and `f32` or `bf16` for the rest.

use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::ConvertOptions;
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::format::trit::{CONFIG, planes};
use crate::io::locked;
use crate::model::{Data, Format, Layout, Model, Name, Notes, Part, Tensor, Type};
use crate::ops::ternary::{self, Loss};
use crate::{ops, schemes};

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
        match name.to_ascii_lowercase().as_str() {
            "f32" => Ok(Self::F32),
            "bf16" => Ok(Self::Bf16),
            "keep" => Ok(Self::Keep),
            _ => Err(Error::invalid(format!("'{name}' is none of f32, bf16 and keep"))),
        }
    }
}

pub(super) fn apply(model: Model, options: &ConvertOptions) -> Result<Model> {
    if options.dtype.is_some() || options.quant.is_some() {
        return Err(Error::invalid(
            ".trit chooses its own types, so it takes no --dtype or --quant",
        )
        .with_hint("--embed-dtype sets the type of its dense matrices"));
    }
    let config = model.side_file(CONFIG).cloned();
    let is_trained =
        config.as_ref().is_some_and(|file| file.json().is_ok_and(|c| names_bitnet(&c)));
    // A `.trit` file's tensors are as its author wanted them, whatever its config says.
    let is_trit = model.provenance.format == Some(Format::TRIT);
    let embed =
        options.embed_dtype.unwrap_or(if is_trit { EmbedType::Keep } else { EmbedType::F32 });
    let mut model = if is_trit { model } else { schemes::decoded(model)? };
    // The format promises the checkpoint's own config, which decoding may have edited.
    model.side_files.retain(|file| file.name != CONFIG);
    model.side_files.extend(config);

    let mut losses = Vec::new();
    let tensors = model.take_tensors();
    let convert = |tensor: Tensor| {
        if tensor.layout == Layout::BitPlanes || !tensor.holds_floats() {
            return Ok(tensor);
        }
        if let Some(exact) = ternary::as_planes(&tensor)? {
            return Ok(exact);
        }
        let is_projection = PROJECTIONS.iter().any(|end| tensor.name.ends_with(end));
        match tensor.shape[..] {
            [rows, columns] if is_projection && !is_trit => {
                let loss = Arc::<Mutex<Loss>>::default();
                losses.push((tensor.name.clone(), loss.clone()));
                ternary::absmean(&tensor, [rows, columns], loss)
            }
            _ => dense(&tensor, embed, &mut model.notes),
        }
    };
    let tensors = Vec::from_iter(tensors.into_iter().map(convert));
    model.extend(tensors)?;

    if !is_trit && !model.tensors().iter().any(|tensor| tensor.layout == Layout::BitPlanes) {
        model.notes.push("nothing is ternary: no matrix has a name such as '*.q_proj.weight'");
    }
    if !losses.is_empty() && !is_trained {
        model.notes.push(
            "this model is not marked as BitNet: unless it was trained for ternary weights, \
             ternarizing ruins it",
        );
    }
    model.notes.push_finding(move || describe(&losses));
    Ok(model)
}

fn names_bitnet(config: &serde_json::Value) -> bool {
    let marks = ["/model_type", "/architectures/0", "/quantization_config/quant_method"];
    let mut marks = marks.iter().filter_map(|mark| config.pointer(mark)?.as_str());
    marks.any(|mark| mark.to_ascii_lowercase().contains("bitnet"))
}

fn describe(losses: &[(Name, Arc<Mutex<Loss>>)]) -> Option<String> {
    let read = |loss: &Mutex<Loss>| *locked(loss);
    let each = || losses.iter().map(|(name, loss)| (name, read(loss)));
    let (name, worst) = each().max_by(|a, b| a.1.relative().total_cmp(&b.1.relative()))?;
    let all = each().fold(Loss::default(), |all, (_, loss)| all.plus(loss));
    Some(format!(
        "ternarized {} of the tensors with a relative RMS error of {:.1}%, at worst {:.1}% in '{name}'",
        losses.len(),
        100.0 * all.relative(),
        100.0 * worst.relative(),
    ))
}

fn dense(tensor: &Tensor, embed: EmbedType, notes: &mut Notes) -> Result<Tensor> {
    let (name, stored) = (tensor.name.clone(), tensor.dtype);
    let is_bf16 = stored == Type::BF16 && tensor.quantization.is_none();
    match embed {
        EmbedType::Bf16 | EmbedType::Keep if tensor.shape.len() == 2 && is_bf16 => {
            ops::cast(tensor, Type::BF16)
        }
        EmbedType::Bf16 if tensor.shape.len() == 2 => {
            let was_rounded = Arc::new(AtomicBool::new(false));
            let seen = was_rounded.clone();
            let watched = Values::of(tensor)?.map(move |_, values| {
                let spare_bits = |value: &f32| value.to_bits() & 0xffff;
                if values.iter().fold(0, |any, value| any | spare_bits(value)) != 0 {
                    seen.store(true, Ordering::Relaxed);
                }
            });
            notes.push_finding(move || {
                let is_rounded = was_rounded.load(Ordering::Relaxed) || stored == Type::F64;
                is_rounded.then(|| format!("tensor '{name}' is rounded from {stored} to bf16"))
            });
            ops::cast(&tensor.with_data(watched.into_part()?), Type::BF16)
        }
        _ => {
            if stored == Type::F64 {
                notes.push(format!("tensor '{name}' is rounded from f64 to f32"));
            }
            ops::cast(tensor, Type::F32)
        }
    }
}

/// Finds the ternary scales that are still to be computed, a tensor to a thread. Writing would find
/// them too, but only after it had begun.
pub(super) fn measure(model: &Model, workers: &Workers) -> Result<()> {
    let ternary = model.tensors().iter().filter(|tensor| tensor.layout == Layout::BitPlanes);
    let due = Vec::from_iter(ternary.filter_map(|tensor| {
        let Data::Computed(scale) = &tensor.part(Part::SCALES).ok()?.data else { return None };
        Some((tensor, scale))
    }));
    // Progress is in bytes of planes, which have four weights each.
    let meter = Mutex::new(workers.meter(due.iter().map(|due| due.0.elements() / 4).sum()));
    let advance = |weights: u64| locked(&meter).advance(weights / 4);
    workers.in_order(
        due.into_iter(),
        |(tensor, scale), _| scale.measure(&advance).and_then(|()| planes::scale(tensor)),
        |_, _| Ok(()),
    )
}
