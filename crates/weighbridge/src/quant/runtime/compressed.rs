//! The tensors and the config that llmcompressor's `model_free_ptq` writes.

use std::collections::HashSet;

use serde_json::{Value as Json, json};

use super::linear::{self, is_expert, is_linear};
use super::{config_of, divides, report_ragged, with_config, with_smaller_groups};
use crate::codec::runtime::{BLOCK, Scheme};
use crate::error::{Error, Result};
use crate::model::{Model, Tensor};
use crate::quant::mix::Quantization;
use crate::quant::{Assignment, Form};

/// A model whose experts are a matrix each.
pub(super) struct Checkpoint {
    model: Model,
    /// For each tensor, the place of the first one that vLLM joins it with, or else its own.
    leaders: Vec<usize>,
}

impl Checkpoint {
    pub(super) fn new(model: Model, allows_untested_family: bool) -> Result<Self> {
        let config = config_of(&model)?;
        linear::check_family(&config, allows_untested_family)?;
        let mut model = linear::with_experts_apart(model, &config)?;
        model.metadata.set("format", "pt");
        Ok(Self { leaders: linear::leaders(model.tensors()), model })
    }

    pub(super) fn assign(
        &self,
        scheme: Scheme,
        settings: &Quantization,
    ) -> Result<(Model, Assignment)> {
        let tensors = self.model.tensors();
        let float_types = settings.float_types(tensors, is_linear)?;
        let ragged = tensors.iter().filter(|it| is_linear(it) && !divides(it, scheme));
        let ragged = Vec::from_iter(ragged.map(Tensor::name));
        let stays = |place: &usize| {
            let tensor = &tensors[*place];
            float_types[*place].is_some() || !is_linear(tensor) || !divides(tensor, scheme)
        };
        // Matrices that are joined on loading are all quantized, or none is.
        let staying: HashSet<_> =
            (0..tensors.len()).filter(stays).map(|it| self.leaders[it]).collect();
        let mut forms = Vec::new();
        for ((tensor, &leader), float_type) in tensors.iter().zip(&self.leaders).zip(&float_types) {
            forms.push(match *float_type {
                _ if !staying.contains(&leader) => {
                    Form::Packed { scheme, fused_with: (scheme == Scheme::Nvfp4).then_some(leader) }
                }
                _ if is_expert(tensor) => return Err(unquantized_expert(tensor, scheme)),
                Some(dtype) => Form::of_type(tensor, dtype),
                None => Form::Stored,
            });
        }
        let mut config = config_of(&self.model)?;
        config["quantization_config"] = described(scheme, ignored(tensors, &forms));
        let mut assignment = Assignment::new(&self.model, forms);
        report_ragged(&mut assignment, &ragged, scheme)?;
        if scheme == Scheme::Nvfp4 && tensors.iter().any(is_expert) {
            let note = "transformers 5.27 ignores the global scales of NVFP4 experts, and so runs \
                such a model wrongly";
            assignment.notes.push(note.to_owned());
        }
        Ok((with_config(&self.model, &config), assignment))
    }
}

fn unquantized_expert(tensor: &Tensor, scheme: Scheme) -> Error {
    let reason = match scheme.group().filter(|_| !divides(tensor, scheme)) {
        Some(group) => format!("this one's row length is not a multiple of {group}"),
        None => "this one would stay as floats".to_owned(),
    };
    let error = Error::refused(
        "runtime.experts",
        format!("every expert is loaded as quantized, and {reason}"),
    );
    let error = if divides(tensor, scheme) { error } else { with_smaller_groups(error, scheme) };
    error.in_tensor(&tensor.name)
}

/// The config's `ignore`: patterns for every matrix that stays as floats, and for no other.
///
/// Loaders match them against their own names for modules, which nest a multimodal model's parts
/// differently. So each pattern is the shortest piece of a name that is enough.
fn ignored(tensors: &[Tensor], forms: &[Form]) -> Vec<String> {
    let modules = tensors.iter().zip(forms).filter(|(tensor, _)| tensor.shape.len() == 2);
    let modules = modules.filter_map(|(it, form)| Some((it.name.strip_suffix(".weight")?, form)));
    let (packed, floats): (Vec<_>, Vec<_>) =
        modules.partition(|(_, form)| matches!(form, Form::Packed { .. }));
    let words: HashSet<_> = packed.iter().flat_map(|(path, _)| path.split('.')).collect();
    let in_layers: HashSet<_> =
        packed.iter().filter_map(|it| Some(linear::in_layer(it.0)?.1)).collect();
    let escape = regex_lite::escape;
    // A tied head has no tensor.
    let mut patterns = indexmap::IndexSet::from(["lm_head".to_owned(), "re:.*lm_head$".to_owned()]);
    patterns.extend(floats.iter().filter(|(path, _)| !path.ends_with("lm_head")).map(
        |&(path, _)| match (linear::in_layer(path), linear::part_of_model(path)) {
            (Some((_, own)), _) if !in_layers.contains(own) => {
                format!(r"re:.*\d\.{}$", escape(own))
            }
            (Some((layer, own)), _) => format!(r"re:.*\.{layer}\.{}$", escape(own)),
            (None, part) if !words.contains(part) => format!(r"re:(.*\.)?{}(\..*)?$", escape(part)),
            (None, _) => path.to_owned(),
        },
    ));
    patterns.into_iter().collect()
}

fn described(scheme: Scheme, ignore: Vec<String>) -> Json {
    let arguments = |kind: &str, strategy: &str, group: Option<usize>, is_dynamic: bool| {
        json!({
            "dynamic": is_dynamic, "group_size": group, "num_bits": scheme.bits(),
            "strategy": strategy, "symmetric": true, "type": kind,
        })
    };
    let (name, format, kind, strategy) = match scheme {
        Scheme::Fp8Rows => ("FP8_DYNAMIC", "float-quantized", "float", "channel"),
        Scheme::Fp8Blocks => ("FP8_BLOCK", "float-quantized", "float", "block"),
        Scheme::Int4 { .. } => ("W4A16", "pack-quantized", "int", "group"),
        Scheme::Nvfp4 => ("NVFP4A16", "nvfp4-pack-quantized", "float", "tensor_group"),
        Scheme::Mxfp4 => ("MXFP4A16", "mxfp4-pack-quantized", "float", "group"),
        Scheme::MlxAffine { .. } | Scheme::MlxMxfp4 => unreachable!("MLX has a config of its own"),
    };
    let mut weights =
        arguments(kind, strategy, scheme.group().filter(|_| scheme.band() == 1), false);
    let mut inputs = None;
    match scheme {
        Scheme::Fp8Rows => inputs = Some(arguments(kind, "token", None, true)),
        Scheme::Fp8Blocks => {
            weights["block_structure"] = json!([BLOCK, BLOCK]);
            inputs = Some(arguments(kind, "group", Some(BLOCK), true));
        }
        Scheme::Nvfp4 => weights["scale_dtype"] = "torch.float8_e4m3fn".into(),
        Scheme::Mxfp4 => weights["scale_dtype"] = "torch.uint8".into(),
        _ => {}
    }
    json!({
        "config_groups": {name: {
            "format": format, "input_activations": inputs, "output_activations": null,
            "targets": ["Linear"], "weights": weights,
        }},
        "format": format,
        "ignore": ignore,
        "kv_cache_scheme": null,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    })
}
