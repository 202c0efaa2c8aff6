//! What people ask of a tokenizer, from a GGUF's keys or a folder's files.

use std::collections::HashMap;

use indexmap::IndexSet;

use super::definition::Definition;
use super::files::{self, token_text};
use super::{DEFINITION, TOKENS, ends, template};
use crate::error::Result;
use crate::model::{Model, Notes, Settings, SideFile, Value};

/// The name and the text of each chat template. The usual one is called `default`.
pub(crate) fn chat_templates(model: &Model) -> Result<Vec<(String, String)>> {
    let stored = Vec::from_iter(model.metadata.iter().filter_map(|(key, value)| {
        let name = match key.strip_prefix(template::KEY)? {
            "" => template::DEFAULT,
            rest => rest.strip_prefix('.')?,
        };
        Some((name.to_owned(), value.as_str()?.to_owned()))
    }));
    match stored.is_empty() {
        true => template::find(model, &files::settings(model)?, &mut Notes::default()),
        false => Ok(stored),
    }
}

/// The id and the text of each token that ends generation, as far as the model tells them.
/// `config` holds the text model's settings.
pub(crate) fn end_tokens(
    model: &Model,
    config: &Settings,
) -> Result<Vec<(Option<u64>, Option<String>)>> {
    if let Some(tokens) = model.metadata.get(TOKENS).and_then(Value::as_array) {
        let text = |id: u64| Some(tokens.get(usize::try_from(id).ok()?)?.as_str()?.to_owned());
        return Ok(ends::read(&model.metadata)
            .into_iter()
            .map(|id| (Some(id), text(id)))
            .collect());
    }
    let settings = files::settings(model)?;
    let lists = [&ends::generation(model), config].map(|it| ends::ids(it.get("eos_token_id")));
    let ids = IndexSet::<_>::from_iter(
        lists.into_iter().find(|ids| !ids.is_empty()).into_iter().flatten(),
    );
    let named = settings.get("eos_token").and_then(token_text);

    let listed = settings.object(files::DECODER).unwrap_or_default();
    let listed = listed.0.iter().filter_map(|(id, it)| id.parse().ok().zip(token_text(it)));
    let mut texts = HashMap::<u64, _>::from_iter(listed.map(|(id, text)| (id, text.to_owned())));
    // `tokenizer.json` is large, and perhaps remote, so it is read only if the settings fall short.
    let are_known = ids.iter().all(|id| texts.contains_key(id))
        && named.is_none_or(|named| texts.values().any(|text| text == named));
    let file = model.side_file(DEFINITION).filter(|_| !are_known);
    if let Some(json) = file.map(SideFile::text).transpose()? {
        let definition = Definition::parse(&json)?;
        let ordinary = definition.model.vocab.tokens.iter().map(|(text, id)| (*id, &**text));
        let added = definition.added_tokens.iter().map(|added| (added.id, &*added.content));
        let all = ordinary.chain(added).map(|(id, text)| (u64::from(id), text));
        let wanted = all.filter(|(id, text)| ids.contains(id) || named == Some(*text));
        texts.extend(wanted.map(|(id, text)| (id, text.to_owned())));
    }
    let mut tokens = Vec::from_iter(ids.iter().map(|id| (Some(*id), texts.get(id).cloned())));
    if let Some(named) = named.filter(|&it| tokens.iter().all(|own| own.1.as_deref() != Some(it))) {
        let id = texts.iter().filter(|(_, text)| *text == named).map(|(id, _)| *id).min();
        tokens.push((id, Some(named.to_owned())));
    }
    Ok(tokens)
}
