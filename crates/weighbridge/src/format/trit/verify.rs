//! Checks 17 to 19, which read the whole payload.

use std::collections::VecDeque;
use std::ops::Range;

use super::hash::{StandardHash, UpstreamHash};
use super::read;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::planes::{self, BEAT_BYTES};
use crate::model::{Data, ExtentCheck, Layout, Part, SerialCheck, Tensor, Type, Verification};

struct PayloadCheck {
    source: Source,
    stored_hash: u64,
    hashes: (UpstreamHash, StandardHash),
    /// The ternary tensors that have not gone by, each with its extent.
    ternary: VecDeque<(Range<u64>, Tensor)>,
    /// The bytes from `position` on that do not yet make a whole beat.
    pending: Vec<u8>,
    position: u64,
    faults: Vec<Error>,
}

pub(crate) fn payload_check(source: &Source) -> Result<ExtentCheck> {
    let (model, read::Payload { start, hash }) = read::read(source)?;
    let mut ternary = Vec::new();
    for tensor in model.tensors().iter().filter(|tensor| tensor.layout == Layout::BitPlanes) {
        let planes = tensor.part(Part::DATA)?;
        if let Data::Extent { offset, .. } = planes.data {
            ternary.push((offset..offset + planes.len, tensor.clone()));
        }
    }
    ternary.retain(|(extent, _)| !extent.is_empty());
    ternary.sort_by_key(|(extent, _)| extent.start);
    let check = PayloadCheck {
        source: source.clone(),
        stored_hash: hash,
        hashes: (UpstreamHash::EMPTY, StandardHash::EMPTY),
        ternary: ternary.into(),
        pending: Vec::new(),
        position: start,
        faults: Vec::new(),
    };
    let extent = Part::extent(Type::U8, source, start, source.len() - start);
    Ok(ExtentCheck { extent, check: Box::new(check) })
}

impl SerialCheck for PayloadCheck {
    fn update(&mut self, bytes: &[u8]) {
        if self.stored_hash != 0 {
            // Each hash waits on its own multiplications, so two take as long as one.
            let both = |(a, b): (UpstreamHash, StandardHash), &byte| (a.with(byte), b.with(byte));
            self.hashes = bytes.iter().fold(self.hashes, both);
        }
        // Tensors start on multiples of 64, so beats lie on multiples of their own size.
        self.pending.extend_from_slice(bytes);
        let whole = self.pending.len() / BEAT_BYTES * BEAT_BYTES;
        let (start, end) = (self.position, self.position + whole as u64);
        while let Some((extent, tensor)) = self.ternary.front().filter(|next| next.0.start < end) {
            let (from, to) = (extent.start.max(start), extent.end.min(end));
            let beats = &self.pending[(from - start) as usize..(to - start) as usize];
            let first = (from - extent.start) / BEAT_BYTES as u64;
            match planes::check(beats, first, tensor.row_len()) {
                Ok(()) if to < extent.end => break,
                Ok(()) => {}
                Err(fault) => self.faults.push(fault.in_tensor(&tensor.name).in_file(&self.source)),
            }
            self.ternary.pop_front();
        }
        self.pending.drain(..whole);
        self.position = end;
    }

    fn finish(&mut self, found: &mut Verification) -> bool {
        found.faults.append(&mut self.faults);
        found.checks.push("ternary planes: no weight in both, no padding bit set".into());
        let (upstream, standard) = (self.hashes.0.0, self.hashes.1.0);
        let verdict = match self.stored_hash {
            0 => "absent (stored as 0)",
            stored if stored == upstream => "matches upstream's variant of FNV-1a",
            stored if stored == standard => "matches standard FNV-1a, which upstream would reject",
            stored => {
                let message = format!("the payload hashes to {upstream:#018x}, not {stored:#018x}");
                let fault = Error::malformed("trit.hash", message).in_file(&self.source);
                found.faults.push(fault.with_hint("download or copy it again"));
                "does not match"
            }
        };
        found.checks.push(format!("payload hash: {verdict}"));
        self.stored_hash != 0
    }
}
