//! A hidden folder in which outputs are built, and from which they are moved into place.
//!
//! It is locked while its run lives. The next run in the same place removes any that is not, so
//! killed runs do not pile up.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::Publishing;
use crate::error::{Error, ErrorKind, Result};
use crate::store::journal;
use crate::store::journal::{FRESH, LOCK, LOCKING, PREFIX, Replacement};

pub(super) struct Staging {
    lock: Option<File>,
    root: PathBuf,
    pub(super) publishing: Publishing,
}

impl Staging {
    pub(super) fn create(home: &Path, publishing: Publishing) -> Result<Self> {
        let missing = home.ancestors().take_while(|folder| !folder.exists()).count();
        fs::create_dir_all(home)?;
        journal::sweep(home);
        let root = tempfile::Builder::new().prefix(PREFIX).tempdir_in(home)?.keep();
        let mut staging = Self { lock: None, root, publishing };
        // Locked before it has its name, so that no sweep finds it free. Where the file system has
        // no locks, sweeps cannot take it either.
        let unnamed = staging.root.join(LOCKING);
        let _ = staging.lock.insert(File::create(&unnamed)?).try_lock();
        fs::rename(unnamed, staging.root.join(LOCK))?;
        fs::create_dir(staging.fresh())?;
        // A folder that was just made lasts only once its parent is synced.
        for parent in staging.root.ancestors().skip(2).take(missing) {
            staging.sync_folder(parent)?;
        }
        Ok(staging)
    }

    /// The folder of new files.
    pub(super) fn fresh(&self) -> PathBuf {
        self.root.join(FRESH)
    }

    /// Creates a file as any program would, so that its mode follows the umask.
    pub(super) fn create_file(&self, name: &str) -> Result<File> {
        let path = self.fresh().join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(File::options().read(true).write(true).create_new(true).open(path)?)
    }

    pub(super) fn sync(&self, file: &File) -> Result<()> {
        Ok(if self.publishing.sync { journal::sync_file(file) } else { Ok(()) }?)
    }

    pub(super) fn sync_folder(&self, folder: &Path) -> Result<()> {
        Ok(if self.publishing.sync { journal::sync_folder(folder) } else { Ok(()) }?)
    }

    /// Syncs the folder of new files, and every folder in it.
    pub(super) fn sync_fresh(&self) -> Result<()> {
        let mut folders = vec![self.fresh()];
        while let Some(folder) = folders.pop().filter(|_| self.publishing.sync) {
            for entry in fs::read_dir(&folder)? {
                let entry = entry?;
                folders.extend(entry.file_type()?.is_dir().then(|| entry.path()));
            }
            self.sync_folder(&folder)?;
        }
        Ok(())
    }

    /// Fails at once where the work would fail at its end.
    pub(super) fn check_space(&self, needed: u64) -> Result<()> {
        check_space(&self.root, needed)
    }

    /// Moves `names` into `folder` in order, in place of `replaced`.
    ///
    /// A single file is replaced by one rename. A set goes by a journal, so that after a kill the
    /// next run finds all of the old one or all of the new.
    pub(super) fn move_in(
        &mut self,
        folder: &Path,
        names: &[&str],
        replaced: &[String],
    ) -> Result<()> {
        if let [name] = names
            && replaced.iter().all(|old| old == name)
        {
            journal::rename(&self.fresh().join(name), &folder.join(name))?;
            return self.sync_folder(folder);
        }
        self.sync_fresh()?;
        // Recovery looks nowhere but in the folder itself.
        let inside = folder.join(self.root.file_name().unwrap_or_default());
        if !inside.exists() {
            journal::rename(&self.root, &inside)?;
        }
        self.root = inside;
        let replacement =
            Replacement { home: folder, root: &self.root, sync: self.publishing.sync };
        Ok(replacement.run(&Vec::from_iter(replaced.iter().map(String::as_str)), names)?)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // Some systems cannot remove an open file.
        self.lock = None;
        journal::discard(&self.root, self.publishing.sync);
    }
}

/// `place` need not exist yet.
pub(super) fn check_space(place: &Path, needed: u64) -> Result<()> {
    let existing = place.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    match free_space(existing) {
        Some(free) if free < needed => {
            let message = format!("the output needs {needed} bytes, and {free} are free there");
            Err(Error::new(ErrorKind::Io, message).with_rule("output.space"))
        }
        _ => Ok(()),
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
        let mut staging = Staging::create(home.path(), PUBLISHING).unwrap();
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
