//! A family applied to one model: each component with its settings, from a config or from keys.

use std::collections::HashSet;

use serde_json::Value as Json;

use super::class::{class_of, follow_model_type, is_for_another_task, spare_modules};
use super::config::{Config, Dim};
use super::family::{Component, Family, Registry};
use super::keys::{ARCHITECTURE, KeyReader, KeyWriter};
use super::mtp::{self, Mtp};
use super::operation::Operation;
use super::{rope, window};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Losses, Metadata, Model, Settings, SideFile, Tensor, Value, bad_setting};
use crate::tokenizer::Target;

pub(crate) const EMBEDDINGS: &str = "token_embd.weight";
/// Where transformers' multimodal wrappers keep their text model.
const TEXT_PREFIXES: [&str; 4] =
    ["model.language_model.", "language_model.", "model.text_model.", "text_model."];

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// Settings and keys that may be dropped.
    pub allow_loss: Vec<String>,
    /// `tokenizer.ggml.pre`, in place of the name that the tokenizer's structure gives.
    pub pre_tokenizer: Option<String>,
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

/// A component with one model's settings.
pub(super) struct Configured {
    pub component: &'static Component,
    pub config: Config,
    /// How many MTP layers the checkpoint has that the GGUF leaves out.
    pub dropped_layers: u64,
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
        let wraps =
            |family: &&Family| family.wrapper.is_some_and(|w| outer.text("model_type") == Some(w));
        let by_class = families.clone().find(|family| family.classes.contains(&named));
        let by_type = |name: &str| {
            let mut alike = families.clone().filter(|f| f.components[0].model_type == name);
            alike.clone().find(wraps).or_else(|| alike.next())
        };
        let family = match text.as_ref().map(|text| text.text("model_type")) {
            None if class.is_some() => by_class,
            None => by_type(named),
            Some(_) if is_for_another_task(named) => None,
            Some(Some(model_type)) => by_type(model_type).or(by_class),
            Some(None) => families.clone().find(wraps).or(by_class),
        };
        let family = family.ok_or_else(|| unknown(registry, named).in_file(SideFile::CONFIG))?;

        let parts = family.components.iter().map(|own| Configured::new(registry, own, &outer));
        let (parts, wrapper) = (parts.collect::<Result<_>>()?, text.map(|_| named.to_owned()));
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
        for &family in registry.families.iter().filter(|family| family.name == keys.architecture) {
            if found.is_none() || (family.matches_keys)(probe)? {
                found = Some(family);
            }
        }
        let family = found.ok_or_else(|| unknown(registry, keys.architecture))?;
        let rows = model.tensor(EMBEDDINGS)?.shape.first().copied().unwrap_or(0);
        let read = |component: &'static Component| {
            let mut settings = Settings::default();
            settings.set("architectures", [family.classes[0]].as_slice());
            settings.set("model_type", component.model_type);
            settings.set("vocab_size", rows);
            let defaults = &registry.classes[component.model_type].defaults;
            let config = Config { settings, defaults, mtp_layers: 0 };
            let mut part = Configured { component, config, dropped_layers: 0 };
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

