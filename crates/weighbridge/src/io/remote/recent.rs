//! Reads that nobody foresaw: headers, single tensors and scattered access.
//!
//! A read fetches a piece around it, and the latest pieces are kept. Pieces grow, and run ahead,
//! only while a tensor is read forward and only to its end. A tensor that is read over and over
//! and does not fit, as when it is transposed, is copied to a temporary file once.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{Remote, Watch, copy_front};
use crate::error::{Error, Result};
use crate::io::{Source, locked};

const SMALLEST_PIECE: u64 = 64 << 10;
const CAPACITY: u64 = 32 << 20;
const GROWTH: u64 = 4;
const PIECES_AHEAD: usize = 3;
const EXTENTS_KEPT: usize = 8;

/// The pieces of all files of one model.
pub(crate) struct Recent(Mutex<State>);

struct State {
    /// By file and offset, with the time of their last use. They do not overlap.
    pieces: BTreeMap<(u64, u64), (Arc<Piece>, u64)>,
    clock: u64,
    held: u64,
    capacity: u64,
    large: VecDeque<LargeExtent>,
    /// That of the pass that is reading the model.
    watch: Option<Weak<dyn Fn() -> Result<()> + Send + Sync>>,
}

struct Piece {
    range: Range<u64>,
    bytes: OnceLock<Result<Vec<u8>>>,
}

struct LargeExtent {
    key: (u64, Range<u64>),
    fetched: u64,
    copy: Arc<OnceLock<Result<Source>>>,
}

impl Default for Recent {
    fn default() -> Self {
        let (pieces, large, watch) = Default::default();
        Self(Mutex::new(State { pieces, clock: 0, held: 0, capacity: CAPACITY, large, watch }))
    }
}

impl Recent {
    pub(super) fn limit(&self, bytes: u64) {
        locked(&self.0).capacity = bytes.clamp(16 * SMALLEST_PIECE, CAPACITY);
    }

    pub(super) fn serve_pass(&self, watch: &Watch) {
        locked(&self.0).watch = Some(Arc::downgrade(watch));
    }

    /// Fails if the pass that is reading the model has been stopped.
    pub(crate) fn watch_pass(&self) -> Result<()> {
        let watch = locked(&self.0).watch.as_ref().and_then(Weak::upgrade);
        watch.map_or(Ok(()), |watch| watch())
    }

    pub(super) fn keep_head(&self, file: u64, head: Vec<u8>) {
        if !head.is_empty() {
            let _ = locked(&self.0).add(file, 0..head.len() as u64).bytes.set(Ok(head));
        }
    }

    /// Fills at least one byte of `buffer`, and says how many.
    pub(super) fn read_some(
        &self,
        remote: &Arc<Remote>,
        offset: u64,
        buffer: &mut [u8],
        extent: &Range<u64>,
    ) -> Result<usize> {
        let mut state = locked(&self.0);
        if let Some(copy) = state.copy_of(remote.id, extent) {
            drop(state);
            let copy = copy.get_or_init(|| spool(remote, extent.clone()));
            let copy = copy.as_ref().map_err(|error| self.forget(error))?;
            return copy.read_at(offset - extent.start, buffer).map(|()| buffer.len());
        }
        let piece = match state.at(remote.id, offset) {
            Some(piece) => piece,
            None => state.add_around(remote, offset, buffer.len() as u64, extent),
        };
        let mut last = piece.clone();
        for _ in 0..PIECES_AHEAD {
            let next = last.range.end;
            if last.len() < state.largest_piece() || next >= extent.end {
                break;
            }
            last = state.at(remote.id, next).unwrap_or_else(|| {
                let ahead = state.add_around(remote, next, 1, extent);
                let (remote, piece) = (remote.clone(), ahead.clone());
                // Without a thread, the piece is fetched when it is read.
                let _ = std::thread::Builder::new().spawn(move || _ = piece.bytes(&remote));
                ahead
            });
        }
        drop(state);
        let bytes = piece.bytes(remote).map_err(|error| self.forget(error))?;
        Ok(copy_front(&bytes[(offset - piece.range.start) as usize..], buffer))
    }

