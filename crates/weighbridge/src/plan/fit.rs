//! Making a model into one that its target holds, or saying all that stands in the way.

use crate::error::Result;
use crate::format::Container;
use crate::model::{Model, Notes, Tensor};
use crate::ops::Values;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FitOptions {
    /// Side files are written as files.
    pub(crate) is_folder: bool,
}

/// Afterwards every tensor and key passes the container's checks, and side files remain only for
/// a folder.
pub(crate) fn fit(
    mut model: Model,
    container: &dyn Container,
    options: FitOptions,
) -> Result<Model> {
    let tensors = model.take_tensors();
    model.extend(tensors.into_iter().map(|tensor| fit_tensor(tensor, container)))?;
    if options.is_folder && model.metadata.get("format").is_none() {
        model.metadata.set("format", "pt");
    }
    let mut dropped = Vec::new();
    model.metadata.retain(|key, value| {
        let is_held = container.stored_value(key, value).is_some();
        dropped.extend((!is_held).then(|| key.to_string()));
        is_held
    });
    note_left_out(&mut model.notes, "keys", &dropped);
    if !options.is_folder {
        let names = Vec::from_iter(model.side_files.drain(..).map(|file| file.name));
        note_left_out(&mut model.notes, "side files", &names);
    }
    for warning in container.warnings(&model).into_iter().chain(tied_note(&model, container)) {
        model.notes.push(warning);
    }
    Ok(model)
}

fn fit_tensor(tensor: Tensor, container: &dyn Container) -> Result<Tensor> {
    match container.check_tensor(&tensor) {
        Ok(()) => Ok(tensor),
        Err(refusal) if Values::of(&tensor).is_ok() => {
            Err(refusal.in_tensor(&tensor.name).with_hint("--dtype decodes it"))
        }
        Err(refusal) => Err(refusal.in_tensor(&tensor.name)),
    }
}

fn note_left_out(notes: &mut Notes, what: &str, names: &[String]) {
    if !names.is_empty() {
        notes.push(format!("{what} left out: {}", names.join(", ")));
    }
}

fn tied_note(model: &Model, container: &dyn Container) -> Option<String> {
    let aliases = Vec::from_iter(model.aliases().into_iter().map(|(alias, _)| alias.name()));
    (!aliases.is_empty() && !container.shares_equal_parts()).then(|| {
        format!(
            "{} cannot share tied weights, so they are copied: {}",
            container.format(),
            aliases.join(", ")
        )
    })
}
