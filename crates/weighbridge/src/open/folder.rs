//! Choosing a model's files among those of a folder.

use std::collections::HashSet;

use super::listing::Listing;
use super::pieces::{Set, foreign};
use super::{checkpoint, choice, cut, detect, left_out, shards, side_files};
use crate::error::{Error, ErrorKind, Result};
use crate::format::safetensors::index;
use crate::format::{self, Numbered, fucina};
use crate::model::{Model, SideFile};

/// Weights that no reader here takes, worth naming when they are passed over.
const OTHER_WEIGHTS: [&str; 3] = ["h5", "msgpack", "onnx"];

pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The config of Meta's and Mistral's `consolidated` weights.
pub(super) const PARAMS: &str = "params.json";
pub(super) const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// One of these beside a named file says what its tensors mean.
pub(super) const CONFIGS: [&str; 6] = [
    SideFile::CONFIG,
    ADAPTER_CONFIG,
    "hf_quant_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
];

/// The model in a folder, with its side files.
pub(super) fn read(listing: &dyn Listing) -> Result<Model> {
    let mut names = listing.names()?;
    let (mut model, used) = match checkpoint::read(listing, &names)? {
        Some(checkpoint) => checkpoint,
        None => choice::weights(listing, &names)
            .map_err(|error| error.in_file(listing))
            .inspect(|start| listing.prepare(&read_first(start, &names)))
            .and_then(|start| read_weights(listing, &start))
            .map_err(|error| with_all_pointers(error, listing, &names))?,
    };
    let shards = model.provenance.sources.iter().map(|source| source.to_string());
    let shards = shards.filter_map(|path| path.rsplit(['/', '\\']).next().map(str::to_owned));
    let used: HashSet<_> = used.into_iter().chain(shards).collect();
    names.retain(|name| !used.contains(name));

    if let Some(weights) = adapter_among(&names).filter(|_| !used.contains(ADAPTER_WEIGHTS[0])) {
        let mut adapter = detect::read_in(listing, weights)?;
        adapter.side_files.push(side_files::open(listing, ADAPTER_CONFIG)?);
        model.provenance.adapter = Some(adapter.into());
        names.retain(|name| name != weights && name != ADAPTER_CONFIG);
    }
    let has_side_files = !model.container().is_some_and(|it| it.in_folder().is_self_contained);
    if has_side_files {
        model.side_files.extend(side_files::choose(listing, &names)?);
        model.provenance.label = listing.label();
    }
    // Fucina's adapters mean nothing without the alpha in the trainer's state.
    let is_state_needed = model.provenance.training.is_some() && !used.contains(fucina::STATE_FILE);
    if is_state_needed && model.side_file(fucina::STATE_FILE).is_none() {
        model.side_files.push(side_files::open(listing, fucina::STATE_FILE)?);
    }
    let taken: HashSet<_> = model.side_files.iter().map(SideFile::name).collect();
    names.retain(|name| !taken.contains(name.as_str()) && index::single(name).is_none());
    let (left_out, others): (Vec<_>, Vec<_>) = names
        .into_iter()
        .partition(|name| format::by_extension(name).is_some() || is_unread_format(name));
    if has_side_files {
        // A folder is named once, unless some of its files were taken.
        let folders: HashSet<_> = taken.iter().map(|name| outermost(name)).collect();
        let shown = others.iter().map(|name| match outermost(name) {
            folder if folders.contains(folder) => name.clone(),
            folder => folder.to_owned(),
        });
        model.provenance.strays = shown.collect();
        model.provenance.strays.dedup();
        let read = model.provenance.sources[0].to_string();
        let read = read.rsplit(['/', '\\']).next().unwrap_or_default();
        let extra = left_out.iter().filter(|name| left_out::adds_weights(name, read));
        model.provenance.extra_weights = extra.cloned().collect();
    }
    if !left_out.is_empty() {
        let list = format::abridged(&left_out);
        model.notes.push(format!("other weights in {listing} were left out: {list}"));
    }
    Ok(model)
}

/// The weights' first file and the common side files, which a server can be asked for together.
fn read_first(start: &str, names: &[String]) -> Vec<String> {
    let usual = HashSet::<_>::from_iter(SideFile::usual_names().chain(["README.md"]));
    let side_files = names.iter().filter(|name| usual.contains(name.as_str())).cloned();
    [start.to_owned()].into_iter().chain(side_files).collect()
}