    /// Drops whatever failed, so that a caller who tries again asks the server again.
    fn forget(&self, error: &Error) -> Error {
        let mut state = locked(&self.0);
        state.pieces.retain(|_, (piece, _)| !piece.bytes.get().is_some_and(Result::is_err));
        state.held = state.pieces.values().map(|(piece, _)| piece.len()).sum();
        state.large.retain(|extent| !extent.copy.get().is_some_and(Result::is_err));
        error.restated()
    }
}

impl State {
    fn largest_piece(&self) -> u64 {
        self.capacity / 8
    }

    fn at(&mut self, file: u64, offset: u64) -> Option<Arc<Piece>> {
        let (_, (piece, used)) = self.pieces.range_mut((file, 0)..=(file, offset)).next_back()?;
        piece.range.contains(&offset).then(|| {
            self.clock += 1;
            *used = self.clock;
            piece.clone()
        })
    }

    /// Adds a piece for a read of `len` bytes at `offset`, where there is none.
    fn add_around(
        &mut self,
        remote: &Remote,
        offset: u64,
        len: u64,
        extent: &Range<u64>,
    ) -> Arc<Piece> {
        let file = remote.id;
        let before = self.pieces.range((file, 0)..(file, offset)).next_back();
        let before = before.map_or(0..0, |(_, (piece, _))| piece.range.clone());
        let after = self.pieces.range((file, offset)..=(file, u64::MAX)).next();
        let after = after.map_or(remote.len, |(&(_, start), _)| start);
        let run = before.end.saturating_sub(before.start.max(extent.start));
        let grown = if offset - before.end <= run { run * GROWTH } else { 0 };
        let len =
            len.max(grown.min(extent.end - offset)).clamp(SMALLEST_PIECE, self.largest_piece());
        // What a footer points to mostly lies just before it.
        let start = offset.min(remote.len.saturating_sub(SMALLEST_PIECE)).max(before.end);
        let end = offset.saturating_add(len).min(after);
        self.count(file, extent, end - start);
        self.add(file, start..end)
    }

    fn add(&mut self, file: u64, range: Range<u64>) -> Arc<Piece> {
        let piece = Arc::new(Piece { range, bytes: OnceLock::new() });
        self.held += piece.len();
        while self.held > self.capacity
            && let Some((&oldest, _)) = self.pieces.iter().min_by_key(|(_, (_, used))| *used)
        {
            self.held -= self.pieces.remove(&oldest).map_or(0, |(piece, _)| piece.len());
        }
        self.clock += 1;
        self.pieces.insert((file, piece.range.start), (piece.clone(), self.clock));
        piece
    }

    fn count(&mut self, file: u64, extent: &Range<u64>, fetched: u64) {
        let key = (file, extent.clone());
        if let Some(known) = self.large.iter_mut().find(|known| known.key == key) {
            known.fetched = known.fetched.saturating_add(fetched);
        } else if extent.end - extent.start > self.capacity / 4 {
            self.large.truncate(EXTENTS_KEPT - 1);
            self.large.push_front(LargeExtent { key, fetched, copy: Arc::default() });
        }
    }

    /// The place for a copy of `extent`, once that has been fetched more than twice over.
    fn copy_of(&self, file: u64, extent: &Range<u64>) -> Option<Arc<OnceLock<Result<Source>>>> {
        let known = self.large.iter().find(|known| known.key == (file, extent.clone()))?;
        (known.fetched / 2 > extent.end - extent.start).then(|| known.copy.clone())
    }
}

impl Piece {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn bytes(&self, remote: &Remote) -> Result<&[u8], &Error> {
        let fetch = || {
            let mut bytes = vec![0; self.len() as usize];
            remote.ranged.read_range(self.range.clone())?.read_exact(&mut bytes)?;
            Ok(bytes)
        };
        self.bytes.get_or_init(fetch).as_deref()
    }
}

fn spool(remote: &Remote, range: Range<u64>) -> Result<Source> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut remote.ranged.read_range(range)?, &mut file)?;
    Source::from_file(file, Path::new("a temporary copy"))
}
