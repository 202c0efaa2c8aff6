//! llama.cpp refuses a file in which a key that it knows has another type than it expects, or names
//! a tokenizer that it lacks. No run may introduce such a key; a source's own are copied as they are.

mod table;

use std::collections::HashMap;
use std::sync::LazyLock;

use crate::error::{Error, Result};
use crate::model::{Array, Metadata, Model, Value, ValueType};

const TOKENIZER: &str = "tokenizer.ggml.model";

impl Metadata {
    /// The types that llama.cpp accepts for `key`, the usual one first. Empty for a key that it
    /// does not read.
    #[doc(hidden)]
    pub fn known_types(&self, key: &str) -> &'static [&'static str] {
        static TYPES: LazyLock<HashMap<&str, &[&str]>> = LazyLock::new(|| {
            let rows = table::KEYS.iter();
            rows.flat_map(|(types, keys)| keys.split(' ').map(move |key| (key, *types))).collect()
        });
        let own = self.string("general.architecture").and_then(|name| key.strip_prefix(name));
        let own = own.filter(|rest| rest.starts_with('.')).and_then(|rest| TYPES.get(rest));
        own.or(TYPES.get(key).filter(|_| !key.starts_with('.'))).copied().unwrap_or_default()
    }
}

/// The keys of `metadata` that llama.cpp would refuse.
pub(super) fn faults(metadata: &Metadata) -> Metadata {
    let is_sound = |key: &str, value: &Value| match (known_names(metadata, key), value.as_str()) {
        (Some(names), Some(name)) => names.split(' ').any(|known| known == name),
        _ => {
            matches!(metadata.known_types(key), types if types.is_empty() || types.contains(&&*value.type_name()))
        }
    };
    let mut faults = Metadata::new();
    for (key, value) in metadata.iter().filter(|(key, value)| !is_sound(key, value)) {
        faults.set(key, value.clone());
    }
    faults
}

/// The rule that one of the [`faults`] breaks, and how.
pub(super) fn complaint(metadata: &Metadata, key: &str, value: &Value) -> (&'static str, String) {
    match known_names(metadata, key).and(value.as_str()) {
        Some(name) => ("gguf.key_value", format!("llama.cpp knows no '{name}'")),
        None => {
            let (wanted, found) = (metadata.known_types(key).join(" or "), value.type_name());
            ("gguf.key_type", format!("llama.cpp needs {wanted} here, and this {found} is none"))
        }
    }
}

/// Mends or refuses each faulty key that `model` did not have when it was opened. An unknown name
/// passes if its key is in `allow_loss`, since a later llama.cpp may know it.
pub(crate) fn conform(model: &mut Model, allow_loss: &[String]) -> Result<()> {
    let mut refused = Vec::new();
    for (key, value) in faults(&model.metadata).iter() {
        if model.provenance.opened_keys.get(key) == Some(value) {
            continue;
        }
        let refusal = || {
            let (rule, message) = complaint(&model.metadata, key, value);
            Error::refused(rule, message)
        };
        let mended =
            if let Some((names, name)) = known_names(&model.metadata, key).zip(value.as_str()) {
                let known = names.split(' ').find(|known| known.eq_ignore_ascii_case(name));
                let allowed = allow_loss.iter().any(|allowed| allowed == key).then_some(name);
                let name = known.or(allowed).map(Value::from);
                name.ok_or_else(|| refusal().with_option("if yours does", "allow_loss", key))
            } else {
                let types = model.metadata.known_types(key);
                types.iter().find_map(|type_name| coerced(value, type_name)).ok_or_else(refusal)
            };
        match mended {
            Ok(value) => model.metadata.set(key, value),
            Err(error) => refused.push(error.at_key(key)),
        }
    }
    Error::all(refused, "keys would stop llama.cpp")
}

/// The texts that llama.cpp accepts for `key`, if it chooses among some by that key.
fn known_names(metadata: &Metadata, key: &str) -> Option<&'static str> {
    let is_bpe = || {
        let name = metadata.string(TOKENIZER).unwrap_or_default().to_ascii_lowercase();
        ["gpt2", "hybriddna", "whitespace"].contains(&&*name)
    };
    match key {
        TOKENIZER => Some(table::TOKENIZERS),
        "tokenizer.ggml.pre" if is_bpe() => Some(table::PRE_TOKENIZERS),
        _ if key.ends_with(".rope.scaling.type") => Some("none linear yarn longrope"),
        _ => None,
    }
}

/// The same value as the type `type_name`, such as `u32` or `[f32]`, if that can hold it.
fn coerced(value: &Value, type_name: &str) -> Option<Value> {
    let Some(element) = type_name.strip_prefix('[') else {
        return coerced_scalar(value, ValueType::from_name(type_name)?);
    };
    let element = ValueType::from_name(element.strip_suffix(']')?)?;
    let items: Box<dyn Iterator<Item = Value>> = match value {
        Value::Array(array) => Box::new(array.iter()),
        Value::List(items) => Box::new(items.iter().cloned()),
        Value::Bytes(bytes) => Box::new(bytes.iter().copied().map(Value::U8)),
        _ => return None,
    };
    let mut all_fit = true;
    let items = items.map(|item| coerced_scalar(&item, element));
    let array = Array::of(element, items.inspect(|item| all_fit &= item.is_some()).flatten());
    all_fit.then(|| array.into())
}

/// A float may be rounded to `f32`, since 1e-5 has no exact form in either width. Nothing else is.
fn coerced_scalar(value: &Value, to: ValueType) -> Option<Value> {
    let real = || value.as_f64().or_else(|| value.as_str()?.parse().ok());
    let whole = || {
        let stated = value.as_integer().or_else(|| value.as_str()?.parse().ok());
        stated.or_else(|| real().filter(|real| real.fract() == 0.0).map(|real| real as i128))
    };
    Some(match to {
        _ if value.value_type() == to => value.clone(),
        ValueType::U8 => Value::U8(whole()?.try_into().ok()?),
        ValueType::I8 => Value::I8(whole()?.try_into().ok()?),
        ValueType::U32 => Value::U32(whole()?.try_into().ok()?),
        ValueType::I32 => Value::I32(whole()?.try_into().ok()?),
        ValueType::U64 => Value::U64(whole()?.try_into().ok()?),
        ValueType::F32 => {
            Value::F32(real().filter(|&x| x == 0.0 || (x as f32).is_normal())? as f32)
        }
        ValueType::Bool => Value::Bool(match whole() {
            Some(number @ (0 | 1)) => number == 1,
            _ => value.as_str()?.to_ascii_lowercase().parse().ok()?,
        }),
        _ => return None,
    })
}
