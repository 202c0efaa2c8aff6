//! A named run of bytes that many threads can read at once.

mod file;
mod stamp;

use std::fmt;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use self::file::{FileId, LocalFile};
use super::fault::{self, Operation};
use super::locked;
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
    observers: Mutex<Vec<Weak<Observer>>>,
    stated_sha256: OnceLock<String>,
}

/// Is shown the offset and the bytes of what others read, and so need not fetch them.
type Observer = dyn Fn(u64, &[u8]) + Send + Sync;

enum Store {
    File(LocalFile),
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
            Ok(Self::of_file(LocalFile::new(File::open(path)?, path, path.canonicalize().ok())?))
        };
        open().map_err(|error| error.in_file(path.display()))
    }

    /// Takes a file that is open already, under the name `path`.
    pub(crate) fn from_file(file: File, path: &Path) -> Result<Self> {
        LocalFile::new(file, path, None).map(Self::of_file)
    }

    fn of_file(file: LocalFile) -> Self {
        Self::new(&file.path.display().to_string(), file.len(), Store::File(file))
    }

    fn new(name: &str, len: u64, store: Store) -> Self {
        let (name, observers) = (name.to_owned(), Mutex::default());
        Self(Arc::new(Named { name, len, store, observers, stated_sha256: OnceLock::new() }))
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
                file::read_at(&self.0, buffer, offset)?;
                place.map_or(Ok(()), |place| (&self.0).seek(SeekFrom::Start(place)).map(drop))
            }
        }
        Self::custom("the output", Growing(file))
    }

    pub(crate) fn memory(name: &str, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::new(name, bytes.as_ref().len() as u64, Store::Memory(Arc::new(bytes)))
    }

    pub(crate) fn custom(name: &str, source: impl ByteSource + 'static) -> Self {
        Self::new(name, source.size(), Store::Custom(Box::new(source)))
    }

    #[cfg(feature = "remote")]
    pub(crate) fn remote(name: &str, remote: Arc<Remote>) -> Self {
        Self::new(name, remote.len, Store::Remote(remote))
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

    fn local_file(&self) -> Option<&LocalFile> {
        match &self.0.store {
            Store::File(file) => Some(file),
            _ => None,
        }
    }

    /// Where the bytes lie, if in a file of this machine.
    pub(crate) fn path(&self) -> Option<&Path> {
        Some(&self.local_file()?.path)
    }

    /// The hex digest that names this file, if it is a blob of the Hub or of Ollama: Git's SHA-1
    /// for a small file of the Hub, and else the SHA-256.
    pub(crate) fn hub_blob(&self) -> Option<String> {
        let path = self.local_file()?.real_path.as_ref()?;
        let name = path.file_name()?.to_str()?;
        let in_hub_cache = path.parent()?.ends_with("blobs").then_some(name);
        let hex = name.strip_prefix("sha256-").or(in_hub_cache)?;
        let is_digest = matches!(hex.len(), 40 | 64) && hex.bytes().all(|c| c.is_ascii_hexdigit());
        is_digest.then(|| hex.to_owned())
    }

    /// Records the SHA-256, in hex, that a server states for this file.
    #[allow(dead_code)]
    pub(crate) fn state_sha256(&self, hex: &str) {
        let _ = self.0.stated_sha256.set(hex.to_owned());
    }

    /// The SHA-256 that the file should have, by its name or by its server's word.
    pub(crate) fn expected_sha256(&self) -> Option<String> {
        let hex = self.0.stated_sha256.get().cloned().or_else(|| self.hub_blob())?;
        (hex.len() == 64).then(|| hex.to_ascii_lowercase())
    }

    /// The open file, if it is one and can still be opened. Reads here never use its cursor.
    pub(crate) fn file(&self) -> Option<Arc<File>> {
        self.local_file()?.descriptor().ok()
    }

    /// Like [`file`](Self::file), but only for the few files that stay open between reads.
    pub(crate) fn held_file(&self) -> Option<Arc<File>> {
        self.local_file()?.held_descriptor()
    }

    /// The device and inode of the file that was opened, on systems that have them.
    pub(crate) fn file_id(&self) -> Option<FileId> {
        self.local_file()?.id()
    }

    /// Gives up the file's descriptor. Later reads open its path, where it must still be.
    #[allow(dead_code)]
    pub(crate) fn close(&self) {
        self.local_file().into_iter().for_each(LocalFile::close);
    }

    /// Fails if the file has been written to since it was opened, so that what was read may mix two
    /// versions. A file on a server is pinned to its version at each request.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        let outcome = self.local_file().map_or(Ok(()), LocalFile::check_unchanged);
        outcome.map_err(|error| error.in_file(self))
    }

    /// Shows `observer` every later read for as long as it lives, unless the source is local.
    pub(crate) fn add_observer(&self, observer: Weak<Observer>) {
        let mut observers = locked(&self.0.observers);
        observers.retain(|other| other.strong_count() > 0);
        observers.push(observer);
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
        self.read_unobserved(extent, offset, buffer)?;
        if !self.is_local() {
            let observers =
                Vec::from_iter(locked(&self.0.observers).iter().flat_map(Weak::upgrade));
            observers.iter().for_each(|observer| observer(offset, buffer));
        }
        Ok(())
    }

    /// Like [`read_within`](Self::read_within), for an observer's own reads.
    pub(crate) fn read_unobserved(
        &self,
        extent: Range<u64>,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<()> {
        self.check_range(offset, buffer.len() as u64)?;
        let outcome = match &self.0.store {
            Store::File(file) => {
                let file = file.descriptor().map_err(|error| error.in_file(self))?;
                fault::before(Operation::Read).and_then(|()| file::read_at(&file, buffer, offset))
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
            Store::File(file) => {
                Some(View::of_map(file.map().map_err(|error| error.in_file(self))?, range))
            }
        })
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
