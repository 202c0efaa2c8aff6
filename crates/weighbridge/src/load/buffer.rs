//! The memory that loading fills.
//!
//! The buffers of one load lie in one mapping, so that all of them get huge pages without rounding
//! each up, and so that no number of tensors meets the system's limit on mappings. They never
//! overlap, and each gives its own pages back when it is dropped.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, Weak};

use memmap2::{MmapOptions, MmapRaw};

use super::direct::BLOCK;
use crate::error::{Error, Result};
use crate::io::locked;
use crate::model::{Data, Part};

pub(super) const ALIGNMENT: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// A smaller load takes ordinary pages.
const LEAST_FOR_HUGE_PAGES: usize = 2 * HUGE_PAGE;
/// A multiple of every system's page size.
#[cfg(unix)]
const RELEASE_UNIT: usize = 64 << 10;

/// The latest private map of each file, by device and inode. Parts share it until some bytes are
/// asked for a second time, since those may have been written to.
static FILE_MAPS: Mutex<BTreeMap<(u64, u64), FileMap>> = Mutex::new(BTreeMap::new());

struct FileMap {
    map: Weak<MmapRaw>,
    /// The end of each range that has been handed out, by its start.
    taken: BTreeMap<usize, usize>,
}

/// Writable bytes that belong to their holder alone. Those from [`load`](fn@super::load) start at
/// a multiple of 64.
pub struct Buffer {
    map: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl Buffer {
    /// Maps a part's stored bytes from their file, copy on write: nothing is read until it is
    /// touched, and a write never reaches the file. As with a [`View`](crate::View), no program
    /// may change or shorten the file meanwhile.
    pub fn map(part: &Part) -> Result<Self> {
        let unmappable = || Error::unsupported("part.view", "these bytes do not lie in a file");
        let Data::Extent { source, offset } = &part.data else { return Err(unmappable()) };
        let file = source.file().ok_or_else(unmappable)?;
        // Reading the last byte notices a file that has shrunk, which a map would only signal.
        part.read_at(part.len.saturating_sub(1), &mut [0][..part.len.min(1) as usize])?;
        let whole = usize::try_from(source.len()).map_err(|_| too_large(source.len().into()))?;
        let (start, end) = (*offset as usize, (offset + part.len) as usize);
        let mut maps = locked(&FILE_MAPS);
        let is_free = |latest: &FileMap| {
            latest.taken.range(..end).next_back().is_none_or(|(_, &taken_to)| taken_to <= start)
        };
        let latest = source.file_id().and_then(|id| maps.get(&id)).filter(|&map| is_free(map));
        let map = match latest.and_then(|it| it.map.upgrade()).filter(|map| map.len() >= end) {
            Some(map) => map,
            None => {
                // SAFETY: the map is private, and the caller is told that the file must not change.
                let map =
                    unsafe { MmapOptions::new().len(whole).no_reserve_swap().map_copy(&*file) };
                let map = Arc::new(map.map_err(|error| Error::from(error).in_file(source))?.into());
                maps.retain(|_, latest| latest.map.strong_count() > 0);
                let fresh = FileMap { map: Arc::downgrade(&map), taken: BTreeMap::new() };
                maps.extend(source.file_id().map(|id| (id, fresh)));
                map
            }
        };
        if let Some(latest) = source.file_id().and_then(|id| maps.get_mut(&id)) {
            latest.taken.extend((start < end).then_some((start, end)));
        }
        let buffer = Self { map, start, len: end - start };
        part.check_content(0, &buffer).map(|()| buffer)
    }

    /// The first byte's address, for foreign code that shares the buffer. Reading or writing there
    /// must not overlap with a borrow of the bytes.
    pub fn address(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start)
    }

    #[cfg(target_os = "linux")]
    pub(super) fn mapping(&self) -> &Arc<MmapRaw> {
        &self.map
    }

    /// A zeroed buffer for each length. One with a phase starts that far past a multiple of
    /// [`BLOCK`].
    pub(super) fn allocate(
        wanted: impl Iterator<Item = (u64, Option<usize>)>,
    ) -> Result<Vec<Self>> {
        let mut total = 0_u128;
        let places = Vec::from_iter(wanted.map(|(len, phase)| {
            let start = match phase {
                Some(phase) => total.next_multiple_of(BLOCK as u128) + phase as u128,
                None => total.next_multiple_of(ALIGNMENT as u128),
            };
            total = start + u128::from(len);
            (start as usize, len as usize)
        }));
        let len = isize::try_from(total).map_err(|_| too_large(total))? as usize;
        let slack = if len < LEAST_FOR_HUGE_PAGES { 0 } else { HUGE_PAGE };
        let map = MmapOptions::new().len(len + slack).map_anon().map_err(|_| too_large(total))?;
        let base = if slack == 0 { 0 } else { map.as_ptr().addr().wrapping_neg() % HUGE_PAGE };
        #[cfg(target_os = "linux")]
        if slack > 0 {
            // Without huge pages, faults take most of the time. It is still only time.
            let _ = map.advise_range(memmap2::Advice::HugePage, base, len - len % HUGE_PAGE);
        }
        let map = Arc::new(MmapRaw::from(map));
        let buffer = |(start, len)| Self { map: map.clone(), start: base + start, len };
        Ok(places.into_iter().map(buffer).collect())
    }
}

fn too_large(bytes: u128) -> Error {
    Error::over_limit("io.memory", format!("{bytes} bytes do not fit in memory"))
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the map, which lives as long as `self`, and is this buffer's.
        unsafe { std::slice::from_raw_parts(self.address(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`; the map is writable, and no other buffer overlaps this one.
        unsafe { std::slice::from_raw_parts_mut(self.address(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(unix)]
impl Drop for Buffer {
    fn drop(&mut self) {
        let address = self.address().addr();
        let skip = address.next_multiple_of(RELEASE_UNIT) - address;
        let len = self.len.saturating_sub(skip) / RELEASE_UNIT * RELEASE_UNIT;
        if len > 0 && Arc::strong_count(&self.map) > 1 {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: these pages lie wholly within this buffer, which nobody can reach any more.
            let _ = unsafe { self.map.unchecked_advise_range(advice, self.start + skip, len) };
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish()
    }
}
