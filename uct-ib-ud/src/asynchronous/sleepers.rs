//! The tasks that sleep, by what they wait for.

use std::collections::BTreeMap;
use std::mem;
use std::task::Waker;

/// What a task sleeps on. The numbers are keys in the tables of [`State`](super::state::State).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Readable(usize),
    Writable(usize),
    /// The endpoint has connected, ended or finished closing.
    Phase(usize),
    Done(usize),
    Request(usize),
    Unclaimed,
    Counters,
    Device,
    AllClosed,
}

#[derive(Default)]
pub(super) struct Sleepers {
    wakers: BTreeMap<(Topic, u64), Waker>,
    tickets: u64,
    /// To be woken once the lock is released.
    pub woken: Vec<Waker>,
}

impl Sleepers {
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty()
    }

    pub fn insert(&mut self, topic: Topic, waker: &Waker) -> (Topic, u64) {
        self.tickets += 1;
        self.wakers.insert((topic, self.tickets), waker.clone());
        (topic, self.tickets)
    }

    /// False if the sleeper has been woken.
    pub fn remove(&mut self, ticket: (Topic, u64)) -> bool {
        self.wakers.remove(&ticket).is_some()
    }

    #[inline]
    pub fn wake(&mut self, topic: Topic) {
        if !self.wakers.is_empty() {
            let waiting = self.wakers.extract_if((topic, 0)..=(topic, u64::MAX), |_, _| true);
            self.woken.extend(waiting.map(|(_, waker)| waker));
        }
    }

    pub fn wake_all(&mut self) {
        self.woken.extend(mem::take(&mut self.wakers).into_values());
    }
}
