//! Reading whole parts to hash them and to hold them to their rules.
//!
//! A hash is serial, so local parts go to one thread each and are hashed while in its cache. Parts
//! that must be decoded, computed or fetched go through the pipeline, a chunk to a thread.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Meter, Workers};
use crate::error::{Error, ErrorKind, Result};
use crate::io::locked;
use crate::model::{Digest, DigestAlgorithm, Hasher, Part};

/// Progress is reported about this often, in bytes.
const REPORTED: u64 = 8 << 20;

/// A part, and the algorithm to hash it by. Without one it is only read.
pub(crate) type Request<'a> = (&'a Part, Option<DigestAlgorithm>);
type Outcome = Result<Option<Digest>>;

impl Workers {
    /// The digest of each part, or what is wrong with it: it cannot be read or decoded, it breaks
    /// its rule, or it states another digest by this algorithm. Tied parts are read once, unless
    /// they are faulty, so that each fault names its own tensor.
    pub(crate) fn digests(&self, requests: &[Request]) -> Result<Vec<Outcome>> {
        let mut first = HashMap::new();
        let firsts =
            Vec::from_iter(requests.iter().enumerate().map(|(index, (part, algorithm))| {
                *first.entry((part.identity(), part.rule, *algorithm)).or_insert(index)
            }));
        let distinct = Vec::from_iter((0..requests.len()).filter(|&index| firsts[index] == index));
        let total =
            distinct.iter().map(|&index| requests[index].0.len).fold(0, u64::saturating_add);
        let mut meter = self.meter(total);
        let (local, other): (_, Vec<_>) =
            distinct.into_iter().partition(|&i| requests[i].0.is_local_extent());

        let mut outcomes = Vec::from_iter(requests.iter().map(|_| Ok(None)));
        self.by_part(requests, local, &mut outcomes, &mut meter)?;
        let parts = other.iter().map(|&index| requests[index].0);
        let mut meter = meter.reading(parts.map(|part| (part.len, [part])));
        self.by_chunk(requests, other, &mut outcomes, &mut meter)?;
        for (index, &first) in firsts.iter().enumerate().filter(|(index, first)| index != *first) {
            outcomes[index] = match &outcomes[first] {
                Ok(digest) => Ok(digest.clone()),
                Err(_) => scan(requests[index], |_| Ok(())),
            };
        }
        let checked = outcomes.into_iter().zip(requests).map(|(outcome, (part, _))| {
            outcome?.map(|digest| part.check_digest(&digest).map(|()| digest)).transpose()
        });
        Ok(checked.collect())
    }

    fn by_part(
        &self,
        requests: &[Request],
        mut indices: Vec<usize>,
        outcomes: &mut [Outcome],
        meter: &mut Meter,
    ) -> Result<()> {
        // The longest first, so that the threads end together.
        indices.sort_by_key(|&index| Reverse(requests[index].0.len));
        let (next, meter) = (AtomicUsize::new(0), Mutex::new(meter));
        let take_parts = |_, _: &mut Vec<u8>| {
            let (mut done, mut unreported) = (Vec::new(), 0);
            let advance = |bytes| locked(&meter).advance(bytes);
            while let Some(&index) = indices.get(next.fetch_add(1, Ordering::Relaxed)) {
                let outcome = scan(requests[index], |bytes| {
                    unreported += bytes;
                    if unreported < REPORTED {
                        Ok(())
                    } else {
                        advance(std::mem::take(&mut unreported))
                    }
                });
                match outcome {
                    Err(error) if error.kind() == ErrorKind::Cancelled => {
                        next.store(indices.len(), Ordering::Relaxed);
                        return Err(error);
                    }
                    outcome => done.push((index, outcome)),
                }
            }
            advance(unreported).map(|()| done)
        };
        self.in_order(0..self.thread_count().min(indices.len()), take_parts, |done, _| {
            done.into_iter().for_each(|(index, outcome)| outcomes[index] = outcome);
            Ok(())
        })
    }

    fn by_chunk(
        &self,
        requests: &[Request],
        indices: Vec<usize>,
        outcomes: &mut [Outcome],
        meter: &mut Meter,
    ) -> Result<()> {
        // A part's stated length may be far beyond what it holds, so its first fault ends it.
        let failed = AtomicUsize::new(usize::MAX);
        let chunks = indices.into_iter().flat_map(|index| {
            let (part, failed) = (requests[index].0, &failed);
            let stride = self.chunk_len().next_multiple_of(part.granule());
            let starts = (0..part.len.max(1)).step_by(stride);
            let starts = starts.take_while(move |_| failed.load(Ordering::Relaxed) != index);
            starts.map(move |start| (index, start, (part.len - start).min(stride as u64) as usize))
        });
        let mut hasher: Option<Hasher> = None;
        self.in_order(
            chunks,
            |(index, start, len), buffer| {
                buffer.resize(len, 0);
                Ok((index, start, requests[index].0.read_checked(start, buffer).err()))
            },
            |(index, start, fault): (usize, u64, Option<Error>), bytes| {
                let (part, algorithm) = requests[index];
                if start == 0 {
                    hasher = algorithm.map(DigestAlgorithm::hasher);
                }
                hasher.iter_mut().for_each(|hasher| hasher.update(bytes));
                match fault {
                    Some(fault) if fault.kind() == ErrorKind::Cancelled => return Err(fault),
                    _ if outcomes[index].is_err() => {}
                    Some(fault) => {
                        failed.store(index, Ordering::Relaxed);
                        outcomes[index] = Err(fault);
                    }
                    None if start + bytes.len() as u64 == part.len => {
                        outcomes[index] = Ok(hasher.take().map(Hasher::finish));
                    }
                    None => {}
                }
                meter.advance(bytes.len() as u64)
            },
        )
    }
}

/// Reads a part on this thread. `progress` hears of each piece's length.
fn scan((part, algorithm): Request, mut progress: impl FnMut(u64) -> Result<()>) -> Outcome {
    let mut hasher = algorithm.map(DigestAlgorithm::hasher);
    part.scan(|piece| {
        hasher.iter_mut().for_each(|hasher| hasher.update(piece));
        progress(piece.len() as u64)
    })?;
    Ok(hasher.map(Hasher::finish))
}
