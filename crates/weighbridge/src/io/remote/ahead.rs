//! Fetching what a pass will read, before it does.
//!
//! Files are cut into blocks, which are numbered in the order of their first use and dropped after
//! their last. Neighbours share a request. Only a window of blocks may take memory, but requests go
//! out for twice as many: a reply then waits in its socket, and its latency has passed when there
//! is room. A block that a reader waits for always has room, so no forecast can hang a pass.
//!
//! A server that serves few replies at once may give every turn to those that wait. So once a reader
//! has starved, no reply waits: a request goes out when its first block has room, and is read whole.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::Read;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{Remote, Watch};
use crate::error::{Error, Result};
use crate::io::locked;

pub(super) const BLOCK_LEN: u64 = 512 << 10;
/// 8 MiB, the size of range that S3 advises.
const MOST_BLOCKS_IN_REQUEST: u64 = 16;
const MOST_CONNECTIONS: usize = 24;
/// Requests that may still grow: one for each input that a pass reads in step with the others.
const MOST_GROWING: usize = 4;
const WATCH_PERIOD: Duration = Duration::from_millis(200);
const STARVED_AFTER: Duration = Duration::from_secs(2);

/// A range that a pass reads before its progress comes to `until`.
pub(crate) struct Need {
    pub(crate) remote: Arc<Remote>,
    pub(crate) range: Range<u64>,
    pub(crate) until: u64,
}

/// The reads of one pass. Dropping it ends them.
pub(crate) struct ReadAhead {
    needs: Box<dyn Iterator<Item = Need> + Send>,
    budget: u64,
    /// By file and index, with the progress that ends their use.
    live: HashMap<(u64, u64), (Arc<Block>, u64)>,
    numbered: u64,
    growing: VecDeque<Request>,
    shared: Arc<Shared>,
}

struct Shared {
    state: Mutex<State>,
    arrived: Condvar,
    watch: Watch,
    spare: Mutex<Vec<Vec<u8>>>,
}

#[derive(Default)]
struct State {
    /// The blocks numbered below this may take memory.
    admitted: u64,
    has_starved: bool,
    queue: VecDeque<Request>,
    connections: usize,
    /// The threads that wait for room, by the number of their next block.
    parked: BTreeMap<u64, Thread>,
}

/// Consecutive blocks, with their numbers. One that was dropped early is no longer needed.
struct Request {
    remote: Arc<Remote>,
    first: u64,
    blocks: Vec<(u64, Weak<Block>)>,
}

pub(super) struct Block {
    remote: Arc<Remote>,
    index: u64,
    number: u64,
    bytes: OnceLock<Result<Vec<u8>>>,
    shared: Arc<Shared>,
}

impl ReadAhead {
    /// `needs` come in the order of use. Three eighths of `budget` are spent on them.
    pub(crate) fn new(
        needs: impl Iterator<Item = Need> + Send + 'static,
        budget: u64,
        watch: Watch,
    ) -> Self {
        let (state, spare) = Default::default();
        let mut ahead = Self {
            needs: Box::new(needs.fuse()),
            budget,
            live: HashMap::new(),
            numbered: 0,
            growing: VecDeque::new(),
            shared: Arc::new(Shared { state, arrived: Condvar::new(), watch, spare }),
        };
        ahead.advance(0);
        ahead
    }

    /// Drops what the pass has left behind at `progress`, and sends for more.
    pub(crate) fn advance(&mut self, progress: u64) {
        let window = (self.budget / 8 * 3 / BLOCK_LEN).clamp(4, 2048);
        let request_len = (window / 7).clamp(1, MOST_BLOCKS_IN_REQUEST);
        self.live.retain(|_, (_, until)| *until > progress);
        let dropped = self.numbered - self.live.len() as u64;
        locked(&self.shared.state).admit(dropped + window);

        // Older than this, a request must go as it is.
        let mut stale = u64::MAX;
        loop {
            if self.live.len() as u64 >= 2 * window {
                stale = self.numbered.saturating_sub(window);
                break;
            }
            let Some(Need { remote, range, until }) = self.needs.next() else { break };
            remote.recent.serve_pass(&self.shared.watch);
            if until > progress && range.end - range.start <= window * BLOCK_LEN / 2 {
                remote.recent.limit(self.budget / 5);
                for index in range.start / BLOCK_LEN..range.end.div_ceil(BLOCK_LEN) {
                    self.plan(&remote, index, until, request_len);
                }
            }
        }
        while self.growing.front().is_some_and(|oldest| {
            oldest.blocks[0].0 < stale || oldest.blocks.len() as u64 == request_len
        }) {
            self.send_oldest();
        }
    }

