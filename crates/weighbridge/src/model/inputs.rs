//! Which stored bytes lie behind a range of a part. The answer only guides reading ahead, so it
//! may be rough or empty.

use std::ops::Range;

use super::{Data, Part};
use crate::io::Source;

/// Compression varies along a part, and a frame is read whole.
const ENCODED_MARGIN: u64 = 2 << 20;

/// Hears of each range of a source.
pub(crate) type Inputs<'a> = &'a mut dyn FnMut(&Source, Range<u64>);

/// A range of a part, with the length of all of it.
#[derive(Clone, Copy)]
pub(crate) struct Stretch {
    pub(crate) start: u64,
    pub(crate) end: u64,
    whole: u64,
}

impl Stretch {
    /// `range` is not empty, and lies within `whole`.
    pub(crate) fn new(range: Range<u64>, whole: u64) -> Self {
        Self { start: range.start, end: range.end, whole }
    }

    /// The same share of `part`.
    pub(crate) fn of(self, part: &Part) -> Range<u64> {
        self.within(&(0..part.len))
    }

    /// The same share of `range`.
    pub(crate) fn within(self, range: &Range<u64>) -> Range<u64> {
        let (len, whole) = (u128::from(range.end - range.start), u128::from(self.whole));
        let (start, end) = (u128::from(self.start) * len, u128::from(self.end) * len);
        range.start + (start / whole) as u64..range.start + end.div_ceil(whole) as u64
    }
}

impl Part {
    pub(crate) fn inputs(&self, range: Range<u64>, inputs: Inputs) {
        let range = range.start..range.end.min(self.len);
        if range.is_empty() {
            return;
        }
        let stretch = Stretch::new(range.clone(), self.len);
        match &self.data {
            Data::Extent { source, offset } => {
                inputs(source, offset + range.start..offset + range.end);
            }
            Data::Computed(fill) => fill.inputs(stretch, inputs),
            Data::Encoded(_) => {
                let Some((_, stored)) = self.encoded() else { return };
                let Range { start, end } = stretch.of(stored);
                let (start, end) =
                    (start.saturating_sub(ENCODED_MARGIN), end.saturating_add(ENCODED_MARGIN));
                stored.inputs(start..end, inputs);
            }
        }
    }
}
