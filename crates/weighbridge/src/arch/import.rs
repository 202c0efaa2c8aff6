//! From GGUF back to a checkpoint: each rule undone.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::config::{Config, check_shape};
use super::configured::Configured;
use super::export::replace;
use super::family::{Head, Registry};
use super::keys::{self, ARCHITECTURE, KeyReader};
use super::mapping::{EMBEDDINGS, Mapping, Options};
use super::rule::Need;
use super::slots::{Slot, missing, report_misfits, unmapped};
use super::{pooling, rope};
use crate::error::{Error, Result};
use crate::model::{Losses, Metadata, Model, SideFile, Tensor, Type, abridged, json_file};
use crate::tokenizer;

/// Tensors by their GGUF names.
type Stored = IndexMap<String, Tensor>;

/// The mapped `model` as a checkpoint that transformers loads, config and tokenizer included.
pub(crate) fn from_gguf(
    registry: &'static Registry,
    mut model: Model,
    options: &Options,
) -> Result<Model> {
    let asked = Default::default();
    let keys = KeyReader::new(&model.metadata, &asked);
    let mut mapping = Mapping::of_gguf(registry, &model, keys)?;
    let tensors = tensors(&model, &mut mapping)?;
    mapping.read_attention(&model, keys)?;
    let mut files = pooling::read(keys, mapping.text())?;

    let mut rebuilt = Metadata::new();
    mapping.write_keys(false, &mut rebuilt, &mut Losses::default())?;
    let refusals = keys::unapplied(keys, &rebuilt).into_iter().filter_map(|(key, _)| {
        let error = Error::refused(
            "arch.key",
            "it may change the model's behaviour, and config.json has no equivalent setting",
        );
        let error = error.at_key(key).with_option("to convert without it", "allow_loss", key);
        (!options.allow_loss.iter().any(|allowed| allowed == key)).then_some(error)
    });
    Error::all(refusals.collect(), "keys would be lost")?;

    let (settings, pre) = (&mut mapping.parts[0].config.settings, options.pre_tokenizer.as_deref());
    files.extend(tokenizer::read(&model.metadata, pre, settings, &mut model.notes)?);
    let dtype = match model.tensor(EMBEDDINGS)?.dtype {
        Type::BF16 => "bfloat16",
        Type::F16 => "float16",
        _ => "float32",
    };
    settings.set("dtype", dtype);
    files.insert(0, json_file(SideFile::CONFIG, &mapping.into_config().0));

    let implied =
        [ARCHITECTURE, "general.type", "general.file_type", "general.quantization_version"];
    let dropped = model.metadata.iter().filter(|&(key, value)| {
        let is_applied = asked.borrow().contains(key) || rebuilt.get(key) == Some(value);
        !(key.starts_with("tokenizer.") || is_applied || implied.contains(&key))
    });
    let dropped = Vec::from_iter(dropped.map(|(key, _)| key));
    if !dropped.is_empty() {
        model.notes.push(format!("not carried into a checkpoint: {}", abridged(&dropped, "keys")));
    }
    let mut metadata = Metadata::new();
    metadata.set("format", "pt");
    replace(model, tensors, metadata, files)
}

/// The checkpoint's tensors. Settings that only tensors tell, such as biases, go into `mapping`.
pub(super) fn tensors(model: &Model, mapping: &mut Mapping) -> Result<Vec<Tensor>> {
    let mut stored = unjoined(model, mapping)?;
    let (mut tensors, mut faults) = (Vec::new(), Vec::new());
    for part in &mut mapping.parts {
        for slot in slots_in_use(part, &stored, model.tensors().len())? {
            match undo(&slot, &part.config, &mut stored, |name| part.saved_name(name)) {
                Ok(sources) => tensors.extend(sources),
                Err(fault) => faults.push(fault),
            }
        }
    }
    let unknown = stored.keys().filter(|name| !rope::TENSORS.contains(&name.as_str()));
    faults.extend(unknown.map(|name| unmapped(&mapping.parts[0], name)));
    report_misfits(faults, model)?;
    tensors.sort_by(|a, b| a.name().cmp(b.name()));
    Ok(tensors)
}

/// The tensors of `model`, with those that another converter joined taken apart.
pub(super) fn unjoined(model: &Model, mapping: &Mapping) -> Result<Stored> {
    let by_name = |tensor: Tensor| (tensor.name().to_owned(), tensor);
    let mut stored = Stored::from_iter(model.tensors().iter().cloned().map(by_name));
    for part in &mapping.parts {
        for slot in part.joined_slots(model.tensors().len())? {
            // With both forms present, the joined one is left to be reported.
            if model.get(&slot.targets[0].0).is_some() && model.get(&slot.sources[0].0).is_none() {
                let pieces = undo(&slot, &part.config, &mut stored, str::to_owned)?;
                stored.extend(pieces.into_iter().map(by_name));
            }
        }
    }
    Ok(stored)
}

fn slots_in_use(part: &mut Configured, stored: &Stored, tensors: usize) -> Result<Vec<Slot>> {
    let is_present =
        |slot: &Slot| slot.targets.first().is_some_and(|it| stored.contains_key(&it.0));
    let mut slots = part.slots(tensors)?;
    let switched_on: HashSet<_> =
        slots.iter().filter(|slot| is_present(slot)).filter_map(Slot::condition).collect();
    slots.retain(|slot| match slot.need {
        _ if slot.alternative.is_some() => false,
        Need::If(setting) => switched_on.contains(setting),
        need => need == Need::Always || is_present(slot),
    });
    slots.iter().filter_map(Slot::condition).for_each(|name| part.config.settings.set(name, true));
    if part.component.head != Head::None {
        let head = Some(part.head_slot()?).filter(is_present);
        part.config.settings.set("tie_word_embeddings", head.is_none());
        slots.extend(head);
    }
    Ok(slots)
}

/// Takes the targets of `slot` out of `stored`, and returns its sources.
fn undo(
    slot: &Slot,
    config: &Config,
    stored: &mut Stored,
    full_name: impl Fn(&str) -> String,
) -> Result<Vec<Tensor>> {
    let targets = Vec::from_iter(slot.targets.iter().map(|(name, shape)| {
        let tensor = stored.swap_remove(name).ok_or_else(|| missing(name))?;
        check_shape(&tensor, shape).map(|()| tensor)
    }));
    let targets = targets.into_iter().collect::<Result<Vec<_>>>()?;
    let dtype = targets.first().map_or(Type::F32, Tensor::dtype);
    let sources =
        slot.steps.iter().rev().try_fold(targets, |all, step| step.invert(all, config))?;
    let named = sources.iter().zip(slot.each_source()).map(|(tensor, (name, _))| {
        let widened_from = (dtype != tensor.dtype && !dtype.is_float()).then_some(dtype);
        Tensor { widened_from, ..tensor.renamed(&full_name(&name)) }
    });
    Ok(named.collect())
}
