//! Putting an adapter in a base's terms: its names, its row order and its orientation.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use super::adapter::{Adapter, OTHER_BASE, Saved, Update};
use super::experts::{Experts, Target};
use super::kohya;
use super::loading::Loading;
use super::rows::Rows;
use super::suffixed::EMBEDDINGS;
use super::vocabulary::Vocabulary;
use crate::arch::{Place, Places};
use crate::error::{Error, ErrorKind, Result};
use crate::families;
use crate::model::{Model, Notes, Tensor, Type, abridged};
use crate::normalize::without_wrappers;
use crate::ops::Lines;

/// A module's path may start with these where the file's names do not, and the other way round.
const WRAPPERS: [&str; 10] = [
    "model.",
    "transformer.",
    "language_model.",
    "text_model.",
    "thinker.",
    "backbone.",
    "gpt_neox.",
    "bert.",
    "roberta.",
    "distilbert.",
];

/// Pieces of a module's path in transformers 5, and what checkpoints have for them. These serve
/// the classes that [`Loading`] does not know.
const RENAMED: [(&str, &str); 2] =
    [(".mlp.", ".block_sparse_moe."), ("vision_tower.", "vision_tower.vision_model.")];
/// Pieces of the names of a multimodal model's parts that its text model runs without.
const TOWERS: &str = "vision visual audio projector connector merger aligner perception vqmodel \
                      generation_ tokenizer_encoder timestamp talker code2wav";
/// The architecture whose loaded experts are `[experts, in, out]` without peft knowing it.
const TRANSPOSED_EXPERTS: &str = "llama4";

/// Stored names by a key. `None` where a key stands for several tensors.
type Names<'a> = HashMap<Cow<'a, str>, Option<&'a str>>;

