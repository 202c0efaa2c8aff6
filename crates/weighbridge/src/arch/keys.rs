//! The keys under an architecture's name, from a config and back.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::Value as Json;

use super::config::{Config, Dim};
use crate::error::{Error, Result};
use crate::model::{Array, Losses, Metadata, Value, bad_setting, limits};

pub(super) const ARCHITECTURE: &str = "general.architecture";

/// A key under the architecture's name.
pub(crate) enum Key {
    /// A `u32` and its setting. Absent on one side, it is absent on the other.
    Count(&'static str, &'static str),
    /// Likewise, but a GGUF must have it.
    Needed(&'static str, &'static str),
    /// An `f32` and its setting.
    Real(&'static str, &'static str),
    /// An `f32` that llama.cpp replaces with a default, so that its setting cannot be off.
    AlwaysOn(&'static str, &'static str),
    /// A `u32` that follows from other settings.
    Derived(&'static str, Dim),
    /// An `i32` for each layer, likewise.
    PerLayer(&'static str, Dim),
    /// An `f32`, likewise.
    Formula(&'static str, fn(&Config) -> Result<f64>),
    /// A `bool` and its setting.
    Switch(&'static str, &'static str),
    /// A list of `i32` and its setting.
    Counts(&'static str, &'static str),
    /// A list of `f32` and its setting, which must be there.
    NeededReals(&'static str, &'static str),
    /// A key that always has this value.
    Text(&'static str, &'static str),
    Flag(&'static str, bool),
}

impl Key {
    pub(super) fn setting(&self) -> Option<&'static str> {
        match *self {
            Self::Count(_, name)
            | Self::Needed(_, name)
            | Self::Real(_, name)
            | Self::AlwaysOn(_, name)
            | Self::Switch(_, name)
            | Self::Counts(_, name)
            | Self::NeededReals(_, name) => Some(name),
            _ => None,
        }
    }

    pub(super) fn write(
        &self,
        config: &Config,
        keys: &mut KeyWriter,
        losses: &mut Losses,
    ) -> Result<()> {
        match *self {
            Self::Count(key, setting) | Self::Needed(key, setting) => {
                config.settings.count(setting)?.into_iter().for_each(|count| keys.set(key, count));
            }
            Self::Real(key, setting) | Self::AlwaysOn(key, setting) => {
                match config.settings.real(setting)? {
                    Some(real) => keys.set(key, real as f32),
                    None if matches!(self, Self::Real(..)) => {}
                    None => losses.lose(setting, "it is off, and llama.cpp always applies it"),
                }
            }
            Self::Derived(key, dim) => keys.set_size(key, config.dim(dim)?)?,
            Self::PerLayer(key, dim) => {
                let narrowed = |size| i32::try_from(size).map_err(|_| too_large(key));
                let sizes =
                    config.each_layer(|layer| narrowed(config.dim_in_layer(dim, layer)?))?;
                keys.set(key, Array::from_iter(sizes));
            }
            Self::Formula(key, value) => keys.set(key, value(config)? as f32),
            Self::Switch(key, setting) => keys.set(key, config.settings.is_on(setting)),
            Self::Counts(key, setting) => {
                let list = config.settings.list::<i32>(setting)?;
                list.into_iter().for_each(|list| keys.set(key, Array::from_iter(list)));
            }
            Self::NeededReals(key, setting) => {
                let list = config.settings.list::<f32>(setting)?;
                let list = list.ok_or_else(|| bad_setting(setting, "this must list numbers"))?;
                keys.set(key, Array::from_iter(list));
            }
            Self::Text(key, text) => keys.set(key, text),
            Self::Flag(key, flag) => keys.set(key, flag),
        }
        Ok(())
    }

    pub(super) fn read(&self, keys: KeyReader, config: &mut Config) -> Result<()> {
        let value = match *self {
            Self::Count(key, _) => keys.count(key)?.map(Json::from),
            Self::Needed(key, _) => Some(keys.count(key)?.ok_or_else(|| keys.missing(key))?.into()),
            Self::Real(key, _) | Self::AlwaysOn(key, _) => keys.real(key)?.map(Json::from),
            Self::Switch(key, _) => keys.get(key, Value::as_bool)?.map(Json::from),
            Self::Counts(key, _) => {
                keys.get(key, |list| items(list, Value::as_u64))?.map(Json::from)
            }
            Self::NeededReals(key, _) => {
                keys.get(key, |list| items(list, |it| shortest(it.as_f64()?)))?.map(Json::from)
            }
            _ => None,
        };
        if let Some((setting, value)) = self.setting().zip(value) {
            config.settings.set(setting, value);
        }
        Ok(())
    }
}

/// The items of a list that is no longer than any that a config has.
fn items<T>(list: &Value, read: fn(&Value) -> Option<T>) -> Option<Vec<T>> {
    let list = list.as_array().filter(|list| limits::LAYERS.check(list.len() as u64).is_ok())?;
    list.iter().map(|element| read(&element)).collect()
}

fn too_large(key: &str) -> Error {
    bad_setting(key, "this is too large")
}

/// Writes keys under the architecture's name.
pub(crate) struct KeyWriter<'a> {
    prefix: String,
    pub metadata: &'a mut Metadata,
}

impl<'a> KeyWriter<'a> {
    pub(super) fn new(architecture: &str, component: &str, metadata: &'a mut Metadata) -> Self {
        Self { prefix: format!("{architecture}.{component}"), metadata }
    }

    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(&format!("{}{key}", self.prefix), value);
    }

    /// What has been written for `key`.
    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        self.metadata.get(&format!("{}{key}", self.prefix))
    }

