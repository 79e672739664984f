//! Connect requests and replies, as they arrive.
//!
//! An extended connection exists once each side has seen its own fresh tag come back. Until
//! then a request changes nothing that is there, so an old one that is replayed harms nothing.

use std::collections::BTreeMap;

use uct_core::{Buf, Failure};

use super::Engine;
use crate::iface::active::{AckOwed, Caller};
use crate::iface::endpoint::{Endpoint, Marks, Owner, State};
use crate::iface::peer::PeerId;
use crate::settings::Dialect;
use crate::wire::extended::{self, Kind};
use crate::wire::handshake::{Crep, Creq, Offer};
use crate::wire::number::{ConnSn, EpId, Incarnation};
use crate::wire::stock;

impl Engine {
    pub(super) fn on_request(&mut self, request: &Creq, buffer: &[u8]) {
        let offer = request.offer.filter(|_| self.own_dialect() == Dialect::Extended);
        let Ok(peer) = self.open_peer(&request.iface, request.path, Some(buffer)) else {
            self.common.counters.drops.wrong_sender += 1;
            return;
        };
        let number = (peer, request.conn_sn);
        let (holder, heir) = (self.connections.holder(number), self.connections.heir(number));
        let abandoned = holder.filter(|&id| offer.is_none() && self.ep(id).has_abandoned_request());
        if let Some(id) = abandoned {
            // UCX aborts if it is shown two ids for one connection, and may yet see that request.
            // So the new endpoint takes over the id: the table hands out the one freed last.
            if self.ep(id).owner != Owner::Nobody || !self.admits_requests() {
                self.common.counters.drops.over_limit += 1;
                return;
            }
            self.free(id);
        } else if holder
            .into_iter()
            .chain(heir)
            .any(|id| self.on_matching_request(id, request, offer))
        {
            return;
        }
        let Some(id) = self.add_half_open(peer, Owner::Peer) else {
            // The other limits pass by themselves, so a repeat of the request may succeed.
            if let Some(offer) = offer.filter(|_| self.is_table_full()) {
                self.send_bare(peer, &extended::Header::full(request.ep, offer.tag).to_bytes());
            }
            return;
        };
        self.ep(id).conn_sn = request.conn_sn;
        let Some(offer) = offer else {
            self.connections.assign(number, id);
            let own_requests = usize::from(abandoned.is_some());
            return self.answer_stock(id, request.ep, own_requests);
        };
        if holder.is_some_and(|holder| !matches!(self.ep(holder).state, State::Ended(_))) {
            self.connections.name_heir(number, id);
        } else {
            self.connections.assign(number, id);
        }
        self.link_extended(id, request.ep, &offer);
        let mut conn = self.conn(id);
        conn.ep.state = State::Answering;
        conn.active.caller = Some(Caller { ep: request.ep, offer });
        conn.active.status.handshake_due = true;
        conn.schedule();
    }

    pub(super) fn on_peer_full(&mut self, header: &extended::Header) {
        // One that has answered the peer's own request needs no further endpoint there.
        let Some(conn) = self.active_conn(header.to).filter(|conn| {
            conn.ep.state == State::Requesting
                && conn.ep.local_tag == header.tag
                && conn.active.caller.is_none()
        }) else {
            self.common.counters.drops.no_endpoint += 1;
            return;
        };
        // The peer has kept nothing, so the id need not linger.
        conn.ep.marks.set(Marks::KNOWN, false);
        self.fail(header.to, Failure::PeerFull);
    }

    fn admits_requests(&self) -> bool {
        self.half_open < self.common.params.settings.max_half_open && !self.common.intake.is_full
    }

    /// An endpoint that a peer's packet has asked for, if the limits allow one.
    pub(super) fn add_half_open(&mut self, peer: PeerId, owner: Owner) -> Option<EpId> {
        let Some(id) =
            self.admits_requests().then(|| self.add_ep(owner, Dialect::Extended).ok()).flatten()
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
                let mut conn = self.conn(id);
                conn.ep.remote_life = offer.incarnation;
                // The first caller's answer will do for a request of ours that has yet to leave.
                if conn.active.caller.replace(Caller { ep: request.ep, offer }).is_none() {
                    conn.active.status.handshake_due = false;
                    conn.ep.marks.set(Marks::UNSTARTED, false);
                    conn.want_alarm();
                }
                conn.send_extended_reply(request.ep, offer.tag);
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
        let offer = reply.offer.filter(|_| !ep.is_stock());
        match offer {
            Some(offer) if offer.echo != ep.local_tag => {
                self.common.counters.drops.wrong_sender += 1;
                return;
            }
            Some(offer) => self.link_extended(id, reply.ep, &offer),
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
        let mut conn = self.conn(id);
        let caller = offer.map(|offer| Caller { ep: reply.ep, offer });
        let answered = std::mem::replace(&mut conn.active.caller, caller);
        // After requests that crossed, it is our reply that connects the peer.
        if answered
            .is_none_or(|caller| caller.offer.tag != conn.ep.remote_tag || conn.ep.is_stock())
        {
            conn.owe_ack(AckOwed::Now);
        }
        self.finish_request(id);
    }

    /// Connects a requesting endpoint to the caller that it has answered, if `header` is from that.
    pub(super) fn recognise_caller(&mut self, header: &extended::Header) {
        if let Some(Endpoint { core: ep, active: Some(active) }) = self.eps.get(header.to.index())
            && let (State::Requesting, Some(caller)) = (ep.state, active.caller)
            && matches!(header.kind, Kind::Data | Kind::Ack | Kind::Probe)
            && header.tag == ep.local_tag.join(caller.offer.tag)
        {
            self.link_extended(header.to, caller.ep, &caller.offer);
            self.finish_request(header.to);
        }
    }

    fn finish_request(&mut self, id: EpId) {
        self.confirm(id);
        let mut conn = self.conn(id);
        conn.end_handshake();
        if conn.ep.conn_sn.is_for_service() {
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
        let (number @ (peer, _), life) = (conn.ep.number(), conn.ep.remote_life);
        let caller = conn.active.caller.take().filter(|_| !conn.ep.is_stock());
        if !conn.ep.is_stock() && conn.peer.life != life {
            self.on_new_life(peer, life);
        }
        if let Some(caller) = caller {
            self.connections.on_confirmed(number, id);
            self.take_limits(peer, &caller.offer);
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
        let witnesses: BTreeMap<_, _> = self
            .eps_of(peer_id)
            .map(|id| (id, &self.eps[id.index()].core))
            .filter(|(_, ep)| ep.state == State::Open && !ep.is_stock() && ep.remote_life != life)
            .map(|(id, ep)| (ep.remote_life.0, id))
            .collect();
        witnesses.into_values().for_each(|id| self.conn(id).challenge());
    }
}
