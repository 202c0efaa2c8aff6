//! Trying again, after pauses that grow or that the server names.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// The Hub counts requests over five minutes.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(600);
const WATCH_PERIOD: Duration = Duration::from_millis(100);
/// Some four seconds of pauses: a wrong address should fail soon.
const TRIES_AT_FIRST: u32 = 5;
/// Over a minute of pauses: a job of hours should outlast an outage.
const TRIES_MIDWAY: u32 = 11;

pub(crate) type Attempt<T> = Result<T, Failure>;

pub(crate) enum Failure {
    Lasting(Error),
    /// Another try may not meet it. The server may have said how long to wait.
    Passing(Error, Option<Duration>),
}

impl Failure {
    pub(crate) fn passing(cause: impl ToString) -> Self {
        let error = Error::new(ErrorKind::Io, cause.to_string())
            .with_rule("remote.network")
            .with_hint("check the network and any proxy, then run again");
        Self::Passing(error, None)
    }

    pub(crate) fn into_error(self) -> Error {
        let (Self::Lasting(error) | Self::Passing(error, _)) = self;
        error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

/// The failures in a row of one piece of work.
pub(super) struct Tries {
    failed: u32,
    most: u32,
}

impl Tries {
    pub(super) fn midway() -> Self {
        Self { failed: 0, most: TRIES_MIDWAY }
    }

    /// Pauses before the next try, or gives up. `watch` may end the pause.
    pub(super) fn after(&mut self, failure: Failure, watch: &dyn Fn() -> Result<()>) -> Result<()> {
        self.failed += 1;
        let asked = match failure {
            Failure::Passing(error, Some(asked)) if asked > LONGEST_ASKED_PAUSE => {
                let hint = format!("the server asks to wait {} seconds", asked.as_secs());
                return Err(error.with_hint(hint));
            }
            Failure::Passing(_, asked) if self.failed < self.most => asked.unwrap_or_default(),
            _ => return Err(failure.into_error()),
        };
        // Spread, so that connections that failed together do not come back together.
        let spread = 1.0 + (RandomState::new().hash_one(0) % 256) as f64 / 512.0;
        let own = (FIRST_PAUSE * (1 << (self.failed - 1))).min(LONGEST_PAUSE).mul_f64(spread);
        let mut left = own.max(asked);
        while !left.is_zero() {
            watch()?;
            std::thread::sleep(left.min(WATCH_PERIOD));
            left = left.saturating_sub(WATCH_PERIOD);
        }
        Ok(())
    }

    pub(super) fn run<T>(
        &mut self,
        watch: &dyn Fn() -> Result<()>,
        mut attempt: impl FnMut() -> Attempt<T>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.after(failure, watch)?,
            }
        }
    }
}

/// Calls `attempt` until it succeeds, fails for good, or has failed a few times. `watch` may end
/// a pause.
pub(crate) fn persistently<T>(
    watch: &dyn Fn() -> Result<()>,
    attempt: impl FnMut() -> Attempt<T>,
) -> Result<T> {
    Tries { failed: 0, most: TRIES_AT_FIRST }.run(watch, attempt)
}
