//! Parallel work with ordered commit, in bounded memory.
//!
//! Jobs take their places in a window in order, so a later one can never starve the one being
//! waited for. There is no committing thread: whichever worker finds the oldest job done commits
//! it, which keeps exactly the asked number of threads busy. Before that, a job may pass through
//! several lanes, such as the files of a set. Each lane sees the jobs in order, but no lane waits
//! for another.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::workers::{CHUNKS_PER_THREAD, Workers};
use crate::error::Result;
use crate::io::{Allowance, locked};

impl Workers {
    /// Runs `work` on each job in parallel, and `commit` on the results in the jobs' order.
    ///
    /// Each job is lent a buffer, with arbitrary length and contents, which `commit` then sees.
    /// The error returned is that of the earliest job that failed.
    pub(crate) fn in_order<J, R: Send + Sync>(
        &self,
        jobs: impl Iterator<Item = J> + Send,
        work: impl Fn(J, &mut Vec<u8>) -> Result<R> + Sync,
        commit: impl FnMut(R, &[u8]) -> Result<()> + Send,
    ) -> Result<()> {
        self.in_lanes(jobs, work, &mut [(); 0], |_, _, _| Ok(()), commit)
    }

    /// Like [`in_order`](Self::in_order), but `pass` shows a result to each of the `lanes` before it
    /// is committed. If that fails in several, the error is the first that occurred.
    pub(super) fn in_lanes<J, R: Send + Sync, L: Send>(
        &self,
        jobs: impl Iterator<Item = J> + Send,
        work: impl Fn(J, &mut Vec<u8>) -> Result<R> + Sync,
        lanes: &mut [L],
        pass: impl Fn(&mut L, &R, &[u8]) -> Result<()> + Sync,
        commit: impl FnMut(R, &[u8]) -> Result<()> + Send,
    ) -> Result<()> {
        let threads = self.thread_count().min(jobs.size_hint().1.unwrap_or(usize::MAX)).max(1);
        let _allowance = Allowance::new(self.budget(), threads);
        let state = State {
            jobs: Some(jobs),
            window: VecDeque::new(),
            first: 0,
            spare: vec![Vec::new(); threads * CHUNKS_PER_THREAD],
            lanes: lanes.iter_mut().map(|lane| (0, Some(lane))).collect(),
            commit: Some(commit),
            idle: 0,
            outcome: None,
        };
        let pipeline = Pipeline { state: Mutex::new(state), changed: Condvar::new() };
        let serve = || pipeline.serve(&work, &pass);
        std::thread::scope(|scope| {
            for _ in 1..threads {
                // If the system has no thread to spare, the others do its share.
                let _ = std::thread::Builder::new().spawn_scoped(scope, serve);
            }
            serve();
        });
        locked(&pipeline.state).outcome.take().unwrap_or(Ok(()))
    }
}

/// A job's result and its buffer.
type Done<R> = Arc<(Result<R>, Vec<u8>)>;

struct Pipeline<S> {
    state: Mutex<S>,
    changed: Condvar,
}

struct State<'a, I, R, L, C> {
    /// Absent once all have been started.
    jobs: Option<I>,
    /// The jobs started and not committed, oldest first. `None` while one runs.
    window: VecDeque<Option<Done<R>>>,
    /// The number of the job at the front of the window.
    first: usize,
    /// Taking a buffer is what reserves memory.
    spare: Vec<Vec<u8>>,
    /// The number of the job that each is at. A lane is absent while a worker has it.
    lanes: Vec<(usize, Option<&'a mut L>)>,
    /// Absent while a worker is committing.
    commit: Option<C>,
    /// The workers that wait for something to do.
    idle: usize,
    /// Set to end the run.
    outcome: Option<Result<()>>,
}

impl<'a, I: Iterator, R, L, C> State<'a, I, R, L, C> {
    /// Takes the oldest job, if it has failed or has passed every lane.
    fn next_to_commit(&mut self) -> Option<(C, Result<R>, Vec<u8>)> {
        let has_failed = self.window.front()?.as_ref()?.0.is_err();
        let is_due = has_failed || self.lanes.iter().all(|lane| lane.0 > self.first);
        let commit = self.commit.take_if(|_| is_due)?;
        let done = self.window.pop_front().flatten().and_then(Arc::into_inner);
        let (result, buffer) = done.expect("no lane holds it any more");
        self.first += 1;
        Some((commit, result, buffer))
    }

