//! A family applied to one model: each component with its settings, from a config or from keys.

use std::collections::HashSet;

use serde_json::Value as Json;

use super::checkpoint::in_reference_order;
use super::class::{class_of, follow_model_type, is_for_another_task, spare_modules};
use super::config::{Config, Dim};
use super::configured::{Configured, locate, own_object};
use super::family::{Component, Family, Registry};
use super::keys::{ARCHITECTURE, KeyReader};
use super::mtp::{self, Mtp};
use super::operation::{Operation, irreversible};
use super::unknown::unknown;
use super::{rope, window};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Losses, Metadata, Model, Settings, SideFile, Tensor};
use crate::tokenizer::Target;

pub(crate) const EMBEDDINGS: &str = "token_embd.weight";
/// Where transformers' multimodal wrappers keep their text model.
const TEXT_PREFIXES: [&str; 4] =
    ["model.language_model.", "language_model.", "model.text_model.", "text_model."];
/// What wrappers keep beside their text model, although it belongs to it.
const OUTSIDE_THE_TEXT_MODEL: [&str; 3] = ["lm_head.", "mtp.", "model.mtp."];

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// Settings and keys that may be dropped.
    pub allow_loss: Vec<String>,
    /// `tokenizer.ggml.pre`, in place of the name that the tokenizer's structure gives.
    pub pre_tokenizer: Option<String>,
    /// Whether a wrapper's towers are to be mapped too.
    pub with_projector: bool,
}

/// Whether `model` is a Hugging Face checkpoint, of a known architecture or not.
pub(crate) fn has_config(model: &Model) -> bool {
    model.side_file(SideFile::CONFIG).is_some()
}

/// Whether `model` has llama.cpp's names and keys, of a known architecture or not.
pub(crate) fn is_mapped(model: &Model) -> bool {
    model.metadata.get(ARCHITECTURE).is_some() && model.get(EMBEDDINGS).is_some()
}

pub(super) struct Mapping {
    pub family: &'static Family,
    /// In the order of the family's components.
    pub parts: Vec<Configured>,
    /// The class of the multimodal model whose text model this is.
    pub wrapper: Option<String>,
    /// Whether the model does without a module of this name, which the family does not know.
    pub can_spare: fn(&str) -> bool,
    /// The config's `vocab_size`, if the embeddings have overruled it.
    pub stale_vocabulary: Option<u64>,
}

impl Mapping {
    pub(super) fn of_checkpoint(registry: &'static Registry, model: &Model) -> Result<Self> {
        let mut outer = read_config(model)?;
        let can_spare = spare_modules(registry, &outer);
        follow_model_type(registry, &mut outer);
        let class = class_of(&outer);
        let named = class.or(outer.text("model_type")).unwrap_or("(unnamed)");
        let families = registry.families.iter().copied();
        let text = families.clone().find_map(|family| own_object(&family.components[0], &outer));
        let wraps = |family: &&Family| {
            let is_it = |&(kind, _): &(&str, &str)| outer.text("model_type") == Some(kind);
            family.wrappers.iter().any(is_it)
        };
        let wraps_as_named = |family: &&Family| family.wrappers.iter().any(|it| it.1 == named);
        let by_class = families.clone().find(|family| family.classes.contains(&named));
        let by_wrapper = families.clone().find(wraps_as_named).or(families.clone().find(wraps));
        let by_type = |name: &str| {
            let mut alike = families.clone().filter(|f| f.components[0].model_type == name);
            let own = alike.clone().find(wraps_as_named).or(alike.clone().find(wraps));
            own.or_else(|| alike.find(|family| !family.classes.is_empty()))
        };
        let is_own = |kind: &str| kind.strip_suffix("_text") == outer.text("model_type");
        // Some wrappers have their text model's settings at the top.
        let family = match text.as_ref().map(|text| text.text("model_type")) {
            None if class.is_some() => by_class.or(families.clone().find(wraps_as_named)),
            None => by_type(named).or(by_wrapper),
            Some(_) if is_for_another_task(named) => families.clone().find(wraps_as_named),
            Some(Some(kind)) if outer.text("model_type") != Some(kind) => {
                by_type(kind).or(by_class).or(by_wrapper.filter(|_| is_own(kind)))
            }
            Some(kind) => by_wrapper.or(kind.and_then(by_type)).or(by_class),
        };
        let tensors = model.tensors();
        let family =
            family.ok_or_else(|| unknown(registry, named, tensors).in_file(SideFile::CONFIG))?;

        let configure = |family: &Family| {
            let parts = family.components.iter().map(|own| {
                let mut part = Configured::new(registry, own, &outer)?;
                part.complete(model).map(|()| part)
            });
            parts.collect::<Result<Vec<_>>>()
        };
        let (mut family, mut parts) = (family, configure(family)?);
        if !(family.applies)(&parts[0].config) {
            let is_variant = |other: &&Family| {
                other.components[0].model_type == family.components[0].model_type
                    && (other.classes, other.wrappers) == (family.classes, family.wrappers)
                    && (other.applies)(&parts[0].config)
            };
            let variant = families.clone().find(is_variant);
            family = variant.ok_or_else(|| unknown(registry, named, tensors))?;
            parts = configure(family)?;
        }
        let wrapper = (text.is_some() || wraps(&family)).then(|| named.to_owned());
        let mut mapping = Self { family, parts, wrapper, can_spare, stale_vocabulary: None };
        mapping.stale_vocabulary = mapping.follow_embeddings(model);
        mapping.count_mtp_layers(model)?;
        Ok(mapping)
    }

