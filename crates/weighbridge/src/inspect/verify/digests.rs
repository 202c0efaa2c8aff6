//! Holding bytes to any digest at hand.

use std::collections::HashSet;

use super::{Verification, with_members};
use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::inspect::digests;
use crate::io::Source;
use crate::model::{Model, Part, Tensor};

/// Checks the parts that state a digest or have a rule, and returns the tensors that no digest
/// vouches for.
pub(super) fn check_parts<'a>(
    model: &'a Model,
    workers: &Workers,
    found: &mut Verification,
) -> Result<Vec<&'a Tensor>> {
    let parts_of = |tensor| {
        with_members(tensor)
            .into_iter()
            .flat_map(|tensor| tensor.parts.iter().map(move |part| (tensor, part)))
    };
    let is_checkable = |part: &Part| {
        part.stated_algorithm().is_some() || part.encoded().is_some() || part.rule.is_some()
    };
    let backing =
        model.provenance.backing.iter().filter_map(|(name, part)| Some((model.get(name)?, part)));
    let backed: HashSet<_> = backing.clone().map(|(tensor, _)| tensor.name()).collect();
    let parts = model.tensors().iter().flat_map(parts_of).chain(backing);
    let parts = Vec::from_iter(parts.filter(|(_, part)| is_checkable(part)));

    let requests = Vec::from_iter(parts.iter().map(|&(_, part)| (part, part.stated_algorithm())));
    for ((tensor, _), outcome) in parts.iter().zip(workers.digests(&requests)?) {
        found.record(outcome.map_err(|error| error.in_tensor(tensor.name())))?;
    }
    let is_vouched =
        |part: &Part| part.stated_algorithm().is_some() && part.check_decodable().is_ok();
    match parts.iter().filter(|(_, part)| is_vouched(part)).count() {
        0 => {}
        count => found.checks.push(format!("the stated digests of {count} parts")),
    }
    let lacks_digest = |&tensor: &&'a Tensor| {
        !backed.contains(tensor.name()) && !parts_of(tensor).all(|(_, part)| is_vouched(part))
    };
    Ok(model.tensors().iter().filter(lacks_digest).collect())
}

/// Checks the digests of whole files, even of those that have passed before.
pub(super) fn check_files(
    model: &Model,
    workers: &Workers,
    found: &mut Verification,
) -> Result<()> {
    let sources = &model.provenance.sources;
    let due = sources.iter().flat_map(|source| digests::of_file(model, source));
    let checks = due.filter_map(|due| due.extent_check().transpose()).collect::<Result<_>>()?;
    let ((), covered) = digests::run_during(checks, workers, found, || Ok::<_, Error>(()))?;
    let is_covered = |source: &Source| covered.contains(&source.identity());
    found.content_checked |= !sources.is_empty() && sources.iter().all(is_covered);
    Ok(())
}
