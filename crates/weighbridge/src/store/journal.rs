//! Replacing a set of files by renames, such that the next reader or writer can finish the job.
//!
//! A run builds its files in `new`, within a hidden and locked folder beside the old ones. It then
//! moves all old files to `old`, and only then the new ones to their places, so the two sets never
//! mix. A journal lists the files meanwhile. Its name says which set to bring in if the run dies:
//! the old one, until the last of its files has left. Recovery replaces and deletes no file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::disk::{rename, rename_new, sync_file, sync_folder};
use super::lock::{self, LOCKING};
use crate::io::fault;
use crate::io::fault::Operation;

pub(crate) const PREFIX: &str = ".weigh-tmp-";
pub(crate) const FRESH: &str = "new";
const REPLACED: &str = "old";
const GO_BACK: &str = "bring-old";
const GO_ON: &str = "bring-new";
const DRAFT: &str = "journal";
const LONGEST_START: Duration = Duration::from_secs(3600);
/// How long a live run may change nothing in its folder: while it verifies, and while it renames.
const LONGEST_SILENCE: Duration = Duration::from_secs(24 * 3600);
const LONGEST_REPLACEMENT: Duration = Duration::from_secs(600);
const LARGEST_JOURNAL: u64 = 16 << 20;

/// The replacement of files in `home` from the hidden folder `root` within it.
pub(crate) struct Replacement<'a> {
    pub(crate) home: &'a Path,
    pub(crate) root: &'a Path,
    pub(crate) sync: bool,
}

impl Replacement<'_> {
    /// Moves `leaving` out and `coming` in, each in order. A failure is undone, unless undoing
    /// fails too, which leaves the rest to [`recover`].
    pub(crate) fn run(&self, leaving: &[&str], coming: &[&str]) -> io::Result<()> {
        let root = self.root;
        fault::before(Operation::Write)?;
        let mut journal = File::create(root.join(DRAFT))?;
        journal.write_all(&serde_json::to_vec(&(leaving, coming))?)?;
        if self.sync {
            sync_file(&journal)?;
        }
        drop(journal);
        fs::create_dir(root.join(REPLACED))?;
        let stages = self.stages(leaving, coming);
        let mut done = Vec::new();
        for moves in &stages {
            let (count, outcome) = self.stage(moves.iter().map(|(from, to)| (from, to)));
            done.push(&moves[..count]);
            if let Err(error) = outcome {
                let _ = self.reverse(&done);
                return Err(error);
            }
        }
        // All is in place. A journal that stays has nothing left to bring in.
        let _ = rename(&root.join(GO_ON), &root.join(DRAFT));
        Ok(())
    }

    /// Takes back a [`run`](Self::run) that succeeded.
    pub(crate) fn undo(&self, leaving: &[&str], coming: &[&str]) -> io::Result<()> {
        if self.root.join(DRAFT).exists() {
            rename(&self.root.join(DRAFT), &self.root.join(GO_ON))?;
        }
        self.reverse(&self.stages(leaving, coming).each_ref().map(Vec::as_slice))
    }

    /// The moves, each from one path to another. A stage is on the disk before the next begins.
    fn stages(&self, leaving: &[&str], coming: &[&str]) -> [Vec<(PathBuf, PathBuf)>; 4] {
        let Self { home, root, .. } = *self;
        [
            vec![(root.join(DRAFT), root.join(GO_BACK))],
            leaving.iter().map(|name| (home.join(name), root.join(REPLACED).join(name))).collect(),
            vec![(root.join(GO_BACK), root.join(GO_ON))],
            coming.iter().map(|name| (root.join(FRESH).join(name), home.join(name))).collect(),
        ]
    }

    fn reverse(&self, done: &[&[(PathBuf, PathBuf)]]) -> io::Result<()> {
        let mut stages = done.iter().rev();
        stages.try_for_each(|moves| self.stage(moves.iter().rev().map(|(from, to)| (to, from))).1)
    }

    /// Makes the moves, and syncs every folder that they touch. Returns how many it made.
    fn stage<'p>(
        &self,
        moves: impl Iterator<Item = (&'p PathBuf, &'p PathBuf)>,
    ) -> (usize, io::Result<()>) {
        let (mut count, mut touched) = (0, std::collections::BTreeSet::new());
        for (from, to) in moves {
            if let Err(error) = rename_new(from, to) {
                return (count, Err(error));
            }
            count += 1;
            touched.extend([from, to].into_iter().flat_map(|path| {
                path.ancestors().skip(1).take_while(|folder| folder.starts_with(self.home))
            }));
        }
        (count, touched.into_iter().rev().filter(|_| self.sync).try_for_each(sync_folder))
    }

    /// Brings in the set that the journal names.
    fn finish(&self) -> io::Result<()> {
        let Self { home, root, .. } = *self;
        let goes_on = root.join(GO_ON).exists();
        let journal = root.join(if goes_on { GO_ON } else { GO_BACK });
        if !journal.symlink_metadata().is_ok_and(|m| m.is_file() && m.len() <= LARGEST_JOURNAL) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (mut leaving, coming): (Vec<String>, Vec<String>) =
            serde_json::from_slice(&fs::read(&journal)?)?;
        leaving.reverse();
        let (from, names) = if goes_on { (FRESH, coming) } else { (REPLACED, leaving) };
        let mut moves = Vec::new();
        for name in &names {
            let (waiting, place) = (within(root, &format!("{from}/{name}"))?, within(home, name)?);
            if waiting.symlink_metadata().is_ok() {
                // Something else has written here since, and both are left for its owner to see.
                if place.symlink_metadata().is_ok() {
                    return Err(io::ErrorKind::AlreadyExists.into());
                }
                moves.push((waiting, place));
            }
        }
        self.stage(moves.iter().map(|(from, to)| (from, to))).1?;
        rename(&journal, &root.join(DRAFT))
    }
}

