//! Where single tensors go between a checkpoint and its GGUF, for adapters, which bring only some.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::config::Config;
use super::family::{Head, Registry};
use super::keys::KeyReader;
use super::mapping::{Mapping, Options, is_mapped};
use super::operation::{Operation, Step};
use super::slots::Slot;
use crate::error::{Error, Result};
use crate::model::{Losses, Metadata, Model, Tensor};
use crate::tokenizer;

/// A component's index, and what its rules call a tensor.
type RuleName = (usize, String);

/// The places of a text model's tensors, whether it is a checkpoint or a mapped GGUF.
pub(crate) struct Places {
    mapping: Mapping,
    places: Vec<Place>,
    by_gguf: HashMap<String, usize>,
    /// One place for each slot that reads a tensor.
    by_source: HashMap<RuleName, Vec<usize>>,
    /// A checkpoint's own names. Of a stack's pieces, only the first is sure to be here.
    stored: HashMap<RuleName, String>,
    towers: HashSet<String>,
}

/// One target of a slot.
pub(crate) struct Place {
    pub gguf: String,
    /// In GGUF, outermost axis first.
    pub shape: Vec<u64>,
    part: usize,
    /// A GGUF's keys need not tell by how much its tensors were scaled.
    has_unknown_scale: bool,
    slot: Arc<Slot>,
    config: Arc<Config>,
}

impl Places {
    pub(crate) fn of(registry: &'static Registry, model: &Model) -> Result<Self> {
        let mapping = match is_mapped(model) {
            true => Mapping::of_gguf(
                registry,
                model,
                KeyReader::new(&model.metadata, &Default::default()),
            )?,
            false => Mapping::of_checkpoint(registry, model)?,
        };
        let (mut stored, mut towers) = (HashMap::new(), HashSet::new());
        if !is_mapped(model) {
            let (text, others) = mapping.text_and_towers(model);
            stored.extend(text.iter().map(|it| (mapping.locate(&it.name), it.name().to_owned())));
            towers.extend(others.iter().map(|tensor| tensor.name().to_owned()));
        }
        let (places, by_gguf, by_source) = Default::default();
        let mut all = Self { mapping, places, by_gguf, by_source, stored, towers };
        for part in 0..all.mapping.parts.len() {
            let own = &all.mapping.parts[part];
            let mut slots = own.slots(model.tensors().len())?;
            slots.extend((own.component.head != Head::None).then(|| own.head_slot()).transpose()?);
            slots.retain(|slot| !slot.sources.is_empty());
            slots.sort_by_key(|slot| slot.alternative.is_some());
            let config = Arc::new(own.config.clone());
            slots.into_iter().for_each(|slot| all.add(model, part, slot.into(), &config));
        }
        Ok(all)
    }

    /// Alternatives must come last, since one that is in use replaces the others.
    fn add(&mut self, model: &Model, part: usize, slot: Arc<Slot>, config: &Arc<Config>) {
        let first = self.stored.get(&(part, slot.sources[0].0.replace('@', "0")));
        let first = first.and_then(|name| model.get(name));
        let is_there = match is_mapped(model) {
            true => slot.targets.iter().all(|target| model.get(&target.0).is_some()),
            false => first.is_some(),
        };
        let replaces = slot.alternative.zip(first).is_some_and(|(recognises, it)| recognises(it));
        for (name, _) in slot.sources.iter().filter(|_| !slot.targets.is_empty()) {
            let readers = self.by_source.entry((part, name.clone())).or_default();
            if replaces {
                readers.retain(|&at| slot.targets.iter().all(|it| it.0 != self.places[at].gguf));
            }
            if slot.alternative.is_none() || replaces || (is_mapped(model) && readers.is_empty()) {
                readers.push(self.places.len());
            }
        }
        let scales = |step: &Step| matches!(step.operation, Operation::ScaleBy(_));
        let has_unknown_scale = is_mapped(model) && slot.steps.iter().any(scales);
        for (gguf, shape) in slot.targets.iter().cloned() {
            if slot.alternative.is_none() && (is_there || !self.by_gguf.contains_key(&gguf)) {
                self.by_gguf.insert(gguf.clone(), self.places.len());
            }
            let (slot, config) = (slot.clone(), config.clone());
            self.places.push(Place { gguf, shape, part, has_unknown_scale, slot, config });
        }
    }