    /// Writes the keys that the settings give, and returns the tensors that hold RoPE's. The
    /// weights must have confirmed the sizes. For `drops_window`, see [`window::write`].
    pub(super) fn write_keys(
        &self,
        drops_window: bool,
        metadata: &mut Metadata,
        losses: &mut Losses,
    ) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::new();
        for Configured { component, config, .. } in &self.parts {
            let keys = &mut KeyWriter::new(self.family.name, component.key_prefix, metadata);
            for key in component.keys.iter().copied().flatten() {
                key.write(config, keys, losses)?;
            }
            component.mtp.write(config, keys)?;
            (component.write)(config, keys, losses)?;
            if config.settings.flag("is_causal") == Some(false) {
                keys.set("attention.causal", false);
            }
            for field in component.fields.iter().copied().flatten() {
                field.check(config, losses)?;
            }
            tensors.extend(rope::write(component.rope, config, keys, losses)?);
            window::write(component.window, config, drops_window, keys, losses)?;
        }
        Ok(tensors)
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
        let name = text_name(name).unwrap_or(name);
        let mut prefixes = self.parts.iter().map(|part| part.component.prefix).enumerate();
        let claimed =
            prefixes.find_map(|(index, prefix)| Some((index, name.strip_prefix(prefix)?)));
        let (index, name) = claimed.unwrap_or((0, name));
        (index, self.parts[index].rule_name(name))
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
        if stored == stated || is_padding || rows("lm_head.weight").is_some_and(|it| it != stored) {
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
        let count = (text.config.layers()?..).take_while(|layer| marked.contains(layer)).count();
        match text.component.mtp {
            Mtp::Dropped => text.dropped_layers = count as u64,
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

impl Configured {
    fn new(
        registry: &'static Registry,
        component: &'static Component,
        outer: &Settings,
    ) -> Result<Self> {
        let class = &registry.classes[component.model_type];
        let with_usual_names = |mut settings: Settings| {
            let aliases = class.aliases.iter().map(|(alias, name)| (&**name, &**alias));
            for (usual, other) in aliases.chain(component.spellings.iter().copied()) {
                if let Some(value) = settings.0.shift_remove(other).filter(|v| !v.is_null()) {
                    settings.set(usual, value);
                }
            }
            settings
        };
        let mut settings = with_usual_names(class.defaults.clone());
        if let Some(name) = settings.0.keys().find(|name| component.reads(name).is_none()) {
            return Err(bad_setting(name, "this family does not say what the field means"));
        }
        let mut own =
            with_usual_names(own_object(component, outer).unwrap_or_else(|| outer.clone()));
        // A class's own RoPE applies only if the config states none, in either layout.
        own.0.retain(|name, value| name != "rope_parameters" || !value.is_null());
        settings.0.retain(|name, _| name != "rope_parameters" || own.get("rope_scaling").is_none());
        settings.0.extend(own.0);
        settings.0.retain(|name, _| component.reads(name) == Some(true));

        let mut config = Config { settings, defaults: &class.defaults, mtp_layers: 0 };
        (component.complete)(&mut config)?;
        config.settings.set("num_key_value_heads", config.key_value_heads()?);
        Ok(Self { component, config, dropped_layers: 0 })
    }

    /// Sets what the keys state, with what llama.cpp assumes spelt out.
    fn read_keys(&mut self, model: &Model, keys: KeyReader) -> Result<()> {
        let Self { component, config, .. } = self;
        let assumed: Settings =
            serde_json::from_str(component.assumed).expect("a family's is JSON");
        config.settings.0.extend(assumed.0);
        for key in component.keys.iter().copied().flatten() {
            key.read(keys, config)?;
        }
        if component.reads("is_causal") == Some(true)
            && keys.get("attention.causal", Value::as_bool)? == Some(false)
        {
            config.settings.set("is_causal", false);
        }
        component.mtp.read(keys, config)?;
        (component.read)(model, keys, config)?;
        // A class's own defaults for these two need not be llama.cpp's.
        if config.defaults.get("head_dim").is_some() {
            config.settings.set("head_dim", config.dim(Dim::HeadSize)?);
        }
        if config.defaults.get("num_key_value_heads").is_some() {
            config.settings.set("num_key_value_heads", config.key_value_heads()?);
        }
        component.fields.iter().copied().flatten().try_for_each(|field| field.restore(config))
    }

    pub(super) fn layer_of(&self, name: &str) -> Option<u64> {
        name.strip_prefix(self.component.stack[0])?.split_once('.')?.0.parse().ok()
    }

    /// The prefix that the rules give to the first MTP layer.
    fn mtp_prefix(&self) -> Option<String> {
        Some(format!("{}{}.", self.component.stack[0], self.config.layers().ok()?))
    }

    /// What the rules call a checkpoint's tensor `name`, which has lost its prefixes.
    pub(super) fn rule_name(&self, name: &str) -> String {
        let moved = self.component.mtp.separate_names().iter().find_map(|(separate, within)| {
            let rest = name.strip_prefix(separate)?;
            Some(format!("{}{within}{rest}", self.mtp_prefix()?))
        });
        let name = moved.unwrap_or_else(|| name.to_owned());
        self.component.renames.iter().fold(name, |name, (from, to)| name.replace(from, to))
    }

    /// What `save_pretrained` calls the tensor that the rules call `name`.
    pub(super) fn saved_name(&self, name: &str) -> String {
        let moved = self.component.mtp.separate_names().iter().find_map(|(separate, within)| {
            let rest = name.strip_prefix(&self.mtp_prefix()?)?.strip_prefix(within)?;
            Some(format!("{separate}{rest}"))
        });
        let is_bare = name.starts_with("lm_head.") || self.config.is_headless();
        moved.unwrap_or_else(|| {
            format!("{}{name}", if is_bare { "" } else { self.component.prefix })
        })
    }
}

/// `name` within a wrapper's text model, if it is there.
pub(super) fn text_name(name: &str) -> Option<&str> {
    TEXT_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix))
}

fn read_config(model: &Model) -> Result<Settings> {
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

/// The object in `outer` that holds the component's settings, with those that `outer` shares.
fn own_object(component: &Component, outer: &Settings) -> Option<Settings> {
    let mut own = component.config.iter().find_map(|name| outer.object(name))?;
    for (name, value) in &outer.0 {
        let ties = name == "tie_word_embeddings" && value == true;
        let is_shared = name.ends_with("_token_id") || name == "quantization_config";
        if ties || (is_shared && !value.is_null()) {
            own.set(name, value.clone());
        }
    }
    own.0.remove("architectures");
    Some(own)
}

/// The error for an architecture that no family describes.
fn unknown(registry: &Registry, name: &str) -> Error {
    let types = registry.families.iter().map(|family| family.components[0].model_type);
    let supported = Vec::from_iter(indexmap::IndexSet::<_>::from_iter(types)).join(", ");
    let message = format!("architecture '{name}' is not supported; these are: {supported}");
    Error::unsupported("arch.unknown", message).with_hint(
        "convert it with llama.cpp's convert_hf_to_gguf.py; any GGUF can be quantized here",
    )
}
