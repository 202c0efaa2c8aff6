//! The arguments of `--set` and `--set-file`.

use std::str::FromStr;

use serde_json::Value as Json;
use weighbridge::{Array, Metadata, Type, Value};

use crate::console::Console;
use crate::failure::{Failure, Outcome};

type Parse = fn(&str, bool) -> Option<Value>;

const TYPES: [(&str, Parse); 12] = [
    ("u8", parse::<u8>),
    ("i8", parse::<i8>),
    ("u16", parse::<u16>),
    ("i16", parse::<i16>),
    ("u32", parse::<u32>),
    ("i32", parse::<i32>),
    ("u64", parse::<u64>),
    ("i64", parse::<i64>),
    ("f32", parse::<f32>),
    ("f64", parse::<f64>),
    ("bool", parse::<bool>),
    ("string", parse::<String>),
];

/// `KEY[:TYPE]=VALUE`. Without a type, the key keeps the one that it has in `metadata`, unless
/// llama.cpp needs another.
pub(crate) fn assignment<'a>(text: &'a str, metadata: &Metadata) -> Outcome<(&'a str, Value)> {
    let (target, value) = split(text, "KEY[:TYPE]=VALUE")?;
    let (existing, known) =
        (metadata.get(target).map(Value::type_name), metadata.known_types(target));
    let (key, type_names) = match (existing, target.rsplit_once(':')) {
        (None, Some((key, type_name))) => (key, vec![type_name.to_ascii_lowercase()]),
        (existing, _) if known.is_empty() => (target, vec![existing.unwrap_or("string".into())]),
        (existing, _) => {
            let mut names = Vec::from_iter(known.iter().map(|&name| name.to_owned()));
            names.sort_by_key(|name| Some(name) != existing.as_ref());
            (target, names)
        }
    };
    for type_name in &type_names {
        let element = type_name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
        let name = element.unwrap_or(type_name);
        // Other tools say float32 or uint32.
        let usual = name.parse::<Type>().map_or(name.into(), |dtype| dtype.to_string());
        let Some((_, parse)) = TYPES.iter().find(|row| row.0 == name || row.0 == usual) else {
            let types = TYPES.map(|row| row.0).join(", ");
            return Err(Failure::usage(format!(
                "key '{key}': '{type_name}' is none of {types}, or an array of one"
            )));
        };
        if let Some(value) = parse(value, element.is_some()) {
            return Ok((key, value));
        }
    }
    Err(Failure::usage(format!("key '{key}': '{value}' is no {}", type_names.join(" or "))))
}

/// `KEY=PATH`. Line ends become LF, as they do when a template is read from a folder.
pub(super) fn file_assignment<'a>(text: &'a str, console: &Console) -> Outcome<(&'a str, String)> {
    let (key, path) = split(text, "KEY=PATH")?;
    let text = weighbridge::read_text(path)?;
    if text.contains('\r') {
        console.notes(&[format!("the line ends of {path} are stored as LF")]);
    }
    Ok((key, text.replace("\r\n", "\n").replace('\r', "\n")))
}

pub(super) fn split<'a>(text: &'a str, form: &str) -> Outcome<(&'a str, &'a str)> {
    if text.starts_with("split.") {
        return Err(Failure::usage(
            "split.* keys are derived; split with convert --max-shard-size",
        ));
    }
    let halves = text.split_once('=').filter(|(key, _)| !key.is_empty() && !key.contains("://"));
    halves.ok_or_else(|| Failure::usage(format!("'{text}' is not of the form {form}")))
}

fn parse<T: FromStr + Into<Value> + Clone>(text: &str, is_array: bool) -> Option<Value>
where
    Array: FromIterator<T>,
{
    if !is_array {
        return parse_one::<T>(text).map(T::into);
    }
    let item = |json: &Json| {
        parse_one::<T>(&json.as_str().map_or_else(|| json.to_string(), str::to_owned))
    };
    serde_json::from_str::<Vec<Json>>(text)
        .ok()?
        .iter()
        .map(item)
        .collect::<Option<Array>>()
        .map(Value::from)
}

/// Rust reads a float that is too large as infinity, which has to be asked for by name here.
fn parse_one<T: FromStr + Into<Value> + Clone>(text: &str) -> Option<T> {
    let parsed: T = text.parse().ok()?;
    let is_infinite = parsed.clone().into().as_f64().is_some_and(f64::is_infinite);
    (!is_infinite || !text.contains(|c: char| c.is_ascii_digit())).then_some(parsed)
}
