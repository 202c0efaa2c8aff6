//! PEFT's adapters: `adapter_config.json`, and tensors named after the modules that they change.

mod config;
mod patterns;
mod write;

use indexmap::{IndexMap, IndexSet};

use self::config::Config;
pub(crate) use self::write::to_peft;
use super::adapter::{Adapter, Saved, Update, floats, half_pair};
use super::rows::Rows;
use super::{Lora, experts};
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Settings, SideFile, Tensor, abridged};
use crate::normalize;
use crate::ops::Lines;

pub(super) const CONFIG: &str = "adapter_config.json";
const PREFIX: &str = "base_model.model.";
const EXPERT_STACKS: [&str; 3] =
    [".experts.gate_up_proj", ".experts.up_proj", ".experts.down_proj"];

/// What one module's update is made of.
#[derive(Default)]
struct Pieces<'a> {
    a: Option<&'a Tensor>,
    b: Option<&'a Tensor>,
    magnitudes: Option<&'a Tensor>,
}

/// Whether `model` is a PEFT adapter. Merged checkpoints often keep the config by accident.
pub(super) fn is_peft(model: &Model) -> bool {
    let is_alone = model.side_file(SideFile::CONFIG).is_none();
    let is_adapters =
        |name: &str| (is_alone && name.starts_with(PREFIX)) || name.contains(".lora_");
    model.side_file(CONFIG).is_some() && model.tensors().iter().any(|t| is_adapters(&t.name))
}

/// Whether `model` is a PEFT adapter without a base.
pub(crate) fn is_lone_peft(model: &Model) -> bool {
    is_peft(model) && !is_whole(model)
}

/// Whether `model` is the state dict of a whole `PeftModel`. An adapter saves no matrix of a layer
/// that it wraps.
fn is_whole(model: &Model) -> bool {
    let is_wrapped = |tensor: &Tensor| {
        let name = tensor.name();
        name.contains(".base_layer.")
            && !name.contains(".lora_")
            && tensor.shape.len() > 1
            && name.split('.').any(|word| word.parse::<u64>().is_ok())
    };
    model.side_file(SideFile::CONFIG).is_some() && model.tensors().iter().any(is_wrapped)
}

/// Takes the adapter out of the state dict of a whole `PeftModel`.
pub(crate) fn take_inner(model: &mut Model) -> Result<Option<Lora>> {
    if !is_peft(model) || !is_whole(model) {
        return Ok(None);
    }
    let (own, rest): (Vec<_>, Vec<_>) = model.take_tensors().into_iter().partition(|tensor| {
        let pieces = [".lora_", ".modules_to_save.", ".trainable_tokens_"];
        pieces.iter().any(|piece| tensor.name.contains(piece))
    });
    let mut adapter = model.clone();
    adapter.side_files.retain(|file| file.name == CONFIG);
    adapter.extend(own.into_iter().map(Ok))?;
    model.extend(rest.into_iter().map(Ok))?;
    model.notes.push("the adapter among the model's tensors is merged");
    let lora = Lora::new(&adapter);
    model.provenance.adapter = Some(lora.model.clone());
    Ok(Some(lora))
}

