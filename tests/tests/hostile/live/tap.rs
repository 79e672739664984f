//! Sees every datagram: loses, delays and damages them, and learns what a forger needs.

use std::collections::VecDeque;
use std::mem;

use uct_ib_ud::sim::{Datagram, NodeId, Verdict};

use super::forge::{HEADER_LEN, Knowledge};
use super::script::Script;

const REMEMBERED: usize = 256;
/// Where the extended header's sequence number lies.
const SEQ_AT: usize = 12;

/// A change to a datagram, which leaves the rest of it, and so its tag, intact.
pub enum Damage {
    Add {
        at: usize,
        amount: u8,
    },
    Resize(usize),
    Body(Vec<u8>),
    /// Makes it pass for a later one.
    Renumber(u8),
}

impl Damage {
    pub fn read(script: &mut Script<'_>) -> Self {
        match script.below(6) {
            0 => Self::Resize(2 * script.below(256)),
            1 => Self::Body(script.bytes().to_vec()),
            2 => Self::Renumber(script.byte() % 8),
            _ => Self::Add { at: script.below(96), amount: script.byte() },
        }
    }

    pub fn apply(&self, datagram: &mut Vec<u8>) {
        match *self {
            Self::Add { at, amount } => {
                let at = at % datagram.len().max(1);
                if let Some(byte) = datagram.get_mut(at) {
                    *byte = byte.wrapping_add(amount);
                }
            }
            Self::Resize(len) => datagram.resize(len, 0),
            Self::Body(ref body) => {
                datagram.truncate(HEADER_LEN);
                datagram.extend(body);
            }
            Self::Renumber(step) => Self::Add { at: SEQ_AT, amount: step }.apply(datagram),
        }
    }
}

#[derive(Default)]
pub struct Tap {
    /// The latest first.
    pub seen: VecDeque<(NodeId, NodeId, Vec<u8>)>,
    pub knowledge: Knowledge,
    /// What is done to the next datagram.
    pub damage: Vec<Damage>,
    /// What becomes of the next datagrams, the last first.
    pub fates: Vec<Verdict>,
}

impl Tap {
    pub fn filter(&mut self, datagram: Datagram<'_>) -> Verdict {
        self.note(datagram.from, datagram.to, datagram.bytes);
        mem::take(&mut self.damage).iter().for_each(|damage| damage.apply(datagram.bytes));
        self.fates.pop().unwrap_or(Verdict::Deliver)
    }

    pub fn note(&mut self, from: NodeId, to: NodeId, bytes: &[u8]) {
        self.knowledge.learn(from, to, bytes);
        self.seen.truncate(REMEMBERED - 1);
        self.seen.push_front((from, to, bytes.to_vec()));
    }
}