    fn plan(&mut self, remote: &Arc<Remote>, index: u64, until: u64, request_len: u64) {
        if let Some((_, last_use)) = self.live.get_mut(&(remote.id, index)) {
            *last_use = until;
            return;
        }
        let (number, bytes, shared) = (self.numbered, OnceLock::new(), self.shared.clone());
        let block = Arc::new(Block { remote: remote.clone(), index, number, bytes, shared });
        let entry = (number, Arc::downgrade(&block));
        self.live.insert((remote.id, index), (block, until));
        self.numbered += 1;
        let continues = |request: &&mut Request| {
            let len = request.blocks.len() as u64;
            request.remote.id == remote.id && request.first + len == index && len < request_len
        };
        match self.growing.iter_mut().find(continues) {
            Some(request) => request.blocks.push(entry),
            None => {
                let request = Request { remote: remote.clone(), first: index, blocks: vec![entry] };
                self.growing.push_back(request);
            }
        }
        if self.growing.len() > MOST_GROWING {
            self.send_oldest();
        }
    }

    fn send_oldest(&mut self) {
        let Some(request) = self.growing.pop_front() else { return };
        let mut state = locked(&self.shared.state);
        if state.connections < MOST_CONNECTIONS {
            let shared = self.shared.clone();
            let spawned = thread::Builder::new().spawn(move || shared.serve());
            state.connections += usize::from(spawned.is_ok());
        }
        // Without a thread, readers never hear of these blocks and fetch for themselves.
        if state.connections > 0 {
            let blocks = request.blocks.iter().map(|(_, block)| block.clone());
            locked(&request.remote.blocks).extend((request.first..).zip(blocks));
            state.queue.push_back(request);
        }
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.live.clear();
        locked(&self.shared.state).admit(u64::MAX);
    }
}

impl State {
    fn admit(&mut self, count: u64) {
        self.admitted = self.admitted.max(count);
        while let Some(first) = self.parked.first_entry().filter(|e| *e.key() < self.admitted) {
            first.remove().unpark();
        }
    }

    fn starve(&mut self) {
        self.has_starved = true;
        std::mem::take(&mut self.parked).into_values().for_each(|thread| thread.unpark());
    }
}

impl Shared {
    fn serve(&self) {
        loop {
            let mut state = locked(&self.state);
            let Some(request) = state.queue.pop_front() else {
                state.connections -= 1;
                return;
            };
            drop(state);
            if let Err(error) = self.fetch(&request) {
                for (_, block) in &request.blocks {
                    self.deliver(block, Err(error.restated()));
                }
            }
        }
    }

    fn fetch(&self, Request { remote, first, blocks }: &Request) -> Result<()> {
        let is_needed_from = |at: usize| blocks[at..].iter().any(|(_, b)| b.strong_count() > 0);
        if !is_needed_from(0) {
            return Ok(());
        }
        let start_of = |at: usize| (first + at as u64).saturating_mul(BLOCK_LEN).min(remote.len);
        let ask = || remote.ranged.read_range(start_of(0)..start_of(blocks.len()));
        let may_ask_early = !locked(&self.state).has_starved;
        let early = may_ask_early.then(ask).transpose()?;
        let mut reply = match early.filter(|_| self.wait_for_room(blocks[0].0, true)) {
            Some(reply) => reply,
            None => {
                self.wait_for_room(blocks[0].0, false);
                if !is_needed_from(0) {
                    return Ok(());
                }
                ask()?
            }
        };
        for (at, (number, block)) in blocks.iter().enumerate() {
            self.wait_for_room(*number, true);
            if !is_needed_from(at) {
                break;
            }
            let mut bytes = locked(&self.spare).pop().unwrap_or_default();
            bytes.resize((start_of(at + 1) - start_of(at)) as usize, 0);
            reply.read_exact(&mut bytes)?;
            self.deliver(block, Ok(bytes));
        }
        Ok(())
    }

    /// Whether block `number` has room. Who `holds_reply` waits only until a reader starves.
    fn wait_for_room(&self, number: u64, holds_reply: bool) -> bool {
        loop {
            let mut state = locked(&self.state);
            if number < state.admitted || (holds_reply && state.has_starved) {
                return number < state.admitted;
            }
            state.parked.insert(number, thread::current());
            drop(state);
            thread::park();
        }
    }

    fn deliver(&self, block: &Weak<Block>, bytes: Result<Vec<u8>>) {
        let Some(block) = block.upgrade() else { return };
        let _ = block.bytes.set(bytes);
        // A reader that has just found it empty holds the lock until it waits.
        drop(locked(&self.state));
        self.arrived.notify_all();
    }
}

impl Block {
    pub(super) fn wait(&self) -> Result<&[u8]> {
        let start = Instant::now();
        loop {
            if let Some(bytes) = self.bytes.get() {
                return bytes.as_deref().map_err(Error::restated);
            }
            let mut state = locked(&self.shared.state);
            state.admit(self.number + 1);
            if !state.has_starved && start.elapsed() >= STARVED_AFTER {
                state.starve();
            }
            let is_empty = |_: &mut State| self.bytes.get().is_none();
            let waited = self.shared.arrived.wait_timeout_while(state, WATCH_PERIOD, is_empty);
            let (state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            drop(state);
            if wait.timed_out() {
                (self.shared.watch)()?;
            }
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut blocks = locked(&self.remote.blocks);
        // Another pass may have its own block there.
        if blocks.get(&self.index).is_some_and(|block| block.strong_count() == 0) {
            blocks.remove(&self.index);
        }
        drop(blocks);
        locked(&self.shared.spare).extend(self.bytes.take().and_then(Result::ok));
    }
}
