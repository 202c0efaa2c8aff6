//! What each field of a config means for the conversion.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::config::{Config, Dim};
use crate::error::Result;
use crate::model::{Losses, Settings};

/// One of transformers' config classes. A script generates these from its source.
#[derive(serde::Deserialize)]
pub(crate) struct ConfigClass {
    /// Other names that the class takes, each with the field that it sets.
    pub aliases: BTreeMap<String, String>,
    /// Every field, with its default.
    pub defaults: Settings,
}

/// A classification of fields. A setting that a [`Key`](super::keys::Key) carries needs none.
pub(crate) enum Field {
    /// The rules, the capabilities or the component's functions act on these.
    Mapped(&'static [&'static str]),
    /// llama.cpp has one behaviour. The JSON list has the values that give it, and the way back
    /// writes the first. With an empty list, the field must be unset.
    Fixed(&'static str, &'static str),
    /// Likewise, where llama.cpp derives the value from other settings.
    FixedAt(&'static str, Dim),
    /// llama.cpp's result is right only up to this value.
    AtMost(&'static str, f32),
    /// Switches for tensors that llama.cpp cannot do without.
    NeededOn(&'static [&'static str]),
    /// These do not change what the model computes.
    Irrelevant(&'static [&'static str]),
}

impl Field {
    pub(crate) fn names(&self) -> &[&'static str] {
        match self {
            Self::Mapped(names) | Self::NeededOn(names) | Self::Irrelevant(names) => names,
            Self::Fixed(name, _) | Self::FixedAt(name, _) | Self::AtMost(name, _) => {
                std::slice::from_ref(name)
            }
        }
    }

    /// The name of a fixed field, and the values that llama.cpp runs with.
    fn fixed(&self, config: &Config) -> Result<Option<(&'static str, Vec<Json>)>> {
        Ok(match *self {
            Self::Fixed(name, list) => {
                Some((name, serde_json::from_str(list).expect("a family's values are JSON")))
            }
            Self::FixedAt(name, dim) => Some((name, vec![config.dim(dim)?.into()])),
            _ => None,
        })
    }

    /// Reports a value that llama.cpp would not run with.
    pub(super) fn check(&self, config: &Config, losses: &mut Losses) -> Result<()> {
        match *self {
            Self::AtMost(name, most) => {
                if let Some(value) = config.settings.real(name)?.filter(|&it| it as f32 > most) {
                    let effect = format!("it is {value}, and llama.cpp is right only up to {most}");
                    losses.lose(name, effect);
                }
            }
            Self::NeededOn(names) => {
                for name in names.iter().filter(|name| config.settings.flag(name) == Some(false)) {
                    losses.lose(name, "it is off in config.json, and llama.cpp applies the biases");
                }
            }
            _ => self.check_fixed(config, losses)?,
        }
        Ok(())
    }

    fn check_fixed(&self, config: &Config, losses: &mut Losses) -> Result<()> {
        let Some((name, matching)) = self.fixed(config)? else { return Ok(()) };
        let is_set = |value: &&Json| value.as_object().is_none_or(|object| !object.is_empty());
        let Some(value) = config.settings.get(name).filter(is_set) else { return Ok(()) };
        let is_same = |other: &Json| {
            other == value || other.as_f64().is_some_and(|real| value.as_f64() == Some(real))
        };
        if !matching.iter().any(is_same) {
            let theirs = matching.first().unwrap_or(&Json::Null);
            losses.lose(name, format!("it is {value}, and llama.cpp runs with {theirs}"));
        }
        Ok(())
    }

    /// Gives a fixed field its value, for the way back.
    pub(super) fn restore(&self, config: &mut Config) -> Result<()> {
        if let Some((name, [value, ..])) = self.fixed(config)?.as_ref().map(|f| (f.0, &*f.1)) {
            config.settings.set(name, value.clone());
        }
        Ok(())
    }
}
