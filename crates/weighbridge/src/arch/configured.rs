//! A component with one model's settings, from a config or from keys.

use std::ops::Range;

use super::config::{Config, Dim};
use super::family::{Component, Registry};
use super::keys::{KeyReader, KeyWriter};
use super::{rope, window};
use crate::error::Result;
use crate::model::{Losses, Metadata, Model, Settings, Tensor, Value, bad_setting};

pub(super) struct Configured {
    pub component: &'static Component,
    pub config: Config,
    /// The checkpoint's MTP layers, if the GGUF leaves them out.
    pub dropped_layers: Range<u64>,
}

impl Configured {
    /// Its settings in the config `outer`. They have yet to be [completed](Self::complete).
    pub(super) fn new(
        registry: &'static Registry,
        component: &'static Component,
        outer: &Settings,
    ) -> Result<Self> {
        let mut class = registry.class(component.model_type);
        class.defaults.0.extend(parsed(component.defaults).0);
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

        let config = Config { settings, defaults: class.defaults, mtp_layers: 0 };
        Ok(Self { component, config, dropped_layers: 0..0 })
    }

    /// Fills in the settings that follow from others.
    pub(super) fn complete(&mut self, model: &Model) -> Result<()> {
        (self.component.inspect)(model, &mut self.config)?;
        (self.component.complete)(&mut self.config)?;
        let settings = &mut self.config.settings;
        if settings.get("num_key_value_heads").is_none() {
            let heads = settings.get("num_attention_heads").cloned();
            settings.set("num_key_value_heads", heads);
        }
        Ok(())
    }

    /// Writes the keys that the settings give, and returns the tensors that hold RoPE's. The
    /// weights must have confirmed the sizes. For `drops_window`, see [`window::write`].
    pub(super) fn write_keys(
        &self,
        architecture: &str,
        drops_window: bool,
        metadata: &mut Metadata,
        losses: &mut Losses,
    ) -> Result<Vec<Tensor>> {
        let Self { component, config, .. } = self;
        let keys = &mut KeyWriter::new(architecture, component.key_prefix, metadata);
        for key in component.keys.iter().copied().flatten() {
            key.write(config, keys, losses)?;
        }
        component.mtp.write(config, keys)?;
        if config.settings.flag("is_causal") == Some(false) {
            keys.set("attention.causal", false);
        }
        for field in component.fields.iter().copied().flatten() {
            field.check(config, losses)?;
        }
        let tensors = rope::write(component.rope, config, keys, losses)?;
        window::write(component.window, config, drops_window, keys, losses)?;
        (component.write)(config, keys, losses)?;
        Ok(tensors)
    }

    /// Sets what the keys state, with what llama.cpp assumes spelt out.
    pub(super) fn read_keys(&mut self, model: &Model, keys: KeyReader) -> Result<()> {
        let Self { component, config, .. } = self;
        config.settings.0.extend(parsed(component.assumed).0);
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
        if config.defaults.get("head_dim").and(config.settings.get("num_attention_heads")).is_some()
        {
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
        let Component { mtp, stack, .. } = self.component;
        let moved = moved.or_else(|| mtp.renumbered(name, stack[0], &self.config));
        let name = moved.unwrap_or_else(|| name.to_owned());
        self.component.renames.iter().fold(name, |name, (from, to)| name.replace(from, to))
    }

    /// What `save_pretrained` calls the tensor that the rules call `name`.
    pub(super) fn saved_name(&self, name: &str) -> String {
        let moved = self.component.mtp.separate_names().iter().find_map(|(separate, within)| {
            let rest = name.strip_prefix(&self.mtp_prefix()?)?.strip_prefix(within)?;
            Some(format!("{separate}{rest}"))
        });
        let is_bare = self.component.outside.iter().any(|it| name.starts_with(it))
            || self.config.is_headless();
        moved.unwrap_or_else(|| {
            format!("{}{name}", if is_bare { "" } else { self.component.prefix })
        })
    }
}

/// Which of `parts` has the tensor `name`, by the longest prefix, and what its rules call that.
pub(super) fn locate(parts: &[Configured], name: &str) -> (usize, String) {
    let prefixes = parts.iter().map(|part| part.component.prefix).enumerate();
    let claims = prefixes.filter_map(|(index, prefix)| Some((index, name.strip_prefix(prefix)?)));
    let (index, name) = claims.min_by_key(|(_, rest)| rest.len()).unwrap_or((0, name));
    (index, parts[index].rule_name(name))
}

/// The object in `outer` that holds the component's settings, with those that `outer` shares.
pub(super) fn own_object(component: &Component, outer: &Settings) -> Option<Settings> {
    let mut own = component.config.iter().find_map(|name| outer.object_at(name))?;
    for (name, value) in &outer.0 {
        let ties = name == "tie_word_embeddings" && value == true;
        let is_shared = name.ends_with("_token_id") || name == "quantization_config";
        if ties || (is_shared && !value.is_null()) {
            own.set(name, value.clone());
        }
    }
    own.set("architectures", outer.get("architectures").cloned());
    Some(own)
}

fn parsed(settings: &str) -> Settings {
    serde_json::from_str(settings).expect("a family's settings are JSON")
}
