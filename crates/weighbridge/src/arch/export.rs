//! From a checkpoint to GGUF.

use std::collections::HashSet;

use super::checkpoint::Checkpoint;
use super::family::{Head, Registry};
use super::keys::{ARCHITECTURE, KeyWriter};
use super::mapping::{EMBEDDINGS, Mapping, Options};
use super::operation::Context;
use super::rule::Need;
use super::slots::{Slot, report_misfits};
use super::{description, pooling, projector};
use crate::error::Result;
use crate::model::{Losses, Metadata, Model, Settings, SideFile, Tensor, Type, abridged};
use crate::ops::{are_aliases, are_equal};
use crate::tokenizer;

pub(super) const QUANTIZATION_VERSION: u32 = 2;

/// A checkpoint with llama.cpp's names, order, keys and tokenizer. Its tensors have yet to be given
/// their types: see [`Tensor::widened_from`].
pub(crate) struct Mapped {
    pub model: Model,
    /// If it has towers, and one was asked for: the projector, or why there can be none.
    pub projector: Option<Result<Model>>,
    /// What the towers are called, for a note if they are left out.
    pub towers: Option<String>,
}

pub(crate) fn to_gguf(
    registry: &'static Registry,
    mut model: Model,
    options: &Options,
) -> Result<Mapped> {
    let (mapping, mut losses) = (Mapping::of_checkpoint(registry, &model)?, Losses::default());
    let drops_window = options.allow_loss.iter().any(|name| name == "sliding_window");
    let Weights { tensors, mut metadata, towers, .. } =
        weights(&model, &mapping, drops_window, &mut losses)?;
    let names = Vec::from_iter(towers.iter().map(|tensor| tensor.name()));
    let names = (!names.is_empty()).then(|| abridged(&names, "tensors"));
    let projector = (options.with_projector && names.is_some())
        .then(|| projector::map(registry, &model, mapping.text(), towers, options));
    // A large checkpoint's table would otherwise lie in memory beside the tokenizer.
    model.clear_tensors();
    // This holds the key's place until the types are assigned.
    metadata.set("general.file_type", 0_u32);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    let target = mapping.tokenizer_target(options.pre_tokenizer.as_deref())?;
    tokenizer::write(&model, &target, &mut metadata, &mut losses)?;
    let unnamed = mapping.family.components[0].model_type;
    let metadata = description::added(&metadata, &model, &tensors, unnamed, &mut losses)?;
    model.notes.append(losses.settle(&options.allow_loss)?);

    let was_read = |name: &&str| {
        *name == SideFile::CONFIG
            || tokenizer::is_file(name)
            || pooling::is_file(name)
            || description::is_file(name)
            || (projector::is_file(name) && matches!(projector, Some(Ok(_))))
    };
    let files = model.side_files.iter().map(SideFile::name).filter(|name| !was_read(name));
    let keys = model.metadata.iter().map(|(key, _)| key).filter(|&key| key != "format");
    let lists = [(Vec::from_iter(keys), "keys"), (Vec::from_iter(files), "files")];
    let lists = lists.iter().filter(|(names, _)| !names.is_empty());
    let lists = Vec::from_iter(lists.map(|(names, what)| abridged(names, what)));
    if !lists.is_empty() {
        model.notes.push(format!("not carried into GGUF: {}", lists.join("; ")));
    }
    Ok(Mapped { model: replace(model, tensors, metadata, Vec::new())?, projector, towers: names })
}

/// `model` with other contents, and its notes and provenance.
pub(super) fn replace(
    mut model: Model,
    tensors: Vec<Tensor>,
    metadata: Metadata,
    side_files: Vec<SideFile>,
) -> Result<Model> {
    model.take_tensors();
    model.extend(tensors.into_iter().map(Ok))?;
    (model.metadata, model.side_files) = (metadata, side_files);
    Ok(model)
}

/// A GGUF without its tokenizer and description.
pub(super) struct Weights<'a> {
    /// In the reference converter's order.
    pub tensors: Vec<Tensor>,
    pub metadata: Metadata,
    /// A wrapper's vision and audio encoders.
    pub towers: Vec<&'a Tensor>,
    /// Other weights of the checkpoint that it lacks.
    pub left_out: Vec<&'a Tensor>,
}

