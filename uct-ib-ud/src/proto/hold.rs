//! Decides whether a send leaves at once, or waits to share a datagram and a doorbell.

use std::time::Duration;

use ucs_util::Time;

/// An iface starts to hold when more than its allowance is sent between two progress calls,
/// and stops after a whole period without such a burst.
#[derive(Debug)]
pub(crate) struct Hold {
    allowance: u64,
    period: Duration,
    /// Sends so far, which doubles as the iface's counter of them.
    sends: u64,
    sends_at_progress: u64,
    holding: bool,
    last_burst: Time,
}

impl Hold {
    pub fn new(allowance: u64, period: Duration) -> Self {
        Self {
            allowance,
            period,
            sends: 0,
            sends_at_progress: 0,
            holding: false,
            last_burst: Time(0),
        }
    }

    #[inline]
    pub fn count_send(&mut self) {
        self.sends += 1;
    }

    pub fn sends(&self) -> u64 {
        self.sends
    }

    #[inline]
    pub fn should_hold(&self) -> bool {
        self.holding || self.in_burst()
    }

    /// Whether one more send would not be held.
    #[inline]
    pub fn allows_another(&self) -> bool {
        !self.holding && self.sends - self.sends_at_progress < self.allowance
    }

    #[inline]
    pub fn on_progress(&mut self, now: Time) {
        if self.in_burst() {
            (self.holding, self.last_burst) = (true, now);
        }
        self.sends_at_progress = self.sends;
    }

    #[inline]
    pub fn on_tick(&mut self, now: Time) {
        self.holding = self.holding && now < self.last_burst + self.period;
    }

    /// Nobody will tick during a sleep, and the first send after one should not wait.
    pub fn on_sleep(&mut self) {
        (self.holding, self.sends_at_progress) = (false, self.sends);
    }

    #[inline]
    fn in_burst(&self) -> bool {
        self.sends - self.sends_at_progress > self.allowance
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holding_starts_with_a_burst_and_ends_after_a_quiet_period() {
        let mut hold = Hold::new(2, Duration::from_nanos(100));
        let held = [(); 3].map(|()| {
            hold.count_send();
            hold.should_hold()
        });
        assert_eq!(held, [false, false, true]);
        for (now, holding) in [(10, true), (109, true), (110, false)] {
            hold.on_progress(Time(now));
            hold.on_tick(Time(now));
            assert_eq!(hold.should_hold(), holding);
        }
    }
}
