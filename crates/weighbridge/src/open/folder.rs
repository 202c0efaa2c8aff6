//! Choosing a model's files among those of a folder.

use std::collections::BTreeMap;
use std::path::Path;

use super::listing::Listing;
use super::{checkpoint, detect, shards, zt_shards};
use crate::error::{Error, ErrorKind, Result};
use crate::format::safetensors::index;
use crate::format::{self, Numbered};
use crate::io::Source;
use crate::model::{Format, Model, SideFile};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Weights that no reader here takes, worth naming when they are passed over.
const OTHER_WEIGHTS: [&str; 3] = ["h5", "msgpack", "onnx"];
/// Formats that also hold what lies beside a model. They count only where there is no other.
const LAST_RESORT: [Format; 4] = [Format::PYTORCH, Format::NPZ, Format::NPY, Format::FUCINA];
/// Where a folder has several models, the first of these is the one meant. Each may stand for its
/// shards.
const USUAL_NAMES: [&str; 5] = [
    "model.safetensors",
    "adapter_model.safetensors",
    "adapters.safetensors",
    "pytorch_model.bin",
    "adapter_model.bin",
];

const ADAPTER_CONFIG: &str = "adapter_config.json";
const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// One of these beside a named file says what its tensors mean.
const CONFIGS: [&str; 5] = [
    SideFile::CONFIG,
    ADAPTER_CONFIG,
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
];

/// Git LFS allows its pointers no more.
const LARGEST_POINTER: u64 = 1024;

/// The model in a folder, with its side files.
pub(super) fn read(listing: &dyn Listing) -> Result<Model> {
    let names = listing.names()?;
    let (mut model, mut used) = match checkpoint::read(listing, &names)? {
        Some(checkpoint) => checkpoint,
        None => choose_weights(listing, &names)
            .map_err(|error| error.in_file(listing))
            .and_then(|start| read_weights(listing, &start))
            .map_err(|error| with_all_pointers(error, listing, &names))?,
    };
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let adapter = ADAPTER_WEIGHTS.into_iter().find(|name| has(name) && has(ADAPTER_CONFIG));
    if let Some(weights) = adapter.filter(|weights| !used.iter().any(|name| name == weights)) {
        let (mut adapter, _) = read_weights(listing, weights)?;
        adapter.side_files = side_files(listing, &[ADAPTER_CONFIG.into()])?;
        model.provenance.adapter = Some(adapter.into());
        used.extend([weights, ADAPTER_CONFIG].map(String::from));
    }
    let is_weights = |name: &str| {
        format::by_extension(name).is_some() || OTHER_WEIGHTS.contains(&extension(name))
    };
    let is_read = |name: &String| {
        used.contains(name)
            || model.provenance.sources.iter().any(|s| Path::new(&s.to_string()).ends_with(name))
    };
    let left_out = names.iter().filter(|name| is_weights(name) && !is_read(name));
    let left_out = Vec::from_iter(left_out.map(String::as_str));
    if !left_out.is_empty() {
        model
            .notes
            .push(format!("other weights in {listing} were left out: {}", left_out.join(", ")));
    }
    // A GGUF has its config and tokenizer inside.
    if model.provenance.format != Some(Format::GGUF) {
        let unused = Vec::from_iter(names.into_iter().filter(|name| !used.contains(name)));
        model.side_files.extend(side_files(listing, &unused)?);
        model.provenance.label = listing.label();
        let is_stray = |name: &&String| {
            !(is_weights(name) || SideFile::is_side_file(name) || name.ends_with(index::SUFFIX))
        };
        let outermost = |name: &String| name.split_inclusive('/').next().map(str::to_owned);
        model.provenance.strays = unused.iter().filter(is_stray).filter_map(outermost).collect();
        model.provenance.strays.dedup();
    }
    Ok(model)
}

/// The model that one named file stands for.
pub(super) fn read_named(listing: &dyn Listing, name: &str) -> Result<Model> {
    let (mut model, _) = read_weights(listing, name)?;
    let is_set = name.ends_with(index::SUFFIX) || Numbered::parse(name).is_some();
    if !matches!(model.provenance.format, Some(Format::SAFETENSORS | Format::PYTORCH)) {
        return Ok(model);
    }
    let beside = listing.names().and_then(|names| {
        let is_described = names.iter().any(|name| CONFIGS.contains(&name.as_str()));
        side_files(listing, if is_described { &names } else { &[] })
    });
    let beside = match beside {
        // A plain copy of one file needs none of them.
        Err(error) if !is_set && error.kind() != ErrorKind::Cancelled => {
            vec![SideFile::unreadable(SideFile::CONFIG, error)]
        }
        beside => beside?,
    };
    model.provenance.label = listing.label().filter(|_| !beside.is_empty());
    match is_set {
        true => model.side_files.extend(beside),
        false => model.provenance.neighbours = beside,
    }
    Ok(model)
}

