//! A `.trit` file's planes and hash, in one pass over its payload.

use super::Verification;
use crate::error::Result;
use crate::exec::Workers;
use crate::format::trit::verify::{HashMatch, payload};
use crate::model::Model;

pub(super) fn check(model: &Model, workers: &Workers, found: &mut Verification) -> Result<()> {
    for source in &model.provenance.sources {
        let (stretches, mut hash) = payload(source)?;
        let mut meter = workers.meter(stretches.iter().map(|stretch| stretch.bytes.len).sum());
        let stride = workers.chunk_len();
        let chunks = stretches.iter().flat_map(|stretch| {
            (0..stretch.bytes.len).step_by(stride).map(move |start| (stretch, start))
        });
        workers.in_order(
            chunks,
            |(stretch, start), buffer| {
                buffer.resize((stretch.bytes.len - start).min(stride as u64) as usize, 0);
                stretch.bytes.read_at(start, buffer)?;
                Ok(stretch.check(start, buffer).err())
            },
            |fault, bytes| {
                let last = found.faults.last();
                let fault =
                    fault.filter(|new| last.is_none_or(|last| last.tensor() != new.tensor()));
                found.faults.extend(fault.map(|fault| fault.in_file(source)));
                hash.update(bytes);
                meter.advance(bytes.len() as u64)
            },
        )?;
        found.checks.push("ternary planes: no weight in both, no padding bit set".into());

        let outcome = found.record(hash.finish().map_err(|error| error.in_file(source)))?;
        found.content_checked = outcome != Some(HashMatch::Absent);
        let verdict = match outcome {
            Some(HashMatch::Upstream) => "matches upstream's variant of FNV-1a",
            Some(HashMatch::Standard) => "matches standard FNV-1a, which upstream would reject",
            Some(HashMatch::Absent) => "absent (stored as 0)",
            None => "does not match",
        };
        found.checks.push(format!("payload hash: {verdict}"));
    }
    Ok(())
}