/// The folder or repository that the adapter says it was trained on.
pub(super) fn base_name(model: &Model) -> Result<Option<String>> {
    let config = Settings::read(model, CONFIG)?;
    // The second is MLX's word for it.
    let name = config.text("base_model_name_or_path").or(config.text("model"));
    Ok(name.filter(|name| !name.is_empty()).map(str::to_owned))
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
    let (mut adapters, mut value_head) = (IndexSet::new(), Vec::new());
    for tensor in model.tensors().iter().filter(|it| !normalize::is_training_state(&it.name)) {
        // Whatever stands before peft's own prefix is a wrapper or a trainer's nest.
        let start = tensor.name.find("base_model.").unwrap_or(0);
        let name = &*normalize::without_wrappers(&tensor.name[start..]);
        if let Some((module, _)) = name.split_once(".token_adapter.trainable_tokens_delta") {
            adapter.rows.push(rows(module, tensor, &config)?);
            continue;
        }
        let Some((module, piece)) = name.split_once(".lora_") else {
            match name.starts_with("v_head.") && !config.saves_a_copy_of(name) {
                true => value_head.push(tensor.name()),
                false => adapter.saved.push(saved(name, tensor, &config)?),
            }
            continue;
        };
        let pieces = modules.entry(module.to_owned()).or_default();
        // A state dict taken straight from the model still has the adapter's name in it.
        let piece = piece.strip_suffix(".weight").unwrap_or(piece);
        let named = piece.split_once('.').filter(|it| !it.1.ends_with("bias"));
        adapters.extend(named.map(|it| it.1.to_owned()));
        let slot = match named.map_or(piece, |it| it.0) {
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
    if adapters.len() > 1 {
        let names = abridged(&Vec::from_iter(adapters.iter().map(String::as_str)), "adapters");
        let error = Error::unsupported("lora.tensor", format!("it holds several: {names}"));
        return Err(error.with_hint("have peft's save_pretrained save each apart"));
    }
    if !value_head.is_empty() {
        notes.push(format!("left out the value head: {}", abridged(&value_head, "tensors")));
    }
    for (module, pieces) in modules {
        match updates(&module, &pieces, &config, scale) {
            Ok(updates) => {
                let stack = updates.last().and_then(|it| Some((it.target.clone(), it.expert? + 1)));
                adapter.stacks.extend(stack);
                adapter.updates.extend(updates);
            }
            Err(fault) => faults.push(fault),
        }
    }
    Error::all(faults, "tensors of the adapter cannot be used")?;
    Ok(adapter)
}

fn rows(module: &str, tensor: &Tensor, config: &Config) -> Result<Rows> {
    let indices = config.token_indices(module).ok_or_else(|| {
        let message = "trainable_token_indices does not say which rows it has";
        Error::malformed("lora.config", message).in_tensor(&tensor.name)
    })?;
    Ok(Rows { target: format!("{module}.weight"), indices, tensor: floats(tensor)? })
}

fn saved(name: &str, tensor: &Tensor, config: &Config) -> Result<Saved> {
    let wrappers = [".token_adapter.base_layer.", ".base_layer.", ".original_module."];
    let wrapper = wrappers.into_iter().find(|wrapper| name.contains(wrapper));
    let (target, is_own_copy) = match (name.split_once(".modules_to_save."), wrapper) {
        // Unless the parameter follows at once, the adapter's name does.
        (Some((module, rest)), _) => {
            (format!("{module}.{}", rest.split_once('.').map_or(rest, |it| it.1)), true)
        }
        (None, Some(wrapper)) => (name.replacen(wrapper, ".", 1), false),
        (None, None) => (name.to_owned(), config.saves_a_copy_of(name)),
    };
    Ok(Saved { target, tensor: floats(tensor)?, is_own_copy })
}

/// A convolution's A has its kernel, and its B has a kernel of one element.
fn flattened(mut b: Tensor, mut a: Tensor) -> (Tensor, Tensor) {
    if a.shape.len() > 2 && b.shape.len() == a.shape.len() && b.shape[2..].iter().all(|&it| it == 1)
    {
        b.shape.truncate(2);
        a.shape = vec![a.shape[0], a.shape[1..].iter().copied().fold(1, u64::saturating_mul)];
    }
    (b, a)
}

fn updates(module: &str, pieces: &Pieces, config: &Config, scale: f32) -> Result<Vec<Update>> {
    let (a, b) = match (pieces.a, pieces.b, pieces.magnitudes) {
        (Some(a), Some(b), _) => (a, b),
        (Some(a), None, _) => return Err(half_pair(a, "lora_B")),
        (None, b, magnitudes) => {
            return b.or(magnitudes).map_or(Ok(Vec::new()), |t| Err(half_pair(t, "lora_A")));
        }
    };
    let parameter = config.parameter(module);
    let path = parameter.as_deref().unwrap_or(module);
    let scale = |rank| Ok(f64::from(scale) * config.scale(path, rank)?);
    if EXPERT_STACKS.iter().any(|stack| path.ends_with(stack)) && pieces.magnitudes.is_none() {
        let factors = (0..).zip(experts::unpacked(a, b, config.rank(path)?)?);
        let update = |(expert, factors)| {
            Ok(Update { expert: Some(expert), ..Update::new(path.to_owned(), factors, scale)? })
        };
        return factors.map(update).collect();
    }
    let target = parameter.clone().unwrap_or_else(|| format!("{module}.weight"));
    let mut update = Update::new(target, flattened(floats(b)?, floats(a)?), scale)?;
    update.lengths = match (pieces.magnitudes, config.use_dora) {
        (None, false) => None,
        (None, true) => return Err(half_pair(a, "lora_magnitude_vector")),
        (Some(lengths), true) => Some((update.checked_lengths(lengths)?, Lines::Rows)),
        (Some(lengths), false) => {
            let error = Error::malformed("lora.config", "it belongs to DoRA, but use_dora is off");
            return Err(error.in_tensor(&lengths.name));
        }
    };
    update.is_embedding = a.name.contains(".lora_embedding_");
    if update.is_embedding { Ok(vec![update.transposed()?]) } else { Ok(vec![update]) }
}
