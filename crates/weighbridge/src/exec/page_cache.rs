//! The parts of writing a file that need not wait for their turn in the ordered commit.
//!
//! Linux lets one thread at a time write to a file, and most of a write's time goes into getting
//! new pages. So the workers get those beforehand, in parallel. They also send what has been written
//! to the disk, so that the final sync has little to wait for. Both are only hints: no byte is
//! written here, and a failure is left for the write or the sync to report.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use memmap2::{MmapOptions, MmapRaw};

use crate::io::locked;

/// Getting pages apart from writing costs half as much again, which few threads do not win back.
const LEAST_THREADS_TO_ALLOCATE: usize = 4;
const ALLOCATED_AT_ONCE: u64 = 1 << 20;
/// Pages are got this far ahead of the writer, for each thread.
const LEAD_PER_THREAD: u64 = 2 << 20;
/// The file is mapped in windows, so that page tables do not pile up.
const WINDOW: u64 = 256 * ALLOCATED_AT_ONCE;
const SENT_AT_ONCE: u64 = 8 << 20;

/// Looks after the file that one lane is writing.
pub(super) struct PageCache {
    threads: usize,
    open: Mutex<Option<Open>>,
}

/// All but `file` and `window` are offsets.
struct Open {
    file: Arc<File>,
    written: u64,
    /// `None` if the file will not be synced.
    sent: Option<u64>,
    unallocated: Range<u64>,
    /// With its offset.
    window: Option<(u64, Arc<MmapRaw>)>,
}

impl PageCache {
    pub(super) fn new(threads: usize) -> Self {
        Self { threads, open: Mutex::default() }
    }

    /// `len` is the length that the empty `file` will have, if that is known.
    pub(super) fn begin(&self, file: &File, len: Option<u64>, will_sync: bool) {
        let Ok(file) = file.try_clone() else { return };
        let len = len.filter(|&len| {
            self.threads >= LEAST_THREADS_TO_ALLOCATE
                && len > ALLOCATED_AT_ONCE
                && system::gains_by_allocating(&file)
                && file.set_len(len).is_ok()
        });
        let (sent, unallocated) = (will_sync.then_some(0), 0..len.unwrap_or(0));
        *locked(&self.open) =
            Some(Open { file: file.into(), written: 0, sent, unallocated, window: None });
    }

    pub(super) fn has_written(&self, len: u64) {
        locked(&self.open).iter_mut().for_each(|open| open.written = len);
    }

    pub(super) fn end(&self) {
        *locked(&self.open) = None;
    }

    /// Does a little of what is due. Any number of threads may, at once.
    pub(super) fn tend(&self) {
        let mut guard = locked(&self.open);
        let Some(open) = guard.as_mut() else { return };
        let pages = open.next_pages(LEAD_PER_THREAD * self.threads as u64);
        let unsent = open.next_unsent().map(|range| (open.file.clone(), range));
        drop(guard);
        pages.into_iter().for_each(|(window, range)| system::allocate(&window, range));
        unsent.into_iter().for_each(|(file, range)| system::start_writeback(&file, range));
    }
}

impl Open {
    /// Takes the next pages to get, as a range of a window.
    fn next_pages(&mut self, lead: u64) -> Option<(Arc<MmapRaw>, Range<usize>)> {
        let Range { start, end: len } = self.unallocated;
        let start = start.max(self.written.next_multiple_of(ALLOCATED_AT_ONCE));
        if start >= len.min(self.written + lead) {
            return None;
        }
        let (end, offset) = (len.min(start + ALLOCATED_AT_ONCE), start - start % WINDOW);
        self.unallocated.start = end;
        if self.window.as_ref().is_none_or(|window| window.0 != offset) {
            let window_len = WINDOW.min(len - offset) as usize;
            let window = MmapOptions::new().offset(offset).len(window_len).map_raw(&*self.file);
            self.window = Some((offset, window.ok()?.into()));
        }
        Some((self.window.as_ref()?.1.clone(), (start - offset) as usize..(end - offset) as usize))
    }

    fn next_unsent(&mut self) -> Option<Range<u64>> {
        let (sent, end) = (self.sent.as_mut()?, self.written - self.written % SENT_AT_ONCE);
        (*sent < end).then(|| std::mem::replace(sent, end)..end)
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::os::fd::AsRawFd;

    use memmap2::{Advice, UncheckedAdvice};

    use super::{File, MmapRaw, Range};

    /// Elsewhere a mapped page may cost a request to a server, or be copied when it is written.
    pub(super) fn gains_by_allocating(file: &File) -> bool {
        let known = [libc::TMPFS_MAGIC, libc::EXT4_SUPER_MAGIC].map(i128::from);
        rustix::fs::fstatfs(file).is_ok_and(|stats| known.contains(&i128::from(stats.f_type)))
    }

    pub(super) fn allocate(window: &MmapRaw, range: Range<usize>) {
        // Unlike touching the pages, this reports a full disk as an error and not as a signal.
        let _ = window.advise_range(Advice::PopulateWrite, range.start, range.len());
        // SAFETY: nothing reads the mapping. It is shared, so the pages stay with the file, and only
        // cease to count as this process's.
        let _ = unsafe {
            window.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len())
        };
    }

    pub(super) fn start_writeback(file: &File, range: Range<u64>) {
        let (start, len) = (range.start as _, (range.end - range.start) as _);
        // SAFETY: the call takes no pointer, and the descriptor is open. Since it does not wait for
        // the disk, it does not take an error away from the later sync.
        unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{File, MmapRaw, Range};

    pub(super) fn gains_by_allocating(_file: &File) -> bool {
        false
    }

    pub(super) fn allocate(_window: &MmapRaw, _range: Range<usize>) {}

    pub(super) fn start_writeback(_file: &File, _range: Range<u64>) {}
}

#[cfg(target_os = "linux")]
#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn pages_come_ahead_of_the_writer_and_change_no_byte() {
        let mut file = tempfile::tempfile_in("/dev/shm").unwrap();
        let bytes = Vec::from_iter((0..11_000_003_u32).map(|n| (n % 251) as u8));
        let cache = PageCache::new(LEAST_THREADS_TO_ALLOCATE);
        cache.begin(&file, Some(bytes.len() as u64), true);
        (0..20).for_each(|_| cache.tend());
        let lead = LEAD_PER_THREAD * LEAST_THREADS_TO_ALLOCATE as u64;
        assert_eq!(file.metadata().unwrap().blocks() * 512, lead);
        for (count, chunk) in (1..).zip(bytes.chunks(300_000)) {
            file.write_all(chunk).unwrap();
            cache.has_written(count * 300_000);
            cache.tend();
        }
        let mut found = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut found, 0).unwrap();
        assert!(found == bytes);
    }
}
