//! Borrowed bytes that keep their owner alive.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use memmap2::Mmap;

pub(super) type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Stored bytes, borrowed from a mapped file or from memory without a copy.
///
/// A view keeps its map alive, so it may outlive the model that it came from. As with any map, no
/// program may change or shorten the file while a view of it exists. Replacing or deleting the
/// file is fine.
#[derive(Clone)]
pub struct View {
    owner: Owner,
    range: Range<usize>,
}

#[derive(Clone)]
enum Owner {
    Map(Arc<Mmap>),
    Memory(SharedBytes),
}

impl View {
    pub(super) fn of_map(map: Arc<Mmap>, range: Range<usize>) -> Self {
        Self { owner: Owner::Map(map), range }
    }

    pub(super) fn of_memory(bytes: SharedBytes, range: Range<usize>) -> Self {
        Self { owner: Owner::Memory(bytes), range }
    }

    /// Hints that all of these bytes will be read soon.
    pub fn prefetch(&self) {
        #[cfg(unix)]
        if let Owner::Map(map) = &self.owner {
            // A hint that fails costs only time.
            let _ = map.advise_range(memmap2::Advice::WillNeed, self.range.start, self.len());
        }
    }

    /// Hints that these bytes can leave memory now. They stay readable.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Owner::Map(map) = &self.owner {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is shared and read-only, so dropped pages come back from the file
            // with the same contents.
            let _ = unsafe { map.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
    }
}

impl Deref for View {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.owner {
            Owner::Map(map) => &map[self.range.clone()],
            Owner::Memory(bytes) => &(**bytes).as_ref()[self.range.clone()],
        }
    }
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("len", &self.range.len()).finish()
    }
}
