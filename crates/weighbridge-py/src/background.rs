//! Long work, without the interpreter's lock.
//!
//! The work runs on a thread of its own. The calling thread only waits, and wakes to run signal
//! handlers and the progress callback, since Python runs the former on its main thread alone. An
//! exception from either stops the work, and is raised once the work has cleaned up.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use weighbridge::{OpenOptions, Workers};
use weighbridge_cli::jobs::Listener;

use crate::error::Result;

const WAKE_EVERY: Duration = Duration::from_millis(50);

enum Message {
    /// Bytes done and bytes in all. The work waits until the sender is dropped.
    Progress(u64, u64, SyncSender<()>),
    Ended,
}

/// Tells the waiting thread that the work has ended, even by a panic.
struct Ending(mpsc::Sender<Message>);

impl Drop for Ending {
    fn drop(&mut self) {
        let _ = self.0.send(Message::Ended);
    }
}

/// The waiting thread, as the work sees it.
pub(crate) struct Caller {
    pub(crate) listener: Listener,
    is_stopped: Arc<AtomicBool>,
}

struct Watch<'a> {
    messages: Receiver<Message>,
    is_stopped: Arc<AtomicBool>,
    progress: Option<&'a Py<PyAny>>,
}

/// Runs `work`, and waits for it to end whatever happens.
pub(crate) fn run<T: Send>(
    py: Python<'_>,
    progress: Option<&Py<PyAny>>,
    work: impl FnOnce(Caller) -> Result<T> + Send,
) -> Result<T> {
    py.detach(|| {
        let (watch, caller, ending) = Watch::new(progress);
        thread::scope(|scope| {
            let worker = thread::Builder::new().spawn_scoped(scope, move || {
                let _ending = ending;
                work(caller)
            });
            let worker = worker.map_err(PyErr::from)?;
            let watched = watch.until_end();
            let outcome = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            watched?;
            outcome
        })
    })
}

/// Like [`run`], for work that may be stuck on a server or a pipe and has nothing to clean up. An
/// exception is raised at once, and the work is left to end by itself.
pub(crate) fn run_or_abandon<T: Send + 'static>(
    py: Python<'_>,
    progress: Option<&Py<PyAny>>,
    work: impl FnOnce(Caller) -> Result<T> + Send + 'static,
) -> Result<T> {
    py.detach(|| {
        let (watch, caller, ending) = Watch::new(progress);
        let worker = thread::Builder::new().spawn(move || {
            let _ending = ending;
            work(caller)
        });
        let worker = worker.map_err(PyErr::from)?;
        watch.until_end()?;
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl Caller {
    pub(crate) fn workers(&self, threads: Option<usize>) -> Workers {
        let listener = self.listener.clone();
        Workers::new().threads(threads.unwrap_or(0)).progress(move |at| listener(at.done, at.total))
    }

    /// Lets the caller hear of downloads, and stop them or a pause before a retry.
    pub(crate) fn opening(&self, options: OpenOptions) -> OpenOptions {
        let (listener, is_stopped) = (self.listener.clone(), self.is_stopped.clone());
        let options = options.on_download(move |_, done, total| listener(done, total));
        options.stop_when(move || is_stopped.load(Ordering::SeqCst))
    }
}

impl<'a> Watch<'a> {
    fn new(progress: Option<&'a Py<PyAny>>) -> (Self, Caller, Ending) {
        let ((sender, messages), is_stopped) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
        let (ending, is_heard) = (Ending(sender.clone()), progress.is_some());
        let (stop, last_told) = (is_stopped.clone(), Mutex::new(None::<Instant>));
        let listener = move |done, total| {
            let mut last_told = last_told.lock().unwrap_or_else(PoisonError::into_inner);
            if is_heard && (done == total || last_told.is_none_or(|at| at.elapsed() > WAKE_EVERY)) {
                let (answer, answered) = mpsc::sync_channel(0);
                drop(sender.send(Message::Progress(done, total, answer)));
                let _ = answered.recv();
                *last_told = Some(Instant::now());
            }
            if stop.load(Ordering::SeqCst) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        let caller = Caller { listener: Arc::new(listener), is_stopped: is_stopped.clone() };
        (Self { messages, is_stopped, progress }, caller, ending)
    }

    /// Returns when the work has ended, or has been told to stop.
    fn until_end(self) -> PyResult<()> {
        loop {
            let report = match self.messages.recv_timeout(WAKE_EVERY) {
                Ok(Message::Progress(done, total, answer)) => Some((done, total, answer)),
                Err(RecvTimeoutError::Timeout) => None,
                Ok(Message::Ended) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            let outcome = Python::attach(|py| {
                py.check_signals()?;
                match (self.progress, &report) {
                    (Some(callback), &Some((done, total, _))) => {
                        callback.call1(py, (done, total)).map(drop)
                    }
                    _ => Ok(()),
                }
            });
            outcome.inspect_err(|_| self.is_stopped.store(true, Ordering::SeqCst))?;
        }
    }
}