    pub(crate) fn set_size(&mut self, key: &str, size: u64) -> Result<()> {
        self.set(key, u32::try_from(size).map_err(|_| too_large(key))?);
        Ok(())
    }
}

/// Reads keys under the architecture's name. One of the wrong type is an error.
#[derive(Clone, Copy)]
pub(crate) struct KeyReader<'a> {
    pub architecture: &'a str,
    /// A component's prefix.
    pub component: &'a str,
    pub metadata: &'a Metadata,
    /// The keys that were asked for. Whoever asks for one applies it or refuses it.
    pub asked: &'a RefCell<HashSet<String>>,
}

impl<'a> KeyReader<'a> {
    pub(super) fn new(metadata: &'a Metadata, asked: &'a RefCell<HashSet<String>>) -> Self {
        let architecture = metadata.string(ARCHITECTURE).unwrap_or("(unnamed)");
        Self { architecture, component: "", metadata, asked }
    }

    pub(super) fn within(self, component: &'a str) -> Self {
        Self { component, ..self }
    }

    fn name(self, key: &str) -> String {
        format!("{}.{}{key}", self.architecture, self.component)
    }

    pub(crate) fn get<T>(
        self,
        key: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let name = self.name(key);
        let Some(value) = self.metadata.get(&name) else { return Ok(None) };
        self.asked.borrow_mut().insert(name);
        read(value).map(Some).ok_or_else(|| {
            self.refusal(key, format!("a config has no place for this {} value", value.type_name()))
        })
    }

    /// The error for a key that says what no config can.
    pub(crate) fn refusal(self, key: &str, message: impl Into<String>) -> Error {
        Error::unsupported("arch.key", message).at_key(&self.name(key))
    }

    pub(crate) fn missing(self, key: &str) -> Error {
        let error = Error::malformed("arch.key", "the model needs it, but it is not there");
        error.at_key(&self.name(key))
    }

    /// An array that has `len` elements.
    pub(crate) fn list<T>(
        self,
        key: &str,
        len: u64,
        read: fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        self.get(key, |list| items(list, read).filter(|list| list.len() as u64 == len))
    }

    pub(crate) fn count(self, key: &str) -> Result<Option<u64>> {
        self.get(key, Value::as_u64)
    }

    pub(crate) fn real(self, key: &str) -> Result<Option<f64>> {
        self.get(key, |value| shortest(value.as_f64()?))
    }
}

/// Keys that change nothing where no reader asks for them: descriptions, sizes that the tensors
/// confirm, and details of a RoPE scaling that is off. A final dot stands for a whole group.
const INERT: &[&str] = &[
    "vocab_size",
    "tensor_data_layout",
    "use_parallel_residual",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_truncate",
    "audio.",
    "mm.",
    "vision.",
];

/// The keys that may change the model and that the config does not reflect. `rebuilt` has the keys
/// that the config gives.
pub(super) fn unapplied<'a>(keys: KeyReader<'a>, rebuilt: &Metadata) -> Vec<(&'a str, &'a Value)> {
    let (asked, prefix) = (keys.asked.borrow(), format!("{}.", keys.architecture));
    let is_unapplied = |&(key, value): &(&str, &Value)| {
        // Outside the architecture's name, only a rotation's keys act.
        let Some(own) = key.strip_prefix(&prefix) else { return key.starts_with("prism.") };
        let is_inert = |name: &&str| own == *name || (name.ends_with('.') && own.starts_with(name));
        let is_off = value.as_f64() == Some(0.0) || value.as_bool() == Some(false);
        match rebuilt.get(key) {
            _ if asked.contains(key) => false,
            Some(ours) => !are_alike(ours, value),
            None => !is_off && !INERT.iter().any(is_inert),
        }
    };
    keys.metadata.iter().filter(is_unapplied).collect()
}

/// Equal but for the width of a number, and the last bits of an `f32`.
pub(super) fn are_alike(a: &Value, b: &Value) -> bool {
    match (a, b) {
        _ if a == b => true,
        (Value::F32(a), Value::F32(b)) => (a - b).abs() <= 4.0 * f32::EPSILON * a.abs(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| are_alike(&a, &b))
        }
        _ => a.as_f64().is_some_and(|real| b.as_f64() == Some(real)),
    }
}

/// The shortest decimal that gives the same `f32`, if that is finite: 1e-5, not 9.99999974e-6.
pub(super) fn shortest(real: f64) -> Option<f64> {
    let real = real as f32;
    real.is_finite().then(|| real.to_string().parse().ok())?
}
