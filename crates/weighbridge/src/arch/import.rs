//! A GGUF model's tensors as transformers has them: each change undone.

use std::collections::HashSet;

use super::config::Config;
use super::dim::Dim;
use super::family::Head;
use super::row::{Change, Need};
use super::slots::{self, Slot, check_shape, missing, unmapped};
use super::{changes, drafts, heads};
use crate::error::{Error, Result};
use crate::model::{Model, Tensor, Type};
use crate::ops;

/// The Hugging Face tensors. Settings that only the tensors tell, such as biases, go into `config`.
pub(super) fn tensors(model: &Model, config: &mut Config) -> Result<Vec<Tensor>> {
    let family = config.family;
    let mut slots = slots::of_body(config, model.tensors().len())?;
    let present = slots.iter().filter(|slot| model.get(&slot.gguf).is_some());
    let switched_on: HashSet<_> = present.filter_map(Slot::condition).collect();
    slots.retain(|slot| match slot.need {
        Need::If(setting) => switched_on.contains(setting),
        need => need == Need::Always || model.get(&slot.gguf).is_some(),
    });
    slots.iter().filter_map(Slot::condition).for_each(|name| config.settings.set(name, true));
    if family.head != Head::None {
        // An encoder's class is its bare body, whose tensors have no prefix.
        for slot in &mut slots {
            slot.hugging_face = drafts::published_name(config, &slot.hugging_face);
        }
        let head = Some(slots::of_head(config)?).filter(|head| model.get(&head.gguf).is_some());
        config.settings.set("tie_word_embeddings", head.is_none());
        slots.extend(head);
    }

    let mut importer = Importer { model, config, tensors: Vec::new() };
    let mut faults: Vec<_> =
        slots.iter().filter_map(|slot| importer.add(slot, &slots).err()).collect();
    let known: HashSet<_> = slots
        .iter()
        .map(|slot| joined(model, slot).map_or(&*slot.gguf, Tensor::name))
        .chain(super::rope::TENSORS)
        .collect();
    let unknown = model.tensors().iter().filter(|tensor| !known.contains(tensor.name()));
    faults.extend(unknown.map(|tensor| unmapped(config, &tensor.name)));
    Error::all(faults, "tensors do not fit the architecture")?;
    importer.tensors.sort_by(|a, b| a.name().cmp(b.name()));
    Ok(importer.tensors)
}

fn joined<'a>(model: &'a Model, slot: &Slot) -> Option<&'a Tensor> {
    model.get(slot.joined.as_ref()?)
}

fn part_of_joined(whole: &Tensor, slot: &Slot, all: &[Slot]) -> Result<Tensor> {
    let parts = all.iter().filter(|other| other.joined == slot.joined);
    let add_rows = |rows: u64, part: &Slot| rows.saturating_add(part.shape[0]);
    check_shape(whole, &[parts.clone().fold(0, add_rows), slot.shape[1]])?;
    let first = parts.take_while(|part| part.gguf != slot.gguf).fold(0, add_rows);
    ops::slice(whole, &[first..add_rows(first, slot), 0..slot.shape[1]])
}

struct Importer<'a> {
    model: &'a Model,
    config: &'a Config,
    tensors: Vec<Tensor>,
}

impl Importer<'_> {
    fn add(&mut self, slot: &Slot, all: &[Slot]) -> Result<()> {
        let stored = self.stored(slot, all)?;
        let dtype = stored.dtype;
        // The other of two slots that come from one tensor.
        let twin =
            || all.iter().find(|s| s.hugging_face == slot.hugging_face && s.gguf != slot.gguf);
        let tensor = match slot.change {
            Change::None | Change::Trimmed | Change::Ternary => stored,
            Change::Rotary => changes::unpair_rotary(&stored, self.config.dim(Dim::HeadSize)?)?,
            Change::PlusOne => changes::add(&stored, -1.0)?,
            Change::Transposed => ops::transpose(&as_floats(&stored)?)?,
            Change::Stacked { .. } => {
                let (flat, rows) = (changes::flatten(&stored), slot.shape[1]);
                return (0..slot.shape[0]).try_for_each(|expert| {
                    let ranges = [expert * rows..(expert + 1) * rows, 0..slot.shape[2]];
                    let name = slot.hugging_face.replace('@', &expert.to_string());
                    self.push(&name, &ops::slice(&flat, &ranges)?, stored.dtype)
                });
            }
            Change::Tiled(tiling) => heads::untile(&stored, self.config, tiling)?,
            Change::LatentKeys => {
                let values = self.stored(twin().expect("the table has both or neither"), all)?;
                // The two may differ in type, and f32 holds either.
                let dtype =
                    if values.dtype == dtype && dtype.is_float() { dtype } else { Type::F32 };
                let keys = ops::cast(&stored, dtype)?;
                heads::join_latent(&keys, &ops::cast(&values, dtype)?)?
            }
            Change::LatentValues | Change::Experts { parity: Some(1) } => return Ok(()),
            Change::Experts { parity } => {
                let mut stack = as_floats(&stored)?;
                if let Some(odd) = parity.and_then(|_| twin()) {
                    stack = changes::interleave(&stack, &as_floats(&self.stored(odd, all)?)?)?;
                }
                if slot.is_bias { stack } else { ops::transpose(&stack)? }
            }
        };
        self.push(&slot.hugging_face, &tensor, dtype)
    }

    fn stored(&self, slot: &Slot, all: &[Slot]) -> Result<Tensor> {
        let tensor = match joined(self.model, slot) {
            Some(whole) => part_of_joined(whole, slot, all)?,
            None => self.model.get(&slot.gguf).ok_or_else(|| missing(&slot.gguf))?.clone(),
        };
        check_shape(&tensor, &slot.shape)?;
        Ok(tensor)
    }

    fn push(&mut self, name: &str, tensor: &Tensor, stored: Type) -> Result<()> {
        let widened_from = (stored != tensor.dtype && !stored.is_float()).then_some(stored);
        self.tensors.push(Tensor { widened_from, ..tensor.renamed(name) });
        Ok(())
    }
}

/// Blocks cannot be transposed.
fn as_floats(tensor: &Tensor) -> Result<Tensor> {
    ops::cast(tensor, if tensor.dtype.is_float() { tensor.dtype } else { Type::F32 })
}
