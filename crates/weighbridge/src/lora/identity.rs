//! The name and the card of a merged model, which is no longer its base.
//!
//! It is called after the base and then its adapters. Of the base's card it keeps what a fine-tune
//! inherits, such as the licence.

use serde_json::{Map, Value as Json};

use super::side_files::edit_json;
use super::{Lora, peft, suffixed};
use crate::arch::description::{self, card, public, title};
use crate::error::Result;
use crate::model::{Model, SideFile};
use crate::normalize;

const NAME: &str = "_name_or_path";
/// The fields of a card that hold for a fine-tune too, unless its own card has them.
const INHERITED: [&str; 5] =
    ["license", "license_name", "license_link", "language", "pipeline_tag"];
/// The fields of an adapter's card that describe it as an adapter.
const OF_AN_ADAPTER: [&str; 3] = ["library_name", "base_model_relation", "tags"];
/// The starts of the keys under `general` that describe only the base.
const OF_THE_BASE: &str = "author version organization description url doi uuid repo_url source. \
                           base_model. dataset. tags";

pub(super) fn update(model: &mut Model, is_gguf: bool, adapters: &[Lora]) -> Result<()> {
    // A folder that holds its own adapter is named and described as the fine-tune already.
    let own = model.provenance.adapter.as_ref().map(|own| Lora::new(own).name());
    // Fucina's own merge keeps the base's keys, and ours gives the same bytes.
    let counts = |lora: &&Lora| Some(lora.name()) != own && !suffixed::is_fucina(&lora.model);
    let adapters = Vec::from_iter(adapters.iter().filter(counts));
    let Some(last) = adapters.last() else { return Ok(()) };
    let names = Vec::from_iter(adapters.iter().map(|lora| name_of(&lora.model))).join("-");
    if is_gguf {
        update_keys(model, &names);
        return Ok(());
    }
    let config = model.config()?.unwrap_or_default();
    let origin = config[NAME].as_str().filter(|id| id.matches('/').count() < 2);
    let origin = origin.filter(|id| !id.is_empty()).map(public);
    let base = normalize::label(model).or(origin.clone());
    // In the config, the name outlasts a folder or an archive that is converted later.
    let base_name = base.as_deref().and_then(|id| id.rsplit('/').next());
    if let Some(name) = base_name.map(|base| joined(base, "-", &names)) {
        let rename = |config: &mut Map<_, _>| drop(config.insert(NAME.into(), name.into()));
        edit_json(&mut model.side_files, SideFile::CONFIG, rename)?;
    }

    let cards = [&*model, &last.model].map(|model| model.side_file(card::FILE).map(card::read));
    if !matches!(cards, [Some(_), _] | [_, Some(Ok(Json::Object(_)))]) {
        return Ok(());
    }
    let [of_base, mut fields] = cards.map(|card| match card {
        Some(Ok(Json::Object(fields))) => fields,
        _ => Map::new(),
    });
    fields.retain(|name, _| !OF_AN_ADAPTER.contains(&name.as_str()));
    for (name, value) in of_base.into_iter().filter(|field| INHERITED.contains(&&*field.0)) {
        fields.entry(name).or_insert(value);
    }
    // A path on the trainer's machine says less than the base that was merged here.
    let stated = peft::base_name(&last.model)?;
    let trained_on = stated.as_deref().map(public);
    let on_the_hub = stated.filter(|name| !name.starts_with('.') && public(name) == *name);
    if let Some(base) = on_the_hub.or(origin).or(base).or(trained_on) {
        fields.insert("base_model".into(), base.into());
    }
    // Only its title may tell that a model is a reranker.
    let old = model.side_file(card::FILE).and_then(|file| file.text().ok()).unwrap_or_default();
    let body = old.strip_prefix("---").and_then(|rest| rest.split_once("\n---"));
    let heading = body.map_or(&*old, |halves| halves.1).lines().find(|line| line.starts_with("# "));
    let heading = heading.map_or(String::new(), |line| format!("{line}, fine-tuned\n\n"));
    // JSON is YAML too.
    let lines = fields.iter().map(|(name, value)| format!("{}: {value}\n", Json::from(&**name)));
    let text = format!(
        "---\n{}---\n\n{heading}Made by merging these adapters into the base model: {names}.\n",
        String::from_iter(lines)
    );
    model.side_files.retain(|file| file.name != card::FILE);
    model.side_files.push(SideFile::inline(card::FILE, text));
    model.side_files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(())
}

fn name_of(adapter: &Model) -> String {
    let stated = || adapter.metadata.string("general.name").map(public);
    normalize::label(adapter).or_else(stated).unwrap_or_else(|| "lora".to_owned())
}

/// The base's name stays in it, since llama.cpp tells some tokenizers by a model's name.
fn joined(base: &str, separator: &str, adapters: &str) -> String {
    match adapters.to_lowercase().contains(&base.to_lowercase()) {
        true => adapters.to_owned(),
        false => format!("{base}{separator}{adapters}"),
    }
}

fn update_keys(model: &mut Model, adapters: &str) {
    let (old, keys) = (model.metadata.clone(), &mut model.metadata);
    let Some(name) = old.string("general.name") else { return };
    keys.retain(|key, _| {
        let own = key.strip_prefix("general.");
        !own.is_some_and(|own| OF_THE_BASE.split(' ').any(|start| own.starts_with(start)))
    });
    keys.set("general.name", joined(name, " ", &title(adapters)));
    if let Some(finetune) = old.string("general.finetune") {
        keys.set("general.finetune", joined(finetune, "-", adapters));
    }
    keys.set("general.base_model.count", 1_u32);
    for key in description::SOURCE_KEYS {
        if let Some(value) = old.get(&format!("general.{key}")) {
            keys.set(&format!("general.base_model.0.{key}"), value.clone());
        }
    }
}
