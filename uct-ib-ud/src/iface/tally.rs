//! Completion counters, and the operations that wait for them.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;

use super::event::{Count, Counter, Ep};
use super::job::Transfer;

#[derive(Default)]
struct Tally {
    count: Count,
    /// By threshold, then in the order given.
    deferred: BTreeMap<(u64, u64), (Ep, Transfer)>,
}

#[derive(Default)]
pub(super) struct Tallies {
    tallies: HashMap<Counter, Tally>,
    issued: u32,
    deferrals: u64,
    /// Operations whose threshold is reached.
    pub triggered: VecDeque<(Ep, Transfer)>,
}

impl Tallies {
    pub fn create(&mut self) -> Counter {
        loop {
            self.issued = self.issued.wrapping_add(1);
            if self.tallies.try_insert(Counter(self.issued), Tally::default()).is_ok() {
                return Counter(self.issued);
            }
        }
    }

    /// Returns the operations that were still waiting.
    pub fn destroy(&mut self, counter: Counter) -> impl Iterator<Item = (Ep, Transfer)> + use<> {
        self.tallies.remove(&counter).unwrap_or_default().deferred.into_values()
    }

    /// Takes every operation that is waiting, in the order given.
    pub fn take_deferred(&mut self) -> Vec<(Ep, Transfer)> {
        let mut all: Vec<_> = self
            .tallies
            .values_mut()
            .flat_map(|tally| std::mem::take(&mut tally.deferred))
            .collect();
        all.sort_by_key(|((_, order), _)| *order);
        all.into_iter().map(|(_, deferred)| deferred).collect()
    }

    pub fn get(&self, counter: Counter) -> Option<Count> {
        self.tallies.get(&counter).map(|tally| tally.count)
    }

    pub fn add(&mut self, counter: Counter, more: Count) {
        let Some(tally) = self.tallies.get_mut(&counter) else { return };
        tally.count.succeeded = tally.count.succeeded.saturating_add(more.succeeded);
        tally.count.failed += more.failed;
        while let Some(first) = tally.deferred.first_entry()
            && first.key().0 <= tally.count.succeeded
        {
            self.triggered.push_back(first.remove());
        }
    }

    /// `counter` must exist.
    pub fn defer(&mut self, counter: Counter, threshold: u64, ep: Ep, transfer: Transfer) {
        if let Some(tally) = self.tallies.get_mut(&counter) {
            self.deferrals += 1;
            tally.deferred.insert((threshold, self.deferrals), (ep, transfer));
            self.add(counter, Count::default());
        }
    }
}
