//! What a merge changes besides weights: the tokenizer, chat template and generation settings that
//! come with an adapter, and the settings that describe the vocabulary.

use serde_json::{Map, Value as Json};

use super::suffixed::EMBEDDINGS;
use super::vocabulary::Change;
use super::{Lora, peft};
use crate::error::{Error, Result};
use crate::model::{Losses, Model, Settings, SideFile};
use crate::{arch, families, tokenizer};

const SETTINGS: &str = "tokenizer_config.json";
const TEMPLATE_SETTING: &str = "chat_template";
const TEMPLATE_KEY: &str = "tokenizer.chat_template";
const GENERATION: &str = "generation_config.json";
const VOCABULARIES: [&str; 5] =
    ["tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json", "vocab.txt"];
/// The files that say which tokens were added and what they are for.
const TOKEN_LISTS: [&str; 3] = ["tokenizer.json", "added_tokens.json", "special_tokens_map.json"];

pub(super) fn update(
    model: &mut Model,
    is_gguf: bool,
    adapters: &[Lora],
    change: &Change,
    mapping: &arch::Options,
) -> Result<()> {
    // transformers would apply an adapter that it finds beside the weights a second time.
    model.side_files.retain(|file| file.name != peft::CONFIG);
    model.provenance.adapter = None;
    let mut brought = Model::new();
    for lora in adapters {
        let files = brought_by(&lora.model);
        if !files.is_empty() {
            let names = Vec::from_iter(files.iter().map(SideFile::name)).join(", ");
            model.notes.push(format!("the adapter's files replace the base's: {names}"));
        }
        overlay(if is_gguf { &mut brought } else { model }, files)?;
    }
    if is_gguf {
        update_keys(model, &brought, change, mapping)
    } else {
        update_config(model, change)
    }
}

pub(super) fn brought_by(adapter: &Model) -> Vec<SideFile> {
    let counts = |file: &&SideFile| tokenizer::is_file(&file.name) || file.name == GENERATION;
    adapter.side_files.iter().filter(counts).cloned().collect()
}

/// The default chat template of a checkpoint, an adapter or a GGUF.
pub(super) fn template(model: &Model) -> Result<Option<String>> {
    if let Some(file) = model.side_file("chat_template.jinja") {
        return file.text().map(Some);
    }
    for name in [SETTINGS, "chat_template.json"] {
        match Settings::read(model, name)?.get(TEMPLATE_SETTING) {
            Some(Json::String(text)) => return Ok(Some(text.clone())),
            Some(Json::Array(named)) => {
                let default = named.iter().find(|entry| entry["name"] == "default");
                return Ok(default.and_then(|entry| entry["template"].as_str()).map(str::to_owned));
            }
            _ => {}
        }
    }
    Ok(model.metadata.string(TEMPLATE_KEY).map(str::to_owned))
}

fn is_template(name: &str) -> bool {
    name.starts_with("chat_template.") || name.starts_with("additional_chat_templates/")
}

/// Adds `files`, and removes those of `model` that a loader would believe instead.
fn overlay(model: &mut Model, mut files: Vec<SideFile>) -> Result<()> {
    let has = |files: &[SideFile], name: &str| files.iter().any(|file| file.name == name);
    let template_in = |files: &[SideFile]| -> Result<Option<Json>> {
        let Some(file) = files.iter().find(|file| file.name == SETTINGS) else { return Ok(None) };
        Ok(file.json::<Json>()?.get(TEMPLATE_SETTING).filter(|value| !value.is_null()).cloned())
    };
    let has_template =
        files.iter().any(|file| is_template(&file.name)) || template_in(&files)?.is_some();
    if has(&files, SETTINGS)
        && !has_template
        && let Some(template) = template_in(&model.side_files)?
    {
        edit_json(&mut files, SETTINGS, |settings| {
            drop(settings.insert(TEMPLATE_SETTING.into(), template))
        })?;
    }
    if has_template && !has(&files, SETTINGS) && template_in(&model.side_files)?.is_some() {
        edit_json(&mut model.side_files, SETTINGS, |settings| {
            drop(settings.shift_remove(TEMPLATE_SETTING))
        })?;
    }
    let has_tokenizer = has(&files, SETTINGS) && VOCABULARIES.iter().any(|name| has(&files, name));
    model.side_files.retain(|file| {
        let is_stale = (has_template && is_template(&file.name))
            || (has_tokenizer && TOKEN_LISTS.contains(&file.name()));
        !is_stale && !has(&files, &file.name)
    });
    model.side_files.append(&mut files);
    model.side_files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(())
}

