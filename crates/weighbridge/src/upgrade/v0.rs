//! The parser of `.trit` version 0. It is private to `upgrade`, so that nothing else opens one.
//!
//! Version 0 has no flags, hash or padding, and packs 2-bit codes over the flattened matrix.

use crate::decode::trits::{Codes, Trits};
use crate::error::{Error, ErrorKind, Result};
use crate::format::trit::read::{Fields, Record, assemble};
use crate::io::Source;
use crate::model::{Model, Name, Type};

const DTYPES: [Type; 2] = [Type::F32, Type::TRIT];
const CODES: Codes = [0b10, 0b00, 0b01];

/// The model, with its ternary tensors as lazy bit planes.
pub(super) fn read(source: &Source) -> Result<Model> {
    let (mut fields, version) = Fields::open(source)?;
    if version != 0 {
        let kind =
            if version == 1 { ErrorKind::InvalidArgument } else { ErrorKind::UnknownVersion };
        let message = format!("this is .trit version {version}; only version 0 needs an upgrade");
        return Err(Error::new(kind, message).with_rule("trit.not_v0"));
    }
    let config = fields.config()?;
    let records = fields.records(record)?;
    let mut model = assemble(source, config, records, fields.position(), |record, stored| {
        Trits::of_codes(&record.name, [record.shape[0], record.shape[1]], stored, CODES)
            .into_planes()
    })?;
    // The hash that version 1 has is not there to be checked.
    model.provenance.skips_digests = true;
    Ok(model)
}

fn record(fields: &mut Fields, name: Name) -> Result<Record> {
    let (dtype, rank) = fields.dtype_and_rank(&DTYPES)?;
    let (shape, scale) = (fields.shape(dtype, rank)?, fields.scale()?);
    let record = Record { name, dtype, shape, scale, offset: fields.u64()?, len: fields.u64()? };
    record.check_len(|rows, columns| Some((rows * columns).div_ceil(4)))?;
    Ok(record)
}
