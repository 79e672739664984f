//! Decides when a silent peer is probed, and when it is given up.
//!
//! The data path only sets flags here, so it needs no clock. Silence is the sum of the waits
//! that were scheduled, not the time that passed: a pause of our own is not the peer's fault.

use std::time::Duration;

use super::rtt::Timing;

/// So that a path which comes back is noticed soon, however long the timeout.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Wait,
    Probe,
    Dead,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Sign {
    #[default]
    None,
    Alive,
    Progress,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Watchdog {
    sign: Sign,
    probes: u32,
    wait: Duration,
    silence: Duration,
}

impl Watchdog {
    /// The oldest unacknowledged datagram is a newer one than before.
    #[inline]
    pub fn on_progress(&mut self) {
        self.sign = Sign::Progress;
    }

    /// The peer is there and owes us nothing yet: it is busy, or its application is.
    #[inline]
    pub fn on_alive(&mut self) {
        self.sign = self.sign.max(Sign::Alive);
    }

    /// Starts afresh, and returns the wait until [`expire`](Self::expire).
    pub fn restart(&mut self, wait: Duration) -> Duration {
        *self = Self { wait, ..Self::default() };
        wait
    }

    /// Ends the present wait early, and starts one of `wait`. Silence so far still counts.
    pub fn shorten(&mut self, wait: Duration) {
        if self.sign == Sign::Progress {
            self.restart(wait);
        }
        self.wait = wait;
    }

    /// The wait is over. `first_wait` starts the next round if there was progress.
    pub fn expire(&mut self, first_wait: Duration, timing: &Timing) -> Verdict {
        self.silence = match std::mem::take(&mut self.sign) {
            Sign::Progress => {
                self.restart(first_wait);
                return Verdict::Wait;
            }
            Sign::Alive => Duration::ZERO,
            Sign::None => self.silence.saturating_add(self.wait),
        };
        if self.silence >= timing.timeout {
            return Verdict::Dead;
        }
        let longest = (timing.timeout / 16).min(LONGEST_WAIT).max(first_wait);
        let grown = Duration::try_from_secs_f64(self.wait.as_secs_f64() * timing.backoff);
        self.wait = grown.unwrap_or(longest).min(longest).min(timing.timeout - self.silence);
        self.probes = self.probes.saturating_add(1);
        Verdict::Probe
    }

    pub fn wait(&self) -> Duration {
        self.wait
    }

    pub fn silence(&self) -> Duration {
        self.silence
    }

    /// Probes since the last progress.
    #[inline]
    pub fn probes(&self) -> u32 {
        self.probes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);
    const TIMING: Timing = Timing {
        ack_delay: MS,
        jitter: MS,
        tick: MS,
        backoff: 2.0,
        timeout: Duration::from_millis(160),
    };

    #[test]
    fn waits_grow_and_add_up_to_the_timeout() {
        let mut watchdog = Watchdog::default();
        let mut waits = vec![watchdog.restart(MS)];
        while watchdog.expire(MS, &TIMING) == Verdict::Probe {
            waits.push(watchdog.wait());
        }
        assert_eq!(waits[..6], [1, 2, 4, 8, 10, 10].map(|count| count * MS));
        assert_eq!(waits.iter().sum::<Duration>(), TIMING.timeout);
    }

    #[test]
    fn a_busy_peer_is_probed_ever_less_but_never_given_up() {
        let mut watchdog = Watchdog::default();
        watchdog.restart(MS);
        for _ in 0..1000 {
            watchdog.on_alive();
            assert_eq!(watchdog.expire(MS, &TIMING), Verdict::Probe);
        }
        assert_eq!(watchdog.wait(), 10 * MS);
    }
}