pub(super) fn edit_json(
    files: &mut [SideFile],
    name: &str,
    edit: impl FnOnce(&mut Map<String, Json>),
) -> Result<()> {
    if let Some(file) = files.iter_mut().find(|file| file.name == name) {
        let mut settings = file.json()?;
        edit(&mut settings);
        *file = SideFile::of_json(name, &Json::Object(settings));
    }
    Ok(())
}

fn update_config(model: &mut Model, change: &Change) -> Result<()> {
    if change.rows.is_none() && !change.is_untied {
        return Ok(());
    }
    let apply = |settings: &mut Map<String, Json>, is_text_model: bool| {
        if let Some(rows) =
            change.rows.filter(|_| is_text_model || settings.contains_key("vocab_size"))
        {
            settings.insert("vocab_size".into(), rows.into());
        }
        if change.is_untied {
            settings.insert("tie_word_embeddings".into(), false.into());
        }
    };
    edit_json(&mut model.side_files, "config.json", |config| {
        let text = config.get_mut("text_config").and_then(Json::as_object_mut);
        let is_wrapper = text.map(|text| apply(text, true)).is_some();
        apply(config, !is_wrapper);
    })
}

/// A GGUF has all of this in keys. `brought` holds the adapters' files.
fn update_keys(
    model: &mut Model,
    brought: &Model,
    change: &Change,
    mapping: &arch::Options,
) -> Result<()> {
    let architecture = model.metadata.string("general.architecture").unwrap_or_default();
    let size_key = format!("{architecture}.vocab_size");
    if VOCABULARIES.iter().any(|name| brought.side_file(name).is_some()) {
        let stored = model.tensor(EMBEDDINGS)?.shape.first().copied();
        let rows = change.rows.or(stored).unwrap_or_default();
        let keys = families::places(model)?.tokenizer_keys(model, brought, rows, mapping)?;
        let has_template = keys.iter().any(|(key, _)| key.starts_with(TEMPLATE_KEY));
        model.metadata.retain(|key, _| {
            // Arrays have an entry for each token, so none of the old ones can stay.
            let is_list = ["tokens", "scores", "token_type", "merges"]
                .contains(&key.trim_start_matches("tokenizer.ggml."));
            keys.get(key).is_some() || !(is_list || (has_template && key.starts_with(TEMPLATE_KEY)))
        });
        model.metadata.copy_from(&keys, &[]);
    } else if change.rows.is_some() {
        let message = "the adapter resizes the vocabulary, and has no tokenizer to say how";
        let hint = "save the tokenizer in the adapter's folder, or merge into the checkpoint";
        return Err(Error::refused("lora.tokenizer", message).with_hint(hint));
    } else {
        let mut losses = Losses::default();
        tokenizer::update(brought, &mut model.metadata, &mut losses)?;
        model.notes.append(losses.settle(&mapping.allow_loss)?);
    }
    if let Some(rows) = change.rows.filter(|_| model.metadata.get(&size_key).is_some()) {
        // Writing the tokenizer has checked that it fits.
        model.metadata.set(&size_key, rows as u32);
    }
    let mut losses = Losses::default();
    arch::description::replace_sampling(brought, &mut model.metadata, &mut losses);
    model.notes.append(losses.settle(&mapping.allow_loss)?);
    Ok(())
}
