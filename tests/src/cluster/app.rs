//! The program on each node: it sends numbered messages, checks those it gets, and takes notes.

use std::collections::BTreeMap;
use std::time::Duration;

use uct_ib_ud::{
    AmId, Buf, Done, Ep, EpError, Event, Handler, Message, Pending, SendError, Token, Tx,
};

/// Messages with this id are not checked, but stored in [`App::notes`].
pub const NOTE: AmId = AmId::new(2);
/// A count of messages that no test sees the end of.
pub const ENDLESS: u64 = 1 << 60;
const NUMBERED: AmId = AmId::new(1);
const MESSAGES_A_TURN: usize = 64;

#[derive(Debug, Default)]
struct Flow {
    sent: u64,
    total: u64,
    len: usize,
}

/// A node's program. It panics if a numbered message is missing, repeated or out of order.
#[derive(Debug, Default)]
pub struct App {
    /// Whether it has stopped polling, so that only background progress runs.
    pub is_away: bool,
    /// Whether it keeps every numbered message.
    pub keeps: bool,
    /// How long each numbered message occupies the node.
    pub cost: Duration,
    /// The numbered messages that it has had.
    pub messages: u64,
    /// The same, by endpoint.
    pub received: BTreeMap<Ep, u64>,
    /// What it has kept.
    pub kept: Vec<Buf>,
    /// The messages with id [`NOTE`].
    pub notes: Vec<(Ep, Vec<u8>)>,
    /// How many of its connects have succeeded.
    pub connected: usize,
    /// Its operations that have ended.
    pub done: Vec<Done>,
    /// Its endpoints that have ended.
    pub failed: Vec<EpError>,
    /// All other events.
    pub events: Vec<Event>,
    flows: BTreeMap<Ep, Flow>,
}

impl App {
    /// How many numbered messages the library has accepted from it.
    pub fn sent(&self) -> u64 {
        self.flows.values().map(|flow| flow.sent).sum()
    }

    pub(super) fn start_flow(&mut self, tx: &mut Tx<'_>, ep: Ep, count: u64, len: usize) {
        let flow = self.flows.entry(ep).or_default();
        if flow.sent == flow.total {
            tx.pending_add(ep, Token(0)).expect("a usable endpoint");
        }
        (flow.total, flow.len) = (flow.total + count, len);
    }
}

impl Handler for App {
    fn message(&mut self, _: &mut Tx<'_>, message: Message<'_>) {
        let (ep, data) = (message.ep(), message.data());
        if message.id() == NOTE {
            return self.notes.push((ep, data.to_vec()));
        }
        let (count, digits) = (self.received.entry(ep).or_default(), data.len().min(8));
        assert_eq!(data[..digits], count.to_le_bytes()[..digits], "the next message on {ep:?}");
        *count += 1;
        self.messages += 1;
        if self.keeps {
            self.kept.push(message.keep());
        }
    }

    fn event(&mut self, _: &mut Tx<'_>, event: Event) {
        match event {
            Event::Connected { .. } => self.connected += 1,
            Event::Done(done) => self.done.push(done),
            Event::Failed(error) => self.failed.push(error),
            other => self.events.push(other),
        }
    }

    fn writable(&mut self, tx: &mut Tx<'_>, ep: Ep, _: Token) -> Pending {
        let flow = self.flows.get_mut(&ep).expect("only flows are queued");
        for _ in 0..MESSAGES_A_TURN {
            if flow.sent == flow.total {
                return Pending::Done;
            }
            let (number, digits) = (flow.sent.to_le_bytes(), flow.len.min(8));
            let write = |out: &mut [u8]| out[..digits].copy_from_slice(&number[..digits]);
            match tx.am_bcopy(ep, NUMBERED, flow.len, write) {
                Ok(()) => flow.sent += 1,
                Err(SendError::NoResource) => break,
                Err(SendError::Failed(_)) => flow.total = flow.sent,
                Err(error) => panic!("sending on {ep:?}: {error}"),
            }
        }
        if flow.sent == flow.total { Pending::Done } else { Pending::Later }
    }
}
