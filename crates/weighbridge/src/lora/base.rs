//! Putting an adapter in a base's terms: its names, its row order and its orientation.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use super::adapter::{Adapter, OTHER_BASE, Saved, Update};
use super::experts::{Experts, Target};
use super::kohya;
use super::rows::Rows;
use super::suffixed::EMBEDDINGS;
use super::vocabulary::Vocabulary;
use crate::arch::{Place, Places};
use crate::error::{Error, ErrorKind, Result};
use crate::families;
use crate::model::{Model, Notes, Tensor, abridged};
use crate::normalize::without_wrappers;
use crate::ops::Lines;

/// A module's path may start with these where the file's names do not, and the other way round.
const WRAPPERS: [&str; 6] =
    ["model.", "transformer.", "language_model.", "text_model.", "bert.", "roberta."];

/// Pieces of a module's path in transformers 5, and what checkpoints have for them.
const RENAMED: [(&str, &str); 2] =
    [(".mlp.", ".block_sparse_moe."), ("vision_tower.", "vision_tower.vision_model.")];
/// The parts of a multimodal model that its text model runs without.
const TOWERS: &str = "vision_tower vision_model visual vision_embedder embed_vision audio_tower \
                      embed_audio multi_modal_projector mm_projector";

/// Stored names by a key. `None` where a key stands for several tensors.
type Names<'a> = HashMap<Cow<'a, str>, Option<&'a str>>;

pub(super) struct Base<'a> {
    pub model: &'a Model,
    /// Whether it has GGUF's names, in whatever format.
    pub is_gguf: bool,
    pub vocabulary: Vocabulary,
    /// By [`unwrapped`] name.
    names: Names<'a>,
    /// By [`kohya::flat_name`].
    flat_names: OnceCell<Names<'a>>,
}

fn names_by<'a>(model: &'a Model, key: impl Fn(&'a str) -> Cow<'a, str>) -> Names<'a> {
    let mut names = Names::new();
    for name in model.tensors().iter().map(Tensor::name) {
        names.entry(key(name)).and_modify(|only| *only = None).or_insert(Some(name));
    }
    names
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
        let names = names_by(model, |name| match without_wrappers(name) {
            Cow::Borrowed(name) => unwrapped(name).into(),
            Cow::Owned(name) => unwrapped(&name).to_owned().into(),
        });
        let is_gguf = names.keys().any(|name| name.starts_with("blk.") || name == EMBEDDINGS);
        let vocabulary = Vocabulary::of(model, is_gguf)?;
        Ok(Self { model, is_gguf, vocabulary, names, flat_names: OnceCell::new() })
    }

    /// The tensor `name`, which may be a tied head that is not stored.
    pub(super) fn tensor(&self, name: &str) -> Result<Tensor> {
        let stored = self.vocabulary.stand_in(name).filter(|_| self.model.get(name).is_none());
        Ok(self.model.tensor(stored.unwrap_or(name))?.renamed(name))
    }

    /// `adapter` with every target a name that [`tensor`](Self::tensor) knows, and every product
    /// turned as that tensor is.
    pub(super) fn adopt(&self, mut adapter: Adapter, notes: &mut Notes) -> Result<Adapter> {
        leave_out_towers(&mut adapter, self.names.keys().map(|name| &**name), notes)?;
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
        let describe = |name: &str| {
            let tensor = self.model.get(self.find(name)?)?;
            Some((tensor.name().to_owned(), tensor.shape.clone(), tensor.dtype))
        };
        // Experts are placed from a checkpoint's names, which one side has before or after crossing.
        let experts = Experts { find: &describe, is_gguf: self.is_gguf };
        let mut placed = place_experts(&mut adapter, &experts)?;
        if let (Some(places), true) = (&places, crosses) {
            adapter = cross(adapter, places)?;
            placed.extend(place_experts(&mut adapter, &experts)?);
        }

        let is_flat = adapter.is_flat;
        let find =
            |name: &str| self.find(name).or_else(|| is_flat.then(|| self.find_flat(name))?);
        let faults = adapter.targets().filter_map(|(target, tensor)| match find(target) {
            Some(found) => {
                *target = found.to_owned();
                None
            }
            None => Some(no_target(target, tensor)),
        });
        Error::all(faults.collect(), "tensors of the adapter have no target")?;
        if !self.is_gguf && !is_flat {
            self.orient(&mut adapter, places.as_ref())?;
        }
        adapter.updates.append(&mut placed);
        self.vocabulary.share(&mut adapter);
        Ok(adapter)
    }

    fn find(&self, name: &str) -> Option<&str> {
        let stored = self.model.get(name).map(Tensor::name);
        let head = self.vocabulary.tied_head().filter(|head| unwrapped(head) == unwrapped(name));
        let by_key = |name: &str| *self.names.get(unwrapped(name))?;
        let mut renamed = RENAMED.iter().flat_map(|&(new, old)| [(new, old), (old, new)]);
        let by_renamed = || renamed.find_map(|(from, to)| by_key(&name.replacen(from, to, 1)));
        stored.or_else(|| by_key(name)).or(head).or_else(by_renamed)
    }

    fn find_flat(&self, name: &str) -> Option<&str> {
        let flatten = || names_by(self.model, |name| kohya::flat_name(name).into());
        *self.flat_names.get_or_init(flatten).get(&*kohya::flat_name(name))?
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

/// Leaves out the changes to parts of a model that a base with these [`unwrapped`] names lacks.
pub(super) fn leave_out_towers<'a>(
    adapter: &mut Adapter,
    names: impl Iterator<Item = &'a str>,
    notes: &mut Notes,
) -> Result<()> {
    let (mut roots, mut has_text_encoder) = (HashSet::new(), false);
    for name in names {
        roots.extend(name.split('.').next());
        has_text_encoder |= adapter.is_flat
            && ["text_model.", "encoder.layers.", "encoder.block."]
                .iter()
                .any(|it| name.contains(it));
    }
    let (is_flat, mut left_out) = (adapter.is_flat, Vec::new());
    // A base may have a tower under another name than the adapter's.
    let is_text_only = !TOWERS.split(' ').any(|tower| roots.contains(tower));
    let mut stays = |target: &String| {
        let root = unwrapped(target).split('.').next().unwrap_or_default();
        let is_absent = (is_text_only && TOWERS.split(' ').any(|tower| tower == root))
            || (is_flat && !has_text_encoder && kohya::is_in_text_encoder(target));
        left_out.extend(is_absent.then(|| target.clone()));
        !is_absent
    };
    adapter.updates.retain(|update| stays(&update.target));
    adapter.saved.retain(|saved| stays(&saved.target));
    if left_out.is_empty() {
        return Ok(());
    }
    let names = abridged(&Vec::from_iter(left_out.iter().map(String::as_str)), "tensors");
    if adapter.targets().next().is_none() {
        let message = format!("it changes only parts that the base lacks: {names}");
        return Err(Error::malformed("lora.target", message).with_hint(OTHER_BASE));
    }
    notes.push(format!("left out the adapter's changes to parts that the base lacks: {names}"));
    Ok(())
}