pub(super) struct Base<'a> {
    pub model: &'a Model,
    /// Whether it has GGUF's names, in whatever format.
    pub is_gguf: bool,
    pub vocabulary: Vocabulary,
    /// If its architecture is a known one.
    pub places: Option<Places>,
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
        let places = families::places(model).ok();
        let vocabulary = Vocabulary::of(model, is_gguf, places.as_ref())?;
        Ok(Self { model, is_gguf, vocabulary, places, names, flat_names: OnceCell::new() })
    }

    /// The tensor `name`, which may be a tied head that is not stored.
    pub(super) fn tensor(&self, name: &str) -> Result<Tensor> {
        let stored = self.vocabulary.stand_in(name).filter(|_| self.model.get(name).is_none());
        Ok(self.model.tensor(stored.unwrap_or(name))?.renamed(name))
    }

    /// Its places, or why it has none.
    pub(super) fn known_places(&self) -> Result<&Places> {
        let cause = || families::places(self.model).err().unwrap_or_else(Adapter::empty);
        self.places.as_ref().ok_or_else(cause)
    }

    /// How transformers loads it, or the checkpoint that it converts back to.
    pub(super) fn loading(&self) -> Result<Loading> {
        if let (Some(places), true) = (&self.places, self.is_gguf) {
            let (config, tensors) = places.checkpoint();
            return Ok(Loading::new(config, tensors.iter().map(|(name, shape)| (&**name, *shape))));
        }
        let tensors = self.model.tensors().iter().map(|tensor| (tensor.name(), &tensor.shape[..]));
        Ok(Loading::new(self.model.config()?.unwrap_or_default(), tensors))
    }

    /// `adapter`, which has a checkpoint's names, with those of this model as a GGUF. That has no
    /// towers.
    pub(super) fn to_gguf(&self, mut adapter: Adapter, notes: &mut Notes) -> Result<Adapter> {
        let places = self.known_places().map_err(names_differ)?;
        // transformers and GGUF hold experts alike, however the checkpoint stores them.
        let find = |name: &str| match self.is_gguf {
            true => self.describe(name),
            false => places.of_gguf(name).map(|it| (it.gguf.clone(), it.shape.clone(), Type::F32)),
        };
        let is_in_tower = |it: &str| is_tower(root_of(it)) && places_of(places, it).is_none();
        let mut left_out = take_targets(&mut adapter, is_in_tower);
        if places.architecture() == TRANSPOSED_EXPERTS {
            for update in adapter.updates.iter_mut().filter(|update| update.expert.is_some()) {
                *update = update.clone().transposed()?;
            }
        }
        let placed = place_experts(&mut adapter, &Experts { find: &find, is_gguf: true })?;
        let mut stacks = placed.iter().filter_map(|update| places.of_gguf(&update.target));
        stacks.try_for_each(Place::require_plain_experts)?;

        adapter.stacks.clear();
        let converted = self.loading()?.undo(&mut adapter, |_| false)?;
        adapter.updates.extend(converted);
        for (target, _) in adapter.targets().filter(|_| !self.is_gguf) {
            *target = self.find(target).unwrap_or(target).to_owned();
        }
        left_out.extend(take_targets(&mut adapter, |target| places.leaves_out(target)));
        let mut adapter = cross(adapter, places)?;
        adapter.updates.extend(placed);
        let is_all = adapter.targets().next().is_none();
        note_left_out(&left_out, is_all, notes).map(|()| adapter)
    }

    /// Gemma 4 multiplies each expert's output by a learned factor, and llama.cpp adds a pair after
    /// that. So a GGUF adapter has it in its products. `apply` gives an update's new scale from
    /// its own and that factor.
    pub(super) fn follow_expert_factors(
        &self,
        updates: &mut [Update],
        apply: fn(f32, f32) -> f32,
    ) -> Result<()> {
        if self.architecture() != Some("gemma4") {
            return Ok(());
        }
        for stack in updates.chunk_by_mut(|one, other| one.target == other.target) {
            let Some(layer) = stack[0].target.strip_suffix(".ffn_down_exps.weight") else {
                continue;
            };
            let name = format!("{layer}.ffn_down_exps.scale");
            let stored = self.places.as_ref().filter(|_| !self.is_gguf);
            let stored =
                stored.and_then(|places| Some(places.hugging_face(places.of_gguf(&name)?, None)));
            let Some(factors) = self.model.get(&stored.unwrap_or(name)) else { continue };
            let factors = factors.to_f32()?;
            for update in stack {
                let factor = update.expert.and_then(|expert| factors.get(expert as usize));
                update.scale = apply(update.scale, factor.copied().unwrap_or(1.0));
            }
        }
        Ok(())
    }

    fn architecture(&self) -> Option<&str> {
        let own = self.model.metadata.string("general.architecture");
        own.or(self.places.as_ref().map(Places::architecture))
    }

    fn describe(&self, name: &str) -> Option<(String, Vec<u64>, Type)> {
        let tensor = self.model.get(self.find(name)?)?;
        Some((tensor.name().to_owned(), tensor.shape.clone(), tensor.dtype))
    }

    /// `adapter` with every target a name that [`tensor`](Self::tensor) knows, and every product
    /// turned as that tensor is.
    pub(super) fn adopt(&self, mut adapter: Adapter, notes: &mut Notes) -> Result<Adapter> {
        let (places, crosses) = match adapter.is_gguf == self.is_gguf {
            true => (self.places.as_ref(), false),
            false => (Some(self.known_places().map_err(names_differ)?), true),
        };
        if let Some((made_for, own)) = adapter.architecture.as_deref().zip(self.architecture())
            && made_for != own
        {
            let message = format!("it was made for {made_for}, and the base is {own}");
            return Err(Error::malformed("lora.target", message).with_hint(OTHER_BASE));
        }
        for (name, experts) in &adapter.stacks {
            let place = places.and_then(|places| places.of_gguf(name));
            let shape = self.model.get(name).map(|stack| &stack.shape).or(place.map(|p| &p.shape));
            if let Some(shape) = shape.filter(|shape| shape.first() != Some(experts)) {
                let message = format!("it is {shape:?}, and the adapter has {experts} experts");
                return Err(Error::malformed("lora.shape", message)
                    .with_hint(OTHER_BASE)
                    .in_tensor(name));
            }
        }
        if adapter.is_gguf {
            let without = |scale, factor: f32| if factor == 0.0 { 0.0 } else { scale / factor };
            self.follow_expert_factors(&mut adapter.updates, without)?;
        }
        let (has_loaded_names, mut converted) = (!adapter.is_gguf && !adapter.is_flat, Vec::new());
        match places.filter(|_| crosses) {
            Some(_) if self.is_gguf => adapter = self.to_gguf(adapter, notes)?,
            Some(places) => adapter = cross(adapter, places)?,
            None => {
                if has_loaded_names {
                    let has = |name: &str| self.model.get(name).is_some();
                    converted = self.loading()?.undo(&mut adapter, has)?;
                }
                let left_out = self.take_absent_parts(&mut adapter);
                let is_all = adapter.targets().next().is_none() && converted.is_empty();
                note_left_out(&left_out, is_all, notes)?;
            }
        }
        let experts = Experts { find: &|name| self.describe(name), is_gguf: self.is_gguf };
        let mut placed = place_experts(&mut adapter, &experts)?;
        if let Some(absent) = converted.iter().find(|it| self.model.get(&it.target).is_none()) {
            return Err(no_target(&absent.target, &absent.left));
        }
        placed.append(&mut converted);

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
            self.orient(&mut adapter, places)?;
        }
        adapter.updates.append(&mut placed);
        self.vocabulary.share(&mut adapter);
        Ok(adapter)
    }

    /// Takes out the changes to parts of a model that this one lacks, and gives their targets.
    fn take_absent_parts(&self, adapter: &mut Adapter) -> Vec<String> {
        let (is_flat, encoders) =
            (adapter.is_flat, ["text_model.", "encoder.layers.", "encoder.block."]);
        let has_text_encoder =
            is_flat && self.names.keys().any(|name| encoders.iter().any(|it| name.contains(it)));
        // A base may have a tower under another name than the adapter's.
        let roots = HashSet::<_>::from_iter(self.names.keys().map(|name| root_of(name)));
        let is_text_only = !roots.into_iter().any(is_tower);
        take_targets(adapter, |target| {
            (is_text_only && is_tower(root_of(target)) && self.find(target).is_none())
                || (is_flat && !has_text_encoder && kohya::is_in_text_encoder(target))
        })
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
            let place = places.and_then(|places| places_of(places, &update.target));
            let known = place.map(|(own, _)| own[0].is_transposed()).or_else(|| by_shape(update));
            if !is_linear(update) && known.unwrap_or(otherwise) {
                *update = update.clone().transposed()?;
            }
        }
        Ok(())
    }
}

