//! The congestion window that all endpoints to one peer share, counted in datagrams.
//!
//! It steers by queueing delay, so that random loss does not close it. The delay that a flow
//! tolerates falls as its window grows. Flows at one bottleneck see the same delay, so they
//! settle on the same window, and a crowd of them is allowed a longer queue than a pair.

use std::time::Duration;

use ucs_util::Time;

use super::rtt::Rtt;

const INITIAL: f32 = 16.0;
const LEAST: f32 = 1.0;
/// How many budgets of extra delay a flow of one datagram tolerates.
const CROWD_ALLOWANCE: f32 = 3.0;
/// Loss beyond this share is congestion even without delay: the queue is short.
const RANDOM_LOSS: f32 = 0.1;
/// The number of datagrams over which that share is averaged.
const LOSS_MEMORY: f32 = 256.0;
const LOSS_CUT: f32 = 0.7;
const DEEPEST_CUT: f32 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Doubling each round trip, until the first sign of a queue.
    Opening,
    /// The queue is empty, so there is bandwidth to find quickly.
    Clear,
    /// There is a queue, within its target.
    Queueing,
    /// The queue is beyond its target.
    Over,
}

/// The fixed parts, the same for every peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub max_window: u32,
    /// The queueing delay that a flow with a large window aims for.
    pub budget: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Congestion {
    window: f32,
    /// `window`, rounded up or down in turn so that its fraction counts.
    whole: u32,
    rounding: f32,
    in_flight: u32,
    phase: Phase,
    /// Whether the window has been what limited the sender since the last sample.
    filled: bool,
    previous_delay: f32,
    loss_rate: f32,
    next_cut: Time,
}

impl Congestion {
    pub fn new(limits: &Limits) -> Self {
        let window = INITIAL.min(limits.max_window as f32);
        Self {
            window,
            whole: window as u32,
            rounding: 0.0,
            in_flight: 0,
            phase: Phase::Opening,
            filled: false,
            previous_delay: 0.0,
            loss_rate: 0.0,
            next_cut: Time(0),
        }
    }

    #[inline]
    pub fn window(&self) -> u32 {
        self.whole
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.in_flight < self.whole
    }

    #[inline]
    pub fn on_sent(&mut self) {
        self.in_flight += 1;
        self.filled |= self.in_flight >= self.whole;
    }

    /// `count` datagrams are no longer in the network, for whatever reason.
    #[inline]
    pub fn release(&mut self, count: u32) {
        self.in_flight -= count;
    }

    /// `count` datagrams have arrived.
    #[inline]
    pub fn on_delivered(&mut self, count: u32, limits: &Limits) {
        if self.filled || self.loss_rate > 0.0 {
            self.grow(count as f32, limits);
        }
    }

    fn grow(&mut self, count: f32, limits: &Limits) {
        self.loss_rate *= (1.0 - count / LOSS_MEMORY).max(0.0);
        if self.loss_rate < 1.0 / LOSS_MEMORY / 8.0 {
            self.loss_rate = 0.0;
        }
        let per_datagram = match self.phase {
            _ if !self.filled => return,
            Phase::Opening => 1.0,
            Phase::Clear if self.loss_rate < RANDOM_LOSS / 2.0 => {
                (1.0 / self.window).clamp(0.125, 0.5)
            }
            Phase::Clear | Phase::Queueing => (1.0 / self.window).min(0.125),
            Phase::Over => 0.0,
        };
        self.resize((self.window + count * per_datagram).min(limits.max_window as f32));
    }

    /// A round trip in which neither host kept the packets waiting.
    pub fn on_sample(&mut self, now: Time, sample: Duration, rtt: &Rtt, limits: &Limits) {
        let latest = sample.saturating_sub(rtt.least()).as_secs_f32();
        // A queue shows in every sample, a stall in only one.
        let delay = latest.min(std::mem::replace(&mut self.previous_delay, latest));
        let budget = limits.budget.max(rtt.least() / 4).as_secs_f32();
        let target = budget * (1.0 + CROWD_ALLOWANCE / self.window.sqrt());
        self.phase = match self.phase {
            _ if delay > target => Phase::Over,
            _ if latest > budget / 2.0 => Phase::Queueing,
            Phase::Opening => Phase::Opening,
            _ => Phase::Clear,
        };
        if self.phase == Phase::Over && self.filled {
            self.cut(now, sample, 1.0 - (delay - target) / sample.as_secs_f32());
        }
        self.filled = 2 * self.in_flight >= self.whole;
    }

    pub fn on_lost(&mut self, now: Time, count: u32, rtt: &Rtt) {
        self.loss_rate = (self.loss_rate + count as f32 / LOSS_MEMORY).min(1.0);
        if self.phase == Phase::Over || self.loss_rate > RANDOM_LOSS {
            self.phase = if self.phase == Phase::Over { Phase::Over } else { Phase::Queueing };
            self.cut(now, rtt.smoothed(), LOSS_CUT);
        }
    }

    /// Any loss halves the window of a peer that needs everything after it sent again.
    pub fn on_go_back(&mut self, now: Time, rtt: &Rtt) {
        self.phase = Phase::Queueing;
        self.cut(now, rtt.smoothed(), DEEPEST_CUT);
    }

    /// Cuts at most once a round trip, since a cut takes that long to show.
    fn cut(&mut self, now: Time, round_trip: Duration, factor: f32) {
        if now >= self.next_cut {
            self.next_cut = now + round_trip;
            self.resize((self.window * factor.max(DEEPEST_CUT)).max(LEAST));
        }
    }

    fn resize(&mut self, window: f32) {
        let wanted = window + self.rounding;
        (self.window, self.whole) = (window, wanted as u32);
        self.rounding = wanted - self.whole as f32;
    }
}
