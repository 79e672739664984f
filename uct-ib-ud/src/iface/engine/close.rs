//! The end of an endpoint: telling the application, telling the peer, and freeing it.

use std::sync::Arc;
use std::time::Duration;

use uct_core::{Error, Failure, SendError};

use super::Engine;
use crate::iface::active::Completion;
use crate::iface::agenda::Timer;
use crate::iface::endpoint::{EpCore, Marks, Owner, Parting, State};
use crate::iface::event::{Ep, EpError, Event, Notify};
use crate::iface::inbox::Delivery;
use crate::iface::job::{Job, Transfer};
use crate::iface::peer::{PeerId, RouteState};
use crate::wire::extended::{self, Flags, Kind, ReturnAddress};
use crate::wire::number::{Credit, EpId};
use crate::wire::record::Record;
use crate::wire::stock;

impl Engine {
    pub fn close(
        &mut self,
        handle: Ep,
        deadline: Duration,
        notify: Notify,
    ) -> Result<(), SendError> {
        let id = self.find_live(handle)?;
        let ep = &self.eps[id.index()].core;
        let result = match ep.state {
            State::Unconnected => Ok(0),
            State::Ended(cause) => Err(cause),
            _ => {
                self.purge_pending(handle);
                let deadline = self.common.ticker.read() + deadline;
                let mut conn = self.conn(id);
                conn.begin_closing(deadline, notify);
                if conn.ep.marks.has(Marks::UNSYNCED) {
                    // Or the close would succeed over an access that was refused.
                    conn.queue_job(Job::Flush(Notify::NONE), false);
                }
                conn.queue_job(Job::Transfer(Transfer::bare(Record::Close, Notify::NONE)), false);
                conn.hurry();
                self.finish_stock_close(id);
                return Ok(());
            }
        };
        self.common.outbox.complete(Completion { ep: handle, notify, buf: None }, result);
        self.destroy(handle);
        Ok(())
    }

    /// A stock peer confirms nothing beyond its acks.
    #[inline(always)]
    pub(super) fn finish_stock_close(&mut self, id: EpId) {
        if let Some(conn) = self.active_conn(id)
            && conn.active.closing.is_some()
            && conn.ep.is_stock()
            && conn.ep.state == State::Open
            && conn.active.is_flushed()
        {
            self.finish_close(id);
        }
    }

    fn finish_close(&mut self, id: EpId) {
        let conn = self.conn(id);
        if let Some(closing) = conn.active.closing.take() {
            let result = conn.ep.unreported.map_or(Ok(0), Err);
            conn.common.outbox.complete(
                Completion { ep: conn.ep.handle, notify: closing.notify, buf: None },
                result,
            );
        }
        self.fail(id, Failure::PeerClosed);
    }

    pub fn destroy(&mut self, handle: Ep) {
        let Some(id) = self.find(handle) else { return };
        let ep = &self.eps[id.index()].core;
        let has_ended = matches!(ep.state, State::Ended(_));
        if ep.owner == Owner::Nobody && has_ended {
            return;
        }
        self.purge_pending(handle);
        self.set_owner(id, Owner::Nobody);
        if has_ended {
            self.retire(id)
        } else {
            self.fail(id, Failure::Cancelled)
        }
        self.common.outbox.ring();
    }

    pub fn cancel(&mut self, handle: Ep) {
        if let Ok(id) = self.find_live(handle) {
            self.set_owner(id, Owner::Application);
            self.end(id, Failure::Cancelled);
            self.common.outbox.ring();
        }
    }

    pub(super) fn fail(&mut self, id: EpId, cause: Failure) {
        self.fail_with(id, cause, None);
    }

    /// Ends the endpoint, tells the application if it knows of it, and frees it if nobody will.
    #[cold]
    pub(super) fn fail_with(&mut self, id: EpId, cause: Failure, detail: Option<Arc<Error>>) {
        let ep = &self.eps[id.index()].core;
        let is_news = match (ep.owner, ep.state) {
            (_, State::Ended(_) | State::Alias) => return,
            (Owner::Application, _) => cause != Failure::Refused,
            (Owner::Peer, state) => state == State::Open,
            (Owner::Nobody, _) => false,
        };
        let peer = (ep.peer != PeerId::NOBODY).then(|| self.peers[ep.peer].address);
        let error = EpError { ep: ep.handle, peer, cause, detail, user_data: ep.user_data };
        self.end(id, cause);
        if self.ep(id).owner != Owner::Application {
            self.purge_pending(error.ep);
            self.set_owner(id, Owner::Nobody);
            self.retire(id);
        }
        if is_news {
            // The ends of its operations come first, where the link allows.
            self.common.settle();
            self.common.deliver_last(Delivery::Event(Event::Failed(error)));
        }
    }

    pub(super) fn fail_eps_of(
        &mut self,
        peer: PeerId,
        cause: Failure,
        chosen: impl Fn(&EpCore) -> bool,
    ) {
        let doomed: Vec<_> =
            self.eps_of(peer).filter(|id| chosen(&self.eps[id.index()].core)).collect();
        doomed.into_iter().for_each(|id| self.fail(id, cause));
    }

    fn end(&mut self, id: EpId, cause: Failure) {
        if matches!(self.ep(id).state, State::Ended(_)) {
            return;
        }
        let mut conn = self.conn(id);
        // UCX aborts if its connect reply goes unacknowledged, and may not be told anything else.
        if conn.ep.is_stock() && conn.ep.has_remote() {
            conn.send_owed_ack();
        }
        conn.abandon(cause);
        let was_answering =
            std::mem::replace(&mut conn.ep.state, State::Ended(cause)) == State::Answering;
        self.detach(id);
        self.leave_half_open(id);
        self.common.listeners.decide(id);
        let ep = &mut self.eps[id.index()].core;
        self.connections.on_ended(ep.number(), id);
        if ep.is_stock() || !ep.has_remote() || ep.parting == Parting::Later {
            return;
        }
        let peer_has_ended =
            matches!(cause, Failure::Reset | Failure::PeerClosed) && ep.parting == Parting::Reset;
        if peer_has_ended || was_answering {
            ep.marks.set(Marks::KNOWN, false);
        } else {
            self.queue_farewell(id);
        }
    }

