//! Checks 17 to 19, which read the whole payload.

use super::hash::{StandardHash, UpstreamHash};
use super::{planes, read};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Data, Layout, Part, Tensor, Type};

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

/// A run of the payload: one ternary tensor's planes, or whatever lies between two.
pub(crate) struct Stretch {
    pub(crate) bytes: Part,
    ternary: Option<Tensor>,
}

impl Stretch {
    /// Checks 17 and 18 on `bytes`, which are whole beats from byte `start` of the stretch.
    pub(crate) fn check(&self, start: u64, bytes: &[u8]) -> Result<()> {
        let Some(tensor) = &self.ternary else { return Ok(()) };
        planes::check(bytes, start / planes::BEAT_BYTES as u64, tensor.row_len())
            .map_err(|error| error.in_tensor(&tensor.name))
    }
}

/// All of the payload in order, and the check of its hash.
pub(crate) fn payload(source: &Source) -> Result<(Vec<Stretch>, HashCheck)> {
    let (model, read::Payload { start, hash }) = read::read(source)?;
    let mut ternary = Vec::new();
    for tensor in model.tensors().iter().filter(|tensor| tensor.layout == Layout::BitPlanes) {
        if let Part { data: Data::Extent { offset, .. }, len: len @ 1.., .. } =
            tensor.part(Part::DATA)?
        {
            ternary.push((*offset, offset + len, tensor));
        }
    }
    ternary.sort_by_key(|&(from, ..)| from);
    let stretch = |from: u64, to: u64, ternary| Stretch {
        bytes: Part::extent(Type::U8, source, from, to - from),
        ternary,
    };
    let (mut stretches, mut at) = (Vec::new(), start);
    for (from, to, tensor) in ternary {
        stretches.extend([stretch(at, from, None), stretch(from, to, Some(tensor.clone()))]);
        at = to;
    }
    stretches.push(stretch(at, source.len(), None));
    Ok((stretches, HashCheck { stored: hash, hashes: (UpstreamHash::EMPTY, StandardHash::EMPTY) }))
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
