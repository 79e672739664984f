//! A hierarchical timer wheel.
//!
//! Time is cut into ticks, and a tick is read as a number in base 64. An entry sits at the level of
//! the highest digit in which its tick differs from the cursor, in the slot of that digit. So the
//! first occupied slot of the lowest occupied level always holds the earliest entry.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use slab::Slab;

use crate::Time;

/// A tick is 1024 ns.
const TICK_BITS: u32 = 10;
const DIGIT_BITS: u32 = 6;
const SLOTS: usize = 1 << DIGIT_BITS;
const LEVELS: usize = (u64::BITS - TICK_BITS).div_ceil(DIGIT_BITS) as usize;

/// Items that come out in the order of their deadlines.
///
/// Nothing can be cancelled: callers ignore the entries that have become stale.
#[derive(Debug)]
pub struct TimerWheel<T> {
    entries: Slab<Entry<T>>,
    slots: Box<[[Slot; SLOTS]; LEVELS]>,
    /// For each level, a bit for each slot that has entries.
    occupied: [u64; LEVELS],
    /// The tick reached so far. The slots hold only later ticks.
    cursor: u64,
    /// The other entries, which are ordered exactly so that none comes out early.
    reached: BinaryHeap<Reverse<(Time, usize)>>,
    /// The earliest deadline, so that polling costs one comparison.
    earliest: Option<Time>,
}

#[derive(Debug)]
struct Entry<T> {
    at: Time,
    item: T,
    next_in_slot: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
struct Slot {
    first: Option<usize>,
    earliest: Time,
}

impl Slot {
    const EMPTY: Self = Self { first: None, earliest: Time::NEVER };
}

impl<T> TimerWheel<T> {
    /// An empty wheel.
    pub fn new() -> Self {
        Self {
            entries: Slab::new(),
            slots: Box::new([[Slot::EMPTY; SLOTS]; LEVELS]),
            occupied: [0; LEVELS],
            cursor: 0,
            reached: BinaryHeap::new(),
            earliest: None,
        }
    }

    /// Adds an item that expires at `at`, which may be in the past.
    pub fn insert(&mut self, at: Time, item: T) {
        let key = self.entries.insert(Entry { at, item, next_in_slot: None });
        self.place(key);
        self.earliest = Some(self.earliest.map_or(at, |earliest| earliest.min(at)));
    }

    /// Removes the earliest item and returns it with its deadline, unless that is after `now`.
    #[inline]
    pub fn pop_expired(&mut self, now: Time) -> Option<(Time, T)> {
        if self.earliest? > now { None } else { self.pop_earliest() }
    }

    /// The earliest deadline.
    #[inline]
    pub fn next_deadline(&self) -> Option<Time> {
        self.earliest
    }

    /// Whether there are no items.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns what memory it can.
    pub fn shrink_to_fit(&mut self) {
        self.entries.shrink_to_fit();
        self.reached.shrink_to_fit();
    }

    fn pop_earliest(&mut self) -> Option<(Time, T)> {
        if self.reached.is_empty() {
            self.advance();
        }
        let Reverse((at, key)) = self.reached.pop()?;
        self.earliest = match self.reached.peek() {
            Some(&Reverse((next, _))) => Some(next),
            None => self.first_slot().map(|(level, digit)| self.slots[level][digit].earliest),
        };
        Some((at, self.entries.remove(key).item))
    }

    /// Jumps to the earliest entry, which moves the others of its slot to lower levels.
    fn advance(&mut self) {
        let Some((level, digit)) = self.first_slot() else { return };
        let slot = std::mem::replace(&mut self.slots[level][digit], Slot::EMPTY);
        self.occupied[level] &= !(1 << digit);
        self.cursor = slot.earliest.0 >> TICK_BITS;
        let mut next = slot.first;
        while let Some(key) = next {
            next = self.entries[key].next_in_slot;
            self.place(key);
        }
    }

    fn first_slot(&self) -> Option<(usize, usize)> {
        let level = self.occupied.iter().position(|&slots| slots != 0)?;
        Some((level, self.occupied[level].trailing_zeros() as usize))
    }

    fn place(&mut self, key: usize) {
        let entry = &mut self.entries[key];
        let tick = entry.at.0 >> TICK_BITS;
        if tick <= self.cursor {
            self.reached.push(Reverse((entry.at, key)));
            return;
        }
        let level = (tick ^ self.cursor).ilog2() / DIGIT_BITS;
        let digit = (tick >> (level * DIGIT_BITS)) as usize % SLOTS;
        let slot = &mut self.slots[level as usize][digit];
        entry.next_in_slot = slot.first.replace(key);
        slot.earliest = slot.earliest.min(entry.at);
        self.occupied[level as usize] |= 1 << digit;
    }
}

impl<T> Default for TimerWheel<T> {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_a_sorted_set(
            steps in prop::collection::vec((0..8, any::<u64>(), 0..64u32), 0..400),
            scale in 0..50u32,
        ) {
            let mut wheel = TimerWheel::new();
            let mut model = BTreeSet::new();
            let mut now = 0u64;
            let drain = std::iter::repeat_n((8, 0, 0), steps.len());
            for (id, (action, bits, shift)) in steps.into_iter().chain(drain).enumerate() {
                let span = bits >> shift >> scale;
                let (before, after) = (now.saturating_sub(span), now.saturating_add(span));
                if action < 4 {
                    let at = Time(if action == 0 { before } else { after });
                    wheel.insert(at, id);
                    model.insert((at, id));
                } else {
                    now = [before, now, now.saturating_add(span % 2048), after, u64::MAX][action as usize - 4];
                    let due = model.first().map(|&(at, _)| at).filter(|at| at.0 <= now);
                    let popped = wheel.pop_expired(Time(now));
                    prop_assert_eq!(popped.map(|(at, _)| at), due);
                    prop_assert!(popped.is_none_or(|entry| model.remove(&entry)));
                }
                prop_assert_eq!(wheel.next_deadline(), model.first().map(|&(at, _)| at));
                prop_assert_eq!(wheel.is_empty(), model.is_empty());
            }
            prop_assert!(wheel.is_empty());
        }
    }

    #[test]
    fn the_last_moment_is_a_deadline_like_any_other() {
        let mut wheel = TimerWheel::new();
        wheel.insert(Time::NEVER, ());
        assert_eq!(wheel.pop_expired(Time(u64::MAX - 1)), None);
        assert_eq!(wheel.pop_expired(Time::NEVER), Some((Time::NEVER, ())));
    }
}
