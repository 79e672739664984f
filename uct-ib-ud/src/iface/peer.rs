//! What all endpoints to one iface, over one path, have in common.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::{Index, IndexMut};

use hashbrown::HashTable;
use slab::Slab;
use ucs_util::Time;

use super::params::Params;
use crate::link::{RouteId, Source};
use crate::proto::congestion::{Congestion, Limits};
use crate::proto::rtt::Rtt;
use crate::proto::tolerance::Tolerance;
use crate::settings::Dialect;
use crate::wire::address::{IfaceAddress, PathIndex};
use crate::wire::handshake::MIN_MTU;
use crate::wire::number::{ConnSn, EpId, Incarnation};
use crate::wire::{extended, stock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct PeerId(u32);

impl PeerId {
    /// The peer of endpoints that have none, whose route is never ready.
    pub const NOBODY: Self = Self(0);

    #[inline]
    pub fn route(self) -> RouteId {
        RouteId(self.0)
    }
}

impl From<RouteId> for PeerId {
    fn from(route: RouteId) -> Self {
        Self(route.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RouteState {
    Closed,
    Resolving,
    Ready,
}

/// What has a turn at a peer.
#[derive(Clone, Copy, Debug)]
pub(super) enum Waiter {
    Ep(EpId),
    /// Has lost datagrams. Their timeout is running, so they go ahead, beside its usual turn.
    Resend(EpId),
    /// All the connects that have yet to make a request.
    Backlog,
}

#[derive(Debug)]
pub(super) struct Peer {
    pub congestion: Congestion,
    pub rtt: Rtt,
    pub tolerance: Tolerance,
    pub route: RouteState,
    /// These wait for the congestion window, or for the route, in turn.
    pub waiting: VecDeque<Waiter>,
    pub is_scheduled: bool,
    /// A turn has passed, so one endpoint may join even a full line. Those that rejoin it after
    /// each turn would otherwise keep it full for ever.
    pub admits_newcomer: bool,
    /// Probes after a silence, on all its endpoints, since it last acknowledged anything.
    pub unanswered_probes: u8,
    /// Its endpoints that have something in the congestion window.
    pub flying: u16,
    pub next_sample: Time,
    /// The longest datagram that the path is known to carry.
    pub mtu: u16,
    /// The longest that both ends take.
    pub max_mtu: u16,
    pub mtu_probes: u8,
    pub max_message: u32,
    pub address: IfaceAddress,
    pub path: PathIndex,
    pub source: Source,
    /// The life of the peer that last showed itself.
    pub life: Incarnation,
    pub next_conn_sn: ConnSn,
    /// UCX remembers connection numbers for ever, so ours must not start again.
    pub has_stock_connections: bool,
    /// Any endpoint of the ring.
    pub first_ep: EpId,
    pub unadopted: u32,
    /// Its endpoints that are sending to us, and so share its credit.
    pub senders: u32,
    /// The send buffers that its endpoints hold.
    pub buffers: u32,
    pub keepalive_at: Time,
}

impl Peer {
    /// Whether a further endpoint could send.
    #[inline]
    pub fn has_room(&self, params: &Params) -> bool {
        self.congestion.has_room() && self.flying < params.most_flying
    }

    /// The bytes that one datagram holds after its header.
    #[inline]
    pub fn capacity(&self, dialect: Dialect) -> usize {
        usize::from(self.mtu)
            - if dialect == Dialect::Stock { stock::HEADER_LEN } else { extended::HEADER_LEN }
    }

    #[inline]
    pub fn max_message(&self, dialect: Dialect) -> usize {
        if dialect == Dialect::Stock { self.capacity(dialect) } else { self.max_message as usize }
    }

    fn new(address: IfaceAddress, path: PathIndex, limits: &Limits) -> Self {
        Self {
            congestion: Congestion::new(limits),
            rtt: Rtt::default(),
            tolerance: Tolerance::default(),
            route: RouteState::Closed,
            waiting: VecDeque::new(),
            is_scheduled: false,
            admits_newcomer: false,
            unanswered_probes: 0,
            flying: 0,
            next_sample: Time(0),
            mtu: MIN_MTU,
            max_mtu: MIN_MTU,
            mtu_probes: 0,
            max_message: u32::MAX,
            address,
            path,
            source: Source::default(),
            life: Incarnation::default(),
            next_conn_sn: ConnSn::default(),
            has_stock_connections: false,
            first_ep: EpId::NONE,
            unadopted: 0,
            senders: 0,
            buffers: 0,
            keepalive_at: Time::NEVER,
        }
    }
}

#[derive(Debug)]
pub(super) struct Peers {
    peers: Slab<Peer>,
    by_address: HashTable<PeerId>,
    /// Randomly keyed, since peers choose their addresses.
    hasher: RandomState,
}

impl Peers {
    pub fn new(own_address: IfaceAddress, limits: &Limits) -> Self {
        let mut peers = Slab::new();
        peers.insert(Peer::new(own_address, PathIndex(0), limits));
        Self { peers, by_address: HashTable::new(), hasher: RandomState::new() }
    }

    pub fn len(&self) -> usize {
        self.by_address.len()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id.0 as usize)
    }

    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.peers.get_mut(id.0 as usize)
    }

    /// The peer at that address. A new one has no route yet.
    pub fn find_or_add(
        &mut self,
        address: &IfaceAddress,
        path: PathIndex,
        limits: &Limits,
    ) -> PeerId {
        let Self { peers, by_address, hasher } = self;
        let key_of = |id: &PeerId| (&peers[id.0 as usize].address, peers[id.0 as usize].path);
        let entry = by_address.entry(
            hasher.hash_one((address, path)),
            |id| key_of(id) == (address, path),
            |id| hasher.hash_one(key_of(id)),
        );
        *entry
            .or_insert_with(|| PeerId(peers.insert(Peer::new(*address, path, limits)) as u32))
            .get()
    }

    pub fn shrink_to_fit(&mut self) {
        let Self { peers, by_address, hasher } = self;
        peers.shrink_to_fit();
        by_address.shrink_to_fit(|id| {
            let peer = &peers[id.0 as usize];
            hasher.hash_one((&peer.address, peer.path))
        });
    }

    pub fn remove(&mut self, id: PeerId) {
        let peer = self.peers.remove(id.0 as usize);
        let hash = self.hasher.hash_one((&peer.address, peer.path));
        if let Ok(entry) = self.by_address.find_entry(hash, |&found| found == id) {
            entry.remove();
        }
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, id: PeerId) -> &Peer {
        &self.peers[id.0 as usize]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id.0 as usize]
    }
}
