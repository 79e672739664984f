//! When a condition has held.

use std::ops::Range;
use std::time::Duration;

use uct_ib_ud::sim::Time;

#[derive(Clone, Debug, Default)]
pub struct Spells(Vec<Range<Time>>);

impl Spells {
    pub fn note(&mut self, now: Time, holds: bool) {
        match self.0.last_mut().filter(|spell| spell.end == Time::NEVER) {
            Some(spell) if !holds => spell.end = now,
            None if holds => self.0.push(now..Time::NEVER),
            _ => {}
        }
    }

    pub fn has_held(&self, period: &Range<Time>) -> bool {
        self.0.iter().any(|spell| spell.start <= period.end && spell.end >= period.start)
    }

    /// For how much of `period` it held.
    pub fn within(&self, period: &Range<Time>) -> Duration {
        let overlap = |spell: &Range<Time>| {
            spell.end.min(period.end).0.saturating_sub(spell.start.max(period.start).0)
        };
        Duration::from_nanos(self.0.iter().map(overlap).sum())
    }
}
