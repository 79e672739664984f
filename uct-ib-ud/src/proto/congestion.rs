//! The congestion window that all endpoints to one peer share, counted in datagrams.
//!
//! It steers by queueing delay, so that random loss does not close it:
//!
//! - With no queue the window grows by a share of itself, and with one, by a datagram a round trip.
//! - When the delay has been over its target for a round trip, the window is cut towards what
//!   the bare path holds. That drains the queue, so a flow that joined behind one, and took it for
//!   part of the path, learns better.
//! - The target falls as the window grows. So the largest flows give way first, and a crowd of
//!   small ones is allowed the longer queue that it cannot avoid.
//! - Loss beside a queue makes the same cut, which costs nothing if the loss was random. Without
//!   one, only heavy loss counts: a queue too short to show as delay is overflowing.

use std::time::Duration;

use ucs_util::Time;

use super::rtt::Rtt;

const INITIAL: f32 = 16.0;
const LEAST: f32 = 1.0;
/// The round trip that a large flow aims to stay under, in budgets or bare round trips.
const HEADROOM: f32 = 1.3;
/// How many budgets of extra delay a flow of one datagram tolerates.
const CROWD_ALLOWANCE: f32 = 3.0;
/// The share of the bare path that a cut for delay leaves filled.
const DRAIN: f32 = 0.85;
/// Flows that know the path would otherwise give up far more than those that overestimate it.
const DEEPEST_CUT: f32 = 0.3;
/// A sender with room to spare and less than this in flight is not the cause of a queue.
const FEW: u32 = 4;
/// Round trips over the target with the least window, after which the path itself must be longer.
const PATIENCE: u16 = 1024;
/// Any loss is congestion when the bare path is less than this share of the round trip.
const LONG_QUEUE: f32 = 0.5;
/// Loss beyond this share is congestion if there is any queue.
const LIGHT_LOSS: f32 = 0.025;
/// Loss beyond this share is congestion even without delay.
const HEAVY_LOSS: f32 = 0.1;
/// The number of windows over which that share is averaged, and its bounds in datagrams.
const LOSS_MEMORY: (f32, f32, f32) = (8.0, 96.0, 1024.0);
const LOSS_CUT: f32 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Doubling each round trip, until the first sign of a queue or a loss.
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
    /// The queueing delay that a flow with a large window tolerates.
    pub budget: Duration,
}

/// Packed, since each peer has one.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
pub(crate) struct Congestion {
    window: f32,
    /// `window`, rounded down.
    whole: u32,
    in_flight: u32,
    phase: Phase,
    /// Whether the window has been what limited the sender since the last sample.
    filled: bool,
    rounds_at_least: u16,
    /// The seconds by which the path has become longer than its least round trip.
    detour: f32,
    /// The share of the last round trip that was not queueing; one once that has been acted on.
    relief: f32,
    loss_rate: f32,
    /// What was sent before this is old news: it met the same queue or stall as the last sample.
    round_start: Time,
}

