//! A file of this machine, which may or may not keep its descriptor between reads.
//!
//! A model can have more shards than a process may have open files. So only a share of that limit
//! stays open. Any other file is opened for each read, and must then still be the same file.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::time::SystemTime;

use memmap2::Mmap;

use crate::error::{Error, ErrorKind, Result};

static OPEN_FILES: AtomicU64 = AtomicU64::new(0);

/// The device and the inode.
pub(crate) type FileId = (u64, u64);

/// What changes when a file is written to or replaced.
#[derive(PartialEq)]
struct State {
    id: Option<FileId>,
    len: u64,
    modified: Option<SystemTime>,
}

impl State {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let id = {
            use std::os::unix::fs::MetadataExt;
            Some((metadata.dev(), metadata.ino()))
        };
        #[cfg(not(unix))]
        let id = None;
        Self { id, len: metadata.len(), modified: metadata.modified().ok() }
    }
}

pub(super) struct LocalFile {
    /// As the caller spelled it.
    pub(super) path: PathBuf,
    /// Absolute and without links. A file that has none, such as a temporary one, stays open.
    pub(super) real_path: Option<PathBuf>,
    opened_as: State,
    /// Only [`close`](Self::close) writes, so readers never wait for each other.
    descriptor: RwLock<Option<Arc<File>>>,
    map: OnceLock<Arc<Mmap>>,
}

impl LocalFile {
    pub(super) fn new(file: File, path: &Path, real_path: Option<PathBuf>) -> Result<Self> {
        let opened_as = State::of(&file.metadata()?);
        let is_one_too_many = OPEN_FILES.fetch_add(1, Ordering::Relaxed) >= most_open_files();
        let descriptor = RwLock::new(Some(Arc::new(file)));
        let file =
            Self { path: path.to_owned(), real_path, opened_as, descriptor, map: OnceLock::new() };
        if is_one_too_many {
            file.close();
        }
        Ok(file)
    }

    pub(super) fn len(&self) -> u64 {
        self.opened_as.len
    }

    pub(super) fn id(&self) -> Option<FileId> {
        self.opened_as.id
    }

    pub(super) fn held_descriptor(&self) -> Option<Arc<File>> {
        self.descriptor.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn descriptor(&self) -> Result<Arc<File>> {
        if let Some(file) = self.held_descriptor() {
            return Ok(file);
        }
        let file = File::open(self.real_path.as_ref().unwrap_or(&self.path))?;
        self.check_is_same(&file).map(|()| Arc::new(file))
    }

    pub(super) fn close(&self) {
        if self.real_path.is_some() {
            self.release();
        }
    }

    fn release(&self) {
        if self.descriptor.write().unwrap_or_else(PoisonError::into_inner).take().is_some() {
            OPEN_FILES.fetch_sub(1, Ordering::Relaxed);
        }
    }

    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.check_is_same(&*self.descriptor()?)
    }

    fn check_is_same(&self, file: &File) -> Result<()> {
        if State::of(&file.metadata()?) == self.opened_as {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Io, "the file has changed since it was opened")
            .with_rule("io.changed")
            .with_hint("wait until whatever writes it has finished, and open it again"))
    }

    pub(super) fn map(&self) -> Result<Arc<Mmap>> {
        if let Some(map) = self.map.get() {
            return Ok(map.clone());
        }
        // SAFETY: the map is read-only, and `View` documents that the file must not change while
        // it is borrowed. This library never writes into an existing file.
        let map = unsafe { Mmap::map(&*self.descriptor()?)? };
        if (map.len() as u64) < self.len() {
            return Err(io::Error::other("the file became shorter after it was opened").into());
        }
        Ok(self.map.get_or_init(|| Arc::new(map)).clone())
    }
}

impl Drop for LocalFile {
    fn drop(&mut self) {
        self.release();
    }
}

/// A third of the process's limit, since a load may open each file a second time for direct reads.
fn most_open_files() -> u64 {
    #[cfg(unix)]
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        return limit / 3;
    }
    u64::MAX
}

#[cfg(unix)]
pub(super) fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
pub(super) fn read_at(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !buffer.is_empty() {
        let read = std::os::windows::fs::FileExt::seek_read(file, buffer, offset)?;
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        buffer = &mut buffer[read..];
        offset += read as u64;
    }
    Ok(())
}
