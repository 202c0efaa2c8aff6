//! What only a `.zt` can be asked: whether its shards are the ones it means, and whether it is
//! canonical. Its parts' digests and rules are checked as any format's are.

use super::Verification;
use crate::error::{Error, Result};
use crate::exec::Workers;
use crate::format::zt::{self, Shard};
use crate::io::Source;
use crate::model::{Model, Part};

pub(super) fn check(model: &Model, workers: &Workers, found: &mut Verification) -> Result<()> {
    // Numbered files that each have a manifest are several roots, each followed by its shards.
    let mut files = model.provenance.sources.iter();
    let mut shards = Vec::new();
    while let Some(root) = files.next() {
        shards.extend(zt::shard_table(root)?.into_iter().zip(&mut files));
    }
    check_shards(&shards, workers, found)?;

    let reason = match &model.provenance.sources[..] {
        [only] => zt::why_not_canonical(only)?,
        _ => Some("it is spread over several files".into()),
    };
    found.canonical = Some(reason.is_none());
    found.checks.push(match reason {
        None => "canonical form: yes".into(),
        Some(reason) => format!("canonical form: no, since {reason}"),
    });
    Ok(())
}

/// The ladder of §7.3. Only a shard with a footer and the right size is hashed.
fn check_shards(
    shards: &[(Shard, &Source)],
    workers: &Workers,
    found: &mut Verification,
) -> Result<()> {
    let mut hashed = Vec::new();
    for (shard, file) in shards {
        if found.record(shard.check_frame(file).map_err(|error| error.in_file(file)))?.is_none() {
            continue;
        }
        match shard.digest.algorithm() {
            Some(_) => hashed.push(Part::whole(file).with_digest(Some(shard.digest.clone()))),
            None => found.warnings.push(format!("{file} has a digest by an unknown algorithm")),
        }
    }
    let requests = hashed.iter().map(|part| (part, part.stated_algorithm()));
    for outcome in workers.digests(&Vec::from_iter(requests))? {
        found.record(outcome.map_err(|error| renamed(error, "zt.digest", "zt.shard_digest")))?;
    }
    if !hashed.is_empty() {
        found.checks.push(format!("the footers, sizes and digests of {} shards", hashed.len()));
    }
    Ok(())
}

/// Gives the faults of sparse indices, which all formats share, the name that zTensor has for them.
pub(super) fn name_rules(faults: Vec<Error>) -> Vec<Error> {
    faults.into_iter().map(|fault| renamed(fault, "index.", "zt.layout_data")).collect()
}

fn renamed(error: Error, prefix: &str, rule: &'static str) -> Error {
    if error.rule().is_some_and(|own| own.starts_with(prefix)) {
        error.with_rule(rule)
    } else {
        error
    }
}
