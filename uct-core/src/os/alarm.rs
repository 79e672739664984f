//! A timer that is reprogrammed only when it would otherwise be late.

use std::io;
use std::time::Instant;

use super::kernel::{Poller, Timer};

/// Ringing early costs one idle wake-up; keeping it exact would cost a system call per sleep.
pub(crate) struct Alarm {
    timer: Timer,
    due: Option<Instant>,
}

impl Alarm {
    pub(crate) fn new(poller: &Poller, key: u64) -> io::Result<Self> {
        let timer = Timer::new()?;
        poller.add(&timer, key)?;
        Ok(Self { timer, due: None })
    }

    /// Makes it ring no later than `at`. If it is ringing, it goes on.
    pub(crate) fn ring_by(&mut self, at: Option<Instant>, now: Instant) {
        if at.is_some_and(|at| self.due.is_none_or(|due| now < due && at < due)) {
            self.set(at, now);
        }
    }

    /// Silences it, and makes it ring again no later than `at`.
    pub(crate) fn restart(&mut self, at: Option<Instant>, now: Instant) {
        if self.due.is_some_and(|due| due <= now) {
            self.set(at, now);
        } else {
            self.ring_by(at, now);
        }
    }

    #[cfg(all(test, loom))]
    pub(crate) fn due(&self) -> Option<Instant> {
        self.due
    }

    pub(crate) fn set(&mut self, at: Option<Instant>, now: Instant) {
        self.timer.set(at.map(|at| at.saturating_duration_since(now)));
        self.due = at;
    }
}
