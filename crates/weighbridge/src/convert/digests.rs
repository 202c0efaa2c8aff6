//! Checking the digests that a conversion would otherwise pass over.
//!
//! A part that is copied is checked as it goes by. One that is cast, quantized or rearranged is
//! read in pieces and in any order, so it gets a pass of its own first. A remote part does not: it
//! would be fetched twice.

use std::collections::HashSet;

use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::format::Script;
use crate::model::{Model, Part};

/// The local parts of `model` that state a digest, and that `scripts` do not copy.
pub(super) fn not_copied<'a>(
    model: &Model,
    scripts: impl Iterator<Item = &'a Script>,
) -> Vec<Part> {
    let is_stated = |part: &&Part| part.stated_algorithm().is_some();
    let copied = scripts.flat_map(Script::steps).filter_map(|step| step.part()).filter(is_stated);
    let copied: HashSet<_> = copied.map(Part::identity).collect();
    let is_local =
        |part: &&Part| part.encoded().map_or(*part, |(_, stored)| stored).is_local_extent();
    let parts = model.tensors().iter().flat_map(|tensor| tensor.parts());
    let parts =
        parts.chain(model.provenance.backing.iter().map(|(_, part)| part)).filter(is_stated);
    parts.filter(is_local).filter(|part| !copied.contains(&part.identity())).cloned().collect()
}

pub(super) fn check(parts: &[Part], workers: &Workers) -> Result<()> {
    let requests = Vec::from_iter(parts.iter().map(|p| (p, p.stated_algorithm())));
    let faults = workers.digests(&requests)?.into_iter().filter_map(Result::err);
    Error::all(faults.collect(), "parts are damaged")
}
