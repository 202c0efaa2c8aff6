//! The memory that this process uses, where the system says: on Linux.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub(super) struct MemoryWatch {
    working_set: AtomicU64,
}

impl MemoryWatch {
    pub(super) fn sample(&self) {
        self.working_set.fetch_max(status_bytes("RssAnon:").unwrap_or(0), Ordering::Relaxed);
    }

    /// The most that buffers held at any sample. It leaves out pages that are backed by a file.
    pub(super) fn peak_working_set(&self) -> Option<u64> {
        Some(self.working_set.load(Ordering::Relaxed)).filter(|&bytes| bytes > 0)
    }

    pub(super) fn peak_resident(&self) -> Option<u64> {
        status_bytes("VmHWM:")
    }
}

fn status_bytes(field: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<u64>().ok()? * 1024)
}
