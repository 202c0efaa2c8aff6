//! Putting an adapter in a base's terms: its names, its row order and its orientation.

use std::collections::HashMap;

use super::adapter::{Adapter, OTHER_BASE, Saved, Update};
use super::suffixed::EMBEDDINGS;
use super::vocabulary::Vocabulary;
use crate::arch::{Place, Places};
use crate::error::{Error, ErrorKind, Result};
use crate::families;
use crate::model::{Model, Tensor};
use crate::ops::Lines;

/// A module's path may start with these where the file's names do not, and the other way round.
const WRAPPERS: [&str; 6] =
    ["model.", "transformer.", "language_model.", "text_model.", "bert.", "roberta."];

pub(super) struct Base<'a> {
    pub model: &'a Model,
    /// Whether it has GGUF's names, in whatever format.
    pub is_gguf: bool,
    pub vocabulary: Vocabulary,
    /// By [`unwrapped`] name. `None` where that stands for several tensors.
    names: HashMap<&'a str, Option<&'a str>>,
}

/// `name` without the wrappers that it starts with.
pub(super) fn unwrapped(mut name: &str) -> &str {
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = rest;
    }
    name
}

impl<'a> Base<'a> {
    pub(super) fn new(model: &'a Model) -> Result<Self> {
        let mut names = HashMap::new();
        for name in model.tensors().iter().map(Tensor::name) {
            names.entry(unwrapped(name)).and_modify(|only| *only = None).or_insert(Some(name));
        }
        let is_gguf = names.keys().any(|&name| name.starts_with("blk.") || name == EMBEDDINGS);
        Ok(Self { model, is_gguf, vocabulary: Vocabulary::of(model, is_gguf)?, names })
    }

    /// The tensor `name`, which may be a tied head that is not stored.
    pub(super) fn tensor(&self, name: &str) -> Result<Tensor> {
        let stored = self.vocabulary.stand_in(name).filter(|_| self.model.get(name).is_none());
        Ok(self.model.tensor(stored.unwrap_or(name))?.renamed(name))
    }

    /// `adapter` with every target a name that [`tensor`](Self::tensor) knows, and every product
    /// turned as that tensor is.
    pub(super) fn adopt(&self, mut adapter: Adapter) -> Result<Adapter> {
        let places = families::places(self.model);
        let (places, crosses) = match adapter.is_gguf == self.is_gguf {
            true => (places.ok(), false),
            false => (Some(places.map_err(names_differ)?), true),
        };
        let own = self.model.metadata.string("general.architecture");
        let own = own.or(places.as_ref().map(Places::architecture));
        if let Some((made_for, own)) = adapter.architecture.as_deref().zip(own)
            && made_for != own
        {
            let message = format!("it was made for {made_for}, and the base is {own}");
            return Err(Error::malformed("lora.target", message).with_hint(OTHER_BASE));
        }
        for (name, experts) in &adapter.stacks {
            let place = places.as_ref().and_then(|places| places.of_gguf(name));
            let shape = self.model.get(name).map(|stack| &stack.shape).or(place.map(|p| &p.shape));
            if let Some(shape) = shape.filter(|shape| shape.first() != Some(experts)) {
                let message = format!("it is {shape:?}, and the adapter has {experts} experts");
                return Err(Error::malformed("lora.shape", message)
                    .with_hint(OTHER_BASE)
                    .in_tensor(name));
            }
        }
        if let (Some(places), true) = (&places, crosses) {
            adapter = cross(adapter, places)?;
        }

        let saved = adapter.saved.iter_mut().map(|saved| (&mut saved.target, &saved.tensor));
        let updates = adapter.updates.iter_mut().map(|update| (&mut update.target, &update.left));
        let faults = updates.chain(saved).filter_map(|(target, tensor)| match self.find(target) {
            Some(found) => {
                *target = found.to_owned();
                None
            }
            None => Some(no_target(target, tensor)),
        });
        Error::all(faults.collect(), "tensors of the adapter have no target")?;
        if !self.is_gguf {
            self.orient(&mut adapter, places.as_ref())?;
        }
        self.vocabulary.share(&mut adapter);
        Ok(adapter)
    }

