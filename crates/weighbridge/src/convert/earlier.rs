//! Building on an earlier `.zt`: as an overlay of it, or as its next generation.

use std::path::Path;

use super::ConvertOptions;
use crate::error::{Error, Result};
use crate::format::zt::{self, Earlier};
use crate::model::{Format, Model};
use crate::store::Destination;

/// Refuses the options that only zTensor has, for any other format.
pub(super) fn check_format(format: Format, options: &ConvertOptions) -> Result<()> {
    let asked = [
        ("--compress", options.write.compress),
        ("--base", options.base.is_some()),
        ("--append", options.append),
    ];
    match asked.into_iter().find(|(_, is_set)| *is_set && format != Format::ZT) {
        Some((flag, _)) => Err(Error::invalid(format!("{flag} is for zTensor, not for {format}"))),
        None => Ok(()),
    }
}

/// Points `options` at the base or the previous generation, if one is asked for. Returns the model
/// to write: a new generation also has whatever `model` does not replace.
pub(super) fn apply(
    mut model: Model,
    destination: Option<&Destination>,
    options: &mut ConvertOptions,
) -> Result<Model> {
    if let Some(base) = &options.base {
        if options.append {
            return Err(Error::invalid("a file is either an overlay or a new generation"));
        }
        let files = files_of(base)?;
        let name = base_name(&files[0].to_string(), destination);
        let is_beside = |destination: &Destination| {
            let folder = files[0].path().map(|path| path.with_file_name(".").canonicalize().ok());
            folder == Some(destination.folder.canonicalize().ok())
        };
        if !destination.is_some_and(is_beside) {
            let base = &files[0];
            model.notes.push(format!("the overlay needs {base} beside it, or in a --store folder"));
        }
        options.write.earlier = Some(Earlier { files, base_name: Some(name) });
    }
    if !options.append {
        return Ok(model);
    }
    let destination =
        destination.filter(|place| !place.is_device() && options.max_shard_size.is_none());
    let destination =
        destination.ok_or_else(|| Error::invalid("--append adds to one existing file"))?;
    let previous = crate::open::open(destination.path_of(destination.weights_name()))?;
    options.write.earlier = Some(Earlier { files: files_of(&previous)?, base_name: None });
    options.force = true;
    next_generation(previous, model)
}

fn files_of(model: &Model) -> Result<Vec<crate::io::Source>> {
    let is_one_root =
        |root| zt::shard_table(root).is_ok_and(|s| s.len() + 1 == model.provenance.sources.len());
    match model.provenance.sources.first() {
        Some(root) if model.provenance.format == Some(Format::ZT) && is_one_root(root) => {
            Ok(model.provenance.sources.clone())
        }
        first => {
            let error =
                Error::invalid("only a .zt file can be built on").with_hint("convert it first");
            Err(first.into_iter().fold(error, Error::in_file))
        }
    }
}

/// A name by which readers find the base: the specification's `OUT-NAME.zt`, or else `NAME.zt`.
fn base_name(base: &str, destination: Option<&Destination>) -> String {
    let stem =
        |name: &str| Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let (base, prefix) = (stem(base), destination.map(|place| stem(place.weights_name()) + "-"));
    prefix.and_then(|prefix| base.strip_prefix(&prefix)).unwrap_or(&base).to_owned()
}

fn next_generation(mut previous: Model, mut added: Model) -> Result<Model> {
    for tensor in previous.take_tensors() {
        previous.push(added.get(tensor.name()).cloned().unwrap_or(tensor))?;
    }
    for tensor in added.take_tensors() {
        if previous.get(tensor.name()).is_none() {
            previous.push(tensor)?;
        }
    }
    previous.metadata.copy_from(&added.metadata, &[]);
    previous.side_files.retain(|file| added.side_file(&file.name).is_none());
    previous.side_files.append(&mut added.side_files);
    previous.notes.append(added.notes);
    previous.provenance.is_ordered |= added.provenance.is_ordered;
    Ok(previous)
}
