//! Telling a live run's hidden folder from a dead one's, and taking turns to publish.
//!
//! A run holds a lock that names its machine. On Lustre and NFS a lock may count on one node
//! alone, so a free lock proves a death only on that machine. Elsewhere, only a long silence does.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

pub(super) const LOCK: &str = "lock";
/// The lock, until it is held.
pub(super) const LOCKING: &str = "locking";
/// Publishing takes a few renames. Whoever holds a folder for longer is not publishing.
const LONGEST_TURN: Duration = Duration::from_secs(10);

/// Locks the hidden folder `root` for as long as the result lives.
pub(super) fn hold(root: &Path) -> io::Result<File> {
    // Locked before it has its name, so that no sweep finds it free.
    let mut lock = File::create(root.join(LOCKING))?;
    lock.write_all(machine().join("\n").as_bytes())?;
    let _ = lock.try_lock();
    fs::rename(root.join(LOCKING), root.join(LOCK))?;
    Ok(lock)
}

/// The lock of `root`, if its run is dead. Where locks cannot tell, that takes so much `silence`.
pub(super) fn of_dead_run(root: &Path, silence: Duration) -> Option<File> {
    let path = root.join(LOCK);
    path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
    let open = || File::options().read(true).write(true).open(&path).ok();
    let (lock, mut owner) = (open()?, String::new());
    let is_proven = match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return None,
        Err(TryLockError::Error(_)) => false,
        Ok(()) => {
            (&lock).take(1024).read_to_string(&mut owner).ok()?;
            let is_ours = |name: &str| !name.is_empty() && machine().iter().any(|it| it == name);
            // Some mounts grant every lock, even this second one.
            open()?.try_lock().is_err() && (owner.is_empty() || owner.lines().any(is_ours))
        }
    };
    (is_proven || has_been_silent(root, silence)).then_some(lock)
}

/// Waits until no other run is publishing into `folder`, and keeps others out while the result lives.
pub(super) fn take_turn(folder: &Path) -> Option<File> {
    let (folder, start) = (File::open(folder).ok()?, Instant::now());
    while matches!(folder.try_lock(), Err(TryLockError::WouldBlock))
        && start.elapsed() < LONGEST_TURN
    {
        std::thread::sleep(Duration::from_millis(5));
    }
    Some(folder)
}

/// Whether nothing at or under `path` has changed for `time`.
pub(super) fn has_been_silent(path: &Path, time: Duration) -> bool {
    let Ok(found) = path.symlink_metadata() else { return true };
    let mut inner =
        found.is_dir().then(|| fs::read_dir(path)).into_iter().flatten().flatten().flatten();
    found.modified().is_ok_and(|changed| changed.elapsed().is_ok_and(|age| age > time))
        && inner.all(|entry| has_been_silent(&entry.path(), time))
}

/// The host's name, which outlasts a restart, and its kernel's, which containers share.
fn machine() -> [String; 2] {
    #[cfg(unix)]
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    #[cfg(not(unix))]
    let host = std::env::var("COMPUTERNAME").unwrap_or_default();
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    [host, kernel.trim().to_owned()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_free_lock_of_another_machine_proves_nothing_until_its_run_is_silent() {
        let (root, hour) = (tempfile::tempdir().unwrap(), Duration::from_secs(3600));
        let held = hold(root.path()).unwrap();
        assert!(of_dead_run(root.path(), Duration::ZERO).is_none());
        drop(held);
        assert!(of_dead_run(root.path(), hour).is_some());
        fs::write(root.path().join(LOCK), "another-node\nanother-kernel").unwrap();
        assert!(of_dead_run(root.path(), hour).is_none());
        for path in [&root.path().join(LOCK), root.path()] {
            File::open(path)
                .unwrap()
                .set_modified(std::time::SystemTime::now() - 2 * hour)
                .unwrap();
        }
        assert!(of_dead_run(root.path(), hour).is_some());
    }
}
