//! The `general.*` keys that describe a model to people, as llama.cpp's converter writes them.
//!
//! They come from the model card, the name in the config, the folder's name and the weights, in
//! that order of trust, and from `generation_config.json`. A card that cannot be read is left
//! out, with a note. No key gets a home folder, a login or a query.

pub(crate) mod card;
mod naming;

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};
use serde_json::{Map, Value as Json};

use self::naming::Naming;
pub(crate) use self::naming::title;
use super::keys::ARCHITECTURE;
use crate::error::Result;
use crate::model::{Array, Losses, Metadata, Model, Tensor, Value, publishable};
use crate::{normalize, tokenizer};

const GENERATION_FILE: &str = "generation_config.json";
const HUB: &str = "https://huggingface.co/";

type Reader = fn(&Json) -> Option<Value>;
const TEXT: Reader = |json| json.as_str().map(Value::from);
const WHOLE: Reader = |json| {
    let whole = json.as_f64().filter(|&number| f64::from(number as i32) == number);
    whole.map(|number| Value::I32(number as i32))
};
const REAL: Reader =
    |json| json.as_f64().map(|x| x as f32).filter(|x| x.is_finite()).map(Value::F32);

/// Each key under `general.sampling`, with the settings that may give it.
const SAMPLING: [(&str, &[&str], Reader); 12] = [
    ("sequence", &["sequence"], TEXT),
    ("top_k", &["top_k"], WHOLE),
    ("top_p", &["top_p"], REAL),
    ("min_p", &["min_p"], REAL),
    ("xtc_probability", &["xtc_probability"], REAL),
    ("xtc_threshold", &["xtc_threshold"], REAL),
    ("temp", &["temperature"], REAL),
    ("penalty_last_n", &["penalty_last_n"], WHOLE),
    ("penalty_repeat", &["penalty_repeat", "repetition_penalty"], REAL),
    ("mirostat", &["mirostat"], WHOLE),
    ("mirostat_tau", &["mirostat_tau"], REAL),
    ("mirostat_eta", &["mirostat_eta"], REAL),
];

/// What a name says for a key. Empty if nothing.
type FromName = fn(&Naming) -> String;
const UNSAID: FromName = |_| String::new();

/// Each key of text under `general`, with the card's fields that may give it.
const TEXTS: [(&str, &[&str], FromName); 15] = [
    ("name", &["name", "model_name"], |naming| title(naming.name)),
    ("author", &["author", "model_author", "model_creator"], UNSAID),
    ("version", &["version", "model_version"], |naming| naming.version.clone()),
    ("organization", &["organization", "model_organization"], |naming| title(naming.owner)),
    ("finetune", &["finetune", "model_finetune"], |naming| naming.finetune.clone()),
    ("basename", &["basename", "model_basename", "model_type"], |naming| naming.basename.clone()),
    ("description", &["description", "model_description"], UNSAID),
    ("size_label", &["size_label", "model_size_label"], |naming| naming.size_label.clone()),
    ("license", &["license"], UNSAID),
    ("license.name", &["license_name"], UNSAID),
    ("license.link", &["license_link"], UNSAID),
    ("source.url", &["url", "model_url"], UNSAID),
    ("source.doi", &["doi", "model_doi"], UNSAID),
    ("source.uuid", &["uuid", "model_uuid"], UNSAID),
    ("source.repo_url", &["repo_url", "model_repo_url"], UNSAID),
];

/// Numbered entries. The first field that the card has gives them all.
const SOURCES: [(&str, [&str; 3]); 2] = [
    ("base_model", ["base_model", "base_models", "base_model_sources"]),
    ("dataset", ["datasets", "dataset", "dataset_sources"]),
];
/// Each takes several keys.
const MOST_SOURCES: usize = 10_000;
pub(crate) const SOURCE_KEYS: [&str; 9] =
    ["name", "author", "version", "organization", "description", "url", "doi", "uuid", "repo_url"];

/// Arrays, to which both fields add.
const LISTS: [(&str, [&str; 2]); 2] =
    [("tags", ["tags", "pipeline_tag"]), ("languages", ["languages", "language"])];

pub(super) fn is_file(name: &str) -> bool {
    [card::FILE, GENERATION_FILE].contains(&name)
}

