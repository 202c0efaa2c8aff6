//! One file that goes to a pipe, a device or a caller's sink, where nothing can be taken back.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use super::{Begun, Store, Written, disk};
use crate::error::Result;
use crate::format::{FileHash, Script};
use crate::io::remote::Watch;

pub(crate) struct StreamStore<'a> {
    out: Box<dyn Write + Send + 'a>,
    /// A device or a named pipe, which is opened only when there is something to write.
    path: Option<PathBuf>,
    /// All of a file that starts with a hash of the rest.
    spool: Option<File>,
}

impl<'a> StreamStore<'a> {
    pub(crate) fn new(out: impl Write + Send + 'a) -> Self {
        Self { out: Box::new(out), path: None, spool: None }
    }

    pub(crate) fn at(path: &Path) -> Self {
        Self { path: Some(path.to_owned()), ..Self::new(io::sink()) }
    }
}

impl Write for StreamStore<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.spool {
            Some(spool) => spool.write(bytes),
            None => self.out.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl Store for StreamStore<'_> {
    fn begin(&mut self, _output: usize, script: &Script, watch: &Watch) -> Result<Begun> {
        if let Some(path) = &self.path {
            self.out = Box::new(Device::open(path, watch)?);
        }
        if let Some(FileHash::Field { .. }) = script.hash {
            self.spool = Some(tempfile::tempfile()?);
        }
        Ok(Begun { may_spool: true, ..Begun::default() })
    }

    fn end(&mut self, _output: usize, written: Written) -> Result<()> {
        if let Some(mut spool) = self.spool.take() {
            disk::patch(&spool, written.patch)?;
            spool.rewind()?;
            io::copy(&mut spool, &mut self.out)?;
        }
        Ok(self.out.flush()?)
    }

    fn address(&self, _output: usize) -> Option<String> {
        self.path.as_ref().map(|path| path.display().to_string())
    }

    fn publish(_set: Vec<Self>) -> Result<()> {
        Ok(())
    }
}

/// It never blocks, so that a run can be stopped while a named pipe has no reader or an idle one.
struct Device {
    file: File,
    watch: Watch,
}

#[cfg(unix)]
const PATIENCE: std::time::Duration = std::time::Duration::from_millis(50);

impl Device {
    #[cfg(unix)]
    fn open(path: &Path, watch: &Watch) -> Result<Self> {
        use std::os::unix::fs::FileTypeExt;

        use rustix::fs::{Mode, OFlags};
        loop {
            let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            match rustix::fs::open(path, flags, Mode::empty()) {
                Err(rustix::io::Errno::NXIO) if path.metadata()?.file_type().is_fifo() => watch()?,
                opened => {
                    let file = opened.map_err(io::Error::from)?.into();
                    return Ok(Self { file, watch: watch.clone() });
                }
            }
            std::thread::sleep(PATIENCE);
        }
    }

    #[cfg(not(unix))]
    fn open(path: &Path, watch: &Watch) -> Result<Self> {
        Ok(Self { file: File::options().write(true).open(path)?, watch: watch.clone() })
    }
}

impl Write for Device {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.file.write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            (self.watch)().map_err(io::Error::other)?;
            #[cfg(unix)]
            {
                use rustix::event::{PollFd, PollFlags, poll};
                let waiting = &mut [PollFd::new(&self.file, PollFlags::OUT)];
                // However the wait ends, writing again tells what there is to know.
                let _ = poll(waiting, PATIENCE.try_into().ok().as_ref());
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