    fn find(&self, name: &str) -> Option<&str> {
        let stored = self.model.get(name).map(Tensor::name);
        let head = self.vocabulary.tied_head().filter(|head| unwrapped(head) == unwrapped(name));
        stored.or_else(|| *self.names.get(unwrapped(name))?).or(head)
    }

    /// Transposes the updates of the weights that a checkpoint has as `[in, out]`. peft goes by each
    /// module's class, and `fan_in_fan_out` only records the last one. So the flag decides only where
    /// neither the architecture nor any shape does.
    fn orient(&self, adapter: &mut Adapter, places: Option<&Places>) -> Result<()> {
        let is_linear =
            |update: &Update| update.is_embedding || self.vocabulary.is_head(&update.target);
        let by_shape = |update: &Update| {
            let [outputs, inputs] = update.shape();
            (outputs != inputs)
                .then_some(self.model.get(&update.target)?.shape == [inputs, outputs])
        };
        let by_others =
            adapter.updates.iter().filter(|update| !is_linear(update)).find_map(by_shape);
        let otherwise = by_others.unwrap_or(adapter.fan_in_fan_out);
        for update in &mut adapter.updates {
            let place = places.and_then(|places| places.of_hugging_face(unwrapped(&update.target)));
            let known = place.map(|(place, _)| place.is_transposed()).or_else(|| by_shape(update));
            if !is_linear(update) && known.unwrap_or(otherwise) {
                *update = update.clone().transposed()?;
            }
        }
        Ok(())
    }
}

/// `adapter` in GGUF's names and row order if it had a checkpoint's, and the other way round.
pub(super) fn cross(adapter: Adapter, places: &Places) -> Result<Adapter> {
    let to_gguf = !adapter.is_gguf;
    let locate = |target: &str, expert, tensor: &Tensor| -> Result<(&Place, String, Option<u64>)> {
        let found = match to_gguf {
            true => places.of_hugging_face(unwrapped(target)).map(|(p, e)| (p, p.gguf.clone(), e)),
            false => places.of_gguf(target).map(|place| (place, place.hugging_face(expert), None)),
        };
        found.ok_or_else(|| no_target(target, tensor))
    };
    let cross_update = |update: Update| {
        let (place, target, expert) = locate(&update.target, update.expert, &update.left)?;
        let lengths = match update.lengths {
            Some((lengths, Lines::Rows)) => Some((place.reorder(&lengths, to_gguf)?, Lines::Rows)),
            other => other,
        };
        Ok(Update {
            target,
            expert,
            left: place.reorder(&update.left, to_gguf)?,
            right: place.reorder_columns(&update.right, to_gguf)?,
            lengths,
            ..update
        })
    };
    let cross_saved = |saved: Saved| match locate(&saved.target, None, &saved.tensor)? {
        (place, target, None) => {
            Ok(Saved { target, tensor: place.carry(&saved.tensor, to_gguf)?, ..saved })
        }
        _ => {
            let error =
                Error::unsupported("lora.target", "one expert of a stack cannot be replaced");
            Err(error.with_hint("merge into the checkpoint").in_tensor(&saved.tensor.name))
        }
    };
    let mut faults = Vec::new();
    let updates = adapter.updates.into_iter().map(cross_update);
    let updates = updates.filter_map(|update| update.map_err(|e| faults.push(e)).ok()).collect();
    let saved = adapter.saved.into_iter().map(cross_saved);
    let saved = saved.filter_map(|saved| saved.map_err(|e| faults.push(e)).ok()).collect();
    Error::all(faults, "tensors of the adapter have no target")?;
    Ok(Adapter { is_gguf: to_gguf, updates, saved, ..adapter })
}

pub(super) fn no_target(target: &str, tensor: &Tensor) -> Error {
    let error = Error::new(ErrorKind::NotFound, format!("the base has no '{target}' for it"));
    error.with_rule("lora.target").with_hint(OTHER_BASE).in_tensor(&tensor.name)
}

fn names_differ(cause: Error) -> Error {
    cause.with_hint(
        "one of adapter and base has GGUF's names and the other a checkpoint's, so the base's \
         architecture must be known: name its folder, or merge into the form it was trained on",
    )
}
