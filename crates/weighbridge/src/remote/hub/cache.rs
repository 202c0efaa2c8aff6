//! One repository's place in the cache that `huggingface_hub` keeps, in its layout:
//!
//! ```text
//! models--OWNER--NAME/blobs/TAG               content, named by its hash
//! models--OWNER--NAME/snapshots/COMMIT/PATH   a link to a blob
//! models--OWNER--NAME/refs/REVISION           the commit that a branch or tag last named
//! .locks/models--OWNER--NAME/TAG.lock         held while a blob is fetched and linked
//! ```
//!
//! Callers pass only commits, tags and paths that they have checked to stay inside it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::address::{self, Address};
use crate::error::{Error, Result};

const LOCK_POLL: Duration = Duration::from_millis(100);

pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(crate) fn new(root: &Path, address: &Address) -> Self {
        let name = format!("models--{}--{}", address.owner, address.name);
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(crate) fn blob(&self, tag: &str) -> PathBuf {
        self.folder.join("blobs").join(tag)
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit of `revision`, if there is a snapshot of it.
    pub(crate) fn commit(&self, revision: &str) -> Option<String> {
        let commit = match address::is_commit(revision) {
            true => revision.to_owned(),
            false => {
                fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().to_owned()
            }
        };
        (address::is_commit(&commit) && self.snapshot(&commit).is_dir()).then_some(commit)
    }

    pub(crate) fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision).is_some_and(|known| known == commit) {
            return Ok(());
        }
        let reference = self.folder.join("refs").join(revision);
        create_parent(&reference)?;
        let draft = self.folder.join(format!(".{commit}.{}", std::process::id()));
        fs::write(&draft, commit)?;
        fs::rename(draft, reference)
    }

    /// The paths of all files in a snapshot.
    pub(crate) fn files(&self, commit: &str) -> io::Result<Vec<String>> {
        let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(self.snapshot(commit).join(&folder))? {
                let entry = entry?;
                let path = format!("{folder}{}", entry.file_name().to_string_lossy());
                if entry.file_type()?.is_dir() {
                    folders.push(path + "/");
                } else {
                    files.push(path);
                }
            }
        }
        Ok(files)
    }

    /// Waits until no other process works on this blob, calling `waiting` meanwhile. The lock lasts
    /// as long as the file is open.
    pub(crate) fn lock(&self, tag: &str, waiting: impl Fn() -> Result<()>) -> Result<File> {
        let locked = create_parent(&self.blob(tag))
            .map_err(|error| Error::from(error).in_file(self.folder.display()))
            .and_then(|()| lock(&self.locks.join(format!("{tag}.lock")), &waiting));
        locked.map_err(|error| match error.io_error() {
            Some(_) => error.with_hint("set HF_HUB_CACHE to a folder that you can write"),
            None => error,
        })
    }

    /// Makes a whole blob appear in a snapshot.
    pub(crate) fn link(&self, tag: &str, commit: &str, path: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(path);
        create_parent(&link)?;
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        let up = std::iter::repeat_n("..", path.split('/').count() + 1);
        let target: PathBuf = up.chain(["blobs", tag]).collect();
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(target, &link);
        #[cfg(windows)]
        let linked = std::os::windows::fs::symlink_file(target, &link);
        match linked {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                fs::hard_link(self.blob(tag), &link).or_else(|_| fs::rename(self.blob(tag), &link))
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn lock(path: &Path, waiting: &dyn Fn() -> Result<()>) -> Result<File> {
    let file =
        create_parent(path).and_then(|()| File::options().create(true).append(true).open(path));
    let file = file.map_err(|error| Error::from(error).in_file(path.display()))?;
    // So that a group can share the cache. This fails if another member made the file.
    #[cfg(unix)]
    let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o664));
    // Where the file system has no locks, each process fetches into a file of its own.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        waiting()?;
        std::thread::sleep(LOCK_POLL);
    }
    Ok(file)
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
