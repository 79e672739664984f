//! The oracle's record of what each application did and was told. It knows nothing of the protocol.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;

use fastrand::Rng;
use uct_ib_ud::sim::{Network, Time};
use uct_ib_ud::{AmId, Buf, Dialect, Done, Ep, Failure, SendError, Token};

use crate::memory::Model;
use crate::plan::Plan;
use crate::spells::Spells;

/// Goes to the asynchronous handler, so it keeps order only with its like.
pub const ASYNC_ID: AmId = AmId::new(31);
/// A message this long starts with its token.
pub const LABEL_LEN: usize = 8;

/// An index into [`Ledger::ends`].
pub type EndId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The n-th connect to that node.
    Connect(usize),
    /// Made by the peer's connect.
    Passive,
    EpAddress,
    Client,
    Accepted,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Message { id: AmId, len: usize },
    Put,
    Get { expected: Buf },
    Atomic { found: u64 },
    Flush,
    Close,
}

#[derive(Debug)]
pub struct Op {
    pub kind: Kind,
    pub issued: Time,
    /// It must have no effect, and fail for this reason if for no other.
    pub doom: Option<Failure>,
    /// The buffer that it sends from, which the library must give back.
    pub lent: Option<Buf>,
    /// It starts at a time of the library's choosing.
    pub is_deferred: bool,
    /// Its counter is short of its threshold.
    pub is_held: bool,
    pub is_silent: bool,
    pub is_counted: bool,
    pub awaits_done: bool,
    pub has_succeeded: bool,
    pub is_delivered: bool,
}

impl Op {
    /// The sequence that it must arrive in, if it is a message that keeps order.
    pub fn lane(&self) -> Option<usize> {
        let Kind::Message { id, .. } = self.kind else { return None };
        (self.doom.is_none() && !self.is_deferred).then_some(usize::from(id == ASYNC_ID))
    }
}

/// One endpoint, as its application knows it.
pub struct End {
    pub node: usize,
    pub peer: usize,
    pub ep: Ep,
    pub origin: Origin,
    pub born: Time,
    pub is_stock: bool,
    pub partner: Option<EndId>,
    pub ops: Vec<Op>,
    /// In each lane, the operation after the last that has arrived.
    pub arrived: [usize; 2],
    /// Success was reported for everything before this operation.
    pub confirmed: usize,
    pub is_connecting: bool,
    /// When the application closed, cancelled or destroyed it while it seemed well, or died.
    pub let_go: Option<Time>,
    pub is_released: bool,
    /// The first sign of its failure.
    pub failure: Option<(Time, Failure)>,
    pub has_had_last_event: bool,
    pub refusals_reported: usize,
    pub pending: VecDeque<Token>,
    pub paused: Spells,
    pub user_data: u64,
    pub memory: Option<Model>,
    /// Moves to `deferred_access`, with the index of that operation.
    pub spare_memory: Option<Model>,
    pub deferred_access: Option<(usize, Model)>,
}

impl End {
    pub fn is_live(&self) -> bool {
        self.let_go.is_none() && self.failure.is_none()
    }

    /// The library frees what a peer has made as soon as that ends.
    pub fn may_be_freed(&self) -> bool {
        self.is_released || self.origin == Origin::Passive
    }

    pub fn memories(&mut self) -> impl Iterator<Item = &mut Model> {
        let deferred = self.deferred_access.iter_mut().map(|(_, model)| model);
        self.memory.iter_mut().chain(&mut self.spare_memory).chain(deferred)
    }

    /// Whether operation `index` may have met a key that is no longer good.
    fn has_stale_key(&self, index: usize) -> bool {
        let deferred = self.deferred_access.as_ref().filter(|(access, _)| *access == index);
        deferred.map(|(_, model)| model).or(self.memory.as_ref()).is_some_and(|m| m.is_stale)
    }

    /// The first message that should have reached the peer's handler by now and has not.
    pub fn first_missing(&self, before: usize) -> Option<usize> {
        let start = self.arrived[0].min(self.arrived[1]);
        (start..before)
            .find(|&index| self.ops[index].lane().is_some() && !self.ops[index].is_delivered)
    }
}

/// What has befallen a node.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub restarted: Option<Time>,
    /// When it last restarted, or its device broke.
    pub crashed: Option<Time>,
    /// Its device has broken since it last restarted.
    pub is_broken: bool,
    /// The nodes with which an earlier life had stock endpoints.
    pub stock_acquaintances: BTreeSet<usize>,
    /// When it had as many messages waiting or kept as it may.
    pub full: Spells,
    /// When it was full, or had as many endpoints as it may.
    pub crowded: Spells,
}

