//! A hidden folder in which outputs are built, and from which they are moved into place.
//!
//! It is locked while its run lives. The next run in the same place removes any that is not, so
//! killed runs do not pile up.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::journal::{self, FRESH, PREFIX, Replacement};
use super::{disk, lock};

pub(super) struct Staging {
    lock: Option<File>,
    root: PathBuf,
    sync: bool,
}

impl Staging {
    /// Only this user can enter it, whoever may read the files once they are published.
    pub(super) fn create(home: &Path, sync: bool) -> io::Result<Self> {
        let missing = home.ancestors().take_while(|folder| !folder.exists()).count();
        fs::create_dir_all(home)?;
        journal::sweep(home);
        let mut name = tempfile::Builder::new();
        let root = name.prefix(PREFIX).disable_cleanup(true).make_in(home, disk::create_private)?;
        let mut staging = Self { lock: None, root: root.path().to_owned(), sync };
        staging.lock = Some(lock::hold(&staging.root)?);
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
    pub(super) fn create_file(&self, name: &str) -> io::Result<File> {
        let path = self.fresh().join(name);
        fs::create_dir_all(disk::parent(&path))?;
        File::options().read(true).write(true).create_new(true).open(path)
    }

    pub(super) fn sync(&self, file: &File) -> io::Result<()> {
        if self.sync { disk::sync_file(file) } else { Ok(()) }
    }

    pub(super) fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        if self.sync { disk::sync_folder(folder) } else { Ok(()) }
    }

    /// Syncs the folder of new files, and every folder in it.
    pub(super) fn sync_fresh(&self) -> io::Result<()> {
        let mut folders = vec![self.fresh()];
        while let Some(folder) = folders.pop().filter(|_| self.sync) {
            for entry in fs::read_dir(&folder)? {
                let entry = entry?;
                folders.extend(entry.file_type()?.is_dir().then(|| entry.path()));
            }
            self.sync_folder(&folder)?;
        }
        Ok(())
    }

    /// Moves one file into `folder` by one rename.
    pub(super) fn move_file(&self, folder: &Path, name: &str, replace: bool) -> io::Result<()> {
        let rename = if replace { disk::rename } else { disk::rename_new };
        rename(&self.fresh().join(name), &folder.join(name))?;
        self.sync_folder(folder)
    }

    /// Moves `names` into `folder` in order, in place of `replaced`. They go by a journal, so that
    /// after a kill the next run finds all of the old set or all of the new.
    pub(super) fn move_set(
        &mut self,
        folder: &Path,
        names: &[&str],
        replaced: &[&str],
    ) -> io::Result<()> {
        self.sync_fresh()?;
        // Recovery looks nowhere but in the folder itself.
        let inside = folder.join(self.root.file_name().unwrap_or_default());
        if !inside.exists() {
            disk::rename(&self.root, &inside)?;
        }
        self.root = inside;
        self.replacement(folder).run(replaced, names)
    }

    /// Takes back a [`move_set`](Self::move_set) that succeeded.
    pub(super) fn undo(&self, folder: &Path, names: &[&str], replaced: &[&str]) -> io::Result<()> {
        self.replacement(folder).undo(replaced, names)
    }

    fn replacement<'a>(&'a self, home: &'a Path) -> Replacement<'a> {
        Replacement { home, root: &self.root, sync: self.sync }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // Some systems cannot remove an open file.
        self.lock = None;
        journal::discard(&self.root, self.sync);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_that_cannot_be_completed_is_undone() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("a"), "old").unwrap();
        let mut staging = Staging::create(home.path(), false).unwrap();
        staging.create_file("a").unwrap();
        staging.create_file("b").unwrap();
        assert!(staging.move_set(home.path(), &["a", "b", "absent"], &["a"]).is_err());
        assert_eq!(fs::read(home.path().join("a")).unwrap(), b"old");
        assert!(!home.path().join("b").exists());
    }

    #[test]
    fn only_dead_runs_are_swept() {
        let home = tempfile::tempdir().unwrap();
        let dead = home.path().join(format!("{PREFIX}dead"));
        let live = Staging::create(home.path(), false).unwrap();
        fs::create_dir(&dead).unwrap();
        fs::write(dead.join(lock::LOCK), "").unwrap();
        let _next = Staging::create(home.path(), false).unwrap();
        assert!(live.fresh().exists() && !dead.exists());
    }

    #[test]
    fn a_file_that_appears_at_the_last_moment_is_not_replaced() {
        let home = tempfile::tempdir().unwrap();
        let mut staging = Staging::create(home.path(), false).unwrap();
        staging.create_file("a").unwrap();
        staging.create_file("b").unwrap();
        fs::write(home.path().join("b"), "theirs").unwrap();
        let alone = staging.move_file(home.path(), "b", false).unwrap_err();
        let in_a_set = staging.move_set(home.path(), &["a", "b"], &[]).unwrap_err();
        assert_eq!([alone.kind(), in_a_set.kind()], [io::ErrorKind::AlreadyExists; 2]);
        assert_eq!(fs::read(home.path().join("b")).unwrap(), b"theirs");
        assert!(!home.path().join("a").exists());
    }
}
