//! What only a `.zt` can be asked: whether its shards are the ones it means, and whether it is
//! canonical. Its parts' digests and rules are checked as any format's are.

use super::canonical::why_not_canonical;
use super::read::shard_table;
use crate::error::{Error, Result};
use crate::model::{Model, Part, Verification};

/// Gives the shards to hash: by the ladder of §7.3, those with a footer and the right size.
pub(super) fn check(model: &Model, found: &mut Verification) -> Result<Vec<Part>> {
    // Numbered files that each have a manifest are several roots, each followed by its shards.
    let mut files = model.provenance.sources.iter();
    let mut hashed = Vec::new();
    while let Some(root) = files.next() {
        for (shard, file) in shard_table(root)?.into_iter().zip(&mut files) {
            if found.record(shard.check_frame(file).map_err(|e| e.in_file(file)))?.is_none() {
                continue;
            }
            match shard.digest.algorithm() {
                Some(_) => hashed.push(Part::whole(file).with_digest(Some(shard.digest))),
                None => found.warnings.push(format!("{file} has a digest by an unknown algorithm")),
            }
        }
    }
    if !hashed.is_empty() {
        found.checks.push(format!("the footers, sizes and digests of {} shards", hashed.len()));
    }

    let reason = match &model.provenance.sources[..] {
        [only] => why_not_canonical(only)?,
        _ => Some("it is spread over several files".into()),
    };
    found.canonical = Some(reason.is_none());
    found.checks.push(match reason {
        None => "canonical form: yes".into(),
        Some(reason) => format!("canonical form: no, since {reason}"),
    });
    Ok(hashed)
}

/// Faults that all formats share, under zTensor's names. A digest that names no tensor is a shard's.
pub(super) fn name_fault(fault: Error) -> Error {
    match fault.rule() {
        Some(rule) if rule.starts_with("index.") => fault.with_rule("zt.layout_data"),
        Some("zt.digest") if fault.tensor().is_none() => fault.with_rule("zt.shard_digest"),
        _ => fault,
    }
}