pub struct Ledger {
    pub plan: Plan,
    pub network: Network,
    pub ends: Vec<End>,
    pub histories: Vec<History>,
    /// Those whose memory must be looked at before anything else happens.
    pub to_audit: Vec<EndId>,
    /// When the last outage ends, once no more are to come.
    pub calm_from: Option<Time>,
    pub is_traced: bool,
}

pub fn token(end: EndId, index: usize) -> Token {
    Token((end as u64) << 32 | index as u64)
}

fn split(token: Token) -> (EndId, usize) {
    ((token.0 >> 32) as usize, token.0 as u32 as usize)
}

/// The bytes that belong to an operation.
pub fn payload(token: Token, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(token.0).fill(&mut bytes);
    if let Some(label) = bytes.first_chunk_mut() {
        *label = token.0.to_le_bytes();
    }
    bytes
}

impl Ledger {
    pub fn trace(&self, what: fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:>12} {what}", self.network.now().0);
        }
    }

    pub fn add_end(&mut self, node: usize, peer: usize, ep: Ep, origin: Origin) -> EndId {
        let id = self.ends.len();
        self.trace(format_args!("end {id} is {ep:?} of node {node}, to {peer}: {origin:?}"));
        self.ends.push(End {
            node,
            peer,
            ep,
            origin,
            born: self.network.now(),
            is_stock: [node, peer].iter().any(|&n| self.plan.nodes[n].dialect == Dialect::Stock),
            partner: None,
            ops: Vec::new(),
            arrived: [0; 2],
            confirmed: 0,
            is_connecting: matches!(origin, Origin::Connect(_) | Origin::Client),
            let_go: None,
            is_released: false,
            failure: None,
            has_had_last_event: false,
            refusals_reported: 0,
            pending: VecDeque::new(),
            paused: Spells::default(),
            user_data: 0,
            memory: None,
            spare_memory: None,
            deferred_access: None,
        });
        id
    }

    /// A stock datagram names only an endpoint id, and a restarted iface uses its ids again. So it
    /// may reach another connection between the same two nodes, and be acknowledged there.
    pub fn may_be_mistaken(&self, end: &End) -> bool {
        let knew = |one: usize, other| self.histories[one].stock_acquaintances.contains(&other);
        end.is_stock && (knew(end.node, end.peer) || knew(end.peer, end.node))
    }

    /// An endpoint has one partner for life, on the node that it was meant for.
    pub fn pair(&mut self, one: EndId, other: EndId) {
        for (this, that) in [(one, other), (other, one)] {
            assert_eq!(self.ends[this].peer, self.ends[that].node, "end {this} reached a stranger");
            let partner = *self.ends[this].partner.get_or_insert(that);
            assert_eq!(partner, that, "end {this} has two partners");
        }
    }

    pub fn on_message(&mut self, reader: EndId, id: AmId, data: &[u8]) {
        let lane = usize::from(id == ASYNC_ID);
        let label = data.first_chunk().map(|label| split(Token(u64::from_le_bytes(*label))));
        let source = label.map(|(end, _)| end).or(self.ends[reader].partner);
        let source = source.filter(|&end| end < self.ends.len()).expect("a message from nobody");
        self.trace(format_args!("end {reader} receives {label:?}, {} bytes", data.len()));
        let may_be_astray = self.may_be_mistaken(&self.ends[source]);
        if may_be_astray {
            let (from, to) = (&self.ends[source], &self.ends[reader]);
            assert_eq!(
                (from.node, from.peer),
                (to.peer, to.node),
                "end {source} reached a stranger"
            );
        } else {
            self.pair(reader, source);
        }
        assert!(!self.ends[reader].has_had_last_event, "end {reader}: a message after its end");

        let end = &mut self.ends[source];
        let next = (end.arrived[lane]..end.ops.len()).find(|&at| end.ops[at].lane() == Some(lane));
        let index = label.map(|(_, index)| index).or(next).expect("a message that nobody sent");
        let op = &mut end.ops[index];
        assert!(!op.is_held, "end {source}: message {index} did not wait for its counter");
        assert_eq!(op.kind, Kind::Message { id, len: data.len() }, "end {source}: {index} changed");
        assert!(data == payload(token(source, index), data.len()), "end {source}: {index} damaged");
        if may_be_astray {
            return;
        }
        assert!(!op.is_delivered, "end {source}: message {index} arrived twice");
        op.is_delivered = true;
        if !op.is_deferred {
            assert_eq!(Some(index), next, "end {source}: a message out of order");
            end.arrived[lane] = index + 1;
            self.to_audit.push(source);
        }
    }

    /// Returns whether the operation has also bumped the node's counter.
    pub fn on_done(&mut self, done: &Done) -> bool {
        let (id, index) = split(done.token);
        self.trace(format_args!("end {id}: operation {index} ends with {:?}", done.result));
        let end = &mut self.ends[id];
        let op = &mut end.ops[index];
        assert_eq!(done.ep, end.ep);
        assert!(std::mem::take(&mut op.awaits_done), "end {id}: operation {index} ended twice");
        let is_counted = op.is_counted;
        match op.kind {
            Kind::Get { .. } => {
                assert!(done.buf.is_some(), "end {id}: get {index} kept its region")
            }
            _ => assert!(done.buf == op.lent, "end {id}: operation {index} kept its buffer"),
        }
        let value = match done.result {
            Ok(value) => value,
            Err(cause) => {
                self.on_error(id, index, cause);
                return is_counted;
            }
        };
        assert_eq!(op.doom, None, "end {id}: operation {index} should have failed");
        assert!(!op.is_held, "end {id}: operation {index} did not wait for its counter");
        op.has_succeeded = true;
        let is_deferred = op.is_deferred;
        match &op.kind {
            Kind::Get { expected } => {
                assert!(done.buf.as_ref() == Some(expected), "end {id}: get {index} is wrong");
            }
            Kind::Atomic { found } => assert_eq!(value, *found, "end {id}: atomic {index}"),
            Kind::Close if !end.is_stock => {
                assert_eq!(end.first_missing(index), None, "end {id}: closed before delivery");
            }
            _ => {}
        }
        self.confirm(id, if is_deferred { 0 } else { index + 1 });
        is_counted
    }

    pub fn confirm(&mut self, id: EndId, before: usize) {
        self.ends[id].confirmed = self.ends[id].confirmed.max(before);
        self.to_audit.push(id);
    }

    fn on_error(&mut self, id: EndId, index: usize, cause: Failure) {
        let end = &self.ends[id];
        let op = &end.ops[index];
        let is_access = matches!(op.kind, Kind::Put | Kind::Get { .. } | Kind::Atomic { .. });
        // An endpoint that is freed no longer knows why it ended.
        let is_orphaned = op.is_deferred && end.may_be_freed();
        let is_expected = op.doom == Some(cause)
            || (cause == Failure::BadKey && is_access && end.has_stale_key(index))
            || (cause == Failure::Cancelled && (op.is_held || is_orphaned || end.let_go.is_some()));
        if matches!(op.kind, Kind::Flush | Kind::Close) && self.take_refusal(id, cause) {
            return;
        }
        if !is_expected {
            self.on_failure(id, cause);
        }
    }

    /// Whether an operation that asked for no report may have failed with `cause`.
    pub fn take_refusal(&mut self, id: EndId, cause: Failure) -> bool {
        let end = &mut self.ends[id];
        let is_stale = end.memory.as_ref().is_some_and(|memory| memory.is_stale);
        let is_possible = (cause == Failure::BadKey && is_stale)
            || end.ops.iter().any(|op| op.is_silent && op.doom == Some(cause));
        end.refusals_reported += usize::from(is_possible);
        is_possible
    }

    /// A call was refused because the endpoint has ended.
    pub fn on_unusable(&mut self, id: EndId, error: SendError) {
        let end = &self.ends[id];
        match error {
            SendError::Closed if end.may_be_freed() => {}
            SendError::Failed(Failure::Cancelled) if end.let_go.is_some() => {}
            SendError::Failed(cause) => self.on_failure(id, cause),
            _ => panic!("end {id}: {error:?} from nowhere"),
        }
    }

    /// Whether there was an excuse is judged after the run, when both sides have been heard.
    pub fn on_failure(&mut self, id: EndId, cause: Failure) {
        if self.ends[id].failure.is_none() {
            self.trace(format_args!("end {id} fails: {cause:?}"));
            self.ends[id].failure = Some((self.network.now(), cause));
        }
    }

    pub fn let_go(&mut self, id: EndId) {
        let end = &mut self.ends[id];
        if end.is_live() {
            end.let_go = Some(self.network.now());
        }
    }

    pub fn release(&mut self, id: EndId) {
        self.let_go(id);
        self.ends[id].is_released = true;
        self.ends[id].pending.clear();
    }

    /// The node's iface is gone, with all that it had not handed to its application.
    pub fn on_restart(&mut self, node: usize) {
        let now = Some(self.network.now());
        (self.histories[node].restarted, self.histories[node].crashed) = (now, now);
        self.histories[node].is_broken = false;
        for id in 0..self.ends.len() {
            if self.ends[id].node == node {
                self.release(id);
                self.ends[id].ops.iter_mut().for_each(|op| op.awaits_done = false);
            }
            let end = &mut self.ends[id];
            if end.is_stock && [end.node, end.peer].contains(&node) {
                self.histories[node].stock_acquaintances.insert(end.node + end.peer - node);
            }
            if end.peer == node {
                end.memories().for_each(|memory| memory.is_stale = true);
            }
        }
    }
}
