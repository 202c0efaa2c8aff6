//! The tensors and the config that `mlx_lm.convert` writes.

use serde_json::{Value as Json, json};

use super::{config_of, divides, mlx_losses, report_ragged, with_config};
use crate::arch::FULL;
use crate::codec::runtime::Scheme;
use crate::decode::NonFinite;
use crate::error::Result;
use crate::families::REGISTRY;
use crate::model::{Model, Settings, SideFile, Tensor};
use crate::normalize::{self, MlxLayout, MlxModule};
use crate::quant::floats::type_named;
use crate::quant::mix::Quantization;
use crate::quant::{Applier, Assignment, Form};

/// Settings that a config may omit, and for which mlx-lm's default is not always transformers'.
const OMITTED: [&str; 5] = [
    "final_logit_softcapping",
    "norm_topk_prob",
    "num_experts_per_tok",
    "query_pre_attn_scalar",
    "routed_scaling_factor",
];

/// A model as mlx-lm holds it before it quantizes.
pub(super) struct Checkpoint {
    model: Model,
    layout: MlxLayout,
}

impl Checkpoint {
    pub(super) fn new(model: Model, allow_loss: &[String]) -> Result<Self> {
        let (mut model, layout) = normalize::to_mlx(with_defaults(model)?)?;
        let losses = mlx_losses::of(&Settings::read(&model, SideFile::CONFIG)?);
        model.notes.append(losses.settle_for("MLX", allow_loss)?);
        let config = config_of(&model)?;
        // mlx-lm does not look at the outer `dtype`.
        let stated =
            type_named(&config["torch_dtype"]).or(type_named(&config["text_config"]["dtype"]));
        model.metadata.set("format", "mlx");
        let casts = Assignment::of(&model, |tensor| {
            let is_cast = tensor.holds_floats() && !layout.keeps_type(&tensor.name);
            Ok(stated.filter(|_| is_cast).map_or(Form::Stored, |it| Form::of_type(tensor, it)))
        })?;
        Ok(Self { model: Applier::new(NonFinite::Carry).apply(model, &casts)?, layout })
    }

    pub(super) fn assign(
        &self,
        scheme: Scheme,
        settings: &Quantization,
    ) -> Result<(Model, Assignment)> {
        let mode = if scheme == Scheme::MlxMxfp4 { "mxfp4" } else { "affine" };
        let mut stated = json!({"group_size": scheme.group(), "bits": scheme.bits(), "mode": mode});
        let is_module =
            |it: &Tensor| it.holds_floats() && self.layout.module(it) != MlxModule::Plain;
        let float_types = settings.float_types(self.model.tensors(), is_module)?;
        let (mut ragged, mut forms) = (Vec::new(), Vec::new());
        for (tensor, float_type) in self.model.tensors().iter().zip(float_types) {
            let fixed = match self.layout.module(tensor) {
                MlxModule::Fixed { group_size, bits } => {
                    Some(Scheme::MlxAffine { bits: bits as u8, group: group_size as u8 })
                }
                MlxModule::Plain | MlxModule::Quantized => None,
            };
            let own = fixed.unwrap_or(scheme);
            forms.push(match float_type {
                Some(dtype) => Form::of_type(tensor, dtype),
                None if !is_module(tensor) || tensor.elements() == 0 => Form::Stored,
                None if !(divides(tensor, scheme) && divides(tensor, own)) => {
                    ragged.push(tensor.name());
                    Form::Stored
                }
                None => {
                    if let Some(path) = fixed.and(tensor.name.strip_suffix(".weight")) {
                        stated[path] = json!({"group_size": own.group(), "bits": own.bits()});
                    }
                    Form::Packed { scheme: own, fused_with: None }
                }
            });
        }
        let mut assignment = Assignment::new(&self.model, forms);
        report_ragged(&mut assignment, &ragged, scheme)?;

        let mut config = config_of(&self.model)?;
        // The towers are left out.
        config.as_object_mut().map(|fields| fields.shift_remove("vision_config"));
        config["quantization"] = stated.clone();
        config["quantization_config"] = stated;
        Ok((with_config(&self.model, &config), assignment))
    }
}

/// States what transformers would take for the settings that the config omits.
fn with_defaults(model: Model) -> Result<Model> {
    let stored = config_of(&model)?;
    let mut config = stored.clone();
    let text = normalize::text_config_mut(&mut config);
    let defaults = REGISTRY.defaults(normalize::model_type(&stored)).unwrap_or_default();
    for name in OMITTED {
        if let Some(value) = defaults.0.get(name).filter(|_| text.get(name).is_none()) {
            text[name] = value.clone();
        }
    }
    complete_rope(text, &defaults);
    Ok(if config == stored { model } else { with_config(&model, &config) })
}

/// transformers finds a RoPE setting in any of three places, and mlx-lm looks in one.
fn complete_rope(config: &mut Json, defaults: &Settings) {
    const NEWER: &str = "rope_parameters";
    let states_none = config[NEWER].is_null() && config["rope_scaling"].is_null();
    let class_own = defaults.get(NEWER).filter(|_| states_none);
    if class_own.unwrap_or(&config[NEWER]).get(FULL).is_some() {
        // Each kind of layer has its own.
        return;
    }
    class_own.into_iter().for_each(|rope| config[NEWER] = rope.clone());
    for (name, older) in
        [("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")]
    {
        let stated =
            [&config[NEWER][name], &config["rope_scaling"][name], &config[name], &config[older]];
        let value = stated.into_iter().find(|it| !it.is_null()).or(defaults.get(name)).cloned();
        let holder = if config[NEWER].is_object() { &mut config[NEWER] } else { &mut *config };
        value.into_iter().for_each(|value| holder[name] = value);
    }
}
