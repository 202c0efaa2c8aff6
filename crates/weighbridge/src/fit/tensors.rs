//! Making a model into one that its target holds, or saying all that stands in the way.

use super::choose_form;
use crate::decode::Values;
use crate::error::Result;
use crate::fit::envelope::Sealer;
use crate::format::Writable;
use crate::model::{Model, Notes, Tensor, limits};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FitOptions {
    /// Side files are written as files.
    pub(crate) is_folder: bool,
    pub(crate) may_shard: bool,
    /// A tensor that the target cannot hold is carried as bytes.
    pub(crate) wrap: bool,
    pub(crate) no_envelope: bool,
}

/// Afterwards every tensor and key passes the container's checks, and side files remain only for
/// a folder.
pub(crate) fn fit(
    mut model: Model,
    container: &dyn Writable,
    options: FitOptions,
) -> Result<Model> {
    model.check_describes_tensors()?;
    limits::check_counts(&model)?;
    let mut sealer = Sealer::new(container, !options.no_envelope);
    let tensors = model.take_tensors();
    let fitted = Vec::from_iter(tensors.iter().map(|tensor| {
        fit_tensor(tensor, container, &mut sealer, options, &mut model.notes)
            .map_err(|error| error.in_tensor(&tensor.name))
    }));
    model.extend(fitted)?;
    if !(options.wrap && sealer.is_enabled()) {
        choose_form::notes(&tensors, model.tensors())
            .into_iter()
            .for_each(|note| model.notes.push(note));
    }
    if options.is_folder && model.metadata.get("format").is_none() {
        model.metadata.set("format", "pt");
    }
    if !model.provenance.strays.is_empty() {
        let strays = std::mem::take(&mut model.provenance.strays).join(", ");
        model.notes.push(format!(
            "left out, as they are not weights, config or tokenizer files: {strays}"
        ));
    }
    sealer.seal(&mut model, options.is_folder, options.may_shard)?;
    limits::check_counts(&model)?;
    for warning in container.warnings(&model).into_iter().chain(tied_note(&model, container)) {
        model.notes.push(warning);
    }
    Ok(model)
}

fn fit_tensor(
    tensor: &Tensor,
    container: &dyn Writable,
    sealer: &mut Sealer,
    options: FitOptions,
    notes: &mut Notes,
) -> Result<Tensor> {
    tensor.check_readable()?;
    let refusal =
        match choose_form::check_values(tensor, container).and_then(|()| sealer.admit(tensor)) {
            Ok(admitted) => return Ok(admitted),
            Err(_) if options.wrap && sealer.is_enabled() => return sealer.wrap(tensor),
            Err(refusal) => refusal,
        };
    let mut refusal = match choose_form::repack(tensor, container, notes) {
        Some(Ok(repacked)) => return sealer.admit(&repacked),
        Some(Err(closer)) => closer,
        None => refusal,
    };
    let decodes = tensor.holds_floats()
        && Values::of(tensor).is_ok()
        && !(tensor.is_plain() && tensor.dtype.bits() >= Some(16));
    let densifies = !tensor.holds_floats() && !tensor.is_plain() && Values::of(tensor).is_ok();
    if decodes {
        refusal = refusal.with_option("to decode it to floats", "dtype", "TYPE");
    } else if densifies {
        refusal = refusal.with_option("to make it dense, with its own type", "dtype", "TYPE");
    }
    if sealer.is_enabled() {
        refusal = refusal
            .with_switch("to store it as raw bytes, which only Weighbridge can restore", "wrap");
    }
    Err(refusal)
}

fn tied_note(model: &Model, container: &dyn Writable) -> Option<String> {
    let aliases = Vec::from_iter(model.aliases().into_iter().map(|(alias, _)| alias.name()));
    (!aliases.is_empty() && !container.shares_equal_parts()).then(|| {
        format!(
            "{} cannot share tied weights, so they are copied: {}",
            container.format(),
            aliases.join(", ")
        )
    })
}
