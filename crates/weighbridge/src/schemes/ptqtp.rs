//! Fucina's PTQTP: `NAME.ptqtp0`, `NAME.ptqtp1` and `NAME.ptqtp2` are ternary planes that add up
//! to `NAME`.

use super::{Joined, Stored, misfit, missing};
use crate::codec::ptqtp::MOST_PLANES;
use crate::decode::Values;
use crate::error::{Error, ErrorKind, Result};
use crate::io::Scratch;
use crate::model::{Metadata, Tensor, Type};
use crate::ops::planes::{PTQTP_TIED, PTQTP_VERSION, plane_name};

const SCHEME: &str = "PTQTP";

pub(super) fn join(stored: &Stored<'_>, tensor: &Tensor) -> Result<Option<Joined>> {
    let Some((name, number)) = tensor.name.rsplit_once(".ptqtp") else { return Ok(None) };
    let Ok(number) = number.parse::<usize>() else { return Ok(None) };
    // Without the key, Fucina takes planes for tensors like any other.
    let Some(version) = stored.model.metadata.get(PTQTP_VERSION.0) else { return Ok(None) };
    if version.as_u64() != Some(PTQTP_VERSION.1.into()) {
        let message = format!("version {version} is unknown; {} can be decoded", PTQTP_VERSION.1);
        let error = Error::new(ErrorKind::UnknownVersion, message);
        return Err(error.with_rule("ptqtp.version").at_key(PTQTP_VERSION.0));
    }
    if number >= MOST_PLANES {
        return Err(misfit(SCHEME, &[tensor]));
    }
    let plane = |number| stored.model.get(&plane_name(name, number));
    if let Some(before) = number.checked_sub(1) {
        return plane(before)
            .map(|_| None)
            .ok_or_else(|| missing(SCHEME, &plane_name(name, before)));
    }
    let planes = Vec::from_iter((0..MOST_PLANES).map_while(plane));
    if planes.iter().any(|plane| plane.dtype != Type::TQ2_0 || plane.shape != tensor.shape) {
        return Err(misfit(SCHEME, &planes));
    }
    let first = Values::of(tensor)?;
    let rest = planes[1..].iter().map(|plane| Values::of(plane)).collect::<Result<Vec<_>>>()?;
    let sum = Values::from_fn(first.len(), move |start, out| {
        first.read(start, out)?;
        let mut term = Scratch::for_floats(out.len());
        rest.iter().try_for_each(|plane| {
            plane.read(start, term.floats())?;
            out.iter_mut().zip(term.floats()).for_each(|(sum, term)| *sum += *term);
            Ok(())
        })
    });
    let weight = tensor.with_data(sum.into_part()?).renamed(name);
    let companions = planes[1..].iter().map(|plane| plane.name.clone()).collect();
    Ok(Some(Joined { weight, companions, code_bits: Some(2 * planes.len() as u32) }))
}

/// Removes the keys that describe planes.
pub(super) fn remove_keys(metadata: &mut Metadata) {
    metadata.remove(PTQTP_VERSION.0);
    metadata.remove(PTQTP_TIED);
}
