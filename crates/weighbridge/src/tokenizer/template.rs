//! Chat templates, from their files and back.

use serde_json::Value as Json;

use super::SETTINGS;
use crate::error::{Error, Result};
use crate::model::{Array, Metadata, Model, Notes, Settings, SideFile};

pub(super) const KEY: &str = "tokenizer.chat_template";
/// A reranker's prompt, which comes from its family and not from its files.
const RERANK: &str = "tokenizer.chat_template.rerank";
const SETTING: &str = "chat_template";
const FILE: &str = "chat_template.jinja";
const FOLDER: &str = "additional_chat_templates/";
pub(super) const DEFAULT: &str = "default";

pub(super) fn write(
    model: &Model,
    settings: &Settings,
    metadata: &mut Metadata,
    notes: &mut Notes,
) -> Result<()> {
    let (templates, mut names) = (find(model, settings, notes)?, Vec::new());
    // An adapter's templates replace all of a base's. A key that stays keeps its place.
    let has_default = templates.iter().any(|(name, _)| name == DEFAULT);
    metadata.retain(|key, _| {
        templates.is_empty()
            || !key.starts_with(KEY)
            || (has_default && &**key == KEY)
            || &**key == RERANK
    });
    for (name, template) in templates {
        if name == DEFAULT {
            metadata.set(KEY, template);
        } else if !name.is_empty() {
            metadata.set(&format!("{KEY}.{}", plain(&name)), template);
            names.push(plain(&name));
        }
    }
    if metadata.get(RERANK).is_some() && !names.iter().any(|name| name == "rerank") {
        names.push("rerank".into());
    }
    if !names.is_empty() {
        metadata.set("tokenizer.chat_templates", Array::from_iter(names));
    }
    Ok(())
}

/// A name that is safe in a key and in a path.
fn plain(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// Names and templates. As in transformers, files of their own win over the settings, and a
/// processor's template is the last resort.
pub(super) fn find(
    model: &Model,
    settings: &Settings,
    notes: &mut Notes,
) -> Result<Vec<(String, String)>> {
    let others = model
        .side_files()
        .iter()
        .filter_map(|file| Some((file.name().strip_prefix(FOLDER)?.strip_suffix(".jinja")?, file)));
    let files =
        Vec::from_iter(model.side_file(FILE).map(|f| (DEFAULT, f)).into_iter().chain(others));
    if !files.is_empty() {
        let read = |(name, file): (&str, _)| Ok((name.to_owned(), text_of(file, notes)?));
        return files.into_iter().map(read).collect();
    }
    if let Some(setting) = settings.get(SETTING) {
        return in_setting(setting, SETTINGS);
    }
    for name in ["chat_template.json", "processor_config.json"] {
        if let Some(setting) = Settings::read(model, name)?.get(SETTING) {
            return in_setting(setting, name);
        }
    }
    Ok(Vec::new())
}

/// One template, an object of them by name, or a list of names with templates.
fn in_setting(setting: &Json, file: &str) -> Result<Vec<(String, String)>> {
    let named = |name: &str, template: &Json| Some((name.into(), template.as_str()?.into()));
    let templates = match setting {
        Json::Object(all) => all.iter().map(|(name, template)| named(name, template)).collect(),
        Json::Array(all) => {
            all.iter().map(|entry| named(entry["name"].as_str()?, &entry["template"])).collect()
        }
        one => named(DEFAULT, one).map(|one| vec![one]),
    };
    templates.ok_or_else(|| {
        let error =
            Error::malformed("tokenizer.template", "it is no template, nor several by name");
        error.at_key(SETTING).in_file(file)
    })
}

/// Any text is a template, so what a failed download leaves would pass for one.
fn text_of(file: &SideFile, notes: &mut Notes) -> Result<String> {
    let text = file.text()?;
    let start = String::from_iter(text.trim_start().chars().take(15));
    if ["<!doctype html", "<html"].iter().any(|tag| start.to_lowercase().starts_with(tag)) {
        let error = Error::malformed("open.web_page", format!("this is a web page: {start}"));
        return Err(error.with_hint("fetch it again").in_file(file.name()));
    }
    if start.is_empty() {
        notes.push(format!("{}: the file is empty, and so is its template", file.name()));
    }
    Ok(text)
}

pub(super) fn read(metadata: &Metadata) -> Vec<SideFile> {
    let mut files = Vec::<SideFile>::new();
    for (key, template) in metadata.iter().filter_map(|(key, value)| Some((key, value.as_str()?))) {
        let name = match key.strip_prefix(KEY).map(|rest| (rest, rest.strip_prefix('.'))) {
            Some(("", _)) => FILE.to_owned(),
            Some((_, Some(name))) => format!("{FOLDER}{}.jinja", plain(name)),
            _ => continue,
        };
        if files.iter().all(|file| file.name() != name) {
            files.push(SideFile::inline(&name, template));
        }
    }
    files
}
