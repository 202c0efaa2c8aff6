//! Reads that go from the disk to memory past the page cache, on Linux.
//!
//! All of this is an optimisation: whatever fails here is done again by a plain read.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use super::buffer::ALIGNMENT;
use super::{Buffer, chunks};
use crate::io::Source;
use crate::model::{Data, Part};

/// A direct read's position, address and length are multiples of this.
pub(super) const BLOCK: usize = 4096;
/// A smaller part is better served by the system's read-ahead.
pub(super) const LEAST_PART: u64 = 256 << 10;

/// How far past a multiple of [`BLOCK`] a buffer must start for `part` to be read directly into
/// it. `None` where that would misalign the buffer: results computed from weights can depend on
/// their alignment, so it must not depend on a header's length or on what is cached.
pub(super) fn phase(part: &Part) -> Option<usize> {
    let Data::Extent { source, offset } = &part.data else { return None };
    let phase = (offset % BLOCK as u64) as usize;
    (source.path().is_some() && part.len >= LEAST_PART && phase.is_multiple_of(ALIGNMENT))
        .then_some(phase)
}

/// Whether the byte at `position` is in memory. Where that cannot be told, it is taken to be.
#[cfg(target_os = "linux")]
pub(super) fn is_cached(source: &Source, position: u64) -> bool {
    let Some(Ok(Some(view))) = source.held_file().map(|_| source.view(position, 1)) else {
        return true;
    };
    let mut state = 1;
    // SAFETY: the address starts a page of the map that `view` keeps alive, and `state` has room
    // for the one byte that describes one page.
    unsafe {
        let page_len = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let page = view.as_ptr().map_addr(|address| address - address % page_len);
        libc::mincore(page.cast_mut().cast(), 1, &mut state);
    }
    state & 1 == 1
}

#[cfg(not(target_os = "linux"))]
pub(super) fn is_cached(_: &Source, _: u64) -> bool {
    true
}

pub(super) struct DirectFile {
    file: File,
    has_failed: AtomicBool,
}

impl DirectFile {
    /// Opens the same file again, even if its name now stands for another.
    #[cfg(target_os = "linux")]
    pub(super) fn open(source: &Source) -> Option<Self> {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::OpenOptionsExt;

        let file = source.held_file()?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        File::options().read(true).custom_flags(libc::O_DIRECT).open(path).ok().map(Self::new)
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn open(_: &Source) -> Option<Self> {
        None
    }

    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub(super) fn new(file: File) -> Self {
        Self { file, has_failed: AtomicBool::new(false) }
    }

    /// Fills `out`, of at most [`chunks::LEN`] bytes, from `position` on, and says whether it
    /// could. After one failure it tries no more.
    pub(super) fn read(&self, position: u64, out: &mut [u8], bounce: &mut Option<Buffer>) -> bool {
        let is_done = !self.has_failed.load(Ordering::Relaxed)
            && self.read_in_pieces(position, out, bounce).is_ok();
        self.has_failed.fetch_or(!is_done, Ordering::Relaxed);
        is_done
    }

    fn read_in_pieces(
        &self,
        position: u64,
        out: &mut [u8],
        bounce: &mut Option<Buffer>,
    ) -> io::Result<()> {
        if out.as_ptr().addr() % BLOCK != (position % BLOCK as u64) as usize {
            return self.read_by_way_of(bounce, position, out);
        }
        let head_len = (out.as_ptr().addr().wrapping_neg() % BLOCK).min(out.len());
        let (head, rest) = out.split_at_mut(head_len);
        let (blocks, tail) = rest.split_at_mut(rest.len() - rest.len() % BLOCK);
        self.read_by_way_of(bounce, position, head)?;
        self.read_blocks(position + head_len as u64, blocks.len(), blocks)?;
        self.read_by_way_of(bounce, position + (head_len + blocks.len()) as u64, tail)
    }

    fn read_by_way_of(
        &self,
        bounce: &mut Option<Buffer>,
        position: u64,
        out: &mut [u8],
    ) -> io::Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        if bounce.is_none() {
            let wanted = [((chunks::LEN + BLOCK) as u64, Some(0))];
            *bounce = Buffer::allocate(wanted.into_iter()).map_err(io::Error::other)?.pop();
        }
        let bounce = bounce.as_mut().expect("it was just allocated");
        let skip = (position % BLOCK as u64) as usize;
        let needed = skip + out.len();
        let blocks = &mut bounce[..needed.next_multiple_of(BLOCK)];
        self.read_blocks(position - skip as u64, needed, blocks)?;
        out.copy_from_slice(&blocks[skip..needed]);
        Ok(())
    }

    /// Reads at least the `needed` first bytes of `blocks`: the file may end within the last.
    fn read_blocks(&self, position: u64, needed: usize, blocks: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        while done < needed {
            match read_at(&self.file, &mut blocks[done..], position + done as u64) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(read) => done += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

#[cfg(unix)]
fn read_at(file: &File, buffer: &mut [u8], position: u64) -> io::Result<usize> {
    std::os::unix::fs::FileExt::read_at(file, buffer, position)
}

#[cfg(windows)]
fn read_at(file: &File, buffer: &mut [u8], position: u64) -> io::Result<usize> {
    std::os::windows::fs::FileExt::seek_read(file, buffer, position)
}
