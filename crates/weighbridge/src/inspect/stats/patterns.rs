//! Statistics of 16-bit values from a count of each bit pattern: one increment for each value.

use std::ops::Range;

use super::Stats;
use super::moments::{BINS, Bins, Moments};
use crate::codec;
use crate::decode::pieces;
use crate::error::Result;
use crate::io::Scratch;
use crate::model::{Part, Tensor, Type};

const PATTERNS: usize = 1 << 16;

/// How often each pattern occurs in one span.
pub(super) type Counts = Box<[u32; PATTERNS]>;

pub(super) fn count(part: &Part, span: Range<u64>) -> Result<Counts> {
    let mut counts: Counts = vec![0; PATTERNS].try_into().expect("the lengths are equal");
    for (start, len) in pieces(span) {
        let mut scratch = Scratch::new(2 * len);
        part.read_at(2 * start, scratch.bytes())?;
        // Four to a load, which leaves the load ports to the counters.
        let (words, rest) = scratch.bytes().as_chunks::<8>();
        for word in words.iter().map(|&bytes| u64::from_le_bytes(bytes)) {
            for shift in [0, 16, 32, 48] {
                counts[usize::from((word >> shift) as u16)] += 1;
            }
        }
        for &pair in rest.as_chunks().0 {
            counts[usize::from(u16::from_le_bytes(pair))] += 1;
        }
    }
    Ok(counts)
}

/// The counts of one tensor so far.
pub(super) struct Patterns(Vec<u64>);

impl Patterns {
    /// In a smaller tensor the table would cost more than it saves.
    pub(super) fn suit(tensor: &Tensor) -> bool {
        tensor.is_plain()
            && tensor.dtype.bits() == Some(16)
            && tensor.elements() >= 2 * PATTERNS as u64
    }

    pub(super) fn new() -> Self {
        Self(vec![0; PATTERNS])
    }

    pub(super) fn add(&mut self, counts: &Counts) {
        self.0.iter_mut().zip(counts.iter()).for_each(|(sum, &count)| *sum += u64::from(count));
    }

    /// Takes the patterns as values of `dtype`, and starts afresh.
    pub(super) fn take_stats(&mut self, dtype: Type) -> Result<Stats> {
        let (patterns, counts): (Vec<u16>, Vec<u64>) =
            (0..=u16::MAX).zip(self.0.iter().copied()).filter(|&(_, count)| count > 0).unzip();
        self.0.fill(0);
        let mut values = vec![0.0; patterns.len()];
        codec::decode(dtype, bytemuck::cast_slice(&patterns), &mut values)?;

        let seen = values.into_iter().zip(counts);
        let mut moments = Moments::NONE;
        seen.clone().for_each(|(value, count)| moments.merge(Moments::repeated(value, count)));
        let (bins, mut histogram) = (Bins::over(&moments), [0; BINS]);
        seen.filter(|(value, _)| value.is_finite())
            .for_each(|(value, count)| histogram[bins.of(value)] += count);
        Ok(moments.stats(histogram))
    }
}
