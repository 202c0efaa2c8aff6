//! Which file of a folder its model starts from, or else what the folder is.

use std::collections::BTreeMap;

use super::folder::{ADAPTER_WEIGHTS, is_unread_format};
use super::listing::Listing;
use super::pieces::{Set, foreign};
use super::{cut, shards};
use crate::error::{Error, ErrorKind, Result};
use crate::format::pytorch::is_trainer_state;
use crate::format::safetensors::index;
use crate::format::{self, Numbered};
use crate::model::SideFile;

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Where a folder has several models, the first of these is the one meant. Each may stand for its
/// shards.
const USUAL_NAMES: [&str; 6] = [
    "model.safetensors",
    "adapter_model.safetensors",
    "adapters.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "adapter_model.bin",
];
/// Accelerate and others save a model's distributed checkpoint here, apart from the optimizer's.
const MODEL_FOLDERS: [&str; 2] = ["pytorch_model_fsdp_0/", "model/"];

/// The one file to start from.
pub(super) fn weights(listing: &dyn Listing, names: &[String]) -> Result<String> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    match (has(WHOLE), has(INDEX)) {
        // Saving whole after saving in shards leaves the old index, which transformers ignores.
        (true, true) if !shards::is_indexed(listing, INDEX, WHOLE)? => return Ok(WHOLE.into()),
        (_, true) => return Ok(INDEX.into()),
        (true, false) => return Ok(WHOLE.into()),
        (false, false) => {}
    }
    // By the name that each model would have as a single file. An index or a root stands for its
    // shards, and a file for the parts that it was cut into.
    let mut models = BTreeMap::new();
    for name in names.iter().filter(|name| !name.contains('/') && is_weights(name)) {
        let start = models.entry(single_name(name)).or_insert(name);
        if Numbered::parse(name).is_none() && cut::parse(name).is_none() {
            *start = name;
        }
    }
    // Beside full weights, an adapter is applied to them.
    if has(SideFile::CONFIG) && models.contains_key("pytorch_model.bin") {
        models.retain(|name, _| !ADAPTER_WEIGHTS.contains(&name.as_str()));
    }
    let is_last_resort = |name: &String| {
        format::by_extension(name).is_some_and(|row| row.in_folder().is_last_resort)
    };
    if !models.keys().all(is_last_resort) {
        models.retain(|name, _| !is_last_resort(name));
    }
    let usual = USUAL_NAMES.iter().find_map(|usual| models.get(*usual));
    let usual = usual.map(|name| vec![name.as_str()]);
    let is_in_model_folder = |name: &&String| matches!(Set::of(name), Some(Set::Distributed { folder }) if MODEL_FOLDERS.contains(&folder));
    match usual.unwrap_or_else(|| models.values().map(|name| name.as_str()).collect())[..] {
        [only] => Ok(only.to_owned()),
        [] => names.iter().find(is_in_model_folder).cloned().ok_or_else(|| no_weights(names)),
        ref several => {
            Err(Error::invalid(format!("there are several models here: {}", several.join(", ")))
                .with_rule("open.several_models")
                .with_hint("name one of the files"))
        }
    }
}

/// Whether a model may start from the file `name`.
fn is_weights(name: &str) -> bool {
    let file = name.rsplit('/').next().unwrap_or(name);
    let is_pickle = [".pt", ".pth", ".bin"].iter().any(|ending| file.ends_with(ending));
    format::by_extension(single_name(file)).is_some()
        && !(is_pickle && is_trainer_state(file))
        && foreign::refusal(name).is_none()
}

/// What the weights that `name` is a piece, a shard or the index of would be called as one file,
/// with its extension in lower case.
fn single_name(name: &str) -> String {
    let name = cut::parse(name).map_or(name, |(whole, _)| whole);
    let single = Set::of(name).map(Set::single).or_else(|| index::single(name));
    let mut single = single.or(Numbered::parse(name).map(Numbered::single)).unwrap_or(name.into());
    let extension = single.rfind('.').unwrap_or(single.len());
    single[extension..].make_ascii_lowercase();
    single
}

/// Says what a folder without a model of its own holds.
fn no_weights(names: &[String]) -> Error {
    if let Some(refusal) = names.iter().find_map(|name| foreign::refusal(name)) {
        return refusal;
    }
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let inner = names.iter().filter(|name| is_weights(name)).filter_map(|n| n.split_once('/'));
    let mut folders = Vec::from_iter(inner.map(|(folder, _)| folder.to_owned()));
    folders.dedup();
    let step = |folder: &String| {
        let (kind, number) = folder.split_at(folder.trim_end_matches(char::is_numeric).len());
        let kinds = ["checkpoint-", "checkpoint_", "step-", "step_", "global_step_", "iter_"];
        number.parse::<u64>().ok().filter(|_| kinds.contains(&kind))
    };
    folders.sort_by_key(step);
    let list = format::abridged(&folders);
    let unread = Vec::from_iter(names.iter().filter(|name| is_unread_format(name)).cloned());
    let (message, hint) = match folders.last() {
        Some(_) if has("model_index.json") => (
            format!("this is a diffusers pipeline, with a model in each of its folders: {list}"),
            "name the folder of one of them".to_owned(),
        ),
        Some(last) if step(last).is_some() => (
            format!("this is a training run with no final model, only checkpoints: {list}"),
            format!("name the folder of one of them; the latest is {last}"),
        ),
        None if has("latest_checkpointed_iteration.txt") => (
            "this is a training run of Megatron or verl".to_owned(),
            "name the folder of one iteration".to_owned(),
        ),
        Some(_) => (
            format!("there are no weights here, only in folders within it: {list}"),
            "name one of them".to_owned(),
        ),
        None => (
            match unread.is_empty() {
                true => "there are no weights here".to_owned(),
                false => format!("the only weights here cannot be read: {}", unread.join(", ")),
            },
            "folders within it are not searched".to_owned(),
        ),
    };
    Error::new(ErrorKind::NotFound, message).with_rule("open.no_weights").with_hint(hint)
}
