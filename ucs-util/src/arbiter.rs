//! Queues that take turns.

use std::collections::VecDeque;
use std::hash::Hash;

use hashbrown::HashMap;
use slab::Slab;

/// A few small queues are kept, so that a group that empties and refills does not allocate.
const MAX_SPARE_QUEUES: usize = 64;
const MAX_SPARE_CAPACITY: usize = 64;

/// A FIFO for each group, and a round robin of the groups that are scheduled.
///
/// An empty group takes no memory. Every operation takes constant time.
#[derive(Debug)]
pub struct Arbiter<G, T> {
    groups: HashMap<G, Group<T>>,
    turns: Turns<G>,
    spare: Vec<VecDeque<T>>,
}

#[derive(Debug)]
struct Group<T> {
    /// Never empty.
    items: VecDeque<T>,
    turn: Option<usize>,
}

impl<G: Copy + Eq + Hash, T: Copy> Arbiter<G, T> {
    /// An arbiter with no items.
    pub fn new() -> Self {
        let turns = Turns { nodes: Slab::new(), first: None, last: None };
        Self { groups: HashMap::new(), turns, spare: Vec::new() }
    }

    /// Appends an item to its group, without scheduling the group.
    pub fn push(&mut self, group: G, item: T) {
        let empty = || Group { items: self.spare.pop().unwrap_or_default(), turn: None };
        self.groups.entry(group).or_insert_with(empty).items.push_back(item);
    }

    /// Gives the group a turn after all others, unless it is empty or already has one.
    pub fn schedule(&mut self, group: G) {
        if let Some(state) = self.groups.get_mut(&group) {
            state.turn.get_or_insert_with(|| self.turns.push(group));
        }
    }

    /// How many groups wait for their turn.
    #[inline]
    pub fn scheduled(&self) -> usize {
        self.turns.nodes.len()
    }

    /// Deschedules the group whose turn it is, and returns its first item without removing it.
    pub fn next_turn(&mut self) -> Option<(G, T)> {
        let group = self.turns.remove(self.turns.first?);
        let state = self.groups.get_mut(&group)?;
        state.turn = None;
        Some((group, *state.items.front()?))
    }

    /// Removes the group's first item and tells whether more remain. An emptied group loses its turn.
    pub fn pop(&mut self, group: G) -> bool {
        let Some(state) = self.groups.get_mut(&group) else { return false };
        state.items.pop_front();
        if !state.items.is_empty() {
            return true;
        }
        let queue = self.purge(group);
        if self.spare.len() < MAX_SPARE_QUEUES && queue.capacity() <= MAX_SPARE_CAPACITY {
            self.spare.push(queue);
        }
        false
    }

    /// Deschedules the group and takes all its items.
    pub fn purge(&mut self, group: G) -> VecDeque<T> {
        let Some(state) = self.groups.remove(&group) else { return VecDeque::new() };
        if let Some(turn) = state.turn {
            self.turns.remove(turn);
        }
        state.items
    }

    /// Whether no group has items.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }
}

impl<G: Copy + Eq + Hash, T: Copy> Default for Arbiter<G, T> {
    fn default() -> Self {
        Self::new()
    }
}

/// A linked list, because a purged group leaves from the middle.
#[derive(Debug)]
struct Turns<G> {
    nodes: Slab<Turn<G>>,
    first: Option<usize>,
    last: Option<usize>,
}

#[derive(Debug)]
struct Turn<G> {
    group: G,
    previous: Option<usize>,
    next: Option<usize>,
}

impl<G> Turns<G> {
    fn push(&mut self, group: G) -> usize {
        let key = self.nodes.insert(Turn { group, previous: self.last, next: None });
        match self.last.replace(key) {
            Some(last) => self.nodes[last].next = Some(key),
            None => self.first = Some(key),
        }
        key
    }

    fn remove(&mut self, key: usize) -> G {
        let Turn { group, previous, next } = self.nodes.remove(key);
        match previous {
            Some(previous) => self.nodes[previous].next = next,
            None => self.first = next,
        }
        match next {
            Some(next) => self.nodes[next].previous = previous,
            None => self.last = previous,
        }
        group
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const GROUPS: usize = 5;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_plain_queues(steps in prop::collection::vec((0..10, 0..GROUPS), 0..400)) {
            let mut arbiter = Arbiter::new();
            let mut queues: [VecDeque<usize>; GROUPS] = Default::default();
            let mut turns = VecDeque::new();
            for (item, (action, group)) in steps.into_iter().enumerate() {
                match action {
                    0..3 => {
                        arbiter.push(group, item);
                        queues[group].push_back(item);
                    }
                    3..6 => {
                        arbiter.schedule(group);
                        if !turns.contains(&group) {
                            turns.push_back(group);
                        }
                    }
                    6 => {
                        let expected = turns.pop_front().map(|group| (group, queues[group][0]));
                        prop_assert_eq!(arbiter.next_turn(), expected);
                    }
                    7..9 => {
                        queues[group].pop_front();
                        prop_assert_eq!(arbiter.pop(group), !queues[group].is_empty());
                    }
                    _ => prop_assert_eq!(arbiter.purge(group), std::mem::take(&mut queues[group])),
                }
                turns.retain(|&group| !queues[group].is_empty());
                prop_assert_eq!(arbiter.scheduled(), turns.len());
                prop_assert_eq!(arbiter.is_empty(), queues.iter().all(VecDeque::is_empty));
            }
        }
    }
}
