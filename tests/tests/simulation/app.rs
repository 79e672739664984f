//! The application on one node. It reports all that it sees to the ledger.

use std::collections::{BTreeMap, VecDeque};
use std::panic::resume_unwind;
use std::sync::mpsc::{Receiver, Sender};

use fastrand::Rng;
use uct_ib_ud::sim::NodeId;
use uct_ib_ud::{
    AmId, Buf, ConnectionRequest, Count, Counter, DeviceEvent, Ep, Event, Failure, Handler,
    Message, Pending, Refusal, Token, Tx,
};

use crate::connections::SERVICE;
use crate::ledger::{ASYNC_ID, EndId, Ledger, Origin, payload, token};
use crate::plan::one_in;

/// What a handler panics with, to see that nothing is lost to a panic.
pub struct Interruption;

type Forwarded = (Ep, AmId, Vec<u8>);

/// What an application remembers. It dies with its iface.
pub struct State {
    pub ends: BTreeMap<Ep, EndId>,
    pub connects: BTreeMap<usize, usize>,
    pub requests: Vec<ConnectionRequest>,
    /// Each with a copy, to see that it is not overwritten.
    pub kept: Vec<(Buf, Vec<u8>)>,
    /// Counters, and the deferred operation that waits for each.
    pub triggers: Vec<(Counter, EndId, usize)>,
    pub counter: Counter,
    /// The operations that were given `counter`, and the ends of those that also had a token.
    pub counted: u64,
    pub count_seen: Count,
    /// The messages that any of its handlers has had.
    pub received: u64,
    /// From the asynchronous handler, and from the callback in a handler table.
    pub forwarded: (Sender<Forwarded>, Receiver<Forwarded>),
    /// Caused, and not reported yet.
    pub device_events: VecDeque<DeviceEvent>,
}

impl State {
    /// A handler for messages with `id` that passes them on to the application.
    pub fn forwarder(&self, id: AmId) -> impl FnMut(&mut Tx<'_>, Message<'_>) + use<> {
        let sender = self.forwarded.0.clone();
        move |_, message| {
            assert_eq!(message.id(), id, "a message for another handler");
            sender.send((message.ep(), id, message.data().to_vec())).unwrap();
        }
    }
}

pub struct App<'a> {
    pub node: usize,
    pub state: &'a mut State,
    pub ledger: &'a mut Ledger,
    pub rng: &'a mut Rng,
    /// Whether it still starts things and holds things back.
    pub is_lively: bool,
    /// The id that a handler table has a callback for.
    pub diverted: Option<AmId>,
}

pub fn node_id(node: usize) -> NodeId {
    NodeId(node as u32 + 1)
}

impl App<'_> {
    /// The ledger's name for `ep`, which the peer has made if it is new.
    fn end_of(&mut self, ep: Ep, peer: impl FnOnce(&Ledger) -> usize) -> EndId {
        *self.state.ends.entry(ep).or_insert_with(|| {
            self.ledger.add_end(self.node, peer(self.ledger), ep, Origin::Passive)
        })
    }

    fn record(&mut self, ep: Ep, id: AmId, data: &[u8]) -> EndId {
        let end = self.end_of(ep, |ledger| ledger.ends[sender_of(data)].node);
        self.ledger.on_message(end, id, data);
        self.state.received += 1;
        end
    }

    pub fn collect_forwarded(&mut self) {
        while let Ok((ep, id, data)) = self.state.forwarded.1.try_recv() {
            self.record(ep, id, &data);
        }
    }

    pub fn release_kept(&mut self) {
        for (kept, copy) in self.state.kept.drain(..) {
            assert!(kept == copy, "a kept message was overwritten");
        }
    }

    fn on_last_event(&mut self, tx: &mut Tx<'_>, id: EndId, cause: Failure) {
        let end = &mut self.ledger.ends[id];
        assert!(!std::mem::replace(&mut end.has_had_last_event, true), "end {id} ended twice");
        self.ledger.on_failure(id, cause);
        if self.rng.bool() || !self.is_lively {
            self.destroy(tx, id);
        }
    }

    /// Does anything at all, from inside a handler.
    fn react(&mut self, tx: &mut Tx<'_>) {
        if self.is_lively && one_in(self.rng, 40) {
            self.act(tx);
        }
    }

    pub fn act(&mut self, tx: &mut Tx<'_>) {
        let ends = self.state.ends.values().copied();
        let wants_live = !one_in(self.rng, 10);
        let usable: Vec<_> =
            ends.filter(|&end| self.ledger.ends[end].is_live() || !wants_live).collect();
        match (self.rng.choice(usable), self.rng.u32(..100)) {
            (None, _) | (_, 0..4) => self.open_connection(tx),
            (_, 4..9) => self.serve_requests(tx),
            (Some(end), 9..14) if self.ledger.plan.has_endings => self.end_connection(tx, end),
            (Some(end), _) => self.use_connection(tx, end),
        }
    }
}