/// The model that starts from `name`, and the files that it takes.
fn read_weights(listing: &dyn Listing, name: &str) -> Result<(Model, Vec<String>)> {
    let (mut model, files) = read_files(listing, name)?;
    model.provenance.weights_name = Some(single_name(name));
    Ok((model, files))
}

/// What the weights that `name` is a shard or the index of would be called as one file.
fn single_name(name: &str) -> String {
    let unindexed = name.strip_suffix(index::SUFFIX).unwrap_or(name);
    Numbered::parse(name).map_or(unindexed.to_owned(), Numbered::single)
}

fn read_files(listing: &dyn Listing, name: &str) -> Result<(Model, Vec<String>)> {
    if name.ends_with(index::SUFFIX) {
        return shards::read_indexed(listing, name);
    }
    let Some(set) = Numbered::parse(name) else {
        return Ok((detect::read_in(listing, name)?, vec![name.to_owned()]));
    };
    if let Some(root) = zt_shards::root_of(listing, name) {
        return read_weights(listing, &root);
    }
    let index = set.single() + index::SUFFIX;
    if listing.names()?.contains(&index) {
        let indexed = shards::read_indexed(listing, &index)?;
        if indexed.1.iter().any(|shard| shard == name) {
            return Ok(indexed);
        }
    }
    let names = Vec::from_iter(set.names());
    Ok((shards::join(shards::read_each(listing, &names)?)?, names))
}

/// The one file to start from.
fn choose_weights(listing: &dyn Listing, names: &[String]) -> Result<String> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    match (has(WHOLE), has(INDEX)) {
        // Saving whole after saving in shards leaves the old index, which transformers ignores.
        (true, true) if !shards::is_indexed(listing, INDEX, WHOLE)? => return Ok(WHOLE.into()),
        (_, true) => return Ok(INDEX.into()),
        (true, false) => return Ok(WHOLE.into()),
        (false, false) => {}
    }
    // By the name that each model would have as a single file. An index or a root stands for its
    // shards.
    let mut models = BTreeMap::new();
    for name in names.iter().filter(|name| !name.contains('/')) {
        let set = Numbered::parse(name);
        let single = single_name(name);
        if format::by_extension(&single).is_some() {
            let start = models.entry(single).or_insert(name);
            if set.is_none() {
                *start = name;
            }
        }
    }
    // Beside full weights, an adapter is applied to them.
    if has(SideFile::CONFIG) && models.contains_key("pytorch_model.bin") {
        models.retain(|name, _| !ADAPTER_WEIGHTS.contains(&name.as_str()));
    }
    let is_last_resort = |name: &String| {
        format::by_extension(name).is_some_and(|row| LAST_RESORT.contains(&row.format()))
    };
    if !models.keys().all(is_last_resort) {
        models.retain(|name, _| !is_last_resort(name));
    }
    let usual = USUAL_NAMES.iter().find_map(|usual| models.get(*usual));
    let usual = usual.map(|name| vec![name.as_str()]);
    match usual.unwrap_or_else(|| models.values().map(|name| name.as_str()).collect())[..] {
        [only] => Ok(only.to_owned()),
        [] => {
            let others = names.iter().filter(|name| OTHER_WEIGHTS.contains(&extension(name)));
            let message = match Vec::from_iter(others.map(String::as_str))[..] {
                [] => "there are no weights here".to_owned(),
                ref others => {
                    format!("the only weights here cannot be read: {}", others.join(", "))
                }
            };
            Err(Error::new(ErrorKind::NotFound, message)
                .with_rule("open.no_weights")
                .with_hint("folders within it are not searched"))
        }
        ref several => {
            Err(Error::invalid(format!("there are several models here: {}", several.join(", ")))
                .with_rule("open.several_models")
                .with_hint("name one of the files"))
        }
    }
}

fn side_files(listing: &dyn Listing, names: &[String]) -> Result<Vec<SideFile>> {
    let names = Vec::from_iter(names.iter().filter(|name| SideFile::is_side_file(name)).cloned());
    listing.prepare(&names);
    let open = |name: &String| {
        let source = listing.open(name)?;
        Ok(match lfs_pointer(&source)? {
            Some(pointer) => SideFile::unreadable(name, pointer),
            None => SideFile::of_source(name, &source),
        })
    };
    names.iter().map(open).collect()
}

/// A clone that has one pointer has more, and one message lists them all.
fn with_all_pointers(error: Error, listing: &dyn Listing, names: &[String]) -> Error {
    if error.rule() != Some("open.lfs_pointer") {
        return error;
    }
    let pointers = names.iter().filter_map(|name| lfs_pointer(&listing.open(name).ok()?).ok()?);
    Error::all(pointers.collect(), "files are Git LFS pointers").err().unwrap_or(error)
}

fn lfs_pointer(source: &Source) -> Result<Option<Error>> {
    if source.len() > LARGEST_POINTER || !source.is_local() {
        return Ok(None);
    }
    let bytes = source.read_vec(0, source.len())?;
    Ok(SideFile::lfs_pointer(&String::from_utf8_lossy(&bytes)).map(|error| error.in_file(source)))
}

fn extension(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(_, extension)| extension)
}
