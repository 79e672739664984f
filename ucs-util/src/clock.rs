//! Monotonic time, real or virtual.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// A moment, in nanoseconds since its [`Clock`] began. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub u64);

impl Time {
    /// Later than every deadline.
    pub const NEVER: Self = Self(u64::MAX);
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A source of [`Time`].
#[derive(Clone, Debug)]
pub enum Clock {
    /// The system's monotonic clock, counted from the given moment.
    Real(Instant),
    /// A clock that a simulation moves.
    Virtual(VirtualClock),
}

impl Clock {
    /// The system's monotonic clock, counted from now.
    pub fn real() -> Self {
        Self::Real(Instant::now())
    }

    /// The current time.
    #[inline]
    pub fn now(&self) -> Time {
        match self {
            Self::Real(origin) => Time(0) + origin.elapsed(),
            Self::Virtual(clock) => clock.now(),
        }
    }
}

/// A clock that stands still until it is moved. Clones show the same time.
#[derive(Clone, Debug, Default)]
pub struct VirtualClock(Arc<AtomicU64>);

impl VirtualClock {
    /// The current time.
    pub fn now(&self) -> Time {
        Time(self.0.load(Ordering::Relaxed))
    }

    /// Moves the clock forward to `time`; an earlier `time` changes nothing.
    pub fn advance_to(&self, time: Time) {
        self.0.fetch_max(time.0, Ordering::Relaxed);
    }
}
