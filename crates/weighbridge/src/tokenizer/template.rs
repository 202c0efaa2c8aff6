//! Chat templates, from their files and back.

use serde_json::Value as Json;

use crate::error::{Error, Result};
use crate::model::{Array, Metadata, Model, Notes, Settings, SideFile};

const KEY: &str = "tokenizer.chat_template";
const FILE: &str = "chat_template.jinja";
const FOLDER: &str = "additional_chat_templates/";
const DEFAULT: &str = "default";

pub(super) fn write(
    model: &Model,
    settings: &Settings,
    metadata: &mut Metadata,
    notes: &mut Notes,
) -> Result<()> {
    let mut names = Vec::new();
    for (name, template) in find(model, settings, notes)? {
        if name == DEFAULT {
            metadata.set(KEY, template);
        } else if !name.is_empty() {
            metadata.set(&format!("{KEY}.{}", plain(&name)), template);
            names.push(plain(&name));
        }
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

/// Names and templates. As in transformers, files of their own win over the settings.
fn find(model: &Model, settings: &Settings, notes: &mut Notes) -> Result<Vec<(String, String)>> {
    if let Some(file) = model.side_file(FILE) {
        let others = model.side_files().iter().filter_map(|file| {
            Some((file.name().strip_prefix(FOLDER)?.strip_suffix(".jinja")?, file))
        });
        let all = [(DEFAULT, file)].into_iter().chain(others);
        return all.map(|(name, file)| Ok((name.to_owned(), text_of(file, notes)?))).collect();
    }
    let own = Settings::read(model, "chat_template.json")?;
    let named = |entry: &Json| {
        Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()))
    };
    Ok(match own.get("chat_template").or(settings.get("chat_template")) {
        Some(Json::String(template)) => vec![(DEFAULT.to_owned(), template.clone())],
        Some(Json::Array(entries)) => entries.iter().filter_map(named).collect(),
        _ => Vec::new(),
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
