//! Remembering that a blob has matched its digest, so that it is not hashed again while unchanged.
//!
//! A stamp is a small file in the user's cache folder. Failing to read or write one costs only time.

use std::path::PathBuf;
use std::{env, fs};

use super::Source;

/// Hashing less than this is as quick as looking for a stamp.
const LEAST_LEN: u64 = 1 << 20;

impl Source {
    /// Whether this blob has matched its digest, and has not been touched since.
    pub(crate) fn is_verified(&self) -> bool {
        self.stamp().is_some_and(|(path, text)| fs::read_to_string(path).is_ok_and(|t| t == text))
    }

    /// Records that this blob matches its digest, or that it no longer does.
    pub(crate) fn set_verified(&self, is_verified: bool) {
        let Some((path, text)) = self.stamp() else { return };
        let _ = match is_verified && self.check_unchanged().is_ok() {
            true => {
                fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, text))
            }
            false => fs::remove_file(path),
        };
    }

    /// Where the stamp lies, and what it says of the file as it is now.
    fn stamp(&self) -> Option<(PathBuf, String)> {
        let hex = self.hub_blob().filter(|_| self.len() >= LEAST_LEN)?;
        let metadata = self.file()?.metadata().ok()?;
        // A program can set the time of modification back, but not that of the status.
        #[cfg(unix)]
        let status_changed = {
            use std::os::unix::fs::MetadataExt;
            (metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let status_changed = ();
        let text = format!("{:?}\n", (metadata.len(), metadata.modified().ok()?, status_changed));

        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|p| p.is_absolute());
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")))?;
        // A shared file system has another device number on each machine, and the same inode.
        let (_device, inode) = self.file_id().unwrap_or_default();
        Some((cache.join(format!("weighbridge/verified/{hex}-{inode}")), text))
    }
}