/// `keys`, with those that describe `model` after the architecture and the type. `tensors` are the
/// mapped ones, and `unnamed` serves as the name of a model that has none.
pub(super) fn added(
    keys: &Metadata,
    model: &Model,
    tensors: &[Tensor],
    unnamed: &str,
    losses: &mut Losses,
) -> Result<Metadata> {
    let mut all = keys.clone();
    all.retain(|key, _| [ARCHITECTURE, "general.type"].contains(&&**key));
    let mut set = |key: &str, value: Value| all.set(&format!("general.{key}"), value);
    write_sampling(model, &mut set, losses);
    let notes = &mut losses.notes;

    let card = model.side_file(card::FILE).map_or(Ok(Json::Null), card::read);
    let card = card.unwrap_or_else(|reason| {
        notes.push(format!("the model card is not used: {reason}"));
        Json::Null
    });
    let config = model.config()?;
    let origin = config.as_ref().and_then(|config| config["_name_or_path"].as_str());
    // With more slashes it is a path on somebody's machine.
    let label = normalize::label(model);
    let ids = [origin.filter(|id| id.matches('/').count() < 2), label.as_deref()];
    let ids = Vec::from_iter(ids.into_iter().flatten().map(public));
    let weights = tensors.iter().map(Tensor::elements).fold(0, u64::saturating_add);
    let namings = Vec::from_iter(ids.iter().map(|id| Naming::of(id, weights)));

    for (key, fields, from_name) in TEXTS {
        let stated = fields.iter().map(|field| Vec::from_iter(texts(&card, field)).join(","));
        let text = stated.chain(namings.iter().map(from_name)).find(|text| !text.is_empty());
        let text = match key {
            "name" => Some(tokenizer::loadable_name(text.as_deref().unwrap_or(unnamed), keys)),
            "size_label" => text.or_else(|| Some(naming::size_label(tensors))),
            _ => text,
        };
        text.into_iter().for_each(|text| set(key, text.into()));
    }
    for (key, fields) in SOURCES {
        let Some(sources) = fields.iter().find_map(|field| card.get(field).map(items)) else {
            continue;
        };
        if sources.len() > MOST_SOURCES {
            notes.push(format!("the model card's {} is left out, as it is too long", fields[0]));
            continue;
        }
        set(&format!("{key}.count"), Value::U32(sources.len() as u32));
        for (number, source) in sources.iter().enumerate() {
            let known =
                source_keys(source, weights).into_iter().filter(|(_, text)| !text.is_empty());
            known.for_each(|(name, text)| set(&format!("{key}.{number}.{name}"), text.into()));
        }
    }
    for (key, fields) in LISTS {
        let list = Array::from_iter(fields.iter().flat_map(|field| texts(&card, field)));
        if !list.is_empty() {
            set(key, list.into());
        }
    }
    all.copy_from(keys, &[]);
    Ok(all)
}

/// The text of a field, or the texts in its list.
fn texts<'a>(fields: &'a Json, name: &str) -> impl Iterator<Item = String> + use<'a> {
    items(&fields[name]).iter().filter_map(text)
}

/// A list's items. A lone scalar stands for a list of one.
fn items(field: &Json) -> &[Json] {
    match field {
        Json::Array(items) => items,
        Json::Null | Json::Object(_) => &[],
        _ => std::slice::from_ref(field),
    }
}

/// A scalar as text that may be published. Empty text counts as none.
fn text(scalar: &Json) -> Option<String> {
    match scalar {
        Json::String(text) if !text.is_empty() => Some(public(text)),
        Json::Number(_) | Json::Bool(_) => Some(scalar.to_string()),
        _ => None,
    }
}

/// `text` without private parts, whether it is a path or an address, or prose that mentions some.
pub(crate) fn public(text: &str) -> String {
    // The Hub's tags, such as `base_model:adapter:NAME`, have a path wherever peft was given one.
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new("^(base_model|dataset):((adapter|finetune|merge|quantized):)?")
            .expect("it is valid")
    });
    let (tag, text) = text.split_at(TAG.find(text).map_or(0, |tag| tag.end()));
    let cleaned = |text: &str| String::from_utf8_lossy(&publishable(text.as_bytes())).into_owned();
    // A word with one slash, such as the command `/think`, names no folder.
    static LOCATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"[^\s"'`(<\[=,/\\]*[/\\][^\s"'`)>\]]*[/\\][^\s"'`)>\]]*"#)
            .expect("it is valid")
    });
    // A path that is all of the text may have spaces in it.
    let is_prose = text.contains(char::is_whitespace) && text.contains("://");
    let text = if is_prose { text.to_owned() } else { cleaned(text) };
    tag.to_owned() + &LOCATION.replace_all(&text, |found: &Captures| cleaned(&found[0]))
}

/// A base model or a data set is a repository's name, an address, or the keys themselves.
fn source_keys(source: &Json, weights: u64) -> Vec<(&'static str, String)> {
    let Some(text) = text(source) else {
        return SOURCE_KEYS.map(|key| (key, texts(source, key).collect())).into();
    };
    let is_address = ["http://", "https://", "ssh://"].iter().any(|start| text.starts_with(start));
    let secure = text.replacen("http://", "https://", 1);
    let on_hub = secure.strip_prefix(HUB).filter(|id| {
        id.split_once('/').is_some_and(|(_, name)| !name.is_empty() && !name.contains('/'))
    });
    let naming = Naming::of(if is_address { on_hub.unwrap_or("") } else { &text }, weights);
    let address = match naming.owner {
        _ if is_address => text.clone(),
        "" => String::new(),
        _ => format!("{HUB}{text}"),
    };
    let (name, owner) = (title(naming.name), title(naming.owner));
    vec![
        ("name", name),
        ("version", naming.version),
        ("organization", owner),
        ("repo_url", address),
    ]
}

/// Gives a GGUF the sampling settings of `model`, in place of its own, if `model` has that file.
pub(crate) fn replace_sampling(model: &Model, keys: &mut Metadata, losses: &mut Losses) {
    if model.side_file(GENERATION_FILE).is_some() {
        keys.retain(|key, _| !key.starts_with("general.sampling."));
        write_sampling(model, &mut |key, value| keys.set(&format!("general.{key}"), value), losses);
    }
}

fn write_sampling(model: &Model, set: &mut impl FnMut(&str, Value), losses: &mut Losses) {
    let settings = match model.side_file(GENERATION_FILE).map(|file| file.json::<Map<_, _>>()) {
        None => return,
        Some(Ok(settings)) => settings,
        Some(Err(error)) => return losses.unreadable.push(("generation_config", error)),
    };
    for (key, names, read) in SAMPLING {
        let mut given = names.iter().filter_map(|name| settings.get_key_value(*name));
        let Some((name, json)) = given.find(|(_, json)| !json.is_null()) else { continue };
        match read(json) {
            Some(value) => set(&format!("sampling.{key}"), value),
            None => {
                losses.notes.push(format!("{GENERATION_FILE}: {name} is left out, as it is {json}"))
            }
        }
    }
}
