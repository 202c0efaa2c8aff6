//! Hurray's rules for the bytes that opening does not read.

use super::Verification;
use crate::decode;
use crate::error::Result;
use crate::exec::Workers;
use crate::format::hurray;
use crate::model::Model;

pub(super) fn check_file(model: &Model, workers: &Workers, found: &mut Verification) -> Result<()> {
    for source in &model.provenance.sources {
        match found.record(hurray::check_padding(source).map_err(|error| error.in_file(source)))? {
            Some(true) => found.checks.push("index CRC-32C, and zero padding".into()),
            _ => found.checks.push("zero padding".into()),
        }
    }
    check_stream(model, workers, found)
}

pub(super) fn check_stream(model: &Model, _: &Workers, found: &mut Verification) -> Result<()> {
    // A wrapped tensor is not bound by Hurray's rules.
    let mut stored = Vec::new();
    for source in &model.provenance.sources {
        let container = model.provenance.format.map(crate::format::container);
        stored.extend(container.map(|container| container.read(source)).transpose()?);
    }
    for tensor in stored.iter().flat_map(Model::tensors) {
        found.record(decode::check_exponents(tensor))?;
    }
    Ok(())
}
