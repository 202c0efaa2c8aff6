//! How much of the machine a job may use, and who hears of its progress.

use std::fmt;
use std::num::NonZero;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Error, ErrorKind, Result};
use crate::io::remote::{ReadAhead, Watch};

const DEFAULT_MEMORY: u64 = 160 << 20;
/// What the operations behind one chunk hold while they run.
const SCRATCH_PER_THREAD: u64 = 1 << 20;
/// Chunks in flight for each thread: one being filled, and slack for waiting on a slower one.
pub(super) const CHUNKS_PER_THREAD: usize = 3;
/// Enough reads under way to keep a fast disk busy.
const WAITING_THREADS: usize = 32;
/// At most what a core's own cache holds between filling a chunk and writing it.
const CHUNK_LEN: std::ops::RangeInclusive<u64> = 64 << 10..=256 << 10;

type Listener = dyn Fn(Progress) -> ControlFlow<()> + Send + Sync;

/// The threads and memory that a job may use, and a listener for its progress. None of it changes
/// a result.
#[derive(Clone, Default)]
pub struct Workers {
    threads: Option<NonZero<usize>>,
    memory: Option<u64>,
    listener: Option<Arc<Listener>>,
}

/// How far one pass of a job has come. A job may have several passes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes done.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

impl Workers {
    /// Every core, and 160 MiB.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses at most `threads` threads, the caller's included. 0 means one for each core.
    #[must_use]
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = NonZero::new(threads);
        self
    }

    /// Keeps tensor data in memory to about `bytes`, with fewer threads if need be. Headers and
    /// metadata come on top.
    #[must_use]
    pub fn memory(mut self, bytes: u64) -> Self {
        self.memory = Some(bytes);
        self
    }

    /// Calls `listener` after each chunk and while a server is slow, from any of the threads. If it breaks, the job ends with
    /// [`ErrorKind::Cancelled`] and leaves nothing behind.
    #[must_use]
    pub fn progress(
        mut self,
        listener: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.listener = Some(Arc::new(listener));
        self
    }

    pub(crate) fn thread_count(&self) -> usize {
        let wanted = self.threads.or_else(|| std::thread::available_parallelism().ok());
        let least = SCRATCH_PER_THREAD + CHUNKS_PER_THREAD as u64 * CHUNK_LEN.start();
        let affordable = (self.budget() / least).clamp(1, 1024) as usize;
        wanted.map_or(1, NonZero::get).min(affordable)
    }

    /// The threads for work that waits for a disk more than it computes, if each holds `buffer_len`
    /// bytes.
    pub(crate) fn waiting_thread_count(&self, buffer_len: usize) -> usize {
        let affordable = (self.budget() / buffer_len as u64).clamp(1, 1024) as usize;
        self.threads.map_or(WAITING_THREADS, NonZero::get).min(affordable)
    }

    /// The size of chunk that keeps all threads within the budget. Work whose result depends on
    /// where it is cut, such as a float sum, must use a fixed size instead.
    pub(crate) fn chunk_len(&self) -> usize {
        let share = (self.budget() / self.thread_count() as u64).saturating_sub(SCRATCH_PER_THREAD);
        let len = (share / CHUNKS_PER_THREAD as u64).clamp(*CHUNK_LEN.start(), *CHUNK_LEN.end());
        1 << len.ilog2()
    }

    /// Starts counting a pass over `total` bytes.
    pub(crate) fn meter(&self, total: u64) -> Meter {
        let (listener, budget) = (self.listener.clone(), self.budget());
        Meter {
            tally: Arc::new(Tally { done: AtomicU64::new(0), total, listener }),
            budget,
            ahead: None,
        }
    }

    pub(crate) fn budget(&self) -> u64 {
        self.memory.unwrap_or(DEFAULT_MEMORY)
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Workers");
        fields.field("threads", &self.threads).field("memory", &self.memory).finish_non_exhaustive()
    }
}

/// Reports one pass to the listener, and to what reads ahead of it.
pub(crate) struct Meter {
    tally: Arc<Tally>,
    pub(super) budget: u64,
    pub(super) ahead: Option<ReadAhead>,
}

struct Tally {
    done: AtomicU64,
    total: u64,
    listener: Option<Arc<Listener>>,
}

impl Meter {
    /// Fails if the listener wants the job stopped.
    pub(crate) fn advance(&mut self, bytes: u64) -> Result<()> {
        let done = self.done().saturating_add(bytes).min(self.tally.total);
        self.tally.done.store(done, Ordering::Relaxed);
        self.ahead.iter_mut().for_each(|ahead| ahead.advance(done));
        self.tally.report()
    }

    pub(super) fn total(&self) -> u64 {
        self.tally.total
    }

    pub(super) fn done(&self) -> u64 {
        self.tally.done.load(Ordering::Relaxed)
    }

    /// Lets a thread that waits for a server find out whether to stop.
    pub(crate) fn watch(&self) -> Watch {
        let tally = self.tally.clone();
        Arc::new(move || tally.report())
    }
}

impl Tally {
    fn report(&self) -> Result<()> {
        let progress = Progress { done: self.done.load(Ordering::Relaxed), total: self.total };
        match self.listener.as_ref().map(|listener| listener(progress)) {
            Some(ControlFlow::Break(())) => Err(Error::new(ErrorKind::Cancelled, "interrupted")),
            _ => Ok(()),
        }
    }
}
