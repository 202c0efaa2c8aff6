//! A GGUF model's tensors as transformers has them: each change undone.

use std::collections::HashSet;

use super::changes;
use super::config::{Config, Dim};
use super::family::{Change, Head};
use super::slots::{self, Slot, check_shape, missing, unmapped};
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Tensor, Type};
use crate::ops;

/// The Hugging Face tensors. Settings that only the tensors tell, such as biases, go into `config`.
pub(super) fn tensors(
    model: &Model,
    config: &mut Config,
    dtype: Option<Type>,
    notes: &mut Notes,
) -> Result<Vec<Tensor>> {
    let family = config.family;
    let mut slots = slots::of_body(config, model.tensors().len())?;
    let present = slots.iter().filter(|slot| model.get(&slot.gguf).is_some());
    let switched_on: HashSet<_> = present.filter_map(|slot| slot.condition).collect();
    slots.retain(|slot| slot.condition.is_none_or(|setting| switched_on.contains(setting)));
    slots.iter().filter_map(|slot| slot.condition).for_each(|name| config.settings.set(name, true));
    if family.head != Head::None {
        // An encoder's class is its bare body, whose tensors have no prefix.
        slots.iter_mut().for_each(|slot| slot.hugging_face.insert_str(0, family.base));
        let head = Some(slots::of_head(config)?).filter(|head| model.get(&head.gguf).is_some());
        config.settings.set("tie_word_embeddings", head.is_none());
        slots.extend(head);
    }

    let mut importer = Importer { model, config, dtype, notes, tensors: Vec::new() };
    let mut faults: Vec<_> =
        slots.iter().filter_map(|slot| importer.add(slot, &slots).err()).collect();
    let known: HashSet<_> = slots.iter().map(|s| &*s.gguf).chain(super::rope::TENSORS).collect();
    let unknown = model.tensors().iter().filter(|tensor| !known.contains(tensor.name()));
    faults.extend(unknown.map(|tensor| unmapped(config, &tensor.name)));
    Error::all(faults, "tensors do not fit the architecture")?;
    importer.tensors.sort_by(|a, b| a.name().cmp(b.name()));
    Ok(importer.tensors)
}

struct Importer<'a> {
    model: &'a Model,
    config: &'a Config,
    dtype: Option<Type>,
    notes: &'a mut Notes,
    tensors: Vec<Tensor>,
}

impl Importer<'_> {
    fn add(&mut self, slot: &Slot, all: &[Slot]) -> Result<()> {
        let stored = self.stored(slot)?;
        let tensor = match slot.change {
            Change::None | Change::Trimmed | Change::Ternary => stored,
            Change::Rotary => changes::unpair_rotary(&stored, self.config.dim(Dim::HeadSize)?)?,
            Change::PlusOne => changes::add(&stored, -1.0)?,
            Change::Transposed => ops::transpose(&self.cast(&stored)?)?,
            Change::Stacked { .. } => {
                let (flat, rows) = (changes::flatten(&stored), slot.shape[1]);
                return (0..slot.shape[0]).try_for_each(|expert| {
                    let ranges = [expert * rows..(expert + 1) * rows, 0..slot.shape[2]];
                    let name = slot.hugging_face.replace('@', &expert.to_string());
                    self.push(&name, &ops::slice(&flat, &ranges)?)
                });
            }
            Change::Experts { parity: Some(1) } => return Ok(()),
            Change::Experts { parity } => {
                let mut stack = self.cast(&stored)?;
                let is_twin =
                    |s: &&Slot| s.hugging_face == slot.hugging_face && s.gguf != slot.gguf;
                if let Some(odd) = parity.and_then(|_| all.iter().find(is_twin)) {
                    stack = changes::interleave(&stack, &self.cast(&self.stored(odd)?)?)?;
                }
                if slot.is_bias { stack } else { ops::transpose(&stack)? }
            }
        };
        self.push(&slot.hugging_face, &tensor)
    }

    fn stored(&self, slot: &Slot) -> Result<Tensor> {
        let tensor = self.model.get(&slot.gguf).ok_or_else(|| missing(&slot.gguf))?;
        check_shape(tensor, &slot.shape)?;
        if self.dtype.is_none() && !tensor.dtype.is_float() {
            let message = format!("transformers cannot load {}", tensor.dtype);
            return Err(Error::refused("arch.type", message)
                .with_hint("--dtype bf16 decodes the weights; --raw --wrap keeps their bytes")
                .in_tensor(&tensor.name));
        }
        Ok(tensor.clone())
    }

    fn cast(&mut self, tensor: &Tensor) -> Result<Tensor> {
        ops::cast(tensor, self.dtype.unwrap_or(tensor.dtype), self.notes)
    }

    fn push(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let tensor = self.cast(&tensor.renamed(name))?;
        self.tensors.push(tensor);
        Ok(())
    }
}
