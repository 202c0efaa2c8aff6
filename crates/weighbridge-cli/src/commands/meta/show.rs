//! Metadata values for people and for programs.

use serde_json::{Value as Json, json};
use weighbridge::Value;

const CHARACTERS_SHOWN: usize = 72;
const ITEMS_SHOWN: usize = 8;

/// The start of a value, on one line.
pub(crate) fn abridged(value: &Value) -> String {
    let (text, len) = match value {
        Value::Array(array) if array.len() > ITEMS_SHOWN => {
            let first = Vec::from_iter(array.iter().take(ITEMS_SHOWN).map(|item| item.to_string()));
            (format!("[{}", first.join(", ")), Some(format!("{} items", array.len())))
        }
        Value::String(bytes) | Value::Bytes(bytes) if bytes.len() > CHARACTERS_SHOWN => {
            (value.to_string(), Some(format!("{} bytes", bytes.len())))
        }
        _ => (value.to_string(), None),
    };
    let shown = String::from_iter(text.chars().take(CHARACTERS_SHOWN));
    match len {
        Some(len) => format!("{shown}… ({len})"),
        None if shown.len() < text.len() => shown + "…",
        None => shown,
    }
}

/// Bytes, and strings that are not UTF-8, become `{"bytes": [...]}`. A map becomes a list of pairs.
pub(crate) fn value_json(value: &Value) -> Json {
    match value {
        // By way of its shortest digits, so that 1e-5 does not become 9.999999747378752e-6.
        Value::F32(number) => float_json(number.to_string().parse().unwrap_or(f64::NAN)),
        Value::F64(number) => float_json(*number),
        Value::Bool(flag) => json!(flag),
        Value::String(bytes) => value.as_str().map_or_else(|| json!({"bytes": bytes}), Json::from),
        Value::Bytes(bytes) => json!({"bytes": bytes}),
        Value::Array(array) => array.iter().map(|item| value_json(&item)).collect(),
        Value::List(items) => items.iter().map(value_json).collect(),
        Value::Map(pairs) => {
            pairs.iter().map(|(key, value)| json!([value_json(key), value_json(value)])).collect()
        }
        _ => value.as_i64().map_or_else(|| json!(value.as_u64()), Json::from),
    }
}

/// JSON has no number for `"NaN"`, `"inf"` and `"-inf"`.
pub(crate) fn float_json(number: f64) -> Json {
    if number.is_finite() { json!(number) } else { json!(number.to_string()) }
}