    /// Takes the lane that is furthest behind, of those whose next job is done, with its place.
    fn next_to_pass(&mut self) -> Option<(usize, &'a mut L, Done<R>)> {
        let free = self.lanes.iter().enumerate().filter(|(_, lane)| lane.1.is_some());
        let ready = free.filter_map(|(place, &(number, _))| {
            let done = self.window.get(number.checked_sub(self.first)?)?.as_ref()?;
            done.0.is_ok().then_some((number, place, done))
        });
        let (_, place, done) = ready.min_by_key(|&(number, ..)| number)?;
        let done = done.clone();
        Some((place, self.lanes[place].1.take()?, done))
    }

    /// Gives the next job a buffer and a place in the window, and says its number.
    fn next_to_start(&mut self) -> Option<(usize, I::Item, Vec<u8>)> {
        self.spare.last()?;
        let Some(job) = self.jobs.as_mut()?.next() else {
            self.jobs = None;
            return None;
        };
        self.window.push_back(None);
        Some((self.first + self.window.len() - 1, job, self.spare.pop()?))
    }

    fn note(&mut self, outcome: Result<()>) {
        if outcome.is_err() {
            self.outcome.get_or_insert(outcome);
        }
    }
}

impl<'a, I: Iterator, R, L, C> Pipeline<State<'a, I, R, L, C>>
where
    C: FnMut(R, &[u8]) -> Result<()>,
{
    fn serve(
        &self,
        work: &impl Fn(I::Item, &mut Vec<u8>) -> Result<R>,
        pass: &impl Fn(&mut L, &R, &[u8]) -> Result<()>,
    ) {
        // Lets the other workers go, also so that a panic surfaces instead of hanging them.
        let _release = OnDrop(|| {
            locked(&self.state).outcome.get_or_insert(Ok(()));
            self.changed.notify_all();
        });
        let mut state = locked(&self.state);
        while state.outcome.is_none() {
            if let Some((mut commit, result, buffer)) = state.next_to_commit() {
                self.leave(state);
                let committed = result.and_then(|result| commit(result, &buffer));
                state = locked(&self.state);
                state.commit = Some(commit);
                state.spare.push(buffer);
                state.note(committed);
            } else if let Some((place, lane, done)) = state.next_to_pass() {
                self.leave(state);
                let passed = done.0.as_ref().map_or(Ok(()), |result| pass(lane, result, &done.1));
                drop(done);
                state = locked(&self.state);
                state.lanes[place] = (state.lanes[place].0 + 1, Some(lane));
                state.note(passed);
            } else if let Some((number, job, mut buffer)) = state.next_to_start() {
                self.leave(state);
                let result = work(job, &mut buffer);
                state = locked(&self.state);
                let place = number - state.first;
                state.window[place] = Some(Arc::new((result, buffer)));
            } else if state.jobs.is_none() && state.window.is_empty() && state.commit.is_some() {
                break;
            } else {
                state.idle += 1;
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.idle -= 1;
            }
        }
    }

    /// A worker that has found something to do wakes one more, in case there is more.
    fn leave(&self, state: MutexGuard<State<'a, I, R, L, C>>) {
        let has_idle = state.idle > 0;
        drop(state);
        if has_idle {
            self.changed.notify_one();
        }
    }
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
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
    fn a_lane_goes_on_while_another_waits_and_each_sees_every_job_in_order() {
        let (sender, receiver) = std::sync::mpsc::channel();
        let (receiver, passed) = (Mutex::new(receiver), AtomicUsize::new(0));
        let pass = |(lane, seen): &mut (usize, Vec<usize>), &job: &usize, _: &[u8]| {
            match (*lane, job) {
                (0, 0) => locked(&receiver).recv().unwrap(),
                (2, 3) => sender.send(()).unwrap(),
                _ => {}
            }
            seen.push(job);
            passed.fetch_add(1, Ordering::SeqCst);
            Ok(())
        };
        let commit = |job, _: &[u8]| {
            assert!(passed.load(Ordering::SeqCst) >= 3 * (job + 1));
            Ok(())
        };
        let mut lanes = [0, 1, 2].map(|lane| (lane, Vec::new()));
        let workers = Workers::new().threads(2);
        workers.in_lanes(0..300, |job, _| Ok(job), &mut lanes, pass, commit).unwrap();
        assert!(lanes.iter().all(|(_, seen)| *seen == Vec::from_iter(0..300)));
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
