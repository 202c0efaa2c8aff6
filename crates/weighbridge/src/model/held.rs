//! Holding a range of a part in memory, for several readers on one thread.
//!
//! A part's bytes depend on the range alone, so a held range changes no result. It only spares the
//! operations above it from reading or computing the same bytes again.

use std::cell::RefCell;
use std::ops::Range;

use super::{Part, PartIdentity};
use crate::error::Result;
use crate::io::Scratch;

struct Held {
    part: PartIdentity,
    range: Range<u64>,
    bytes: Scratch,
}

thread_local! {
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

/// Ends the hold, even in a panic: the part's identity may later be another's.
struct Release;

impl Drop for Release {
    fn drop(&mut self) {
        HELD.take();
    }
}

impl Part {
    /// Reads `range`, which must be small, and serves this thread's reads within it from memory
    /// while `work` runs.
    pub(crate) fn holding<T>(
        &self,
        range: Range<u64>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut bytes = Scratch::new((range.end - range.start) as usize);
        self.read_at(range.start, bytes.bytes())?;
        HELD.set(Some(Held { part: self.identity(), range, bytes }));
        let _release = Release;
        work()
    }

    /// Fills `buffer` from the held range, if it lies within that.
    pub(super) fn read_held(&self, offset: u64, buffer: &mut [u8]) -> bool {
        HELD.with_borrow_mut(|held| {
            let Some(Held { part, range, bytes }) = held else { return false };
            let is_held = *part == self.identity()
                && range.start <= offset
                && offset + buffer.len() as u64 <= range.end;
            if is_held {
                let start = (offset - range.start) as usize;
                buffer.copy_from_slice(&bytes.bytes()[start..][..buffer.len()]);
            }
            is_held
        })
    }
}