pub(super) fn weights<'a>(
    model: &'a Model,
    mapping: &'a Mapping,
    drops_window: bool,
    losses: &mut Losses,
) -> Result<Weights<'a>> {
    let (text, towers) = mapping.text_and_towers(model);
    let (checkpoints, mut left_out) =
        Checkpoint::divide(text, &mapping.parts, |name| mapping.locate(name), &mut losses.notes)?;
    let placed = place(model, checkpoints, mapping.family.name, mapping.can_spare, losses)?;
    left_out.extend(placed.extras);
    if let Some(size) = mapping.stale_vocabulary {
        losses
            .notes
            .push(format!("ignored the vocab_size {size}, since the embeddings were resized"));
    }

    // Only now, since only sizes that the weights confirm may size anything else.
    let mut metadata = Metadata::new();
    metadata.set(ARCHITECTURE, mapping.family.name);
    metadata.set("general.type", "model");
    let mut tensors = mapping.write_keys(drops_window, &mut metadata, losses)?;
    let keys = &mut KeyWriter::new(mapping.family.name, "", &mut metadata);
    match mapping.family.runs_dense_modules {
        true => tensors.extend(pooling::write_with_dense(model, keys, losses)?),
        false => pooling::write(model, keys, losses)?,
    }
    metadata.copy_from(&placed.keys, &[]);
    tensors.extend(placed.tensors);
    Ok(Weights { tensors, metadata, towers, left_out })
}

/// What the rules make of a checkpoint's tensors.
pub(super) struct Placed<'a> {
    pub tensors: Vec<Tensor>,
    /// Those that custom code has written.
    pub keys: Metadata,
    /// Modules that training added beside the model.
    pub extras: Vec<&'a Tensor>,
}

pub(super) fn place<'a>(
    model: &Model,
    checkpoints: Vec<Checkpoint<'a>>,
    architecture: &str,
    can_spare: fn(&str) -> bool,
    losses: &mut Losses,
) -> Result<Placed<'a>> {
    let (mut placed, mut faults) = (Vec::new(), Vec::new());
    let (mut metadata, mut extras) = (Metadata::new(), Vec::new());
    for mut checkpoint in checkpoints {
        let slots = slots_in_use(&mut checkpoint, model.tensors().len(), losses)?;
        let keys =
            KeyWriter::new(architecture, checkpoint.part.component.key_prefix, &mut metadata);
        let context =
            &mut Context { config: &checkpoint.part.config, layer: 0, model, keys, losses };
        for slot in slots {
            // Nothing confirms the size of a tensor that is made of none, but the others.
            if slot.sources.is_empty() && !faults.is_empty() {
                continue;
            }
            match checkpoint.take(&slot).and_then(|(all, at)| Ok((apply(&slot, all, context)?, at)))
            {
                Ok((targets, position)) => {
                    placed.extend(targets.into_iter().map(|it| (position, it)))
                }
                Err(fault) => faults.push(fault),
            }
        }
        // Where something is missing, they may be it under another name.
        if faults.is_empty() {
            extras.extend(checkpoint.take_extras(can_spare));
        }
        faults.extend(checkpoint.leftovers());
    }
    report_misfits(faults, model)?;
    if !extras.is_empty() {
        let names = abridged(&Vec::from_iter(extras.iter().map(|it| it.name())), "tensors");
        losses.notes.push(format!("left out what is no part of the model: {names}"));
    }
    placed.sort_by_key(|(position, tensor)| (tensor.dtype != Type::MXFP4, *position));
    let tensors = placed.into_iter().map(|(_, tensor)| tensor).collect();
    Ok(Placed { tensors, keys: metadata, extras })
}

