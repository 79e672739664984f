//! The handshakes, and connecting without one.
//!
//! An extended connection exists once each side has seen its own fresh tag come back. Until
//! then a request changes nothing that is there, so an old one that is replayed harms nothing.

use std::collections::BTreeMap;

use uct_core::{Buf, Error, Failure};

use super::Engine;
use crate::iface::active::AckOwed;
use crate::iface::endpoint::{Endpoint, Marks, Owner, State};
use crate::iface::event::{Ep, Event};
use crate::iface::peer::{PeerId, RouteState};
use crate::settings::Dialect;
use crate::wire::address::{IfaceAddress, PathIndex};
use crate::wire::ep_address::EpAddress;
use crate::wire::handshake::{Crep, Creq, MIN_MTU, Offer};
use crate::wire::number::{ConnSn, Credit, EpId, Incarnation, Seq, Tag};
use crate::wire::stock;

impl Engine {
    /// The peer at `address`, with a route. `heard` is the buffer of its request, if it spoke first.
    pub(super) fn open_peer(
        &mut self,
        address: &IfaceAddress,
        path: PathIndex,
        heard: Option<&[u8]>,
    ) -> Result<PeerId, Error> {
        let (link, params) = (&mut self.common.outbox.link, &self.common.params);
        let path = link.canonical_path(path);
        let id = self.peers.find_or_add(address, path, &params.limits);
        let peer = &mut self.peers[id];
        if peer.first_ep == EpId::NONE {
            // Removed again unless an endpoint joins it.
            self.common.agenda.idle_peers.push(id);
        }
        if peer.route == RouteState::Closed {
            let route = link.open_route(id.route(), address, path, heard)?;
            peer.route = if route.ready { RouteState::Ready } else { RouteState::Resolving };
            peer.mtu = route.mtu.min(params.link.safe_mtu).max(MIN_MTU);
            (peer.max_mtu, peer.source) = (peer.mtu, route.source);
            self.resolving += usize::from(!route.ready);
        }
        Ok(id)
    }

    fn own_dialect(&self) -> Dialect {
        self.common.params.settings.dialect
    }

    pub fn connect(&mut self, address: &IfaceAddress, path: PathIndex) -> Result<Ep, Error> {
        let peer = self.open_peer(address, path, None)?;
        let mut conn_sn = self.peers[peer].next_conn_sn;
        let id = loop {
            match self.connections.get(&(peer, conn_sn)).map(|&id| (id, &self.eps[id.index()].core))
            {
                Some((id, ep)) if ep.owner == Owner::Peer => break self.adopt(id),
                // Still ours from before the peer restarted, or closed here and not at a stock peer.
                Some((_, ep)) if ep.is_stock() || !matches!(ep.state, State::Ended(_)) => {
                    conn_sn = conn_sn.successor()
                }
                _ => {
                    let id = self.add_ep(Owner::Application, self.own_dialect())?;
                    self.request(id, peer, conn_sn);
                    break id;
                }
            }
        };
        self.peers[peer].next_conn_sn = conn_sn.successor();
        Ok(self.ep(id).handle)
    }

    pub(super) fn request(&mut self, id: EpId, peer: PeerId, conn_sn: ConnSn) {
        self.join_peer(id, peer);
        // A client never pairs with a request, not even with its own when it is the server too.
        if !conn_sn.is_for_service() {
            self.connections.insert((peer, conn_sn), id);
        }
        self.ep(id).conn_sn = conn_sn;
        self.start_requesting(id);
    }

    fn start_requesting(&mut self, id: EpId) {
        let mut conn = self.conn(id);
        (conn.ep.state, conn.ep.remote_id) = (State::Requesting, EpId::NONE);
        conn.active.status.handshake_due = true;
        conn.want_alarm();
        conn.pump(true);
        conn.common.outbox.ring();
    }

    fn adopt(&mut self, id: EpId) -> EpId {
        self.set_owner(id, Owner::Application);
        self.leave_half_open(id);
        if self.ep(id).state == State::Answering {
            // Its request may have been a replay, so ask whoever is there now.
            self.start_requesting(id);
        } else {
            let ep = self.ep(id).handle;
            self.common.report(Event::Connected { ep, data: Buf::default() });
        }
        id
    }

    pub fn create_ep(&mut self, dialect: Dialect) -> Result<Ep, Error> {
        let dialect = if self.own_dialect() == Dialect::Stock { Dialect::Stock } else { dialect };
        self.add_ep(Owner::Application, dialect).map(|id| self.ep(id).handle)
    }

    pub fn ep_address(&mut self, handle: Ep) -> Result<EpAddress, Error> {
        let id = self.find_live(handle).map_err(|_| Error::Usage("the endpoint is closed"))?;
        let (ep, params) = (&mut self.eps[id.index()].core, &self.common.params);
        if !matches!(ep.state, State::Ended(_)) {
            ep.marks.set(Marks::KNOWN, true);
        }
        let offer = (!ep.is_stock()).then(|| params.offer(ep.local_tag, Tag::default()));
        Ok(EpAddress { iface: params.link.address, ep: id, offer })
    }

