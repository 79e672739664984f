//! The engine's view of time, which costs a spinning application few clock reads.

use std::time::Duration;

use ucs_util::{Clock, Time};

/// Reads closer together than this mean that the application is spinning.
const SPINNING: Duration = Duration::from_micros(4);
const MOST_SKIPS: u8 = 63;

#[derive(Debug)]
pub(super) struct Ticker {
    clock: Clock,
    now: Time,
    last_tick: Time,
    skips: u8,
    skips_left: u8,
}

impl Ticker {
    pub fn new(clock: Clock) -> Self {
        let now = clock.now();
        Self { clock, now, last_tick: now, skips: 0, skips_left: 0 }
    }

    /// The time at the last read.
    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn peek(&self) -> Time {
        self.clock.now()
    }

    pub fn read(&mut self) -> Time {
        self.now = self.clock.now();
        self.now
    }

    /// Whether this progress call can do without the clock.
    #[inline]
    pub fn skip(&mut self) -> bool {
        self.skips_left.checked_sub(1).map(|left| self.skips_left = left).is_some()
    }

    /// Reads the clock, and returns the time since the tick before.
    pub fn tick(&mut self) -> Duration {
        let gap = self.read() - self.last_tick;
        let spinning = gap < SPINNING && matches!(self.clock, Clock::Real(_));
        self.skips = if spinning { (2 * self.skips + 1).min(MOST_SKIPS) } else { 0 };
        (self.last_tick, self.skips_left) = (self.now, self.skips);
        gap
    }

    /// Makes the next progress call tick.
    pub fn stop_skipping(&mut self) {
        (self.skips, self.skips_left) = (0, 0);
    }
}
