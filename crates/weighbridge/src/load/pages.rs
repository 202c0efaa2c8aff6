//! Getting the pages of a large load from Linux, in whichever size is cheaper at the moment.
//!
//! Huge pages that are at hand cost a third of what small ones do. They cost several times as much
//! when the system must compact its memory first, or when a virtual machine must fetch them back
//! from its host. Nothing tells which holds, so the faults are timed. No byte depends on this.

use std::sync::{Arc, Mutex};

use memmap2::{Advice, MmapRaw};

use super::Buffer;
use crate::io::locked;

/// The size is chosen again after this many bytes.
const WINDOW: usize = 32 << 20;
/// A smaller chunk may find its huge page there already, and says nothing about the cost.
const LEAST_CHUNK: usize = 256 << 10;
/// In nanoseconds a byte. Small pages are not tried while huge ones cost less.
const BEST_SMALL_COST: f64 = 0.25;
/// What was measured of the other size shrinks by this with each window, so it is tried again.
const DECAY: f64 = 0.95;

pub(super) struct Pager {
    map: Arc<MmapRaw>,
    costs: Mutex<Costs>,
}

struct Costs {
    is_huge: bool,
    /// In nanoseconds a byte.
    huge: f64,
    small: f64,
    /// The window so far.
    bytes: usize,
    nanoseconds: f64,
}

impl Pager {
    /// For the mapping that `buffers` share, if it is large enough to learn from.
    pub(super) fn of(buffers: &[Buffer]) -> Option<Self> {
        let map = buffers.first()?.mapping().clone();
        (map.len() > 2 * WINDOW).then(|| Self { map, costs: Mutex::new(Costs::new()) })
    }

    /// Faults in the pages of `chunk`, which lies in the mapping. If that fails, as it does before
    /// Linux 5.14, writing to them will.
    pub(super) fn populate(&self, chunk: &[u8]) {
        if chunk.len() < LEAST_CHUNK {
            return;
        }
        let offset = chunk.as_ptr().addr() - self.map.as_ptr().addr();
        let (was_huge, started) = (locked(&self.costs).is_huge, thread_nanoseconds());
        if self.map.advise_range(Advice::PopulateWrite, offset, chunk.len()).is_err() {
            return;
        }
        let spent = thread_nanoseconds() - started;
        let mut costs = locked(&self.costs);
        if costs.is_huge == was_huge && costs.add(chunk.len(), spent) != was_huge {
            let _ = self.map.advise(if was_huge { Advice::NoHugePage } else { Advice::HugePage });
        }
    }
}

impl Costs {
    fn new() -> Self {
        Self { is_huge: true, huge: 0.0, small: BEST_SMALL_COST, bytes: 0, nanoseconds: 0.0 }
    }

    /// Counts pages of the present size, and says whether the next are to be huge.
    fn add(&mut self, bytes: usize, nanoseconds: f64) -> bool {
        self.bytes += bytes;
        self.nanoseconds += nanoseconds;
        if self.bytes >= WINDOW {
            let cost = self.nanoseconds / self.bytes as f64;
            (self.huge, self.small) = match self.is_huge {
                true => (cost, (self.small * DECAY).max(BEST_SMALL_COST)),
                false => (self.huge * DECAY, cost),
            };
            (self.is_huge, self.bytes, self.nanoseconds) = (self.huge <= self.small, 0, 0.0);
        }
        self.is_huge
    }
}

/// The processor time of this thread, which leaves out its waits for a core.
fn thread_nanoseconds() -> f64 {
    let mut time = libc::timespec::default();
    // SAFETY: `time` is there to be written.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_windows_take_the_cheaper_size() {
        for (huge, small, expected) in
            [(0.1, 0.3, 100..=100), (1.0, 0.3, 1..=8), (1.0, 2.0, 90..=99)]
        {
            let mut costs = Costs::new();
            let huge_windows = (0..100).filter(|_| {
                let was_huge = costs.is_huge;
                costs.add(WINDOW, WINDOW as f64 * if was_huge { huge } else { small });
                was_huge
            });
            assert!(expected.contains(&huge_windows.count()), "{huge} against {small}");
        }
    }
}