    pub(super) fn find_unconnected(&self, handle: Ep) -> Result<EpId, Error> {
        let id = self
            .find_live(handle)
            .ok()
            .filter(|id| self.eps[id.index()].core.state == State::Unconnected);
        id.ok_or(Error::Usage("the endpoint is closed or already connected"))
    }

    pub fn connect_to_ep(
        &mut self,
        handle: Ep,
        address: &EpAddress,
        path: PathIndex,
    ) -> Result<(), Error> {
        let id = self.find_unconnected(handle)?;
        let peer = self.open_peer(&address.iface, path, None)?;
        self.join_peer(id, peer);
        match address.offer.filter(|_| !self.ep(id).is_stock()) {
            Some(offer) => {
                self.link_extended(id, address.ep, &offer);
                self.take_limits(peer, &offer);
            }
            None => self.link_stock(id, address.ep, 0, 0),
        }
        let mut conn = self.conn(id);
        conn.ep.state = State::Open;
        conn.schedule();
        Ok(())
    }

    fn link(&mut self, id: EpId, remote_id: EpId, acked: Seq, head: Seq) {
        let Endpoint { core: ep, active } = &mut self.eps[id.index()];
        (ep.remote_id, ep.acked, ep.head) = (remote_id, acked, head);
        ep.marks.set(Marks::KNOWN, true);
        active.iter_mut().for_each(|active| active.window.restart(acked));
    }

    fn link_extended(&mut self, id: EpId, remote_id: EpId, offer: &Offer) {
        self.link(id, remote_id, Seq::EXTENDED_ORIGIN, Seq::EXTENDED_ORIGIN);
        let ep = self.ep(id);
        (ep.remote_tag, ep.remote_life) = (offer.tag, offer.incarnation);
    }

    /// `sent` and `received` are the PSNs that the handshake has used up.
    fn link_stock(&mut self, id: EpId, remote_id: EpId, sent: usize, received: usize) {
        self.link(id, remote_id, Seq::STOCK_ORIGIN + sent, Seq::STOCK_ORIGIN + received);
        let ep = self.ep(id);
        (ep.dialect, ep.credit) = (Dialect::Stock, Credit::at_most(usize::MAX));
    }

    fn take_limits(&mut self, peer: PeerId, offer: &Offer) {
        let (peer, link) = (&mut self.peers[peer], &self.common.params.link);
        (peer.max_mtu, peer.max_message) = (offer.mtu.min(link.mtu), offer.max_message);
        // Only where paths differ is the greater size worth trying.
        peer.mtu = if link.safe_mtu < link.mtu { peer.mtu.min(peer.max_mtu) } else { peer.max_mtu };
    }

    pub(super) fn on_request(&mut self, request: &Creq, buffer: &[u8]) {
        let offer = request.offer.filter(|_| self.own_dialect() == Dialect::Extended);
        let Ok(peer) = self.open_peer(&request.iface, request.path, Some(buffer)) else {
            self.common.counters.drops.wrong_sender += 1;
            return;
        };

        if let Some(&id) = self.connections.get(&(peer, request.conn_sn))
            && self.on_matching_request(id, request, offer)
        {
            return;
        }
        let Some(id) = self.add_half_open(peer, Owner::Peer) else { return };
        self.connections.insert((peer, request.conn_sn), id);
        self.ep(id).conn_sn = request.conn_sn;
        if let Some(offer) = offer {
            self.link_extended(id, request.ep, &offer);
            let mut conn = self.conn(id);
            (conn.ep.state, conn.active.offer) = (State::Answering, Some(offer));
            conn.active.status.handshake_due = true;
            conn.schedule();
        } else {
            self.answer_stock(id, request.ep, 0);
        }
    }

    /// An endpoint that a peer's packet has asked for, if the limits allow one.
    pub(super) fn add_half_open(&mut self, peer: PeerId, owner: Owner) -> Option<EpId> {
        let has_room = self.half_open < self.common.params.settings.max_half_open
            && !self.common.intake.is_full;
        let Some(id) = has_room.then(|| self.add_ep(owner, Dialect::Extended).ok()).flatten()
        else {
            self.common.counters.drops.over_limit += 1;
            return None;
        };
        self.half_open += 1;
        self.ep(id).marks.set(Marks::HALF_OPEN, true);
        self.join_peer(id, peer);
        Some(id)
    }