/// The model that one named file stands for. An adapter beside it is no part of that.
pub(super) fn read_named(listing: &dyn Listing, name: &str) -> Result<Model> {
    foreign::check_named(listing, name)?;
    let (mut model, used) = read_weights(listing, name)?;
    let role = model.container().map(|container| container.in_folder());
    if !role.is_some_and(|role| role.is_self_contained) {
        model.side_files.extend(side_files::only_asked(listing)?);
    }
    if !role.is_some_and(|role| role.follows_config) {
        return Ok(model);
    }
    let is_set = used != [name] || Numbered::parse(name).is_some();
    let mut beside = match files_beside(listing, name, &mut model) {
        // A plain copy of one file needs none of them.
        Err(error) if !is_set && error.kind() != ErrorKind::Cancelled => {
            vec![SideFile::unreadable(SideFile::CONFIG, error)]
        }
        beside => beside?,
    };
    model.provenance.label = listing.label().filter(|_| !beside.is_empty());
    beside.retain(|file| model.side_file(file.name()).is_none());
    match is_set {
        true => model.side_files.extend(beside),
        false => model.provenance.neighbours = beside,
    }
    Ok(model)
}

/// The side files beside the weights `name`, if one of them says what the weights are.
fn files_beside(listing: &dyn Listing, name: &str, model: &mut Model) -> Result<Vec<SideFile>> {
    listing.prepare(&CONFIGS.map(String::from));
    let present: Result<Vec<_>> = CONFIGS.iter().map(|config| listing.has(config)).collect();
    if !(present?.contains(&true) || name.starts_with("consolidated") && listing.has(PARAMS)?) {
        return Ok(Vec::new());
    }
    let mut names = listing.names()?;
    if let Some(adapter) = adapter_among(&names).filter(|_| !ADAPTER_WEIGHTS.contains(&name)) {
        names.retain(|name| name != ADAPTER_CONFIG);
        model.notes.push(format!("{adapter} is applied only if the folder is named, not {name}"));
        model.provenance.adapter_beside = Some(adapter.to_owned());
    }
    side_files::choose(listing, &names)
}

fn adapter_among(names: &[String]) -> Option<&'static str> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    ADAPTER_WEIGHTS.into_iter().find(|name| has(name) && has(ADAPTER_CONFIG))
}

/// A file's own name, or that of its folder with the `/`.
fn outermost(name: &str) -> &str {
    name.split_inclusive('/').next().unwrap_or(name)
}

/// The model that starts from `name`, and the files that it takes.
fn read_weights(listing: &dyn Listing, name: &str) -> Result<(Model, Vec<String>)> {
    if index::single(name).is_some() {
        return shards::read_indexed(listing, name);
    }
    if let Some(set) = Set::of(name) {
        return set.read(listing);
    }
    if let Some((whole, count)) = cut::parse(name) {
        return cut::read(listing, name, whole, count);
    }
    let Some(set) = Numbered::parse(name) else {
        return Ok((detect::read_in(listing, name)?, vec![name.to_owned()]));
    };
    let open = |name: &str| listing.open(name);
    if let Some(root) = format::by_extension(name).and_then(|it| it.root_of(&open, name)) {
        return read_weights(listing, &root);
    }
    let is_its_index = |name: &String| index::single(name) == Some(set.single());
    if let Some(index) = listing.names()?.into_iter().find(is_its_index) {
        let indexed = shards::read_indexed(listing, &index)?;
        if indexed.1.iter().any(|shard| shard == name) {
            return Ok(indexed);
        }
    }
    let names = Vec::from_iter(set.names());
    Ok((shards::join(shards::read_each(listing, &names)?)?, names))
}

/// A clone that has one pointer has more, and one message lists them all.
fn with_all_pointers(error: Error, listing: &dyn Listing, names: &[String]) -> Error {
    if error.rule() != Some("open.lfs_pointer") {
        return error;
    }
    let pointers =
        names.iter().filter_map(|name| SideFile::lfs_pointer_in(&listing.open(name).ok()?).ok()?);
    Error::all(pointers.collect(), "files are Git LFS pointers").err().unwrap_or(error)
}

pub(super) fn is_unread_format(name: &str) -> bool {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    OTHER_WEIGHTS.iter().any(|other| other.eq_ignore_ascii_case(extension))
}
