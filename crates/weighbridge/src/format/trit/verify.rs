//! Checks 17 to 19, which read the whole payload.

use super::hash::{StandardHash, UpstreamHash};
use super::{planes, read};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Data, Layout, Part, Type};

/// Which hash a file turned out to store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HashMatch {
    Upstream,
    Standard,
    Absent,
}

/// Check 19, to be fed the payload in order.
pub(crate) struct HashCheck {
    stored: u64,
    hashes: (UpstreamHash, StandardHash),
}

/// The payload in order, gaps included, and the check of its hash. Reading the parts runs checks 17
/// and 18.
pub(crate) fn payload(source: &Source) -> Result<(Vec<Part>, HashCheck)> {
    let (model, read::Payload { start, hash }) = read::read(source)?;
    let mut ternary = Vec::new();
    for tensor in model.tensors().iter().filter(|tensor| tensor.layout == Layout::BitPlanes) {
        if let Part { data: Data::Extent { offset, .. }, len: 1.., .. } = tensor.part(Part::DATA)? {
            ternary.push((*offset, planes::checked(tensor)?));
        }
    }
    ternary.sort_by_key(|(offset, _)| *offset);
    let between = |from: u64, to: u64| Part::extent(Type::U8, source, from, to - from);
    let (mut parts, mut at) = (Vec::new(), start);
    for (offset, planes) in ternary {
        parts.push(between(at, offset));
        at = offset + planes.len;
        parts.push(planes);
    }
    parts.push(between(at, source.len()));
    Ok((parts, HashCheck { stored: hash, hashes: (UpstreamHash::EMPTY, StandardHash::EMPTY) }))
}

impl HashCheck {
    pub(crate) fn update(&mut self, bytes: &[u8]) {
        if self.stored != 0 {
            // Each hash waits on its own multiplications, so two take as long as one.
            let both = |(a, b): (UpstreamHash, StandardHash), &byte| (a.with(byte), b.with(byte));
            self.hashes = bytes.iter().fold(self.hashes, both);
        }
    }

    pub(crate) fn finish(&self) -> Result<HashMatch> {
        let (upstream, standard) = (self.hashes.0.0, self.hashes.1.0);
        match self.stored {
            0 => Ok(HashMatch::Absent),
            stored if stored == upstream => Ok(HashMatch::Upstream),
            stored if stored == standard => Ok(HashMatch::Standard),
            stored => {
                let message = format!("the payload hashes to {upstream:#018x}, not {stored:#018x}");
                Err(Error::malformed("trit.hash", message).with_hint("download or copy it again"))
            }
        }
    }
}