    /// Frees an ended endpoint that nobody owns, as soon as its peer needs no more answers.
    pub(super) fn retire(&mut self, id: EpId) {
        let ep = &self.eps[id.index()].core;
        if !ep.marks.has(Marks::KNOWN) && ep.parting != Parting::Later {
            self.free(id);
        } else if ep.is_stock() || !ep.has_remote() {
            let at = self.common.ticker.read() + self.common.params.settings.linger_timeout;
            self.common
                .agenda
                .timers
                .insert(at, Timer::Linger { id, generation: ep.handle.generation });
        }
    }

    /// The application's handler has had all that came before the peer's close.
    pub fn confirm_delivery(&mut self, id: EpId, handle: Ep) {
        let Some(ep) = self
            .eps
            .get_mut(id.index())
            .map(|found| &mut found.core)
            .filter(|ep| ep.handle == handle)
        else {
            return;
        };
        ep.parting = Parting::Delivered;
        match ep.state {
            State::Ended(_) if ep.marks.has(Marks::KNOWN) => self.say_farewell(id, 0),
            // The peer gave up meanwhile.
            State::Ended(_) => self.stop_farewells(id),
            _ => self.conn(id).confirm_crossed_close(),
        }
    }

    /// Acknowledges again what an ended endpoint had accepted. An extended peer learns of the end.
    pub(super) fn answer_for_ended(&mut self, id: EpId) {
        let ep = &self.eps[id.index()].core;
        if ep.is_stock() {
            let header = ep.stock_header(stock::Kind::Ack, false, ep.acked + 1).to_bytes();
            return self.send_bare(ep.peer, &header);
        }
        self.send_final(
            id,
            match ep.parting {
                Parting::Reset => Kind::Reset,
                Parting::Later => Kind::Ack,
                Parting::Delivered => Kind::Closed,
            },
        );
    }

    pub(super) fn send_final(&mut self, id: EpId, kind: Kind) {
        let ep = &self.eps[id.index()].core;
        let header = ep.extended_header(kind, Flags::LATE, ep.acked, Credit::at_most(1)).to_bytes();
        self.send_bare(ep.peer, &header);
    }

    pub(super) fn send_bare(&mut self, peer: PeerId, header: &[u8]) {
        if self.peers[peer].route == RouteState::Ready {
            self.common.outbox.stage_control(peer.route(), header, &[], false);
        }
    }

    /// The peer's endpoint has ended.
    pub(super) fn on_farewell(&mut self, id: EpId, header: &extended::Header) {
        if header.kind != Kind::Unknown {
            self.send_final(id, Kind::Gone);
        }
        if matches!(self.ep(id).state, State::Ended(_)) {
            return self.on_farewell_answered(id);
        }
        let mut conn = self.conn(id);
        let (peer, life) = (conn.ep.peer, conn.ep.remote_life);
        if header.kind != Kind::Unknown && conn.ep.state.is_linked() {
            conn.on_header(header);
        }
        if header.kind == Kind::Closed && conn.active.closing.is_some() {
            self.finish_close(id);
        } else {
            self.fail(id, Failure::Reset);
        }
        if header.kind == Kind::Unknown && header.seq != life.into() {
            // A later iface has answered, so every connection to that life is over.
            self.fail_eps_of(peer, Failure::Reset, |ep| {
                !ep.is_stock() && ep.has_remote() && ep.remote_life == life
            });
        } else if header.kind == Kind::Unknown {
            // If it has forgotten one connection, it may have forgotten others.
            self.check_peer(peer);
        }
    }

    /// Answers a probe for a connection that is not here, as after a restart.
    #[cold]
    pub(super) fn answer_stranger(
        &mut self,
        kind: Kind,
        probe: &extended::Header,
        sender: &ReturnAddress,
        buffer: &[u8],
    ) {
        let Ok(peer) = self.open_peer(&sender.iface, sender.path, Some(buffer)) else { return };
        let (flags, seq) = (Flags::default(), self.common.params.incarnation.into());
        let header = extended::Header { kind, flags, to: sender.ep, seq, ..*probe };
        if self.peers[peer].route == RouteState::Ready {
            return self.send_bare(peer, &header.to_bytes());
        }
        // An endpoint that has ended keeps the route until the next probe finds it ready.
        if self.peers[peer].first_ep == EpId::NONE
            && let Some(id) = self.add_half_open(peer, Owner::Nobody)
        {
            let ep = self.ep(id);
            ep.state = State::Ended(Failure::Reset);
            let timer = Timer::Linger { id, generation: ep.handle.generation };
            self.common
                .agenda
                .timers
                .insert(self.common.ticker.read() + self.common.params.timing.timeout, timer);
        }
    }
}

/// Peers learn of the end now, if the network allows, and not after their timeouts.
impl Drop for Engine {
    fn drop(&mut self) {
        self.catch_up();
        self.serve();
        let ids: Vec<_> = self.eps.iter().map(|(key, _)| EpId(key as u32)).collect();
        for id in ids {
            let ep = self.ep(id);
            if ep.has_remote() && ep.state != State::Alias && ep.marks.has(Marks::KNOWN) {
                if ep.parting == Parting::Later {
                    ep.parting = Parting::Reset;
                }
                self.answer_for_ended(id);
            }
        }
        self.common.outbox.ring();
    }
}
