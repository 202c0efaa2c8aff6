//! Running checks that must see their bytes in order, beside a job that reads the same files.
//!
//! A local file is read by threads of its own. A remote one is not fetched for the check while the
//! job runs: the check sees what the job fetches, for as long as that comes nearly in order.
//! Whatever is left when the job ends is read then.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::error::{Error, ErrorKind, Result};
use crate::exec::Workers;
use crate::io::{Scratch, Source, locked};
use crate::model::{ExtentCheck, Part, SerialCheck, Type, Verification};

const PIECE: u64 = 256 << 10;
/// A job's threads fetch chunks a little out of order. The check reads a gap up to this long by
/// itself, which the read-ahead mostly still holds.
const LARGEST_GAP: u64 = 32 << 20;
/// A hash is several times as fast as a conversion.
const JOB_THREADS_FOR_EACH: usize = 4;

struct Running {
    source: Source,
    extent: Range<u64>,
    /// The offset of the first byte that the check has not seen.
    state: Mutex<(u64, Box<dyn SerialCheck>)>,
}

impl Running {
    /// Shows the check all bytes before `end`. `progress` hears of each piece, and may stop it.
    fn read_to(&self, end: u64, mut progress: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let (next, check) = &mut *locked(&self.state);
        while *next < end {
            let len = PIECE.min(end - *next);
            let mut piece = Scratch::new(len as usize);
            self.source.read_unobserved(*next..end, *next, piece.bytes())?;
            check.update(piece.bytes());
            *next += len;
            progress(len)?;
        }
        Ok(())
    }

    fn unseen(&self) -> Part {
        let next = locked(&self.state).0;
        Part::extent(Type::U8, &self.source, next, self.extent.end - next)
    }

    fn observe(&self, offset: u64, bytes: &[u8]) {
        let end = self.extent.end.min(offset + bytes.len() as u64);
        let is_near = offset <= locked(&self.state).0.saturating_add(LARGEST_GAP);
        // A failed read is tried again, and reported, when the job has ended.
        if is_near && self.read_to(offset.min(end), |_| Ok(())).is_ok() {
            let (next, check) = &mut *locked(&self.state);
            if (offset..end).contains(next) {
                check.update(&bytes[(*next - offset) as usize..(end - offset) as usize]);
                *next = end;
            }
        }
    }
}

/// Checks of one source whose extents do not overlap, in order.
struct Disjoint(Vec<Arc<Running>>);

impl Disjoint {
    fn observe(&self, offset: u64, bytes: &[u8]) {
        let later = &self.0[self.0.partition_point(|check| check.extent.end <= offset)..];
        let hit = later.iter().take_while(|check| check.extent.start < offset + bytes.len() as u64);
        hit.for_each(|check| check.observe(offset, bytes));
    }
}

/// Runs `work` and `checks`, whose results go to `found`. Also returns the identities of the sources
/// that a digest covered.
pub(in crate::inspect) fn run_during<T, E: From<Error>>(
    checks: Vec<ExtentCheck>,
    workers: &Workers,
    found: &mut Verification,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<(T, HashSet<usize>), E> {
    if checks.is_empty() {
        return Ok((work()?, HashSet::new()));
    }
    let all = Vec::from_iter(checks.into_iter().filter_map(|ExtentCheck { extent, check }| {
        let (source, extent) = super::stored(&extent)?;
        let state = Mutex::new((extent.start, check));
        Some(Arc::new(Running { source: source.clone(), extent, state }))
    }));
    let (local, remote): (Vec<_>, Vec<_>) =
        all.iter().cloned().partition(|check| check.source.is_local());

    let observers = observe(&remote);
    let result = read_beside(&local, workers, work)?;
    drop(observers);
    read_rest(&local, workers)?;
    // One thread keeps up with the read-ahead, which fetches in this order.
    read_rest(&remote, &workers.clone().threads(1))?;

    let mut covered = HashSet::new();
    for running in all {
        if locked(&running.state).1.finish(found) {
            covered.insert(running.source.identity());
        }
    }
    Ok((result, covered))
}

/// The checks see their sources' reads until the result is dropped.
fn observe(checks: &[Arc<Running>]) -> impl Sized {
    let mut checks = checks.to_vec();
    checks.sort_by_key(|check| check.extent.start);
    let mut by_source = HashMap::<_, Vec<Disjoint>>::new();
    for check in checks {
        let lists = by_source.entry(check.source.identity()).or_default();
        let has_room =
            |list: &&mut Disjoint| list.0.last().is_none_or(|c| c.extent.end <= check.extent.start);
        match lists.iter_mut().find(has_room) {
            Some(list) => list.0.push(check),
            None => lists.push(Disjoint(vec![check])),
        }
    }
    let install = |list: Disjoint| {
        let source = list.0[0].source.clone();
        let observer = Arc::new(move |offset: u64, bytes: &[u8]| list.observe(offset, bytes));
        source.add_observer(Arc::downgrade(&observer) as _);
        observer
    };
    by_source.into_values().flatten().map(install).collect::<Vec<_>>()
}

/// Advances `checks` for as long as `work` runs.
fn read_beside<R>(checks: &[Arc<Running>], workers: &Workers, work: impl FnOnce() -> R) -> R {
    let threads = (workers.thread_count() - 1).div_ceil(JOB_THREADS_FOR_EACH).min(checks.len());
    let (next, has_ended) = (AtomicUsize::new(0), AtomicBool::new(false));
    let until_ended = |_| match has_ended.load(Ordering::Relaxed) {
        true => Err(Error::new(ErrorKind::Cancelled, "the job has ended")),
        false => Ok(()),
    };
    let read = || {
        while let Some(check) = checks.get(next.fetch_add(1, Ordering::Relaxed))
            && check.read_to(check.extent.end, until_ended).is_ok()
        {}
    };
    std::thread::scope(|scope| {
        for _ in 0..threads {
            // If the system has no thread to spare, all is read afterwards.
            let _ = std::thread::Builder::new().spawn_scoped(scope, read);
        }
        let result = work();
        has_ended.store(true, Ordering::Relaxed);
        result
    })
}

fn read_rest(checks: &[Arc<Running>], workers: &Workers) -> Result<()> {
    let unseen = Vec::from_iter(checks.iter().map(|check| check.unseen()));
    let meter = workers.meter(unseen.iter().map(|part| part.len).fold(0, u64::saturating_add));
    let meter = Mutex::new(meter.reading(unseen.iter().map(|part| (part.len, [part]))));
    workers.in_order(
        checks.iter(),
        |check, _| check.read_to(check.extent.end, |len| locked(&meter).advance(len)),
        |(), _| Ok(()),
    )
}
