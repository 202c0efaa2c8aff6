//! The keys under an architecture's name, from a config and back.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::Value as Json;

use super::config::{Config, Settings, bad_setting};
use super::dim::Dim;
use super::drafts;
use super::family::{Family, Head, Key};
use crate::error::{Error, Result};
use crate::model::{Losses, Metadata, Model, Value};

/// Writes keys under the architecture's name.
pub(super) struct KeyWriter<'a> {
    pub family: &'a Family,
    pub metadata: &'a mut Metadata,
}

impl KeyWriter<'_> {
    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(&format!("{}.{key}", self.family.name), value);
    }

    pub(super) fn set_size(&mut self, key: &str, size: u64) -> Result<()> {
        self.set(key, u32::try_from(size).map_err(|_| bad_setting(key, "this is too large"))?);
        Ok(())
    }
}

/// Reads keys under the architecture's name. One of the wrong type is an error.
#[derive(Clone, Copy)]
pub(super) struct KeyReader<'a> {
    pub architecture: &'a str,
    pub metadata: &'a Metadata,
    /// The keys that were asked for. Whoever asks for one applies it or refuses it.
    pub asked: &'a RefCell<HashSet<String>>,
}

impl<'a> KeyReader<'a> {
    pub(super) fn get<T>(
        self,
        key: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let name = format!("{}.{key}", self.architecture);
        let Some(value) = self.metadata.get(&name) else { return Ok(None) };
        self.asked.borrow_mut().insert(name);
        read(value).map(Some).ok_or_else(|| {
            self.refusal(key, format!("a config has no place for this {} value", value.type_name()))
        })
    }

    /// The error for a key that says what no config can.
    pub(super) fn refusal(self, key: &str, message: impl Into<String>) -> Error {
        Error::unsupported("arch.key", message).at_key(&format!("{}.{key}", self.architecture))
    }

    pub(super) fn missing(self, key: &str) -> Error {
        let error = Error::malformed("arch.key", "the model needs it, but it is not there");
        error.at_key(&format!("{}.{key}", self.architecture))
    }

    /// An array that has `len` elements.
    pub(super) fn list<T>(
        self,
        key: &str,
        len: u64,
        read: fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        self.get(key, |list| {
            let list = list.as_array().filter(|list| list.len() as u64 == len)?;
            list.iter().map(|element| read(&element)).collect()
        })
    }

    pub(super) fn count(self, key: &str) -> Result<Option<u64>> {
        self.get(key, Value::as_u64)
    }

    pub(super) fn real(self, key: &str) -> Result<Option<f64>> {
        self.get(key, |value| shortest(value.as_f64()?))
    }
}

/// Keys that change nothing where no reader asks for them: descriptions, sizes that the tensors
/// confirm, and details of a RoPE scaling that is off. A final dot stands for a whole group.
const INERT: [&str; 19] = [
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

/// Writes the family's keys, and checks the settings that llama.cpp fixes.
pub(super) fn write(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let (family, settings) = (config.family, &config.settings);
    for key in family.keys.iter().copied().flatten() {
        match *key {
            Key::Count(key, setting) => {
                if let Some(count) = settings.count(setting)? {
                    keys.set(key, count);
                }
            }
            Key::Real(key, setting) => {
                if let Some(real) = settings.real(setting)? {
                    keys.set(key, real as f32);
                }
            }
            Key::AlwaysOn(key, setting) => match settings.real(setting)? {
                Some(real) => keys.set(key, real as f32),
                None => losses.lose(setting, "it is off, and llama.cpp always applies it"),
            },
            Key::Derived(key, dim) => keys.set_size(key, config.dim(dim)?)?,
            Key::Constant(key, real) => keys.set(key, real),
            Key::Text(key, text) => keys.set(key, text),
        }
    }
    drafts::write(config, keys)?;
    (family.write)(config, keys, losses)?;
    if family.head == Head::None || settings.flag("is_causal") == Some(false) {
        keys.set("attention.causal", false);
    }
    if let Some(count) = settings.count("type_vocab_size")?.filter(|_| family.head == Head::None) {
        keys.metadata.set(TOKEN_TYPES, count);
    }

    for (setting, matching) in fixed_settings(config)? {
        let Some(value) = settings.get(setting) else { continue };
        let is_same = |other: &Json| {
            other == value || other.as_f64().is_some_and(|real| value.as_f64() == Some(real))
        };
        if !matching.iter().any(is_same) {
            losses.lose(setting, format!("it is {value}, and llama.cpp runs with {}", matching[0]));
        }
    }
    Ok(())
}

const TOKEN_TYPES: &str = "tokenizer.ggml.token_type_count";

/// The config that the keys describe, with what llama.cpp assumes spelt out.
pub(super) fn read(family: &'static Family, model: &Model, keys: KeyReader) -> Result<Config> {
    let vocabulary = model.tensor(super::slots::EMBEDDINGS)?.shape.first().copied().unwrap_or(0);
    let mut settings = Settings::default();
    settings.set("architectures", [family.classes[0]].as_slice());
    settings.set("model_type", family.model_type);
    settings.set("vocab_size", vocabulary);
    let assumed: Settings = serde_json::from_str(family.assumed).expect("the table's are JSON");
    settings.0.extend(assumed.0);
    for key in family.keys.iter().copied().flatten() {
        let (setting, value) = match *key {
            Key::Count(key, setting) => (setting, keys.count(key)?.map(Json::from)),
            Key::Real(key, setting) | Key::AlwaysOn(key, setting) => {
                (setting, keys.real(key)?.map(Json::from))
            }
            _ => continue,
        };
        if let Some(value) = value {
            settings.set(setting, value);
        } else if let Key::Count(key @ ("block_count" | "context_length" | "embedding_length"), _) =
            key
        {
            return Err(keys.missing(key));
        }
    }
    if family.head == Head::None {
        settings.set("type_vocab_size", keys.metadata.unsigned(TOKEN_TYPES));
    } else if keys.get("attention.causal", Value::as_bool)? == Some(false) {
        settings.set("is_causal", false);
    }

    let mut config = Config { family, settings, wrapper: None, drafts: 0 };
    drafts::read(keys, &mut config)?;
    (family.read)(model, keys, &mut config)?;
    // A class's own defaults for these two need not be llama.cpp's.
    if family.has_default("head_dim") {
        config.settings.set("head_dim", config.dim(Dim::HeadSize)?);
    }
    if family.has_default("num_key_value_heads") {
        config.settings.set("num_key_value_heads", config.key_value_heads()?);
    }
    for (setting, mut matching) in fixed_settings(&config)? {
        config.settings.set(setting, matching.swap_remove(0));
    }
    Ok(config)
}

/// Each setting that llama.cpp fixes for this model, with the values that match it.
fn fixed_settings(config: &Config) -> Result<Vec<(&'static str, Vec<Json>)>> {
    let parse = |list| serde_json::from_str(list).expect("the table's values are JSON lists");
    let mut fixed: Vec<_> =
        config.family.fixed.iter().map(|&(setting, list)| (setting, parse(list))).collect();
    if let Some(exception) = config.family.query_scale_exception {
        let scale = match config.layers()? == exception {
            true => config.dim(Dim::Hidden)? / config.dim(Dim::Heads)?,
            false => config.dim(Dim::HeadSize)?,
        };
        fixed.push(("query_pre_attn_scalar", vec![scale.into()]));
    }
    Ok(fixed)
}
