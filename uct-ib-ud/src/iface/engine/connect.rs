//! The application's calls that give an endpoint its peer.

use uct_core::{Buf, Error};

use super::Engine;
use crate::iface::endpoint::{Endpoint, Marks, Owner, State};
use crate::iface::event::{Ep, Event};
use crate::iface::peer::{PeerId, RouteState};
use crate::settings::Dialect;
use crate::wire::address::{IfaceAddress, PathIndex};
use crate::wire::ep_address::EpAddress;
use crate::wire::handshake::{MIN_MTU, Offer};
use crate::wire::number::{ConnSn, Credit, EpId, Seq, Tag};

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

    pub(super) fn own_dialect(&self) -> Dialect {
        self.common.params.settings.dialect
    }

    pub fn connect(&mut self, address: &IfaceAddress, path: PathIndex) -> Result<Ep, Error> {
        let peer = self.open_peer(address, path, None)?;
        let mut conn_sn = self.peers[peer].next_conn_sn;
        let id = loop {
            match self
                .connections
                .holder((peer, conn_sn))
                .map(|id| (id, &self.eps[id.index()].core))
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
            self.connections.assign((peer, conn_sn), id);
        }
        let ep = self.ep(id);
        (ep.conn_sn, ep.state) = (conn_sn, State::Requesting);
        if self.peers[peer].waiting.is_empty() {
            self.request_now(id);
        } else {
            self.join_backlog(id);
        }
    }

    fn request_now(&mut self, id: EpId) {
        self.conn(id).request();
        self.common.outbox.ring();
    }

    fn adopt(&mut self, id: EpId) -> EpId {
        self.set_owner(id, Owner::Application);
        self.leave_half_open(id);
        if self.ep(id).state == State::Answering {
            let conn = self.conn(id);
            (conn.ep.state, conn.ep.remote_id) = (State::Requesting, EpId::NONE);
            // A caller that has let a reply go unanswered may be a replay: ask who is there now.
            if conn.active.status.watchdog.probes() > 0 {
                self.request_now(id);
            }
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

    pub(super) fn link_extended(&mut self, id: EpId, remote_id: EpId, offer: &Offer) {
        self.link(id, remote_id, Seq::EXTENDED_ORIGIN, Seq::EXTENDED_ORIGIN);
        let ep = self.ep(id);
        (ep.remote_tag, ep.remote_life) = (offer.tag, offer.incarnation);
    }

    /// `sent` and `received` are the PSNs that the handshake has used up.
    pub(super) fn link_stock(&mut self, id: EpId, remote_id: EpId, sent: usize, received: usize) {
        self.link(id, remote_id, Seq::STOCK_ORIGIN + sent, Seq::STOCK_ORIGIN + received);
        let ep = self.ep(id);
        (ep.dialect, ep.credit) = (Dialect::Stock, Credit::at_most(usize::MAX));
    }

    pub(super) fn take_limits(&mut self, peer: PeerId, offer: &Offer) {
        let (peer, link) = (&mut self.peers[peer], &self.common.params.link);
        (peer.max_mtu, peer.max_message) = (offer.mtu.min(link.mtu), offer.max_message);
        // Only where paths differ is the greater size worth trying.
        peer.mtu = if link.safe_mtu < link.mtu { peer.mtu.min(peer.max_mtu) } else { peer.max_mtu };
    }
}
