//! What the ranks measured, put together.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uct_ib_ud::Iface;

use super::meter::{Distribution, Tally};

/// An iface's counters by name, with the reasons for drops as `drops.duplicate` and so on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counts(BTreeMap<String, u64>);

/// What one rank measured.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Share {
    pub tally: Tally,
    pub distribution: Distribution,
    pub counts: Counts,
}

/// What the connect test measures besides its rate.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Lifecycle {
    pub bytes_per_ep: f64,
    pub close_us_per_ep: f64,
}

/// The result of one test.
#[derive(Debug)]
pub struct Outcome {
    /// The iterations of all senders, and the time of the slowest.
    pub tally: Tally,
    pub distribution: Distribution,
    /// By rank, like `counts`.
    pub tallies: Vec<Tally>,
    pub counts: Vec<Counts>,
    /// Rank 0's, like the fields below.
    pub capabilities: uct_ib_ud::Capabilities,
    pub open_seconds: f64,
    pub lifecycle: Option<Lifecycle>,
}

impl Counts {
    pub fn of(iface: &mut Iface) -> Self {
        let mut counts = Self::default();
        counts.collect("", &serde_json::json!(iface.tx().counters()));
        counts
    }

    fn collect(&mut self, prefix: &str, counters: &Value) {
        for (name, value) in counters.as_object().into_iter().flatten() {
            match value.as_u64() {
                Some(count) => drop(self.0.insert(format!("{prefix}{name}"), count)),
                None => self.collect(&format!("{name}."), value),
            }
        }
    }

    pub fn since(mut self, earlier: &Self) -> Self {
        for (count, earlier) in self.0.values_mut().zip(earlier.0.values()) {
            *count = count.saturating_sub(*earlier);
        }
        self
    }
}

impl Outcome {
    pub fn new(shares: Vec<Share>, iface: &Iface, open_seconds: f64) -> Self {
        let tallies: Vec<_> = shares.iter().map(|share| share.tally).collect();
        let tally = tallies.iter().fold(Tally::default(), |all, one| Tally {
            iterations: all.iterations.saturating_add(one.iterations),
            seconds: all.seconds.max(one.seconds),
        });
        let (distributions, counts): (Vec<_>, _) =
            shares.into_iter().map(|share| (share.distribution, share.counts)).unzip();
        let (distribution, capabilities) =
            (Distribution::merge(distributions), iface.capabilities().clone());
        Self { tally, distribution, tallies, counts, capabilities, open_seconds, lifecycle: None }
    }

    /// The sum, over all ranks, of the counters whose names start with `prefix`.
    pub fn count(&self, prefix: &str) -> u64 {
        let all = self.counts.iter().flat_map(|counts| &counts.0);
        all.filter(|(name, _)| name.starts_with(prefix))
            .fold(0, |sum, (_, &count)| count.saturating_add(sum))
    }
}
