//! The one seam at which tests make reading and publishing fail. Outside tests it is nothing.

/// An operation on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    Write,
    Sync,
    Rename,
    Exchange,
    Remove,
}

/// Called before each such operation.
#[cfg(not(test))]
#[inline]
pub(crate) fn before(_operation: Operation) -> std::io::Result<()> {
    Ok(())
}

/// Whether to go the way that systems other than Linux go.
#[cfg(all(not(test), target_os = "linux"))]
pub(crate) fn is_portable() -> bool {
    false
}

#[cfg(test)]
pub(crate) use injection::{Fault, PORTABLE, before};

#[cfg(all(test, target_os = "linux"))]
pub(crate) fn is_portable() -> bool {
    PORTABLE.get()
}

#[cfg(test)]
mod injection {
    use std::cell::{Cell, RefCell};
    use std::io;

    use super::Operation;

    thread_local! {
        pub(crate) static PORTABLE: Cell<bool> = const { Cell::new(false) };
        static ARMED: RefCell<Option<(Fault, Vec<Operation>)>> = const { RefCell::new(None) };
    }

    /// What goes wrong on this thread. Operations are counted from zero.
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct Fault {
        /// This operation fails, and the run goes on to handle that.
        pub(crate) fails: Option<usize>,
        /// From this operation on, nothing reaches the disk, as when the process is killed.
        pub(crate) dies: Option<usize>,
        pub(crate) has_exchange: bool,
    }

    impl Fault {
        /// Runs `work`, and also returns the operations that it tried.
        pub(crate) fn during<T>(self, work: impl FnOnce() -> T) -> (T, Vec<Operation>) {
            ARMED.set(Some((self, Vec::new())));
            (work(), ARMED.take().unwrap().1)
        }
    }

    pub(crate) fn before(operation: Operation) -> io::Result<()> {
        ARMED.with_borrow_mut(|armed| {
            let Some((fault, tried)) = armed else { return Ok(()) };
            if operation == Operation::Exchange && !fault.has_exchange {
                return Err(io::ErrorKind::Unsupported.into());
            }
            let number = tried.len();
            tried.push(operation);
            match fault.fails == Some(number) || fault.dies.is_some_and(|from| from <= number) {
                true => Err(io::Error::other("injected fault")),
                false => Ok(()),
            }
        })
    }
}
