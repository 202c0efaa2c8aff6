//! A named run of bytes that many threads can read at once.

use std::fmt;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use super::fault::{self, Operation};
use super::remote::Remote;
use super::view::{SharedBytes, View};
use crate::error::{Error, ErrorKind, Result};

/// Bytes that a model can be opened from, such as an object in a store of your own.
pub trait ByteSource: Send + Sync {
    /// The length in bytes. It must not change.
    fn size(&self) -> u64;

    /// Fills all of `buffer` from `offset` on. The range lies within [`size`](Self::size).
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

/// A shared handle to one file's worth of bytes.
#[derive(Clone)]
pub(crate) struct Source(Arc<Named>);

struct Named {
    name: String,
    len: u64,
    store: Store,
}

enum Store {
    File {
        file: File,
        path: PathBuf,
        map: OnceLock<Arc<Mmap>>,
    },
    Memory(SharedBytes),
    Custom(Box<dyn ByteSource>),
    #[cfg_attr(not(feature = "remote"), allow(dead_code))]
    Remote(Arc<Remote>),
}

impl Source {
    /// Opens a regular file.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open = || {
            // Asked first, because opening a named pipe would wait for a writer.
            if !metadata(path)?.is_file() {
                return Err(Error::invalid("this is not a regular file"));
            }
            Self::from_file(File::open(path)?, path)
        };
        open().map_err(|error| error.in_file(path.display()))
    }

    /// Takes a file that is open already, under the name `path`.
    pub(crate) fn from_file(file: File, path: &Path) -> Result<Self> {
        let len = file.metadata()?.len();
        let store = Store::File { file, path: path.to_owned(), map: OnceLock::new() };
        Ok(Self(Arc::new(Named { name: path.display().to_string(), len, store })))
    }

    /// A file that is still being written, so that any range of it may be asked for.
    pub(crate) fn growing(file: File) -> Self {
        struct Growing(File);
        impl ByteSource for Growing {
            fn size(&self) -> u64 {
                u64::MAX
            }

            fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
                // Where a positional read moves the cursor, the writer's place must be kept.
                let place = cfg!(windows).then(|| (&self.0).stream_position()).transpose()?;
                read_file_at(&self.0, buffer, offset)?;
                place.map_or(Ok(()), |place| (&self.0).seek(SeekFrom::Start(place)).map(drop))
            }
        }
        Self::custom("the output", Growing(file))
    }

    pub(crate) fn memory(name: &str, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let len = bytes.as_ref().len() as u64;
        Self(Arc::new(Named { name: name.to_owned(), len, store: Store::Memory(Arc::new(bytes)) }))
    }

    pub(crate) fn custom(name: &str, source: impl ByteSource + 'static) -> Self {
        let len = source.size();
        Self(Arc::new(Named { name: name.to_owned(), len, store: Store::Custom(Box::new(source)) }))
    }

    #[cfg(feature = "remote")]
    pub(crate) fn remote(name: &str, remote: Arc<Remote>) -> Self {
        let len = remote.len;
        Self(Arc::new(Named { name: name.to_owned(), len, store: Store::Remote(remote) }))
    }

    pub(crate) fn as_remote(&self) -> Option<&Arc<Remote>> {
        match &self.0.store {
            Store::Remote(remote) => Some(remote),
            _ => None,
        }
    }

    /// The ETag, date or commit that a file on a server is pinned to.
    pub(crate) fn version(&self) -> Option<&str> {
        self.as_remote()?.version.as_deref()
    }

    pub(crate) fn len(&self) -> u64 {
        self.0.len
    }

    /// Where the bytes lie, if in a file of this machine.
    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.0.store {
            Store::File { path, .. } => Some(path),
            _ => None,
        }
    }

    /// The hex digest that names this file, if it lies in the Hub's cache: Git's SHA-1 for a small
    /// file, and the SHA-256 for a large one.
    pub(crate) fn hub_blob(&self) -> Option<String> {
        let path = self.path()?.canonicalize().ok()?;
        let name = path.file_name()?.to_str()?;
        let is_digest =
            matches!(name.len(), 40 | 64) && name.bytes().all(|c| c.is_ascii_hexdigit());
        (is_digest && path.parent()?.ends_with("blobs")).then(|| name.to_owned())
    }

    /// The open file, if it is one. Reads here never use its cursor.
    pub(crate) fn file(&self) -> Option<&File> {
        match &self.0.store {
            Store::File { file, .. } => Some(file),
            _ => None,
        }
    }

    /// Whether the bytes lie in a file or in the memory of this machine.
    pub(crate) fn is_local(&self) -> bool {
        !matches!(self.0.store, Store::Custom(_) | Store::Remote(_))
    }

    /// Equal for handles to one source, and for no others while it lives.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }

    pub(crate) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.read_within(offset..offset.saturating_add(buffer.len() as u64), offset, buffer)
    }

    /// Reads a range of `extent`, whose other bytes are likely to be read next.
    pub(crate) fn read_within(
        &self,
        extent: Range<u64>,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<()> {
        self.check_range(offset, buffer.len() as u64)?;
        let outcome = match &self.0.store {
            Store::File { file, .. } => {
                fault::before(Operation::Read).and_then(|()| read_file_at(file, buffer, offset))
            }
            Store::Custom(source) => source.read_exact_at(buffer, offset),
            Store::Remote(remote) => {
                let extent = extent.start..extent.end.min(self.len());
                return remote.read(offset, buffer, &extent).map_err(|error| error.in_file(self));
            }
            Store::Memory(bytes) => {
                buffer.copy_from_slice(&(**bytes).as_ref()[offset as usize..][..buffer.len()]);
                Ok(())
            }
        };
        outcome.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::new(ErrorKind::Io, "the file became shorter while it was being read")
                    .with_rule("io.shrunk")
                    .in_file(self)
            }
            _ => Error::from(error).in_file(self),
        })
    }

    /// Reads a range whole. The allocation follows the bounds check.
    pub(crate) fn read_vec(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.check_range(offset, len)?;
        let mut bytes = super::scratch::zeroed(len)?;
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Borrows a range without a copy. `None` for a source that is neither a file nor memory.
    pub(crate) fn view(&self, offset: u64, len: u64) -> Result<Option<View>> {
        self.check_range(offset, len)?;
        let range = offset as usize..(offset + len) as usize;
        Ok(match &self.0.store {
            Store::Custom(_) | Store::Remote(_) => None,
            Store::Memory(bytes) => Some(View::of_memory(bytes.clone(), range)),
            Store::File { file, map, .. } => {
                let map = match map.get() {
                    Some(map) => map,
                    None => {
                        let fresh = self.map(file).map_err(|e| Error::from(e).in_file(self))?;
                        map.get_or_init(|| Arc::new(fresh))
                    }
                };
                Some(View::of_map(map.clone(), range))
            }
        })
    }

    fn map(&self, file: &File) -> io::Result<Mmap> {
        // SAFETY: the map is read-only, and `View` documents that the file must not change while
        // it is borrowed. This library never writes into an existing file.
        let map = unsafe { Mmap::map(file)? };
        if (map.len() as u64) < self.len() {
            return Err(io::Error::other("the file became shorter after it was opened"));
        }
        Ok(map)
    }

    fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        let end = u128::from(offset) + u128::from(len);
        if end <= u128::from(self.len()) {
            return Ok(());
        }
        let message = format!("cut short: {end} bytes expected, {} present", self.len());
        Err(Error::malformed("io.truncated", message).in_file(self))
    }
}

/// Follows links, and says so where one leads nowhere, as in a cache copied without its blobs.
pub(crate) fn metadata(path: &Path) -> Result<std::fs::Metadata> {
    path.metadata().map_err(|error| match (error.kind(), path.read_link()) {
        (io::ErrorKind::NotFound, Ok(target)) => {
            let message = format!("this is a link to {}, which is missing", target.display());
            Error::from(io::Error::new(error.kind(), message))
        }
        _ => error.into(),
    })
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.name)
    }
}

#[cfg(unix)]
fn read_file_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_file_at(file: &File, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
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
