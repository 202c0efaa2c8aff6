//! Running every check that a model's format allows, and saying which ran.
//!
//! Opening has checked the headers. What is left needs the data.

mod checkpoint;
mod digests;
mod values;

use crate::decode;
use crate::error::Result;
use crate::exec::Workers;
use crate::format::Container;
use crate::model::{Model, Tensor, Verification};

/// Checks the data of `model`, and for a GGUF whether llama.cpp will load it. Faults are part of
/// the result; an error means that the model could not be read.
pub fn verify(model: &Model, workers: &Workers) -> Result<Verification> {
    let mut found = verify_data(model, workers)?;
    if let Some(container) = model.container() {
        container.check_loadable(model, &mut found);
    }
    Ok(found)
}

pub(crate) fn verify_data(model: &Model, workers: &Workers) -> Result<Verification> {
    let mut found = Verification::default();
    let whole = checkpoint::with_training_state(model, &mut found)?;
    let (weights, model) = (model, whole.as_ref().unwrap_or(model));
    let format = model.provenance.format.map_or("model".into(), |format| format.to_string());
    let (tensors, files) = (model.tensors().len(), model.provenance.sources.len());
    found.checks.push(format!(
        "{format} structure: {tensors} tensors in {files} file{}",
        if files == 1 { "" } else { "s" }
    ));

    let container = model.container();
    if let Some(container) = container {
        check_format(container, weights, workers, &mut found)?;
    }
    digests::check_files(model, workers, &mut found)?;
    let unvouched = digests::check_parts(model, workers, &mut found)?;
    found.content_checked |= unvouched.is_empty();
    let first = container.zip(model.provenance.sources.first());
    if first.is_none_or(|(container, file)| container.payload_check(file).is_none()) {
        values::check_rules(model, &mut found)?;
    }
    if !found.content_checked {
        let count = unvouched.len();
        found
            .warnings
            .push(format!("content is unchecked: {count} of {tensors} tensors have no checksum, so a changed value \
                 can go unnoticed"));
        values::look_for_damage(&unvouched, workers, &mut found)?;
    }
    if let Some(container) = container {
        found.faults = found.faults.into_iter().map(|it| container.name_fault(it)).collect();
    }
    model.check_unchanged()?;
    Ok(found)
}

fn check_format(
    container: &dyn Container,
    model: &Model,
    workers: &Workers,
    found: &mut Verification,
) -> Result<()> {
    let files = container.verify(model, found)?;
    let requests = Vec::from_iter(files.iter().map(|file| (file, file.stated_algorithm())));
    for outcome in workers.digests(&requests)? {
        found.record(outcome)?;
    }
    // The files are read again, since a wrapped tensor is not bound by the format's rules.
    for source in model.provenance.sources.iter().filter(|_| container.forbids_extreme_exponents())
    {
        for tensor in container.read(source)?.tensors() {
            found.record(decode::check_exponents(tensor))?;
        }
    }
    Ok(())
}

/// `tensor` and all that it is composed of.
fn with_members(tensor: &Tensor) -> Vec<&Tensor> {
    [tensor].into_iter().chain(tensor.members.iter().flat_map(with_members)).collect()
}
