//! The round trip to a peer, and the waits that follow from it.

use std::time::Duration;

/// The timers' fixed parts, which follow from the link and the settings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// How long an ack that nobody asked for may wait for data to ride on.
    pub ack_delay: Duration,
    /// The least that a host may be expected to add to a round trip.
    pub jitter: Duration,
    /// The wait before the first probe while the round trip is unknown, and its usual cap.
    pub tick: Duration,
    pub backoff: f64,
    pub timeout: Duration,
}

/// In nanoseconds, saturating at four seconds. Zero means unknown.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rtt {
    smoothed: u32,
    deviation: u32,
    least: u32,
}

impl Rtt {
    #[inline]
    pub fn is_known(&self) -> bool {
        self.smoothed != 0
    }

    pub fn smoothed(&self) -> Duration {
        Duration::from_nanos(self.smoothed.into())
    }

    pub fn least(&self) -> Duration {
        Duration::from_nanos(self.least.into())
    }

    pub fn add_sample(&mut self, rtt: Duration) {
        let sample = u32::try_from(rtt.as_nanos()).unwrap_or(u32::MAX).max(1);
        self.least = if self.is_known() { self.least.min(sample) } else { sample };
        if !self.is_known() || sample < self.smoothed / 16 {
            // The estimate came from a peer that was not polling, and now it is.
            (self.smoothed, self.deviation) = (sample, sample / 2);
            return;
        }
        // One stall of a host must not slow the repair of the next thousand losses.
        let sample = sample.min(self.smoothed.saturating_mul(4));
        self.deviation = self.deviation - self.deviation / 4 + sample.abs_diff(self.smoothed) / 4;
        self.smoothed = self.smoothed - self.smoothed / 8 + sample / 8;
    }

    /// How long a silence lasts before the peer is probed.
    pub fn probe_wait(&self, timing: &Timing) -> Duration {
        if !self.is_known() {
            return timing.tick;
        }
        let margin = Duration::from_nanos(4 * u64::from(self.deviation)).max(timing.jitter);
        (self.smoothed() + margin).min(timing.tick.max(2 * self.smoothed()))
    }
}
