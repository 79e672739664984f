//! Decides the fate of each datagram that leaves its sender.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use arrayvec::ArrayVec;
use fastrand::Rng;

use super::{Impairments, NodeId};

/// Partitions and one-way cuts.
#[derive(Default)]
pub(super) struct Barriers {
    sides: BTreeMap<NodeId, u64>,
    partitions: u64,
    cuts: BTreeSet<(NodeId, NodeId)>,
}

impl Barriers {
    pub fn partition(&mut self, nodes: &[NodeId]) {
        self.partitions += 1;
        self.sides.extend(nodes.iter().map(|&node| (node, self.partitions)));
    }

    pub fn cut(&mut self, from: NodeId, to: NodeId) {
        self.cuts.insert((from, to));
    }

    pub fn block(&self, from: NodeId, to: NodeId) -> bool {
        self.sides.get(&from) != self.sides.get(&to) || self.cuts.contains(&(from, to))
    }
}

/// The random part of a datagram's fate.
pub(super) struct Dice {
    impairments: Impairments,
    rng: Rng,
    /// How many more datagrams each sender in a burst will lose.
    bursts: BTreeMap<NodeId, u32>,
}

impl Dice {
    pub fn new(rng: Rng) -> Self {
        Self { impairments: Impairments::default(), rng, bursts: BTreeMap::new() }
    }

    pub fn set(&mut self, impairments: Impairments) {
        self.impairments = impairments;
        self.bursts.clear();
    }

    pub fn path_mtu(&self) -> usize {
        self.impairments.path_mtu.unwrap_or(usize::MAX)
    }

    /// The extra delay of each copy that travels on; none if the datagram is lost.
    pub fn roll(&mut self, from: NodeId, duplicate: bool) -> ArrayVec<Duration, 2> {
        if self.in_burst(from) || self.chance(self.impairments.loss) {
            return ArrayVec::new();
        }
        let copies = if duplicate || self.chance(self.impairments.duplicate) { 2 } else { 1 };
        (0..copies).map(|_| self.extra_delay()).collect()
    }

    fn in_burst(&mut self, from: NodeId) -> bool {
        let left = match self.bursts.remove(&from) {
            Some(left) => left,
            None if self.chance(self.impairments.burst) => {
                self.rng.u32(1..=self.impairments.max_burst.max(1))
            }
            None => return false,
        };
        if left > 1 {
            self.bursts.insert(from, left - 1);
        }
        true
    }

    fn extra_delay(&mut self) -> Duration {
        if self.chance(self.impairments.long_delay) {
            self.impairments.max_long_delay.mul_f64(self.rng.f64())
        } else if self.chance(self.impairments.reorder) {
            self.impairments.max_reorder_delay.mul_f64(self.rng.f64())
        } else {
            Duration::ZERO
        }
    }

    fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.f64() < probability
    }
}
