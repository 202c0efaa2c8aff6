//! Where each matrix of a GGUF comes from, so that statistics of a checkpoint can follow it.

use super::checkpoint::Checkpoint;
use super::export::slots_in_use;
use super::family::Registry;
use super::mapping::Mapping;
use super::operation::from_values;
use super::slots::Slot;
use crate::error::Result;
use crate::model::{Losses, Model};

/// A matrix's name and shape in GGUF, the checkpoint's tensors that it is made of, and which of
/// their columns each of its own is, unless they are in order.
pub type MatrixOrigin = (String, Vec<u64>, Vec<String>, Option<Vec<u64>>);

pub(crate) fn origins(registry: &'static Registry, model: &Model) -> Result<Vec<MatrixOrigin>> {
    let (mapping, mut losses) = (Mapping::of_checkpoint(registry, model)?, Losses::default());
    let (text, locate) = (mapping.text_and_towers(model).0, |name: &str| mapping.locate(name));
    let mut origins = Vec::new();
    for mut checkpoint in Checkpoint::divide(text, &mapping.parts, locate, &mut losses.notes)?.0 {
        for slot in slots_in_use(&mut checkpoint, model.tensors().len(), &mut losses)? {
            let sources = checkpoint.take(&slot)?.0;
            let sources = Vec::from_iter(sources.iter().map(|tensor| tensor.name().to_owned()));
            let order = column_order(&slot, &checkpoint)?;
            let matrices = slot.targets.iter().filter(|it| it.1.len() > 1 && !sources.is_empty());
            let origin = |(name, shape): &(String, Vec<u64>)| {
                (name.clone(), shape.clone(), sources.clone(), order.clone())
            };
            origins.extend(matrices.map(origin));
        }
    }
    Ok(origins)
}

fn column_order(slot: &Slot, checkpoint: &Checkpoint) -> Result<Option<Vec<u64>>> {
    let mut steps = slot.steps.iter().filter(|step| step.reorders(1)).peekable();
    let (Some(_), [(_, shape)]) = (steps.peek(), &slot.targets[..]) else { return Ok(None) };
    let &[_, columns] = &shape[..] else { return Ok(None) };
    let indices = from_values(&[1, columns], (0..columns).map(|column| column as f32))?;
    let config = &checkpoint.part.config;
    let order = steps.try_fold(indices, |all, step| step.change(&all, 0, config, true))?;
    Ok(Some(order.to_f32()?.into_iter().map(|column| column as u64).collect()))
}