fn root_of(name: &str) -> &str {
    unwrapped(name).split('.').next().unwrap_or_default()
}

fn is_tower(root: &str) -> bool {
    TOWERS.split(' ').any(|piece| root.contains(piece))
}

/// The places of a checkpoint's `name`, which may have other wrappers than the family's.
pub(super) fn places_of<'a>(
    places: &'a Places,
    name: &str,
) -> Option<(Vec<&'a Place>, Option<u64>)> {
    places.of_hugging_face(name).or_else(|| places.of_hugging_face(unwrapped(name)))
}

/// Takes out the changes to some targets, and gives those.
fn take_targets(adapter: &mut Adapter, is_taken: impl Fn(&str) -> bool) -> Vec<String> {
    let updates = adapter.updates.extract_if(.., |it| is_taken(&it.target)).map(|it| it.target);
    let saved = adapter.saved.extract_if(.., |it| is_taken(&it.target)).map(|it| it.target);
    updates.chain(saved).collect()
}

fn note_left_out(left_out: &[String], is_all: bool, notes: &mut Notes) -> Result<()> {
    if left_out.is_empty() {
        return Ok(());
    }
    let names = abridged(&Vec::from_iter(left_out.iter().map(String::as_str)), "tensors");
    if is_all {
        let message = format!("it changes only parts that the base lacks: {names}");
        return Err(Error::malformed("lora.target", message).with_hint(OTHER_BASE));
    }
    notes.push(format!("left out the adapter's changes to parts that the base lacks: {names}"));
    Ok(())
}

/// Takes the updates of experts out of an `adapter` with a checkpoint's names, and gives them in
/// the terms of `experts`.
fn place_experts(adapter: &mut Adapter, experts: &Experts) -> Result<Vec<Update>> {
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
fn cross(adapter: Adapter, places: &Places) -> Result<Adapter> {
    let to_gguf = !adapter.is_gguf;
    // Several slots may read one tensor of a checkpoint.
    let locate = |target: &str, expert, tensor: &Tensor| -> Result<Vec<(&Place, String, _)>> {
        let found = match to_gguf {
            true => places_of(places, target).map(|(all, piece)| {
                Vec::from_iter(all.into_iter().map(|it| (it, it.gguf.clone(), piece.or(expert))))
            }),
            false => {
                places.of_gguf(target).map(|it| vec![(it, places.hugging_face(it, expert), None)])
            }
        };
        found.ok_or_else(|| no_target(target, tensor))
    };
    let cross_to = |update: Update,
                    (place, target, expert): (&Place, String, Option<u64>)|
     -> Result<Vec<Update>> {
        let may_share = to_gguf && update.lengths.is_none();
        if let Some(shares) = may_share.then(|| place.share_out(&update.left)).flatten() {
            let share = |(target, left)| Update { target, left, expert, ..update.clone() };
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
    let cross_update = |update: Update| {
        let found = locate(&update.target, update.expert, &update.left)?;
        let crossed = found.into_iter().map(|found| cross_to(update.clone(), found));
        let crossed = crossed.collect::<Result<Vec<_>>>();
        crossed.map(|all| all.concat()).map_err(|error| error.in_tensor(&update.left.name))
    };
    let cross_saved = |saved: Saved| match &locate(&saved.target, None, &saved.tensor)?[..] {
        [(place, target, None)] => Ok(Saved {
            target: target.clone(),
            tensor: place.carry(&saved.tensor, to_gguf)?,
            ..saved
        }),
        _ => {
            let error =
                Error::unsupported("lora.target", "a GGUF has it in pieces, or as part of a stack");
            Err(error.with_hint("merge into the checkpoint").in_tensor(&saved.tensor.name))
        }
    };
    // No family reorders the rows of its embeddings or its head.
    let cross_rows = |rows: Rows| match &locate(&rows.target, None, &rows.tensor)?[..] {
        [(place, target, _)] if !target.contains("blk.") => {
            let tensor = place.reorder_columns(&rows.tensor, to_gguf)?;
            Ok(Rows { target: target.clone(), tensor, ..rows })
        }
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
