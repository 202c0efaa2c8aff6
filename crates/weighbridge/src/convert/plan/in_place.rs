//! Changing a split GGUF's keys in place. They are all in its first part, so only that is written,
//! and one rename changes the whole model.

use crate::convert::recipe::{Recipe, conflict};
use crate::error::Result;
use crate::format::{Output, Sharding, WriteOptions};
use crate::io::Source;
use crate::model::{Model, Part, Tensor};
use crate::store::{Destination, Replace};

pub(super) fn is_of_split(recipe: &Recipe) -> bool {
    matches!(recipe.running.publishing.replace, Replace::Only(_))
        && recipe.previous.is_none()
        && recipe.source.provenance.sources.len() > 1
}

/// The first part of `model` and its place, where `named` is any of the source's parts.
pub(super) fn first_part(
    model: &Model,
    named: &Destination,
    recipe: &Recipe,
) -> Result<(Destination, Output)> {
    let (files, container) = (&recipe.source.provenance.sources, recipe.container);
    let refuse = |reason: &str| {
        conflict("in_place", reason).in_file(named).with_hint("write a changed copy instead")
    };
    let named_file = Source::open(&named.path_of(named.weights_name()))?.file_id();
    let first = files[0].path().filter(|_| files.iter().any(|it| it.file_id() == named_file));
    let first = first.filter(|_| recipe.source.format() == Some(container.format()));
    let first = first.ok_or_else(|| refuse("this file is not one of the model's weight files"))?;
    if recipe.running.verify {
        return Err(conflict("verify", "one part of a split model cannot be read back"));
    }

    let parts = files.iter().map(|file| container.read(file)).collect::<Result<Vec<_>>>()?;
    let stored = parts.iter().flat_map(Model::tensors);
    if !stored.map(description).eq(model.tensors().iter().map(description)) {
        return Err(refuse("of a split model, only the keys can be changed in place"));
    }
    let opened = &recipe.source.provenance.opened_keys;
    let mut later_keys = parts[1..].iter().flat_map(|part| part.metadata.iter());
    if let Some((key, _)) = later_keys.find(|(key, _)| model.metadata.get(key) != opened.get(key)) {
        return Err(refuse("the later parts have this key too").at_key(key));
    }

    let sharding = Sharding::ByCount(parts.iter().map(|part| part.tensors().len()).collect());
    let write = WriteOptions { sharding, ..recipe.write.clone() };
    let destination = Destination::new(first)?;
    let script = container.files(model, &write, "")?.swap_remove(0).script;
    let output = Output::whole(destination.weights_name(), script);
    Ok((destination, output))
}

fn description(tensor: &Tensor) -> impl PartialEq {
    let bytes = Vec::from_iter(tensor.parts().iter().map(Part::identity));
    (tensor.name(), tensor.dtype(), tensor.shape(), bytes)
}
