//! Where single tensors go between a checkpoint and its GGUF, for adapters, which bring only some.

use std::collections::HashMap;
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

/// The places of a text model's tensors, whether it is a checkpoint or a mapped GGUF.
pub(crate) struct Places {
    mapping: Mapping,
    places: Vec<Place>,
    by_name: HashMap<String, usize>,
}

/// One target of a slot.
pub(crate) struct Place {
    pub gguf: String,
    /// In GGUF, outermost axis first.
    pub shape: Vec<u64>,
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
        let text = &mapping.parts[0];
        let slots = text
            .slots(model.tensors().len())?
            .into_iter()
            .chain((text.component.head != Head::None).then(|| text.head_slot()).transpose()?);
        let config = Arc::new(text.config.clone());
        let (mut places, mut by_name) = (Vec::new(), HashMap::new());
        for slot in slots
            .filter(|slot| slot.alternative.is_none() && !slot.sources.is_empty())
            .map(Arc::new)
        {
            for (gguf, shape) in slot.targets.iter().cloned() {
                by_name
                    .extend([&slot.sources[0].0, &gguf].map(|name| (name.clone(), places.len())));
                places.push(Place { gguf, shape, slot: slot.clone(), config: config.clone() });
            }
        }
        Ok(Self { mapping, places, by_name })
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
        Some(&self.places[*self.by_name.get(name)?]).filter(|place| place.gguf == name)
    }

    /// The place of a checkpoint's name without its prefixes, and the expert that it is in a stack.
    pub(crate) fn of_hugging_face(&self, name: &str) -> Option<(&Place, Option<u64>)> {
        let name = self.mapping.parts[0].rule_name(name);
        let numbered = name.split_once(".experts.").and_then(|(layer, rest)| {
            let (number, rest) = rest.split_once('.')?;
            Some((format!("{layer}.experts.@.{rest}"), Some(number.parse().ok()?)))
        });
        let (name, expert) = numbered.unwrap_or((name, None));
        let place = &self.places[*self.by_name.get(&name)?];
        (place.slot.sources[0].0 == name).then_some((place, expert))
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
    /// Its name in a checkpoint, without prefixes.
    pub(crate) fn hugging_face(&self, expert: Option<u64>) -> String {
        let name = &self.slot.sources[0].0;
        expert.map_or_else(|| name.clone(), |expert| name.replace('@', &expert.to_string()))
    }

    /// Whether a checkpoint has this weight as `[in, out]`.
    pub(crate) fn is_transposed(&self) -> bool {
        let is_transpose = |step: &Step| matches!(step.operation, Operation::Transpose);
        self.shape.len() == 2 && self.slot.steps.iter().any(is_transpose)
    }

    /// If the mapping splits or scales the rows of this weight: the GGUF's tensors, each with its
    /// share of an adapter's `left` factor.
    pub(crate) fn share_out(&self, left: &Tensor) -> Option<Result<Vec<(String, Tensor)>>> {
        let (steps, (_, shape)) = (&self.slot.steps, &self.slot.sources[0]);
        if steps.iter().all(Step::suits_adapters) || left.shape.first() != shape.first() {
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
        // A misfit is reported where the adapter meets the base.
        let fits = factor.shape.get(axis) == self.shape.get(axis);
        self.through(factor, to_gguf, |step| fits && step.reorders(axis))
    }

    /// The whole tensor as the other side has it.
    pub(crate) fn carry(&self, tensor: &Tensor, to_gguf: bool) -> Result<Tensor> {
        self.require(Step::suits_lone_tensors)?;
        let expected = if to_gguf { &self.slot.sources[0].1 } else { &self.shape };
        let acts = |step: &Step| !matches!(step.operation, Operation::Trim | Operation::Stack(_));
        if tensor.shape != *expected && self.slot.steps.iter().any(acts) {
            let message = format!("it is {:?}, but the base has {expected:?}", tensor.shape);
            return Err(Error::malformed("lora.shape", message).in_tensor(&tensor.name));
        }
        self.through(tensor, to_gguf, acts)
    }

    fn require(&self, suits: fn(&Step) -> bool) -> Result<()> {
        if self.slot.steps.iter().all(suits) {
            return Ok(());
        }
        let message = format!("a checkpoint and a GGUF differ too much in '{}'", self.gguf);
        let hint = "merge into the base that the adapter was made for";
        Err(Error::unsupported("lora.target", message).with_hint(hint))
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
