//! Where single tensors go between a checkpoint and its GGUF, for adapters, which bring only some.

use std::collections::HashMap;

use super::config::Config;
use super::dim::Dim;
use super::family::Head;
use super::row::Change;
use super::{Options, changes, slots, tokenizer};
use crate::error::{Error, Result};
use crate::model::{Losses, Metadata, Model, Tensor};
use crate::ops;

/// The places of one model's tensors, whether it is a checkpoint or a mapped GGUF.
pub(crate) struct Places {
    config: Config,
    places: Vec<Place>,
    by_name: HashMap<String, usize>,
}

pub(crate) struct Place {
    /// Without the family's base prefix. `@` stands for an expert.
    hugging_face: String,
    pub gguf: String,
    /// In GGUF, outermost axis first.
    pub shape: Vec<u64>,
    change: Change,
    head_size: u64,
}

impl Places {
    pub(crate) fn of(model: &Model) -> Result<Self> {
        let config = match super::is_mapped(model) {
            true => {
                let architecture = model.metadata.string(super::ARCHITECTURE).unwrap_or_default();
                let (metadata, asked) = (&model.metadata, &Default::default());
                super::config_of_gguf(model, super::KeyReader { architecture, metadata, asked })?
            }
            false => Config::read(model)?,
        };
        let head_size = config.dim(Dim::HeadSize)?;
        let mut slots = slots::of_body(&config, model.tensors().len())?;
        slots.push(slots::of_head(&config)?);
        let places = Vec::from_iter(slots.into_iter().map(|slot| {
            let slots::Slot { hugging_face, gguf, shape, change, .. } = slot;
            Place { hugging_face, gguf, shape, change, head_size }
        }));
        let names = places.iter().enumerate().flat_map(|(index, place)| {
            [(place.hugging_face.clone(), index), (place.gguf.clone(), index)]
        });
        Ok(Self { config, by_name: names.collect(), places })
    }

    /// `general.architecture`.
    pub(crate) fn architecture(&self) -> &'static str {
        self.config.family.name
    }

    /// Whether llama.cpp would use an output matrix that differs from the embeddings.
    pub(crate) fn can_untie(&self) -> bool {
        matches!(self.config.family.head, Head::UnlessTied | Head::Always)
    }

    /// The place of a GGUF name.
    pub(crate) fn of_gguf(&self, name: &str) -> Option<&Place> {
        Some(&self.places[*self.by_name.get(name)?]).filter(|place| place.gguf == name)
    }

    /// The place of a checkpoint's name without its prefixes, and the expert that it is in a stack.
    pub(crate) fn of_hugging_face(&self, name: &str) -> Option<(&Place, Option<u64>)> {
        let renames = self.config.family.renames.iter();
        let name = renames.fold(name.to_owned(), |name, (from, to)| name.replace(from, to));
        let numbered = name.split_once(".experts.").and_then(|(layer, rest)| {
            let (number, rest) = rest.split_once('.')?;
            Some((format!("{layer}.experts.@.{rest}"), Some(number.parse().ok()?)))
        });
        let (name, expert) = numbered.unwrap_or((name, None));
        let place = &self.places[*self.by_name.get(&name)?];
        (place.hugging_face == name).then_some((place, expert))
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
        self.config.settings.set("vocab_size", rows);
        for id in ["bos_token_id", "eos_token_id"] {
            self.config.settings.set(id, model.metadata.unsigned(&format!("tokenizer.ggml.{id}")));
        }
        // Training adds tokens. It does not change how text is split.
        let pre = options.pre_tokenizer.as_deref().or(model.metadata.string("tokenizer.ggml.pre"));
        let (mut keys, mut losses) = (Metadata::new(), Losses::default());
        tokenizer::write(folder, &self.config.tokenizer_target(pre)?, &mut keys, &mut losses)?;
        model.notes.append(losses.settle(&options.allow_loss)?);
        Ok(keys)
    }
}

impl Place {
    /// Its name in a checkpoint, without prefixes.
    pub(crate) fn hugging_face(&self, expert: Option<u64>) -> String {
        match expert {
            Some(expert) => self.hugging_face.replace('@', &expert.to_string()),
            None => self.hugging_face.clone(),
        }
    }

    /// Whether a checkpoint has this weight as `[in, out]`.
    pub(crate) fn is_transposed(&self) -> bool {
        self.change == Change::Transposed
    }

    /// `rows`, which has one for each of the weight's outputs, in the other side's order.
    pub(crate) fn reorder(&self, rows: &Tensor, to_gguf: bool) -> Result<Tensor> {
        match self.change {
            Change::Rotary if rows.shape.is_empty() => Ok(rows.clone()),
            Change::Rotary if to_gguf => changes::pair_rotary(rows, self.head_size),
            Change::Rotary => changes::unpair_rotary(rows, self.head_size),
            Change::Ternary
            | Change::Experts { .. }
            | Change::LatentKeys
            | Change::LatentValues
            | Change::Tiled(_) => {
                let message = format!("a checkpoint and a GGUF differ too much in '{}'", self.gguf);
                let hint = "merge into the base that the adapter was made for";
                Err(Error::unsupported("lora.target", message).with_hint(hint))
            }
            _ => Ok(rows.clone()),
        }
    }

    /// The whole tensor as the other side has it.
    pub(crate) fn carry(&self, tensor: &Tensor, to_gguf: bool) -> Result<Tensor> {
        match self.change {
            Change::PlusOne => changes::add(tensor, if to_gguf { 1.0 } else { -1.0 }),
            Change::Transposed => ops::transpose(tensor),
            _ => self.reorder(tensor, to_gguf),
        }
    }
}
