//! Finds the endpoint that a datagram is for, and checks that it is really meant.

use ucs_util::Skb;
use uct_core::Failure;

use super::Engine;
use crate::iface::active::AckOwed;
use crate::iface::conn::Datagram;
use crate::iface::endpoint::{EpCore, Marks, Owner, State};

use crate::iface::event::Ep;
use crate::iface::handler::Message;
use crate::iface::keep::{Backing, Keeper};
use crate::iface::peer::PeerId;
use crate::link::{Arrivals, Incoming, Source};
use crate::wire::extended::{self, Kind, ReturnAddress};
use crate::wire::handshake::{Crep, Creq};
use crate::wire::number::Psn;
use crate::wire::packet::Packet;
use crate::wire::stock;

/// The header of a message that has gone to the handler ahead of its bookkeeping.
#[derive(Clone, Copy)]
pub(super) struct Receipt(Ep, Packet);

impl Engine {
    /// The usual case when latency matters: one message, in order, with nothing else going on.
    /// Its header waits for [`catch_up`](Self::catch_up).
    #[inline(always)]
    pub fn take_lone_message<'a>(
        &mut self,
        arrivals: &'a Arrivals,
        keeper: &'a Keeper,
    ) -> Option<Message<'a>> {
        let ([incoming], [skb], true) = (&*arrivals.datagrams, &*arrivals.buffers, self.is_quiet)
        else {
            return None;
        };
        let (packet, body) = Packet::parse(skb.get(incoming.range())?)?;
        let (ep, (id, data)) = match packet {
            Packet::Extended(header) => {
                let mut conn = self.active_conn(header.to)?;
                (conn.ep.handle, conn.take_lone(&header, body)?)
            }
            Packet::Stock(header) => {
                let mut conn = self.active_conn(header.to)?;
                (conn.ep.handle, (conn.take_lone_stock(&header, incoming.source)?, body))
            }
            Packet::Request => return None,
        };
        self.common.hold.on_progress(self.common.ticker.now());
        self.receipt = Some(Receipt(ep, packet));
        Some(Message { ep, id, data, backing: Backing::Skb(skb), keeper })
    }

    /// Whether the rest of a progress call that took a lone message can wait for the next one,
    /// so that the application's own reply leaves first.
    #[inline(always)]
    pub fn may_put_off(&self) -> bool {
        self.is_quiet && self.receipt.is_some_and(|Receipt(_, packet)| !packet.asks_for_ack())
    }

    #[inline(always)]
    pub fn catch_up(&mut self) {
        if self.receipt.is_some() {
            self.account_for_receipt();
        }
    }

    #[inline(never)]
    fn account_for_receipt(&mut self) {
        let Some(Receipt(handle, packet)) = self.receipt.take() else { return };
        self.common.counters.messages_received += 1;
        self.common.counters.datagrams_received += 1;
        let id = match packet {
            Packet::Extended(header) => header.to,
            Packet::Stock(header) => header.to,
            Packet::Request => return,
        };
        // The handler may have ended the endpoint.
        if let Some(mut conn) = self
            .active_conn(id)
            .filter(|conn| conn.ep.handle == handle && conn.ep.state == State::Open)
        {
            conn.account_for(packet);
            self.finish_stock_close(id);
        }
    }

    #[inline(always)]
    pub(super) fn on_datagram(&mut self, skb: &Skb, incoming: &Incoming) {
        let Some((packet, body)) = skb.get(incoming.range()).and_then(Packet::parse) else {
            self.common.counters.drops.malformed += 1;
            return;
        };

        let datagram = Datagram { body, skb, buffer: incoming.buffer };
        match packet {
            Packet::Extended(header) => self.on_extended(&header, datagram),
            Packet::Stock(header) => self.on_stock(&header, datagram, incoming.source),
            Packet::Request => match Creq::parse(datagram.body) {
                Some(request) => self.on_request(&request, datagram.skb),
                None => self.common.counters.drops.malformed += 1,
            },
        }
    }

    #[inline(always)]
    fn on_extended(&mut self, header: &extended::Header, datagram: Datagram<'_>) {
        let id = header.to;
        let is_usual =
            self.eps.get(id.index()).is_some_and(|endpoint| endpoint.core.expects(header));
        if is_usual && header.kind == Kind::Ack {
            return self.conn(id).on_ack(header, datagram.body);
        }
        if ((is_usual && header.kind == Kind::Data) || self.takes_unusual_data(*header, datagram))
            && let Err(failure) = self.conn(id).on_data(header, datagram)
        {
            self.fail(id, failure);
        }
    }

    /// Handles all but data and acks for an established endpoint. True if it is data to take.
    #[inline(never)]
    fn takes_unusual_data(&mut self, header: extended::Header, datagram: Datagram<'_>) -> bool {
        let header = &header;
        if header.kind == Kind::Full {
            self.on_peer_full(header);
            return false;
        }
        self.recognise_caller(header);
        let (id, drops) = (header.to, &mut self.common.counters.drops);
        let ep = self.eps.get(id.index()).map(|endpoint| &endpoint.core);
        let is_connecting = ep.is_some_and(EpCore::may_have_unseen_peer);
        let is_meant = |ep: &&EpCore| {
            ep.has_remote() && !ep.is_stock() && ep.state != State::Alias && ep.tag() == header.tag
        };
        let Some(ep) = ep.filter(is_meant) else {
            *(if ep.is_some() && !is_connecting {
                &mut drops.wrong_sender
            } else {
                &mut drops.no_endpoint
            }) += 1;
            if header.kind == Kind::Probe
                && let Some(sender) = ReturnAddress::parse(datagram.body)
            {
                // One that is still connecting cannot tell, and must not disown its own connection.
                let kind = if is_connecting { Kind::Gone } else { Kind::Unknown };
                self.answer_stranger(kind, header, &sender, datagram.skb);
            }
            return false;
        };
        match (header.kind, ep.state) {
            (Kind::Reset | Kind::Closed | Kind::Unknown, _) => self.on_farewell(id, header),
            (Kind::Gone, State::Ended(_)) => self.on_farewell_answered(id),
            (Kind::Data | Kind::Probe, State::Ended(_)) => {
                drops.no_endpoint += 1;
                self.answer_for_ended(id);
            }
            // The peer's iface is alive, so this endpoint's timeout would say nothing of others.
            (Kind::Gone, _) => self.ep(id).marks.set(Marks::CONFIRMED, false),
            (_, State::Ended(_)) => {}
            (kind, _) => {
                if !ep.marks.has(Marks::CONFIRMED) {
                    self.confirm(id);
                }
                if kind == Kind::Data {
                    return true;
                }
                self.conn(id).on_control(header, datagram.body);
            }
        }
        false
    }

    #[inline(never)]
    fn on_stock(&mut self, header: &stock::Header, datagram: Datagram<'_>, source: Source) {
        let (id, drops) = (header.to, &mut self.common.counters.drops);
        let Some(ep) = self
            .eps
            .get_mut(id.index())
            .map(|endpoint| &mut endpoint.core)
            .filter(|ep| ep.peer != PeerId::NOBODY)
        else {
            drops.no_endpoint += 1;
            return;
        };
        let mut reply = None;
        if header.kind == stock::Kind::Control {
            reply = Crep::parse(datagram.body);
            if reply.is_none() {
                drops.malformed += 1;
                return;
            }
        }
        // An extended reply proves itself by its tag, from whichever address it comes. At a stock
        // endpoint it is left over from an earlier one with that id.
        let is_offer = reply.is_some_and(|reply| reply.offer.is_some());
        let is_meant =
            if is_offer { !ep.is_stock() } else { source.may_be(self.peers[ep.peer].source) };
        if !is_meant {
            drops.wrong_sender += 1;
            return;
        }
        match reply {
            Some(reply) if !ep.has_remote() => self.on_first_reply(id, header, &reply),
            None if !ep.has_remote() => {
                let is_data = matches!(header.kind, stock::Kind::Message(_) | stock::Kind::Put);
                ep.marks.set(
                    Marks::EARLY_DATA,
                    ep.marks.has(Marks::EARLY_DATA) || (is_data && header.psn == Psn(1)),
                );
                drops.no_endpoint += 1;
            }
            Some(reply) if reply.ep != ep.remote_id => drops.wrong_sender += 1,
            // The peer has not seen our answer to its reply.
            Some(Crep { offer: Some(offer), .. })
                if !ep.is_stock() && offer.tag == ep.remote_tag =>
            {
                match ep.state {
                    State::Ended(_) => self.answer_for_ended(id),
                    State::Answering => {}
                    _ => self.conn(id).owe_ack(AckOwed::Now),
                }
            }
            _ if !ep.is_stock() => drops.wrong_sender += 1,
            // It answers the abandoned request whose id this endpoint took over. If the peer's was
            // abandoned too, two endpoints that nobody owns would keep each other alive.
            Some(_) if ep.owner == Owner::Peer && !ep.marks.has(Marks::CONFIRMED) => {
                self.set_owner(id, Owner::Nobody);
                self.fail(id, Failure::Cancelled);
                self.on_stock_for_ended(header);
            }
            _ if ep.state == State::Open => {
                if !ep.marks.has(Marks::CONFIRMED) {
                    self.confirm(id);
                }
                self.conn(id).on_stock(header, datagram);
                self.finish_stock_close(id);
            }
            _ => self.on_stock_for_ended(header),
        }
    }

    /// Nothing new is accepted but a connect reply, which UCX must have acknowledged.
    fn on_stock_for_ended(&mut self, header: &stock::Header) {
        self.common.counters.drops.no_endpoint += 1;
        let (is_reply, ep) = (header.kind == stock::Kind::Control, self.ep(header.to));
        if is_reply && header.psn.restore(ep.head) == ep.head + 1 {
            ep.head = ep.head + 1;
        }
        if is_reply || header.ack_request {
            self.answer_for_ended(header.to);
        }
    }
}
