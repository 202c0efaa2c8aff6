//! The signals that would end a run with its temporary files still there.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::signal;
use signal_hook::flag;

/// A request to stop, which the job hears through its progress listener.
#[derive(Clone, Default)]
pub(crate) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on the first signal lets the job clean up. A second Ctrl-C or SIGTERM kills.
    pub(crate) fn catch(&self) -> io::Result<()> {
        for signal in [signal::SIGINT, signal::SIGTERM] {
            flag::register_conditional_default(signal, self.0.clone())?;
            flag::register(signal, self.0.clone())?;
        }
        // These come more than once unasked. Under `nohup`, SIGHUP must stay ignored.
        #[cfg(unix)]
        for signal in [signal::SIGHUP, signal::SIGXCPU] {
            if !is_ignored(signal) {
                flag::register(signal, self.0.clone())?;
            }
        }
        Ok(())
    }

    pub(crate) fn has_come(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Makes a write past `ulimit -f` an ordinary error, as on a full disk.
pub(crate) fn survive_size_limit() -> io::Result<()> {
    #[cfg(unix)]
    flag::register(signal::SIGXFSZ, Arc::default())?;
    Ok(())
}

#[cfg(unix)]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