    /// False if the request is for a new connection that reuses the number.
    fn on_matching_request(&mut self, id: EpId, request: &Creq, offer: Option<Offer>) -> bool {
        let ep = &self.eps[id.index()].core;
        let is_repeat = ep.remote_id == request.ep
            && offer.map_or(ep.is_stock(), |offer| offer.tag == ep.remote_tag);
        match (ep.state, offer) {
            // An extended peer that still asks has missed our reply, and would ignore a reset.
            (State::Ended(_), _) => return is_repeat && offer.is_none(),
            (State::Requesting, None) => self.answer_stock(id, request.ep, 1),
            (State::Requesting, Some(offer)) => {
                self.ep(id).remote_life = offer.incarnation;
                self.conn(id).send_extended_reply(request.ep, offer.tag);
            }
            (_, Some(offer)) if is_repeat => {
                self.conn(id).send_extended_reply(request.ep, offer.tag)
            }
            // Its reply is in the window, and is repeated from there.
            (_, None) if is_repeat => self.common.counters.drops.duplicate += 1,
            // A stock peer has no other way to say that it has restarted.
            (_, None) if ep.is_stock() => {
                self.fail(id, Failure::Reset);
                return false;
            }
            _ => return false,
        }
        true
    }

    /// `sent` is 1 if this side has made a request too, which the peer's now stands in for.
    fn answer_stock(&mut self, id: EpId, remote_id: EpId, sent: usize) {
        self.link_stock(id, remote_id, sent, 1);
        let mut conn = self.conn(id);
        conn.peer.has_stock_connections = true;
        conn.end_handshake();
        conn.open(Buf::default());
        conn.queue_stock_reply();
    }

    /// A connect reply for an endpoint that has no remote one yet.
    pub(super) fn on_first_reply(&mut self, id: EpId, header: &stock::Header, reply: &Crep) {
        let ep = &self.eps[id.index()].core;
        let (peer, is_live, is_for_service) =
            (ep.peer, ep.state == State::Requesting, ep.conn_sn.is_for_service());
        match reply.offer.filter(|_| !ep.is_stock()) {
            Some(offer) if offer.echo != ep.local_tag => {
                self.common.counters.drops.wrong_sender += 1;
                return;
            }
            Some(offer) => {
                self.link_extended(id, reply.ep, &offer);
                if is_live {
                    self.conn(id).active.offer = Some(offer);
                }
            }
            None => {
                // After a simultaneous connect the reply has PSN 2, and the request that had PSN 1
                // is never repeated. Whatever else comes before a reply is data, and is.
                let received = match header.psn.0 {
                    1 => 1,
                    _ if ep.marks.has(Marks::EARLY_DATA) => 0,
                    2 => 2,
                    _ => 1,
                };
                self.link_stock(id, reply.ep, 1, received);
                self.peers[peer].has_stock_connections = true;
            }
        }
        if !is_live && self.ep(id).is_stock() {
            return self.answer_for_ended(id);
        } else if !is_live {
            // Now that it has a peer, only its farewells will free it.
            return self.say_farewell(id, 0);
        }
        if is_for_service && self.ep(id).is_stock() {
            self.fail(id, Failure::Unsupported);
            return self.answer_for_ended(id);
        }
        self.confirm(id);
        let mut conn = self.conn(id);
        conn.end_handshake();
        conn.owe_ack(AckOwed::Now);
        if is_for_service {
            conn.ep.state = State::Applying;
        } else {
            conn.open(Buf::default());
        }
    }

    /// The peer has shown that it is alive and means this endpoint.
    #[cold]
    pub(super) fn confirm(&mut self, id: EpId) {
        self.leave_half_open(id);
        let mut conn = self.conn(id);
        conn.ep.marks.set(Marks::CONFIRMED, true);
        if conn.ep.state == State::Answering {
            conn.end_handshake();
            conn.ep.state =
                if conn.ep.conn_sn.is_for_service() { State::Admitting } else { State::Open };
        }
        let (peer, life, offer) = (conn.ep.peer, conn.ep.remote_life, conn.active.offer.take());
        if !conn.ep.is_stock() && conn.peer.life != life {
            self.on_new_life(peer, life);
        }
        if let Some(offer) = offer {
            self.take_limits(peer, &offer);
        }
    }

    /// Another iface has answered from the peer's address. Its packet may have been delayed, so it
    /// need not be the later one: each other life is asked, and ends if it is disowned.
    fn on_new_life(&mut self, peer_id: PeerId, life: Incarnation) {
        let peer = &mut self.peers[peer_id];
        if std::mem::replace(&mut peer.life, life) != Incarnation::default() {
            peer.next_conn_sn = ConnSn::default();
            self.common.outbox.link.renew_route(peer_id.route());
        }
        self.fail_eps_of(peer_id, Failure::Reset, |ep| {
            ep.state == State::Answering && ep.remote_life != life
        });
        let witnesses: BTreeMap<_, _> = self
            .eps_of(peer_id)
            .map(|id| (id, &self.eps[id.index()].core))
            .filter(|(_, ep)| ep.state == State::Open && !ep.is_stock() && ep.remote_life != life)
            .map(|(id, ep)| (ep.remote_life.0, id))
            .collect();
        witnesses.into_values().for_each(|id| self.conn(id).challenge());
    }
}
