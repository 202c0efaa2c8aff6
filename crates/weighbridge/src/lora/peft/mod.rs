//! PEFT's adapters: `adapter_config.json`, and tensors named after the modules that they change.

mod config;
mod patterns;
mod write;

use indexmap::IndexMap;

use self::config::Config;
pub(crate) use self::write::to_peft;
use super::adapter::{Adapter, Saved, Update, floats, half_pair};
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Settings, Tensor};
use crate::ops::Lines;

pub(super) const CONFIG: &str = "adapter_config.json";
const PREFIX: &str = "base_model.model.";

/// What one module's update is made of.
#[derive(Default)]
struct Pieces<'a> {
    a: Option<&'a Tensor>,
    b: Option<&'a Tensor>,
    magnitudes: Option<&'a Tensor>,
}

/// Whether `model` is a PEFT adapter. Merged checkpoints often keep the config by accident.
pub(crate) fn is_peft(model: &Model) -> bool {
    let is_adapters = |name: &str| name.starts_with(PREFIX) || name.contains(".lora_");
    model.side_file(CONFIG).is_some() && model.tensors().iter().any(|t| is_adapters(&t.name))
}

/// The folder or repository that the adapter says it was trained on.
pub(super) fn base_name(model: &Model) -> Result<Option<String>> {
    let config = Settings::read(model, CONFIG)?;
    Ok(config.text("base_model_name_or_path").filter(|name| !name.is_empty()).map(str::to_owned))
}

pub(super) fn read(
    model: &Model,
    scale: f32,
    allow_loss: &[String],
    notes: &mut Notes,
) -> Result<Adapter> {
    let config = Config::read(model, allow_loss, notes)?;
    let mut adapter = Adapter {
        fan_in_fan_out: config.fan_in_fan_out,
        keeps_tie: config.ensure_weight_tying,
        ..Adapter::default()
    };
    let (mut modules, mut faults) = (IndexMap::<_, Pieces>::new(), Vec::new());
    for tensor in model.tensors() {
        let name = tensor.name.strip_prefix(PREFIX).unwrap_or(&tensor.name);
        let Some((module, piece)) = name.split_once(".lora_") else {
            adapter.saved.push(saved(name, tensor, &config)?);
            continue;
        };
        let pieces = modules.entry(module).or_default();
        // A state dict taken straight from the model still has the adapter's name in it.
        let piece = piece.strip_suffix(".weight").unwrap_or(piece);
        let slot = match piece.strip_suffix(".default").unwrap_or(piece) {
            "A" | "embedding_A" => Some(&mut pieces.a),
            "B" | "embedding_B" => Some(&mut pieces.b),
            "magnitude_vector" => Some(&mut pieces.magnitudes),
            _ => None,
        };
        if slot.is_none_or(|slot| slot.replace(tensor).is_some()) {
            let message = "it is no piece of a LoRA or DoRA update, or is there twice";
            faults.push(Error::unsupported("lora.tensor", message).in_tensor(&tensor.name));
        }
    }
    for (module, pieces) in modules {
        match update(module, &pieces, &config, scale) {
            Ok(update) => adapter.updates.extend(update),
            Err(fault) => faults.push(fault),
        }
    }
    Error::all(faults, "tensors of the adapter cannot be used")?;
    Ok(adapter)
}

fn saved(name: &str, tensor: &Tensor, config: &Config) -> Result<Saved> {
    let wrappers = [
        (".base_layer.", false),
        (".original_module.", false),
        (".modules_to_save.default.", true),
        (".modules_to_save.", true),
    ];
    let (target, is_own_copy) = match wrappers.iter().find(|row| name.contains(row.0)) {
        Some(&(wrapper, is_own_copy)) => (name.replacen(wrapper, ".", 1), is_own_copy),
        None => (name.to_owned(), config.saves_a_copy_of(name)),
    };
    Ok(Saved { target, tensor: floats(tensor)?, is_own_copy })
}

fn update(module: &str, pieces: &Pieces, config: &Config, scale: f32) -> Result<Option<Update>> {
    let (a, b) = match (pieces.a, pieces.b, pieces.magnitudes) {
        (Some(a), Some(b), _) => (a, b),
        (Some(a), None, _) => return Err(half_pair(a, "lora_B")),
        (None, b, magnitudes) => {
            return b.or(magnitudes).map_or(Ok(None), |t| Err(half_pair(t, "lora_A")));
        }
    };
    let scale = |rank| Ok(f64::from(scale) * config.scale(module, rank)?);
    let mut update = Update::new(format!("{module}.weight"), (floats(b)?, floats(a)?), scale)?;
    update.lengths = match (pieces.magnitudes, config.use_dora) {
        (None, false) => None,
        (None, true) => return Err(half_pair(a, "lora_magnitude_vector")),
        (Some(lengths), true) if lengths.shape == b.shape[..1] => {
            Some((floats(lengths)?, Lines::Rows))
        }
        (Some(lengths), true) => {
            let message = format!("it is {:?}, for {} outputs", lengths.shape, b.shape[0]);
            return Err(Error::malformed("lora.shape", message).in_tensor(&lengths.name));
        }
        (Some(lengths), false) => {
            let error = Error::malformed("lora.config", "it belongs to DoRA, but use_dora is off");
            return Err(error.in_tensor(&lengths.name));
        }
    };
    update.is_embedding = a.name.contains(".lora_embedding_");
    if update.is_embedding { update.transposed().map(Some) } else { Ok(Some(update)) }
}