impl Congestion {
    pub fn new(limits: &Limits) -> Self {
        let window = INITIAL.min(limits.max_window as f32);
        Self {
            window,
            whole: window as u32,
            in_flight: 0,
            phase: Phase::Opening,
            filled: false,
            rounds_at_least: 0,
            detour: 0.0,
            relief: 1.0,
            loss_rate: 0.0,
            round_start: Time(0),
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

    #[inline(never)]
    fn grow(&mut self, count: f32, limits: &Limits) {
        let memory = self.loss_memory();
        self.loss_rate *= 1.0 - count / memory;
        if self.loss_rate < 0.125 / memory {
            self.loss_rate = 0.0;
        }
        let per_datagram = match self.phase {
            _ if !self.filled => return,
            Phase::Opening => 1.0,
            Phase::Clear if self.loss_rate < LIGHT_LOSS => 0.25,
            Phase::Clear | Phase::Queueing => (1.0 / self.window).min(0.25),
            Phase::Over => return,
        };
        self.resize((self.window + count * per_datagram).min(limits.max_window as f32));
    }

    /// A round trip in which neither host kept the packets waiting.
    pub fn on_sample(&mut self, now: Time, sample: Duration, rtt: &Rtt, limits: &Limits) {
        if self.round_start + sample > now {
            return;
        }
        let (sample, least) = (sample.as_secs_f32(), rtt.least().as_secs_f32());
        self.detour = self.detour.min(sample - least);
        let path = least + self.detour;
        let budget = limits.budget.as_secs_f32();
        // On short paths the target ignores the path, so flows agree even if they misjudge that.
        let base = budget.max(path);
        let target = HEADROOM * base + CROWD_ALLOWANCE * budget / self.window.sqrt();
        let was_over = self.phase == Phase::Over;
        self.phase = match self.phase {
            _ if sample > target => Phase::Over,
            _ if sample > path + (budget / 3.0).max(path / 8.0) => Phase::Queueing,
            Phase::Opening => Phase::Opening,
            _ => Phase::Clear,
        };
        let is_stuck = self.phase == Phase::Over && self.window == LEAST;
        self.rounds_at_least = if is_stuck { (self.rounds_at_least + 1) % PATIENCE } else { 0 };
        if self.rounds_at_least == PATIENCE - 1 {
            self.detour = sample - least;
        }
        // Hosts work in batches, so even the shortest path needs a few in flight.
        self.relief = path.max(budget / 3.0) / sample;
        if self.phase == Phase::Over {
            self.round_start = now;
            // A queue is still there a round trip later, and a stall is not.
            if was_over || self.loss_rate > LIGHT_LOSS {
                self.drain(now);
            }
        }
        self.filled = 2 * self.in_flight >= self.whole;
    }

    /// `count` datagrams, which are no longer in flight, have not arrived.
    pub fn on_lost(&mut self, now: Time, count: u32, rtt: &Rtt) {
        self.loss_rate = (self.loss_rate + count as f32 / self.loss_memory()).min(1.0);
        if self.phase == Phase::Opening {
            self.phase = Phase::Clear;
        }
        if self.relief < LONG_QUEUE || (self.relief < DRAIN && self.loss_rate > LIGHT_LOSS) {
            self.drain(now);
        } else if self.loss_rate > HEAVY_LOSS {
            self.cut_for_loss(now, rtt, LOSS_CUT.min(1.0 - count as f32 / self.window).max(0.25));
        }
    }

    /// Any loss halves the window of a peer that needs everything after it sent again.
    pub fn on_go_back(&mut self, now: Time, rtt: &Rtt) {
        self.cut_for_loss(now, rtt, 0.5);
    }

    /// Cuts at most once a round trip, since a cut takes that long to show.
    fn cut_for_loss(&mut self, now: Time, rtt: &Rtt, factor: f32) {
        if now >= self.round_start + rtt.smoothed() {
            self.round_start = now;
            self.resize((self.window * factor).max(LEAST));
            if self.phase != Phase::Over {
                self.phase = Phase::Queueing;
            }
        }
    }

    /// Gives up this flow's part of the queue that the last sample showed.
    fn drain(&mut self, now: Time) {
        if self.relief < 1.0 && (self.filled || self.in_flight >= FEW) {
            // Credit may have kept the sender far below its window.
            let used = if self.filled { self.window } else { self.in_flight as f32 };
            self.resize((used * (DRAIN * self.relief).max(DEEPEST_CUT)).max(LEAST));
            (self.relief, self.round_start) = (1.0, now);
        }
    }

    fn loss_memory(&self) -> f32 {
        let (windows, least, most) = LOSS_MEMORY;
        (windows * self.window).clamp(least, most)
    }

    fn resize(&mut self, window: f32) {
        (self.window, self.whole) = (window, window as u32);
    }
}
