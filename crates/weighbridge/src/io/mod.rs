//! Synchronous positional reads over files, memory, servers and whatever a caller supplies.
//!
//! Bulk work reads into its own buffers and never through a map: mapped pages count as resident
//! memory, fault slowly on network file systems, and turn a shrinking file into a signal.

mod cache;
pub(crate) mod fault;
mod path;
mod reader;
pub(crate) mod remote;
mod scratch;
mod source;
mod text;
mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use cache::{Allowance, Cached, Lease, sized};
pub(crate) use path::is_contained;
pub(crate) use reader::Reader;
pub(crate) use scratch::{Scratch, zeroed};
pub use source::ByteSource;
pub(crate) use source::{Source, metadata};
pub(crate) use text::decode_text;
pub use view::View;

/// Locks `mutex` even if a thread panicked with it: that panic surfaces where the thread is joined.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