    /// The settings that `keys` state, but for those of [`Self::read_attention`].
    pub(super) fn of_gguf(
        registry: &'static Registry,
        model: &Model,
        keys: KeyReader,
    ) -> Result<Self> {
        // Telling families apart applies no key.
        let probe = KeyReader { asked: &Default::default(), ..keys };
        let mut found = None;
        let alike = registry.families.iter().filter(|family| family.name == keys.architecture);
        for &family in alike.clone().filter(|family| !family.classes.is_empty()) {
            if found.is_none() || (family.matches_keys)(probe)? {
                found = Some(family);
            }
        }
        let family = match found {
            Some(family) if family.is_reversible => family,
            _ if alike.count() > 0 => return Err(irreversible()),
            _ => return Err(unknown(registry, keys.architecture, &[])),
        };
        let rows = model.tensor(EMBEDDINGS)?.shape.first().copied().unwrap_or(0);
        let read = |component: &'static Component| {
            let mut settings = Settings::default();
            settings.set("architectures", [family.classes[0]].as_slice());
            settings.set("model_type", component.model_type);
            settings.set("vocab_size", rows);
            let defaults = registry.class(component.model_type).defaults;
            let config = Config { settings, defaults, mtp_layers: 0 };
            let mut part = Configured { component, config, dropped_layers: 0..0 };
            part.read_keys(model, keys.within(component.key_prefix)).map(|()| part)
        };
        Ok(Self {
            family,
            parts: family.components.iter().map(read).collect::<Result<_>>()?,
            wrapper: None,
            can_spare: |_| false,
            stale_vocabulary: None,
        })
    }

    /// Adds RoPE and the sliding window. The number of layers must have been confirmed.
    pub(super) fn read_attention(&mut self, model: &Model, keys: KeyReader) -> Result<()> {
        for Configured { component, config, .. } in &mut self.parts {
            let keys = keys.within(component.key_prefix);
            rope::read(component.rope, model, keys, config)?;
            window::read(component.window, keys, config)?;
        }
        Ok(())
    }

    /// See [`Configured::write_keys`].
    pub(super) fn write_keys(
        &self,
        drops_window: bool,
        metadata: &mut Metadata,
        losses: &mut Losses,
    ) -> Result<Vec<Tensor>> {
        let write =
            |part: &Configured| part.write_keys(self.family.name, drops_window, metadata, losses);
        Ok(self.parts.iter().map(write).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The settings of the component that has the vocabulary.
    pub(super) fn text(&self) -> &Config {
        &self.parts[0].config
    }

    pub(super) fn tokenizer_target<'a>(&'a self, pre: Option<&'a str>) -> Result<Target<'a>> {
        let (rows, capabilities) = (self.text().dim(Dim::Vocabulary)?, self.family.tokenizer);
        Ok(Target { rows, config: &self.text().settings, capabilities, pre_tokenizer: pre })
    }

    /// Which component has a checkpoint's tensor `name`, and what its rules call that.
    pub(super) fn locate(&self, name: &str) -> (usize, String) {
        locate(&self.parts, self.text_name(name).unwrap_or(name))
    }

    /// `name` within a wrapper's text model, if it is there.
    fn text_name<'a>(&self, name: &'a str) -> Option<&'a str> {
        let mut prefixes = self.family.text_prefixes.iter().chain(&TEXT_PREFIXES);
        prefixes.find_map(|prefix| name.strip_prefix(prefix))
    }

    /// The tensors of the text model and those of a wrapper's towers, in the reference's order.
    pub(super) fn text_and_towers<'a>(
        &self,
        model: &'a Model,
    ) -> (Vec<&'a Tensor>, Vec<&'a Tensor>) {
        let is_wrapped = self.wrapper.is_some()
            && model.tensors().iter().any(|tensor| self.text_name(&tensor.name).is_some());
        let outside = self.parts[0].component.outside;
        in_reference_order(model).partition(|tensor| {
            let is_in = |prefixes: &[&str]| prefixes.iter().any(|it| tensor.name.starts_with(it));
            !is_in(self.family.towers)
                && (!is_wrapped
                    || self.text_name(&tensor.name).is_some()
                    || is_in(&OUTSIDE_THE_TEXT_MODEL)
                    || is_in(outside))
        })
    }

    /// A trainer that resizes the embeddings may leave the base's config beside them. Gives the size
    /// that this replaces.
    fn follow_embeddings(&mut self, model: &Model) -> Option<u64> {
        let mut rules = self.parts[0].component.rules.iter().copied().flatten();
        let rule = rules.find(|rule| rule.targets.iter().eq(&["token_embd"]))?;
        let rows = |own: &str| {
            let mut alike = model.tensors().iter().filter(|tensor| tensor.name.ends_with(own));
            alike
                .find(|tensor| self.locate(&tensor.name) == (0, own.into()))?
                .shape
                .first()
                .copied()
        };
        let stored = rows(&format!("{}.weight", rule.sources.iter().next()?.0))?;
        let stated = self.text().dim(Dim::Vocabulary).ok()?;
        let is_padding =
            stored > stated && rule.operations.iter().any(|it| matches!(it, Operation::Trim));
        let head =
            self.parts[0].component.outside.first().and_then(|it| rows(&format!("{it}.weight")));
        if stored == stated || is_padding || head.is_some_and(|it| it != stored) {
            return None;
        }
        self.parts[0].config.settings.set("vocab_size", stored);
        Some(stated)
    }

    fn count_mtp_layers(&mut self, model: &Model) -> Result<()> {
        if self.parts[0].component.mtp == Mtp::None {
            return Ok(());
        }
        let names = model.tensors().iter().map(|tensor| self.locate(&tensor.name).1);
        let marked = names.filter(|name| name.contains(mtp::MARKER));
        let marked: HashSet<_> = marked.filter_map(|name| self.parts[0].layer_of(&name)).collect();
        let text = &mut self.parts[0];
        let layers = text.config.layers()?;
        let count = (layers..).take_while(|layer| marked.contains(layer)).count();
        match text.component.mtp {
            Mtp::Dropped => text.dropped_layers = layers..layers + count as u64,
            _ => text.config.mtp_layers = count as u64,
        }
        Ok(())
    }

    /// `config.json`, with each setting under the name that its class has for it.
    pub(super) fn into_config(self) -> Settings {
        let mut whole = Settings::default();
        for Configured { component, config: Config { mut settings, .. }, .. } in self.parts {
            for (usual, spelling) in component.spellings {
                let value = settings.0.shift_remove(*usual);
                settings.set(spelling, value);
            }
            match component.config.first().filter(|_| !whole.0.is_empty()) {
                Some(object) => whole.set(object, settings.0),
                None => whole.0.extend(settings.0),
            }
        }
        whole
    }
}

pub(super) fn read_config(model: &Model) -> Result<Settings> {
    let Some(mut json) = model.config()? else {
        return Err(Error::new(ErrorKind::NotFound, "the model has no config.json")
            .with_rule("arch.config")
            .with_hint("convert the whole folder"));
    };
    whole_numbers_to_integers(&mut json);
    let fault = || Error::malformed("arch.config", "this is no JSON object");
    serde_json::from_value(json).map_err(|_| fault().in_file(SideFile::CONFIG))
}

/// Some trainers save every number as a float, so that a token's id is `0.0`.
fn whole_numbers_to_integers(json: &mut Json) {
    match json {
        Json::Array(items) => items.iter_mut().for_each(whole_numbers_to_integers),
        Json::Object(fields) => fields.values_mut().for_each(whole_numbers_to_integers),
        _ => {
            if let Some(real) = json.as_f64().filter(|&real| f64::from(real as u32) == real) {
                *json = (real as u32).into();
            }
        }
    }
}