    /// `general.architecture`.
    pub(crate) fn architecture(&self) -> &'static str {
        self.mapping.family.name
    }

    /// Whether llama.cpp would use an output matrix that differs from the embeddings.
    pub(crate) fn can_untie(&self) -> bool {
        matches!(self.mapping.parts[0].component.head, Head::UnlessTied | Head::Always)
    }

    /// The place of a GGUF name.
    pub(crate) fn of_gguf(&self, name: &str) -> Option<&Place> {
        Some(&self.places[*self.by_gguf.get(name)?])
    }

    /// The places of a checkpoint's name, and the piece that it is in a stack.
    pub(crate) fn of_hugging_face(&self, name: &str) -> Option<(Vec<&Place>, Option<u64>)> {
        let (part, name) = self.mapping.locate(name);
        let readers = |name: String| {
            let found = self.by_source.get(&(part, name)).filter(|found| !found.is_empty())?;
            Some(Vec::from_iter(found.iter().map(|&at| &self.places[at])))
        };
        let as_piece = |(at, _)| {
            let (number, rest) = name[at + 1..].split_once('.')?;
            let number = number.parse().ok()?;
            Some((readers(format!("{}.@.{rest}", &name[..at]))?, Some(number)))
        };
        let whole = readers(name.clone()).map(|found| (found, None));
        whole.or_else(|| name.rmatch_indices('.').find_map(as_piece))
    }

    /// The name of `place` in the checkpoint, or in the one that a GGUF converts back to.
    pub(crate) fn hugging_face(&self, place: &Place, expert: Option<u64>) -> String {
        let name = &place.slot.sources[0].0;
        let name = expert.map_or_else(|| name.clone(), |it| name.replace('@', &it.to_string()));
        let stored = self.stored.get(&(place.part, name.clone())).cloned();
        stored.unwrap_or_else(|| self.mapping.parts[place.part].saved_name(&name))
    }

    /// The config's `model_type` and class, and the names and shapes of the tensors, in the
    /// checkpoint that a GGUF converts back to. Stacks are left out.
    pub(crate) fn checkpoint(&self) -> (serde_json::Value, Vec<(String, &[u64])>) {
        let family = self.mapping.family;
        let config = serde_json::json!({
            "model_type": family.components[0].model_type,
            "architectures": family.classes,
        });
        let mut tensors = Vec::new();
        for place in self.by_gguf.values().map(|&at| &self.places[at]) {
            let part = &self.mapping.parts[place.part];
            let sources = place.slot.sources.iter().filter(|source| !source.0.contains('@'));
            tensors.extend(sources.map(|(name, shape)| (part.saved_name(name), &shape[..])));
        }
        tensors.sort();
        tensors.dedup();
        (config, tensors)
    }

    /// Whether the GGUF does without a checkpoint's tensor `name`, such as a tower's or a pooler's.
    pub(crate) fn leaves_out(&self, name: &str) -> bool {
        let (part, own) = self.mapping.locate(name);
        let unused = self.mapping.parts[part].component.unused;
        self.towers.contains(name) || unused.iter().any(|piece| own.contains(piece))
    }

    /// Whether it is an encoder-decoder, or the encoder of one.
    pub(crate) fn has_encoder_stack(&self) -> bool {
        self.by_gguf.keys().any(|name| name.starts_with("enc."))
    }

    /// The `tokenizer.*` keys that the side files of `folder` give to `model`, the mapped GGUF of
    /// these places, when it has `rows` embeddings.
    pub(crate) fn tokenizer_keys(
        mut self,
        model: &mut Model,
        folder: &Model,
        rows: u64,
        options: &Options,
    ) -> Result<Metadata> {
        let settings = &mut self.mapping.parts[0].config.settings;
        settings.set("vocab_size", rows);
        for id in ["bos_token_id", "eos_token_id"] {
            settings.set(id, model.metadata.unsigned(&format!("tokenizer.ggml.{id}")));
        }
        // Training adds tokens. It does not change how text is split.
        let is_bpe = model.metadata.string("tokenizer.ggml.model") == Some("gpt2");
        let own = model.metadata.string("tokenizer.ggml.pre").filter(|_| is_bpe);
        let pre = options.pre_tokenizer.as_deref().or(own);
        let (mut keys, mut losses) = (Metadata::new(), Losses::default());
        tokenizer::write(folder, &self.mapping.tokenizer_target(pre)?, &mut keys, &mut losses)?;
        model.notes.append(losses.settle(&options.allow_loss)?);
        Ok(keys)
    }
}

impl Place {
    /// Whether a checkpoint has this module's weight as `[in, out]`.
    pub(crate) fn is_transposed(&self) -> bool {
        self.shape.len() == 2 && self.transposes() && self.is_module()
    }

