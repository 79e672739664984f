//! Datagrams that have arrived but cannot be taken in yet.

use std::collections::VecDeque;

const KEPT_SLOTS: usize = 64;

/// Slot `i` is for the datagram `i + 1` beyond the last one taken in order.
#[derive(Debug)]
pub(crate) struct Reorder<T>(VecDeque<Option<T>>);

impl<T> Default for Reorder<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Reorder<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many slots there are, with the vacant ones.
    pub fn span(&self) -> usize {
        self.0.len()
    }

    pub fn has(&self, slot: usize) -> bool {
        self.0.get(slot).is_some_and(Option::is_some)
    }

    /// The caller bounds `slot`, and has seen that it is vacant.
    pub fn insert(&mut self, slot: usize, datagram: T) {
        if slot >= self.0.len() {
            self.0.resize_with(slot + 1, || None);
        }
        self.0[slot] = Some(datagram);
    }

    /// Takes the next datagram in order. Follow with [`advance`](Self::advance), or put it back.
    pub fn take_next(&mut self) -> Option<T> {
        self.0.front_mut()?.take()
    }

    /// Gives back the memory of a long gap that has closed.
    pub fn shrink(&mut self) {
        if self.is_empty() {
            self.0.shrink_to(KEPT_SLOTS);
        }
    }

    /// The next datagram has been taken in. Returns any copy of it that was waiting.
    #[inline]
    pub fn advance(&mut self) -> Option<T> {
        self.0.pop_front().flatten()
    }

    pub fn arrived(&self) -> impl Iterator<Item = bool> {
        self.0.iter().map(Option::is_some)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = T> {
        self.0.drain(..).flatten()
    }
}