/// Takes the updates of experts out of an `adapter` with a checkpoint's names, and gives them in
/// the terms of `experts`.
pub(super) fn place_experts(adapter: &mut Adapter, experts: &Experts) -> Result<Vec<Update>> {
    let (mut placed, counts) = (Vec::new(), HashMap::<_, _>::from_iter(adapter.stacks.clone()));
    for update in std::mem::take(&mut adapter.updates) {
        match Target::of(&update, counts.get(&update.target).copied()) {
            Some(target) => placed.extend(experts.place(&target, update)?),
            None => adapter.updates.push(update),
        }
    }
    Ok(placed)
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
        let may_share = to_gguf && update.lengths.is_none();
        if let Some(shares) = may_share.then(|| place.share_out(&update.left)).flatten() {
            let share = |(target, left)| Update { target, left, ..update.clone() };
            return Ok(shares?.into_iter().map(share).collect());
        }
        let lengths = match update.lengths {
            Some((lengths, Lines::Rows)) => Some((place.reorder(&lengths, to_gguf)?, Lines::Rows)),
            other => other,
        };
        Ok(vec![Update {
            target,
            expert,
            left: place.reorder(&update.left, to_gguf)?,
            right: place.reorder_columns(&update.right, to_gguf)?,
            lengths,
            ..update
        }])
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
    // No family reorders the rows or columns of its embeddings or its head.
    let cross_rows = |rows: Rows| match locate(&rows.target, None, &rows.tensor)? {
        (_, target, _) if !target.contains("blk.") => Ok(Rows { target, ..rows }),
        _ => Err(no_target(&rows.target, &rows.tensor)),
    };
    let rows = adapter.rows.into_iter().map(cross_rows).collect::<Result<_>>()?;
    let mut faults = Vec::new();
    let updates = adapter.updates.into_iter().map(cross_update);
    let updates =
        updates.filter_map(|update| update.map_err(|e| faults.push(e)).ok()).flatten().collect();
    let saved = adapter.saved.into_iter().map(cross_saved);
    let saved = saved.filter_map(|saved| saved.map_err(|e| faults.push(e)).ok()).collect();
    Error::all(faults, "tensors of the adapter have no target")?;
    Ok(Adapter { is_gguf: to_gguf, updates, saved, rows, ..adapter })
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
