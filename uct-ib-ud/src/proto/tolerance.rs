//! How much reordering a path has shown, and so how long a gap is not yet a loss.

use std::time::Duration;

const LEAST_DISTANCE: u8 = 3;
const MOST_DOUBLINGS: u8 = 4;
/// Losses in a row that were real, after which the tolerance is lowered again.
const CALM: u8 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tolerance {
    distance: u8,
    doublings: u8,
    calm: u8,
}

impl Default for Tolerance {
    fn default() -> Self {
        Self { distance: LEAST_DISTANCE, doublings: 0, calm: 0 }
    }
}

impl Tolerance {
    /// A datagram is lost once one sent this many transmissions later has arrived.
    pub fn distance(self) -> u64 {
        self.distance.into()
    }

    /// It is also lost this long after any later one was reported.
    pub fn wait(self, least_rtt: Duration, jitter: Duration) -> Duration {
        (least_rtt.max(jitter) / 4) * (1 << self.doublings)
    }

    /// A datagram arrived after one that was sent `distance` transmissions later.
    pub fn on_overtaken(&mut self, distance: u64) {
        if distance >= self.distance() {
            self.distance = u8::try_from(distance + 1).unwrap_or(u8::MAX);
            self.calm = 0;
        }
    }

    /// Something that was resent had not been lost.
    pub fn on_needless_resend(&mut self) {
        self.distance = self.distance.saturating_add(self.distance / 2);
        self.doublings = (self.doublings + 1).min(MOST_DOUBLINGS);
        self.calm = 0;
    }

    pub fn on_loss(&mut self) {
        self.calm += 1;
        if self.calm == CALM {
            let distance = (self.distance / 2).max(LEAST_DISTANCE);
            *self = Self { distance, doublings: self.doublings.saturating_sub(1), calm: 0 };
        }
    }
}
