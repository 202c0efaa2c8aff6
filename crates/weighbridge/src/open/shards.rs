//! Joining the files of a split model, and checking that they belong together.

use std::collections::{BTreeSet, HashMap};

use super::detect;
use super::listing::Listing;
use crate::error::{Error, Result};
use crate::format::safetensors::index::Index;
use crate::io::Source;
use crate::model::{Model, SideFile, limits};

/// Few enough that their first bytes are still in memory when they are read.
const PREPARED_AT_ONCE: usize = 32;

fn read_index(listing: &dyn Listing, name: &str) -> Result<(Index, Source)> {
    let source = listing.open(name)?;
    Ok((SideFile::of_source(&source.to_string(), &source).json()?, source))
}

/// Whether `index` puts a tensor in `file`.
pub(super) fn is_indexed(listing: &dyn Listing, index: &str, file: &str) -> Result<bool> {
    Ok(read_index(listing, index)?.0.weight_map.values().any(|shard| shard == file))
}

/// The model that an index describes, and the names of its shards.
pub(super) fn read_indexed(listing: &dyn Listing, name: &str) -> Result<(Model, Vec<String>)> {
    let (Index { weight_map }, source) = read_index(listing, name)?;
    let files = Vec::from_iter(BTreeSet::from_iter(weight_map.values().cloned()));
    // A colon, as in Ollama's `llama3:8b`, names a drive or a stream only on Windows.
    let colon = if cfg!(windows) { ":" } else { "_" };
    let is_contained = |file: &&String| SideFile::is_contained(&file.replace(':', colon));
    if let Some(file) = files.iter().find(|file| !is_contained(file)) {
        let message = format!("the shard '{file}' lies outside the index's folder");
        return Err(Error::malformed("index.path", message).in_file(&source));
    }
    if files.is_empty() {
        return Err(Error::malformed("index.empty", "it names no tensors").in_file(&source));
    }
    let mut shards = read_each(listing, &files)?;

    let by_file: HashMap<_, _> = files.iter().zip(&shards).collect();
    let missing = weight_map.iter().filter(|(tensor, file)| by_file[file].get(tensor).is_none());
    let missing = missing.map(|(tensor, file)| {
        let message = format!("the index puts it in {file}, which does not have it");
        Error::malformed("index.missing_tensor", message).in_tensor(tensor).in_file(&source)
    });
    Error::all(missing.collect(), "tensors of the index are missing")?;

    for (file, shard) in files.iter().zip(&mut shards) {
        let is_listed = |name: &str| weight_map.get(name) == Some(file);
        let unlisted =
            Vec::from_iter(shard.tensors().iter().map(|t| t.name()).filter(|n| !is_listed(n)));
        if !unlisted.is_empty() {
            let note = format!(
                "{file} has tensors that the index does not list there: {}",
                unlisted.join(", ")
            );
            shard.notes.push(note);
        }
        // They are kept, as transformers keeps them, unless the index names another copy.
        let mut tensors = shard.take_tensors();
        tensors
            .retain(|tensor| is_listed(tensor.name()) || !weight_map.contains_key(tensor.name()));
        shard.extend(tensors.into_iter().map(Ok))?;
    }
    drop(weight_map);
    let mut model = join(shards)?;
    model.provenance.index = Some(source);
    Ok((model, files))
}

/// Reads every file, and reports all that fail together.
pub(super) fn read_each(listing: &dyn Listing, names: &[String]) -> Result<Vec<Model>> {
    limits::SHARDS.check(names.len() as u64).map_err(|error| error.in_file(listing))?;
    let (mut shards, mut faults, mut tensors) = (Vec::new(), Vec::new(), 0);
    for (position, name) in names.iter().enumerate() {
        if position % PREPARED_AT_ONCE == 0 {
            listing.prepare(&names[position..names.len().min(position + PREPARED_AT_ONCE)]);
        }
        match detect::read_in(listing, name) {
            Ok(shard) => {
                tensors += shard.tensors().len() as u64;
                limits::TENSORS.check(tensors).map_err(|error| error.in_file(listing))?;
                shards.push(shard);
            }
            Err(fault) if fault.kind() == crate::error::ErrorKind::Cancelled => return Err(fault),
            Err(fault) => faults.push(fault),
        }
    }
    Error::all(faults, "shards cannot be read")?;
    Ok(shards)
}

/// One model from at least one shard. A key keeps the first value that it is given.
pub(super) fn join(mut shards: Vec<Model>) -> Result<Model> {
    if let Some(container) = shards[0].container() {
        container.check_shards(&mut shards)?;
    }
    let mut model = shards.remove(0);
    for mut shard in shards {
        let file = shard.provenance.sources[0].to_string();
        if shard.provenance.format != model.provenance.format {
            let error =
                Error::malformed("open.mixed_shards", "its format is not the first shard's");
            return Err(error.in_file(file));
        }
        for tensor in shard.take_tensors() {
            model.push(tensor).map_err(|error| error.in_file(&file))?;
        }
        for (key, value) in shard.metadata.entries() {
            match model.metadata.get(key) {
                None => _ = model.metadata.insert(key.clone(), value.clone()),
                Some(first) if first == value => {}
                Some(_) => model
                    .notes
                    .push(format!("{file} has another value for '{key}'; the first is kept")),
            }
        }
        model.provenance.sources.extend(shard.provenance.sources);
        model.provenance.backing.extend(shard.provenance.backing);
        model.provenance.is_data_shard |= shard.provenance.is_data_shard;
        model.notes.append(shard.notes);
    }
    Ok(model)
}
