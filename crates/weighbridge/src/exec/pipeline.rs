//! Parallel work with ordered commit, in bounded memory.
//!
//! Jobs take their places in a window in order, so a later one can never starve the one being
//! waited for. There is no committing thread: whichever worker finds the oldest job done commits
//! it, which keeps exactly the asked number of threads busy.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use super::workers::{CHUNKS_PER_THREAD, Workers};
use crate::error::Result;
use crate::io::{Allowance, locked};

impl Workers {
    /// Runs `work` on each job in parallel, and `commit` on the results in the jobs' order.
    ///
    /// Each job is lent a buffer, with arbitrary length and contents, which `commit` then sees.
    /// The error returned is that of the earliest job that failed.
    pub(crate) fn in_order<J, R: Send>(
        &self,
        jobs: impl Iterator<Item = J> + Send,
        work: impl Fn(J, &mut Vec<u8>) -> Result<R> + Sync,
        commit: impl FnMut(R, &[u8]) -> Result<()> + Send,
    ) -> Result<()> {
        let threads = self.thread_count().min(jobs.size_hint().1.unwrap_or(usize::MAX)).max(1);
        let _allowance = Allowance::new(self.budget(), threads);
        let state = State {
            jobs: jobs.fuse(),
            window: VecDeque::new(),
            first: 0,
            spare: vec![Vec::new(); threads * CHUNKS_PER_THREAD],
            commit: Some(commit),
            outcome: None,
        };
        let pipeline = Pipeline { state: Mutex::new(state), changed: Condvar::new() };
        std::thread::scope(|scope| {
            for _ in 1..threads {
                // If the system has no thread to spare, the others do its share.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || pipeline.serve(&work));
            }
            pipeline.serve(&work);
        });
        pipeline.lock().outcome.take().unwrap_or(Ok(()))
    }
}

struct Pipeline<I, R, C> {
    state: Mutex<State<I, R, C>>,
    changed: Condvar,
}

struct State<I, R, C> {
    jobs: I,
    /// The jobs started and not committed, oldest first. `None` while one runs.
    window: VecDeque<Option<(Result<R>, Vec<u8>)>>,
    /// The number of the job at the front of the window.
    first: usize,
    /// Taking a buffer is what reserves memory.
    spare: Vec<Vec<u8>>,
    /// Absent while a worker is committing.
    commit: Option<C>,
    /// Set to end the run early.
    outcome: Option<Result<()>>,
}

impl<I, R, C> Pipeline<I, R, C> {
    fn lock(&self) -> MutexGuard<'_, State<I, R, C>> {
        locked(&self.state)
    }
}

impl<I: Iterator, R, C: FnMut(R, &[u8]) -> Result<()>> Pipeline<I, R, C> {
    fn serve(&self, work: &impl Fn(I::Item, &mut Vec<u8>) -> Result<R>) {
        let _release = ReleaseOnPanic(self);
        let mut state = self.lock();
        while state.outcome.is_none() {
            if let Some(Some(_)) = state.window.front()
                && let Some(mut commit) = state.commit.take()
                && let Some(Some((result, buffer))) = state.window.pop_front()
            {
                state.first += 1;
                drop(state);
                let committed = result.and_then(|result| commit(result, &buffer));
                state = self.lock();
                state.commit = Some(commit);
                state.spare.push(buffer);
                if committed.is_err() {
                    state.outcome = Some(committed);
                }
                self.changed.notify_one();
            } else if let Some(mut buffer) = state.spare.pop() {
                // Whoever holds an unfinished job will come back to commit it.
                let Some(job) = state.jobs.next() else { break };
                let number = state.first + state.window.len();
                state.window.push_back(None);
                drop(state);
                let result = work(job, &mut buffer);
                state = self.lock();
                let place = number - state.first;
                state.window[place] = Some((result, buffer));
            } else {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
        // The buffer taken for a job that did not exist is gone; the others need one to leave by.
        state.spare.push(Vec::new());
        self.changed.notify_all();
    }
}

/// Lets the other workers go, so that a panic surfaces instead of hanging them.
struct ReleaseOnPanic<'a, I, R, C>(&'a Pipeline<I, R, C>);

impl<I, R, C> Drop for ReleaseOnPanic<'_, I, R, C> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.lock().outcome.get_or_insert(Ok(()));
            self.0.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::error::Error;

    #[test]
    fn results_are_committed_in_order_within_the_window() {
        for threads in [1, 2, 7] {
            let (started, mut seen) = (AtomicUsize::new(0), Vec::new());
            let work = |job: usize, buffer: &mut Vec<u8>| {
                started.fetch_add(1, Ordering::SeqCst);
                (0..job % 5).for_each(|_| std::thread::yield_now());
                *buffer = job.to_le_bytes().into();
                Ok(job)
            };
            let commit = |job: usize, buffer: &[u8]| {
                assert_eq!(buffer, job.to_le_bytes());
                assert!(started.load(Ordering::SeqCst) <= job + threads * CHUNKS_PER_THREAD);
                seen.push(job);
                Ok(())
            };
            Workers::new().threads(threads).in_order(0..300, work, commit).unwrap();
            assert_eq!(seen, Vec::from_iter(0..300));
        }
    }

    #[test]
    fn the_earliest_error_wins_and_nothing_after_it_is_committed() {
        let mut committed = 0;
        let work = |job: u32, _: &mut Vec<u8>| match job {
            ..40 => Ok(()),
            _ => Err(Error::invalid(job.to_string())),
        };
        let outcome = Workers::new().threads(5).in_order(0.., work, |(), _| {
            committed += 1;
            Ok(())
        });
        assert_eq!((outcome.unwrap_err().to_string().as_str(), committed), ("40", 40));
    }

    #[test]
    #[should_panic]
    fn a_panic_does_not_hang_the_other_workers() {
        let work = |job: u32, _: &mut Vec<u8>| if job == 9 { panic!() } else { Ok(()) };
        let _ = Workers::new().threads(3).in_order(0.., work, |(), _| Ok(()));
    }
}
