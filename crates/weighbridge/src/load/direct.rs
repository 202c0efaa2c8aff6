//! Reads that go from the disk to memory past the page cache, on Linux.
//!
//! All of this is an optimisation: whatever fails here is done again by a plain read.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::sync::atomic::{AtomicBool, Ordering};

use super::buffer::ALIGNMENT;
use crate::io::Source;
use crate::model::{Data, Part};

/// A direct read's position, address and length are multiples of this.
pub(super) const BLOCK: usize = 4096;
/// A smaller part is better served by the system's read-ahead.
pub(super) const LEAST_PART: u64 = 256 << 10;

/// How far past a multiple of [`BLOCK`] a buffer must start for direct reads of `part` to land in
/// place. `None` where that would misalign the buffer: results computed from weights can depend on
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

    /// Fills `out` from `position` on, and says whether it could. After one failure it tries no
    /// more.
    pub(super) fn read(&self, position: u64, out: &mut [u8]) -> bool {
        let is_done =
            !self.has_failed.load(Ordering::Relaxed) && self.read_and_shift(position, out).is_ok();
        self.has_failed.fetch_or(!is_done, Ordering::Relaxed);
        is_done
    }

    /// One request reads the first block into scratch memory, the next ones into the whole blocks
    /// of `out`, and the last ones into scratch memory again. The middle then moves to its place,
    /// unless it is there. That is cheaper than a copy from another buffer, and needs none.
    fn read_and_shift(&self, position: u64, out: &mut [u8]) -> io::Result<()> {
        let skip = (position % BLOCK as u64) as usize;
        let head_len = (skip.wrapping_neg() % BLOCK).min(out.len());
        let aligned = (out.as_ptr().addr().wrapping_neg() % BLOCK).min(out.len());
        let middle_len = (out.len() - aligned.max(head_len)) / BLOCK * BLOCK;
        let tail_len = out.len() - head_len - middle_len;

        let mut scratch = Scratch([0; 3 * BLOCK]);
        let (head, tail) = scratch.0.split_at_mut(BLOCK);
        let middle = aligned..aligned + middle_len;
        let pieces = [
            &mut head[..skip.next_multiple_of(BLOCK)],
            &mut out[middle.clone()],
            &mut tail[..tail_len.next_multiple_of(BLOCK)],
        ];
        let needed = skip + head_len + middle_len + tail_len;
        self.read_blocks(position - skip as u64, needed, pieces)?;
        if aligned != head_len {
            out.copy_within(middle, head_len);
        }
        out[..head_len].copy_from_slice(&head[skip..skip + head_len]);
        out[head_len + middle_len..].copy_from_slice(&tail[..tail_len]);
        Ok(())
    }

    /// Reads at least the `needed` first bytes of `pieces`: the file may end within the last block.
    fn read_blocks(&self, position: u64, needed: usize, pieces: [&mut [u8]; 3]) -> io::Result<()> {
        let pieces = pieces.into_iter().filter(|piece| !piece.is_empty());
        let mut pieces = Vec::from_iter(pieces.map(IoSliceMut::new));
        let (mut rest, mut done) = (&mut pieces[..], 0);
        while done < needed {
            match read_at(&self.file, rest, position + done as u64) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(read) => {
                    IoSliceMut::advance_slices(&mut rest, read);
                    done += read;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// A block for the head of a read, and two for its tail.
#[repr(align(4096))]
struct Scratch([u8; 3 * BLOCK]);

#[cfg(target_os = "linux")]
fn read_at(file: &File, pieces: &mut [IoSliceMut], position: u64) -> io::Result<usize> {
    Ok(rustix::io::preadv(file, pieces, position)?)
}

#[cfg(not(target_os = "linux"))]
fn read_at(_: &File, _: &mut [IoSliceMut], _: u64) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}
