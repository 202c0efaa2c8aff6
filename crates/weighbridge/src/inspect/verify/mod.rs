//! Running every check that a model's format allows, and saying which ran.
//!
//! Opening has checked the headers. What is left needs the data.

mod checkpoint;
mod digests;
mod hurray;
mod values;
mod ztensor;

pub(crate) use self::digests::hub_blobs;
use crate::error::Result;
use crate::exec::Workers;
use crate::model::{Format, Model, Tensor, Verification};

type Check = fn(&Model, &Workers, &mut Verification) -> Result<()>;

/// The checks that only one format has.
const FORMAT_CHECKS: &[(Format, Check)] = &[
    (Format::ZT, ztensor::check),
    (Format::HURRAY, hurray::check_file),
    (Format::HURRAY_STREAM, hurray::check_stream),
];

/// Checks the data of `model`. Faults in it are part of the result; an error means that it could
/// not be read.
pub fn verify(model: &Model, workers: &Workers) -> Result<Verification> {
    let mut found = Verification::default();
    let whole = checkpoint::with_training_state(model, &mut found)?;
    let model = whole.as_ref().unwrap_or(model);
    let format = model.provenance.format.map_or("model".into(), |format| format.to_string());
    let (tensors, files) = (model.tensors().len(), model.provenance.sources.len());
    found.checks.push(format!(
        "{format} structure: {tensors} tensors in {files} file{}",
        if files == 1 { "" } else { "s" }
    ));

    for (_, check) in
        FORMAT_CHECKS.iter().filter(|(format, _)| model.provenance.format == Some(*format))
    {
        check(model, workers, &mut found)?;
    }
    digests::check_files(model, workers, &mut found)?;
    let unvouched = digests::check_parts(model, workers, &mut found)?;
    found.content_checked |= unvouched.is_empty();
    // The planes are all that a `.trit` file has rules for, and its own check has seen them.
    if model.provenance.format != Some(Format::TRIT) {
        values::check_rules(model, &mut found)?;
    }
    if !found.content_checked {
        let count = unvouched.len();
        found
            .warnings
            .push(format!("content is unchecked: {count} of {tensors} tensors have no digest"));
        values::look_for_damage(&unvouched, workers, &mut found)?;
    }
    if model.provenance.format == Some(Format::ZT) {
        found.faults = ztensor::name_rules(found.faults);
    }
    model.check_unchanged()?;
    Ok(found)
}

/// `tensor` and all that it is composed of.
fn with_members(tensor: &Tensor) -> Vec<&Tensor> {
    [tensor].into_iter().chain(tensor.members.iter().flat_map(with_members)).collect()
}