pub fn sender_of(data: &[u8]) -> EndId {
    (u64::from_le_bytes(*data.first_chunk().expect("a label")) >> 32) as EndId
}

impl Handler for App<'_> {
    fn message(&mut self, tx: &mut Tx<'_>, message: Message<'_>) {
        self.collect_forwarded();
        assert!(message.id() != ASYNC_ID && Some(message.id()) != self.diverted);
        let end = self.record(message.ep(), message.id(), message.data());
        if !self.is_lively {
            return;
        }
        if one_in(self.rng, 30) != self.ledger.plan.has_hoarders {
            let copy = message.data().to_vec();
            return self.state.kept.push((message.keep(), copy));
        }
        match self.rng.u32(..200) {
            0 => assert!([&[0; 3], message.data()].concat() == *message.keep_with_headroom(3)),
            1 => resume_unwind(Box::new(Interruption)),
            2..24 => drop(self.send_any(tx, end)),
            _ => self.react(tx),
        }
    }

    fn event(&mut self, tx: &mut Tx<'_>, event: Event) {
        self.collect_forwarded();
        match event {
            Event::Connected { ep, data } => {
                let id = self.state.ends[&ep];
                self.ledger.trace(format_args!("end {id} is connected"));
                let end = &mut self.ledger.ends[id];
                assert!(std::mem::take(&mut end.is_connecting), "end {id} connected twice");
                if let Some(server) = end.partner.filter(|_| end.origin == Origin::Client) {
                    assert!(data == payload(token(server, 0), data.len()));
                }
            }
            Event::Done(done) => {
                let is_counted = self.ledger.on_done(&done);
                self.state.count_seen.succeeded += u64::from(is_counted && done.result.is_ok());
                self.state.count_seen.failed += u64::from(is_counted && done.result.is_err());
            }
            Event::Failed(error) => {
                let peer = error.peer.as_ref().and_then(NodeId::of).expect("a peer").0 as usize - 1;
                let id = self.end_of(error.ep, |_| peer);
                let end = &self.ledger.ends[id];
                assert_eq!((peer, error.user_data), (end.peer, end.user_data), "end {id}");
                self.on_last_event(tx, id, error.cause);
            }
            Event::Rejected { ep, refusal, data } => {
                let id = self.state.ends[&ep];
                if let Refusal::Rejected(reason) = refusal {
                    assert!(
                        reason as usize == id && data == payload(Token(reason.into()), data.len())
                    );
                }
                self.on_last_event(tx, id, Failure::Refused);
            }
            Event::Request(request) => {
                let client = sender_of(&request.data);
                assert!(request.data == payload(token(client, 0), request.data.len()));
                let address = node_id(self.ledger.ends[client].node).address();
                assert_eq!((request.service, request.client), (SERVICE, address));
                self.state.requests.push(request);
                if !self.is_lively || !one_in(self.rng, 3) {
                    self.serve_requests(tx);
                }
            }
            Event::Device(event) => assert_eq!(self.state.device_events.pop_front(), Some(event)),
            other => panic!("the oracle cannot judge {other:?}"),
        }
        self.react(tx);
    }

    fn writable(&mut self, tx: &mut Tx<'_>, ep: Ep, request: Token) -> Pending {
        let id = self.state.ends[&ep];
        // Taken out for the turn, in which sends are allowed.
        let mut queue = std::mem::take(&mut self.ledger.ends[id].pending);
        assert_eq!(queue.front(), Some(&request), "end {id}: a pending request out of turn");
        let is_refused = self.send_any(tx, id) == Err(uct_ib_ud::SendError::NoResource);
        if !is_refused {
            queue.pop_front();
        }
        self.ledger.ends[id].pending = queue;
        if is_refused { Pending::Later } else { Pending::Done }
    }
}
