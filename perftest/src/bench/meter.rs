//! The stopwatch of one phase, which also says when the phase is over.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use quanta::Clock;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::test::{Length, Test};

/// How often the observer is called.
const TICK: Duration = Duration::from_millis(100);
/// The histogram counts in fractions of a cycle, since a message of a stream takes only a few.
const FRACTION: u64 = 256;
/// A stream reads the clock after this many operations, or this many bytes.
const GROUP: usize = 256;
const GROUP_BYTES: usize = 1 << 20;

/// The cycle counter. Calibrating it takes a moment.
static CLOCK: LazyLock<Clock> = LazyLock::new(Clock::new);

/// How far a rank has come.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub iterations: u64,
    pub seconds: f64,
}

/// Seconds an iteration took, ascending, each with how many iterations took them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Distribution(pub Vec<(f64, u64)>);

/// Is told of a running phase now and then, and may end it.
pub type Observer<'a> = dyn FnMut(Tally, &dyn Fn() -> Distribution) -> Result<()> + 'a;

pub struct Meter<'a> {
    clock: Clock,
    seconds_per_cycle: f64,
    histogram: Histogram<u64>,
    observer: &'a mut Observer<'a>,
    group: u64,
    done: u64,
    goal: u64,
    /// In cycles, like the three readings below.
    time_limit: u64,
    start: u64,
    last: u64,
    next_tick: u64,
}

impl<'a> Meter<'a> {
    /// Does the slow part of the first [`start`](Self::start) ahead of time.
    pub fn calibrate() {
        LazyLock::force(&CLOCK);
    }

    pub fn start(test: &Test, length: Length, observer: &'a mut Observer<'a>) -> Self {
        const MANY: u64 = 1 << 32;
        let clock = CLOCK.clone();
        let seconds_per_cycle = clock.delta(0, MANY).as_secs_f64() / MANY as f64;
        let histogram = Histogram::new_with_max(1 << 50, 3).expect("the bounds are valid");
        let group = match test.gap {
            _ if test.pattern.is_latency() => 1,
            Some(_) => test.gap_every,
            None => (GROUP_BYTES / test.size).clamp(1, GROUP) as u64,
        };
        let cycles = |time: Duration| (time.as_secs_f64() / seconds_per_cycle) as u64;
        let now = clock.raw();
        Self {
            clock,
            seconds_per_cycle,
            histogram,
            observer,
            group,
            done: 0,
            goal: length.iterations.unwrap_or(u64::MAX),
            time_limit: length.time.map_or(u64::MAX, cycles),
            start: now,
            last: now,
            next_tick: now,
        }
    }

    /// How many operations to do before the next lap, unless the phase is over.
    #[inline(always)]
    pub fn next_group(&self) -> Option<u64> {
        (self.done < self.goal).then(|| self.group.min(self.goal - self.done))
    }

    /// Notes that `count` operations have ended.
    #[inline(always)]
    pub fn lap(&mut self, count: u64) -> Result<()> {
        self.done += count;
        self.sample(count)
    }

    /// Counts a round trip that has just begun, and times the one before. Reading the clock
    /// while the message travels keeps it out of the latency.
    #[inline(always)]
    pub fn lap_after_send(&mut self) -> Result<()> {
        self.done += 1;
        if self.done == 1 { Ok(()) } else { self.sample(1) }
    }

    /// Times the last round trip, once it has ended.
    pub fn end_round_trips(&mut self) -> Result<()> {
        if self.done == 0 { Ok(()) } else { self.sample(1) }
    }

    #[inline(always)]
    fn sample(&mut self, count: u64) -> Result<()> {
        let now = self.clock.raw();
        let cycles = now.saturating_sub(self.last);
        self.histogram.saturating_record_n(cycles * FRACTION / count, count);
        self.last = now;
        if now < self.next_tick { Ok(()) } else { self.tick() }
    }

    #[cold]
    fn tick(&mut self) -> Result<()> {
        let deadline = self.start.saturating_add(self.time_limit);
        if self.last >= deadline {
            self.goal = self.done;
        }
        let period = (TICK.as_secs_f64() / self.seconds_per_cycle) as u64;
        self.next_tick = deadline.min(self.last + period);
        let (tally, histogram, scale) = (self.tally(), &self.histogram, self.seconds_per_cycle);
        (self.observer)(tally, &|| Distribution::new(histogram, scale))
    }

    /// Computes, if `test` asks for a gap here. A latency leaves the gap out; a rate does not.
    #[inline(always)]
    pub fn gap(&mut self, test: &Test) {
        let Some(gap) = test.gap else { return };
        if self.done < self.goal && self.done.is_multiple_of(test.gap_every) {
            let before = self.clock.raw();
            compute(gap);
            if test.pattern.is_latency() {
                let cycles = self.clock.raw().saturating_sub(before);
                (self.start, self.last) = (self.start + cycles, self.last + cycles);
                self.time_limit = self.time_limit.saturating_sub(cycles);
            }
        }
    }

    fn tally(&self) -> Tally {
        let seconds = self.last.saturating_sub(self.start) as f64 * self.seconds_per_cycle;
        Tally { iterations: self.done, seconds }
    }

    pub fn stop(mut self) -> (Tally, Distribution) {
        self.last = self.clock.raw();
        (self.tally(), Distribution::new(&self.histogram, self.seconds_per_cycle))
    }
}

/// Keeps the CPU busy, and the iface unattended.
#[cold]
pub fn compute(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        std::hint::spin_loop();
    }
}

impl Distribution {
    fn new(histogram: &Histogram<u64>, seconds_per_cycle: f64) -> Self {
        let seconds = |value| value as f64 / FRACTION as f64 * seconds_per_cycle;
        let buckets = histogram.iter_recorded();
        Self(buckets.map(|at| (seconds(at.value_iterated_to()), at.count_at_value())).collect())
    }

    pub fn merge(all: impl IntoIterator<Item = Self>) -> Self {
        let mut merged: Vec<_> = all.into_iter().flat_map(|one| one.0).collect();
        merged.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self(merged)
    }

    pub fn count(&self) -> f64 {
        self.0.iter().map(|&(_, count)| count as f64).sum()
    }

    /// The seconds that `rank` percent of the iterations stayed within.
    pub fn percentile(&self, rank: f64) -> f64 {
        let mut left = self.count() * rank / 100.0;
        let found = self.0.iter().find(|&&(_, count)| {
            left -= count as f64;
            left <= 0.0
        });
        found.or(self.0.last()).map_or(0.0, |&(seconds, _)| seconds)
    }
}
