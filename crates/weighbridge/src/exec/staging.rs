//! A hidden folder in which outputs are built, and from which they are moved into place.
//!
//! It is locked while its run lives. The next run in the same place removes any that is not, so
//! killed runs do not pile up.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::Publishing;
use crate::error::{Error, ErrorKind, Result};

pub(super) const PREFIX: &str = ".weigh-tmp-";
const LOCK: &str = "lock";
const FRESH: &str = "new";
const REPLACED: &str = "old";

pub(super) struct Staging {
    // Declared first, so closed first: some systems cannot remove an open file.
    _lock: File,
    root: TempDir,
    pub(super) publishing: Publishing,
}

impl Staging {
    pub(super) fn create(home: &Path, publishing: Publishing) -> Result<Self> {
        fs::create_dir_all(home)?;
        sweep(home);
        let root = tempfile::Builder::new().prefix(PREFIX).tempdir_in(home)?;
        // Locked before it has its name, so that no sweep finds it free. Where the file system has
        // no locks, sweeps cannot take it either.
        let unnamed = root.path().join("locking");
        let lock = File::create(&unnamed)?;
        let _ = lock.try_lock();
        fs::rename(unnamed, root.path().join(LOCK))?;
        fs::create_dir(root.path().join(FRESH))?;
        Ok(Self { _lock: lock, root, publishing })
    }

    /// The folder of new files.
    pub(super) fn fresh(&self) -> PathBuf {
        self.root.path().join(FRESH)
    }

    /// Creates a file as any program would, so that its mode follows the umask.
    pub(super) fn create_file(&self, name: &str) -> Result<File> {
        let path = self.fresh().join(name);
        create_parent(&path)?;
        Ok(File::options().read(true).write(true).create_new(true).open(path)?)
    }

    pub(super) fn sync(&self, file: &File) -> Result<()> {
        Ok(if self.publishing.sync { file.sync_all() } else { Ok(()) }?)
    }

    /// Makes renames within `folder` durable, on the systems that can open a folder.
    pub(super) fn sync_folder(&self, folder: &Path) -> Result<()> {
        use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
        if !self.publishing.sync {
            return Ok(());
        }
        match File::open(folder).and_then(|folder| folder.sync_all()) {
            Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => {
                Ok(())
            }
            outcome => Ok(outcome?),
        }
    }

    /// Fails at once where the work would fail at its end.
    pub(super) fn check_space(&self, needed: u64) -> Result<()> {
        match free_space(self.root.path()) {
            Some(free) if free < needed => {
                let message = format!("the output needs {needed} bytes, and {free} are free there");
                Err(Error::new(ErrorKind::Io, message).with_rule("output.space"))
            }
            _ => Ok(()),
        }
    }

    /// Moves `names` into `folder` in order, in place of `replaced`.
    ///
    /// A single file is replaced by one rename. Of a set, every old file leaves before a new one
    /// comes, so that even a kill cannot leave a mixture of the two. A failure undoes all moves.
    pub(super) fn move_in(&self, folder: &Path, names: &[&str], replaced: &[String]) -> Result<()> {
        let is_single = names.len() == 1 && replaced.iter().all(|old| old == names[0]);
        let aside = self.root.path().join(REPLACED);
        let leaving =
            replaced.iter().filter(|_| !is_single).map(|old| (folder.join(old), aside.join(old)));
        let coming = names.iter().map(|name| (self.fresh().join(name), folder.join(name)));
        let moves: Vec<_> = leaving.chain(coming).collect();
        for (done, (from, to)) in moves.iter().enumerate() {
            if let Err(error) = create_parent(to).and_then(|()| fs::rename(from, to)) {
                for (from, to) in moves[..done].iter().rev() {
                    let _ = fs::rename(to, from);
                }
                return Err(error.into());
            }
        }
        self.sync_folder(folder)
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Removes what dead runs left in `home`. Failing to is no reason to fail this run.
fn sweep(home: &Path) {
    for entry in fs::read_dir(home).into_iter().flatten().flatten() {
        let root = entry.path();
        let is_dead = || {
            let lock = File::options().write(true).open(root.join(LOCK));
            lock.is_ok_and(|lock| lock.try_lock().is_ok())
        };
        // A run that died while moving a set in may hold the only copy of the old files.
        if entry.file_name().to_string_lossy().starts_with(PREFIX)
            && is_dead()
            && !root.join(REPLACED).exists()
        {
            let _ = fs::remove_dir_all(root);
        }
    }
}

#[cfg(unix)]
fn free_space(path: &Path) -> Option<u64> {
    // Some network file systems report a size of zero.
    let stats = rustix::fs::statvfs(path).ok().filter(|stats| stats.f_blocks > 0)?;
    let blocks = if rustix::process::geteuid().is_root() { stats.f_bfree } else { stats.f_bavail };
    Some(blocks.saturating_mul(stats.f_frsize))
}

#[cfg(not(unix))]
fn free_space(_path: &Path) -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUBLISHING: Publishing = Publishing { replace: true, sync: false };

    #[test]
    fn a_set_that_cannot_be_completed_is_undone() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("a"), "old").unwrap();
        let staging = Staging::create(home.path(), PUBLISHING).unwrap();
        staging.create_file("a").unwrap();
        staging.create_file("b").unwrap();
        assert!(staging.move_in(home.path(), &["a", "b", "absent"], &["a".into()]).is_err());
        assert_eq!(fs::read(home.path().join("a")).unwrap(), b"old");
        assert!(!home.path().join("b").exists());
    }

    #[test]
    fn only_dead_runs_are_swept() {
        let home = tempfile::tempdir().unwrap();
        let dead = home.path().join(format!("{PREFIX}dead"));
        let live = Staging::create(home.path(), PUBLISHING).unwrap();
        fs::create_dir(&dead).unwrap();
        fs::write(dead.join(LOCK), "").unwrap();
        let _next = Staging::create(home.path(), PUBLISHING).unwrap();
        assert!(live.fresh().exists() && !dead.exists());
    }

    #[test]
    #[cfg(unix)]
    fn more_than_the_disk_holds_is_refused_first() {
        let home = tempfile::tempdir().unwrap();
        let staging = Staging::create(home.path(), PUBLISHING).unwrap();
        assert_eq!(staging.check_space(u64::MAX).unwrap_err().rule(), Some("output.space"));
        staging.check_space(1).unwrap();
    }
}
