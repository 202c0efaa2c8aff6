//! Giving a model another chat template. It replaces all of the model's, since a runtime would
//! still choose one for tools or documents by its name.

use serde_json::Value as Json;

use super::recipe::conflict;
use crate::error::Result;
use crate::format::gguf::loader::chat_template::syntax_error;
use crate::model::{Array, Model, SideFile, Value};

const KEY: &str = "tokenizer.chat_template";
const NAMES_KEY: &str = "tokenizer.chat_templates";
/// A reranker's prompt is no chat template.
const RERANK: &str = "rerank";
const FILE: &str = "chat_template.jinja";
const SETTING: &str = "chat_template";

/// The template in `text`: that text as transformers would read it from a file, or the
/// `chat_template` of a JSON file such as `tokenizer_config.json`.
pub(super) fn parse(text: &str) -> Result<String> {
    let file = SideFile::inline("the chat template", text);
    let text = match file.json::<Json>() {
        Ok(Json::Object(fields)) => match fields.get(SETTING) {
            Some(Json::String(template)) => template.clone(),
            _ => return Err(conflict(SETTING, "this is JSON without one chat_template as text")),
        },
        _ => file.text()?,
    };
    // llama.cpp also takes the name of one of its own, which no other runtime would.
    if !text.contains("{{") && !text.contains("{%") {
        return Err(conflict(SETTING, "this is no Jinja template: it has no {{ and no {%"));
    }
    Ok(text)
}

/// Refuses a template that the caller gives, by either option, if it does not parse.
pub(super) fn check_syntax(template: Option<&str>, overrides: &[(String, Value)]) -> Result<()> {
    let set = overrides.iter().filter(|(key, _)| key.starts_with(KEY));
    let set = set.filter_map(|(_, value)| Some(("override_kv", value.as_str()?)));
    let mut given = template.map(|text| (SETTING, text)).into_iter().chain(set);
    given.try_for_each(|(option, text)| match syntax_error(text) {
        Some(why) => Err(conflict(option, format!("the template does not parse: {why}"))
            .with_rule("gguf.chat_template")
            .with_option("to write it all the same", "allow_loss", "loadable")),
        None => Ok(()),
    })
}

pub(super) fn set_in_keys(model: &mut Model, template: &str) {
    let (keys, rerank) = (&mut model.metadata, format!("{KEY}.{RERANK}"));
    keys.retain(|key, _| !key.starts_with(KEY) || [KEY, &rerank].contains(&&**key));
    keys.set(KEY, template);
    if keys.get(&rerank).is_some() {
        keys.set(NAMES_KEY, Array::from_iter([RERANK.to_owned()]));
    }
}

pub(super) fn set_in_files(model: &mut Model, template: &str) -> Result<()> {
    let is_template = |name: &str| {
        name.starts_with("chat_template.") || name.starts_with("additional_chat_templates/")
    };
    model.side_files.retain(|file| !is_template(&file.name));
    for file in &mut model.side_files {
        if ["tokenizer_config.json", "processor_config.json"].contains(&file.name()) {
            let mut settings: Json = file.json()?;
            // Older loaders read only this copy.
            if let Some(stated) = settings.get_mut(SETTING) {
                *stated = template.into();
                *file = SideFile::of_json(&file.name, &settings);
            }
        }
    }
    model.side_files.push(SideFile::inline(FILE, template));
    Ok(())
}