/// The targets of `slot`.
fn apply(slot: &Slot, sources: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let stored = sources.first().map(Tensor::dtype).filter(|&dtype| {
        matches!(dtype, Type::F16 | Type::BF16) && sources.iter().all(|it| it.dtype == dtype)
    });
    let targets = slot.steps.iter().try_fold(sources, |all, step| step.apply(all, context))?;
    let named = targets.iter().zip(&slot.targets).map(|(tensor, (name, _))| Tensor {
        attributes: Metadata::new(),
        widened_from: tensor.widened_from.or(stored.filter(|_| tensor.dtype == Type::F32)),
        precision: slot.precision,
        ..tensor.renamed(name)
    });
    Ok(named.collect())
}

/// The slots that the checkpoint, which is part of a model of `tensors` tensors, has to fill.
pub(super) fn slots_in_use(
    checkpoint: &mut Checkpoint,
    tensors: usize,
    losses: &mut Losses,
) -> Result<Vec<Slot>> {
    let (part, mut slots) = (checkpoint.part, checkpoint.part.slots(tensors)?);
    slots.retain(|slot| {
        match (
            slot.sources.first().and_then(|(name, _)| checkpoint.get(&name.replace('@', "0"))),
            slot.alternative,
        ) {
            (first, Some(recognises)) => first.is_some_and(recognises),
            (Some(_), None) => true,
            (None, None) => {
                slot.need == Need::Always
                    || slot.condition().is_some_and(|setting| part.config.settings.is_on(setting))
            }
        }
    });
    refuse_switched_off(&slots, &part.config.settings, losses);
    slots.sort_by_key(|slot| slot.sources.is_empty());
    let alternatives = slots.iter().filter(|slot| slot.alternative.is_some());
    let replaced = alternatives.flat_map(|slot| &slot.targets).map(|target| target.0.clone());
    let replaced: HashSet<_> = replaced.collect();
    slots.retain(|slot| {
        slot.alternative.is_some()
            || !slot.targets.first().is_some_and(|it| replaced.contains(&it.0))
    });
    if part.component.head != Head::None {
        slots.extend(head(&slots, checkpoint, losses)?);
    }
    Ok(slots)
}

/// transformers drops a tensor whose setting is off, and llama.cpp applies whatever it finds.
fn refuse_switched_off(slots: &[Slot], settings: &Settings, losses: &mut Losses) {
    let mut named = HashSet::new();
    for slot in slots {
        let off = slot.condition().filter(|setting| settings.flag(setting) == Some(false));
        if let (Some(setting), Some((name, _))) = (off, slot.sources.first())
            && named.insert(setting)
        {
            let effect = format!(
                "it is off in config.json, so transformers ignores {name}, which llama.cpp applies"
            );
            losses.lose(setting, effect);
        }
    }
}

/// The slot of the output matrix, if the file is to have one.
fn head(body: &[Slot], checkpoint: &mut Checkpoint, losses: &mut Losses) -> Result<Option<Slot>> {
    let (part, mut slot) = (checkpoint.part, checkpoint.part.head_slot()?);
    let (kind, stored) = (part.component.head, checkpoint.get(&slot.sources[0].0));
    let source = body
        .iter()
        .find(|slot| slot.targets.iter().any(|it| it.0 == EMBEDDINGS))
        .map(|s| &s.sources[0].0);
    let Some((source, embeddings)) = source.and_then(|name| Some((name, checkpoint.get(name)?)))
    else {
        return Ok(stored.map(|_| slot));
    };
    let is_tied = part.config.settings.flag("tie_word_embeddings") == Some(true);
    match (stored, kind) {
        (None, Head::Always) if is_tied => {
            slot.sources[0].0.clone_from(source);
            return Ok(Some(slot));
        }
        (None, _) => return Ok((!is_tied && !part.config.is_headless()).then_some(slot)),
        (Some(stored), Head::UnlessTied) if are_aliases(stored, embeddings) => {}
        (Some(stored), Head::Never) if are_equal(stored, embeddings)? => {}
        (Some(_), Head::Never) => {
            let effect = "lm_head is a matrix of its own, and llama.cpp uses the embeddings for it";
            losses.lose("tie_word_embeddings", effect);
        }
        _ => return Ok(Some(slot)),
    }
    // It is accounted for, whatever its shape.
    slot.sources[0].1 = stored.map(|stored| stored.shape.clone()).unwrap_or_default();
    checkpoint.take(&slot).map(|_| None)
}