    /// Whether its steps lead from one tensor to it, with known factors.
    fn is_traceable(&self) -> bool {
        self.slot.sources.len() == 1 && !self.has_unknown_scale
    }

    fn transposes(&self) -> bool {
        self.slot.steps.iter().any(|step| matches!(step.operation, Operation::Transpose))
    }

    /// A pair for a bare parameter has that parameter's axes, whatever they mean.
    fn is_module(&self) -> bool {
        self.slot.sources[0].0.ends_with(".weight")
    }

    /// Fails if the mapping does more to these experts than undo the way that they are stored.
    pub(crate) fn require_plain_experts(&self) -> Result<()> {
        use Operation::{Concatenate, Interleave, Reshape, Split, Stack, Transpose};
        self.require(|step| {
            let operation = step.operation;
            matches!(operation, Stack(_) | Concatenate(_) | Split(..) | Reshape(_))
                || matches!(operation, Transpose | Interleave { .. })
        })
    }

    /// If the mapping splits or scales the rows of this weight: the GGUF's tensors, each with its
    /// share of an adapter's `left` factor.
    pub(crate) fn share_out(&self, left: &Tensor) -> Option<Result<Vec<(String, Tensor)>>> {
        let (steps, (_, shape)) = (&self.slot.steps, &self.slot.sources[0]);
        if steps.iter().all(Step::suits_adapters)
            || left.shape.first() != shape.first()
            || !self.is_traceable()
        {
            return None;
        }
        let mut factors = vec![left.clone()];
        for step in steps {
            match step.on_rows(&factors, &self.config)? {
                Ok(next) => factors = next,
                Err(error) => return Some(Err(error)),
            }
        }
        Some(Ok(self.slot.targets.iter().map(|target| target.0.clone()).zip(factors).collect()))
    }

    /// `rows`, which has one for each of the weight's outputs, in the other side's order.
    pub(crate) fn reorder(&self, rows: &Tensor, to_gguf: bool) -> Result<Tensor> {
        self.reorder_axis(rows, 0, to_gguf)
    }

    /// Likewise for `columns`, a matrix with one column for each of the weight's inputs.
    pub(crate) fn reorder_columns(&self, columns: &Tensor, to_gguf: bool) -> Result<Tensor> {
        self.reorder_axis(columns, 1, to_gguf)
    }

    fn reorder_axis(&self, factor: &Tensor, axis: usize, to_gguf: bool) -> Result<Tensor> {
        self.require(Step::suits_adapters)?;
        if !self.is_traceable() || (self.transposes() && !self.is_module()) {
            return Err(self.differs());
        }
        // A misfit is reported where the adapter meets the base.
        let matrix = &self.shape[self.shape.len().saturating_sub(2)..];
        let fits = factor.shape.get(axis) == matrix.get(axis);
        self.through(factor, to_gguf, |step| fits && step.reorders(axis))
    }

    /// The whole tensor as the other side has it.
    pub(crate) fn carry(&self, tensor: &Tensor, to_gguf: bool) -> Result<Tensor> {
        self.require(Step::suits_lone_tensors)?;
        if !self.is_traceable() {
            return Err(self.differs());
        }
        let expected = if to_gguf { &self.slot.sources[0].1 } else { &self.shape };
        let acts = |step: &Step| !matches!(step.operation, Operation::Trim | Operation::Stack(_));
        if tensor.shape != *expected && self.slot.steps.iter().any(acts) {
            let message = format!("it is {:?}, but the base has {expected:?}", tensor.shape);
            return Err(Error::malformed("lora.shape", message).in_tensor(&tensor.name));
        }
        self.through(tensor, to_gguf, acts)
    }

    fn require(&self, suits: fn(&Step) -> bool) -> Result<()> {
        if self.slot.steps.iter().all(suits) { Ok(()) } else { Err(self.differs()) }
    }

    fn differs(&self) -> Error {
        let message = format!("a checkpoint and a GGUF differ too much in '{}'", self.gguf);
        let hint = "merge into the base that the adapter was made for";
        Error::unsupported("lora.target", message).with_hint(hint)
    }

    fn through(
        &self,
        tensor: &Tensor,
        to_gguf: bool,
        takes: impl Fn(&Step) -> bool,
    ) -> Result<Tensor> {
        let mut steps = self.slot.steps.iter().filter(|step| takes(step));
        let carry = |tensor: Tensor, step: &Step| step.change(&tensor, 0, &self.config, to_gguf);
        match to_gguf {
            true => steps.try_fold(tensor.clone(), carry),
            false => steps.try_rfold(tensor.clone(), carry),
        }
    }
}