/// `name` in `folder`, unless it leads out of it. A journal may have come with a download.
fn within(folder: &Path, name: &str) -> io::Result<PathBuf> {
    let mut path = folder.to_owned();
    for part in name.split('/') {
        let is_link = path != folder && path.is_symlink();
        let is_path = cfg!(windows) && part.contains(['\\', ':']);
        if is_link || is_path || part.is_empty() || part.starts_with('.') {
            return Err(io::ErrorKind::InvalidData.into());
        }
        path.push(part);
    }
    Ok(path)
}

fn is_unfinished(root: &Path) -> bool {
    root.join(GO_BACK).exists() || root.join(GO_ON).exists()
}

/// Removes a run's hidden folder, unless it holds files that have yet to be brought in.
pub(crate) fn discard(root: &Path, sync: bool) {
    // A journal that came back after a power cut would bring in a set with files missing.
    let is_settled = || !(sync && root.join(DRAFT).exists()) || sync_folder(root).is_ok();
    if !is_unfinished(root) && is_settled() && fault::before(Operation::Remove).is_ok() {
        // The lock goes last, or what is left of a large set would never be swept.
        let _ = [FRESH, REPLACED].map(|set| fs::remove_dir_all(root.join(set)));
        let _ = fs::remove_dir_all(root);
    }
}

/// The hidden folders in `home`.
fn runs(home: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(home).into_iter().flatten().flatten();
    let ours = entries.filter(|entry| {
        entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
    });
    ours.map(|entry| entry.path())
}

/// Those of dead runs, each with its lock held.
pub(crate) fn dead_runs(home: &Path) -> impl Iterator<Item = (PathBuf, File)> {
    runs(home).filter_map(|root| {
        let silence = if is_unfinished(&root) { LONGEST_REPLACEMENT } else { LONGEST_SILENCE };
        lock::of_dead_run(&root, silence).map(|lock| (root, lock))
    })
}

/// Finishes or undoes the replacements that dead runs left half done in `home`. Where that fails,
/// the file that a loader starts from is still missing, and opening says so.
pub(crate) fn recover(home: &Path) {
    let home = if home.as_os_str().is_empty() { Path::new(".") } else { home };
    for (root, _lock) in dead_runs(home).filter(|(root, _)| is_unfinished(root)) {
        let _ = Replacement { home, root: &root, sync: true }.finish();
    }
}

/// Recovers, and removes what dead runs left in `home`. Failing to is no reason to fail this run.
pub(crate) fn sweep(home: &Path) {
    recover(home);
    for (root, lock) in dead_runs(home) {
        // Some systems cannot remove an open file.
        drop(lock);
        discard(&root, true);
    }
    // A run that was killed before it had its lock left a folder with nothing of worth.
    for root in runs(home).filter(|root| lock::has_been_silent(root, LONGEST_START)) {
        let _ = fs::remove_file(root.join(LOCKING));
        let _ = fs::remove_dir(root);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::lock::LOCK;

    /// A dead run that was about to bring `name` into `home`.
    fn dead_run(home: &Path, name: &str) {
        let root = home.join(format!("{PREFIX}dead"));
        let waiting = root.join(FRESH).join(name);
        fs::create_dir_all(root.join(FRESH)).unwrap();
        fs::create_dir_all(waiting.parent().unwrap()).unwrap();
        fs::write(waiting, "new").unwrap();
        fs::write(root.join(LOCK), "").unwrap();
        fs::write(root.join(GO_ON), format!("[[], [{name:?}]]")).unwrap();
    }

    #[test]
    fn recovery_replaces_nothing_that_was_written_since() {
        let home = tempfile::tempdir().unwrap();
        let file = home.path().join("a");
        dead_run(home.path(), "a");
        fs::write(&file, "theirs").unwrap();
        sweep(home.path());
        assert_eq!(fs::read(&file).unwrap(), b"theirs");
        fs::remove_file(&file).unwrap();
        sweep(home.path());
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
    }

    #[test]
    #[cfg(unix)]
    fn a_run_that_died_before_it_had_its_lock_is_swept_in_time() {
        let home = tempfile::tempdir().unwrap();
        let root = home.path().join(format!("{PREFIX}early"));
        fs::create_dir(&root).unwrap();
        fs::write(root.join(LOCKING), "").unwrap();
        sweep(home.path());
        assert!(root.join(LOCKING).exists());
        let long_ago = std::time::SystemTime::now() - 2 * LONGEST_START;
        for path in [&root.join(LOCKING), &root] {
            File::open(path).unwrap().set_modified(long_ago).unwrap();
        }
        sweep(home.path());
        assert!(!root.exists());
    }

    #[test]
    #[cfg(unix)]
    fn a_journal_cannot_lead_out_of_its_folder() {
        for name in ["../escaped", "link/escaped"] {
            let outside = tempfile::tempdir().unwrap();
            let home = outside.path().join("home");
            dead_run(&home, name);
            std::os::unix::fs::symlink(outside.path(), home.join("link")).unwrap();
            recover(&home);
            assert!(!outside.path().join("escaped").exists());
        }
    }
}
