//! The application's calls on an endpoint, once its handle is checked.

use uct_core::{Failure, Region, SendError};

use super::Engine;
use crate::iface::active::Completion;
use crate::iface::conn::Conn;
use crate::iface::endpoint::{Endpoint, Marks, Owner, State};
use crate::iface::event::{Counter, Ep, Flush, Notify, Token};
use crate::iface::handler::Pending;
use crate::iface::job::{Job, Transfer};
use crate::iface::peer::PeerId;
use crate::iface::report::EpInfo;
use crate::wire::number::{AmId, EpId};
use crate::wire::record::{self, Record};

/// How many endpoints one poll of an iface's flush hurries. The others are acknowledged a little later.
const MOST_HURRIED: usize = 256;

impl Engine {
    /// The whole cost of a packed send.
    #[inline(always)]
    pub fn send_message(
        &mut self,
        ep: Ep,
        id: AmId,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        let endpoint = self
            .eps
            .get_mut(ep.id.index())
            .filter(|endpoint| endpoint.core.handle.generation == ep.generation);
        let packed = match endpoint.and_then(|endpoint| endpoint.active.as_mut()) {
            Some(active) => active.packer.extend_run(id, len, fill),
            None => Err(fill),
        };
        match packed {
            Ok(()) => {
                self.common.hold.count_send();
                Ok(())
            }
            Err(fill) => self.send_first_message(ep, id, len, fill),
        }
    }

    #[inline(never)]
    fn send_first_message(
        &mut self,
        ep: Ep,
        id: AmId,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        self.is_quiet = false;
        if let Some(mut conn) = self
            .active_conn(ep.id)
            .filter(|conn| conn.ep.handle == ep && conn.is_unhindered(record::HEADER_LEN, len))
        {
            conn.send_at_once(&Record::Run { id, count: 1 }, len, fill);
            self.common.hold.count_send();
            return Ok(());
        }
        self.send_checked_message(ep, id, len, fill)
    }

    #[inline(never)]
    fn send_checked_message(
        &mut self,
        ep: Ep,
        id: AmId,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        let sender = self.sender_id(ep)?;
        if self.would_refuse_idle(sender, len) {
            return Err(SendError::NoResource);
        }
        self.conn(sender).send_message(id, len, fill)
    }

    /// An application may retry on a million endpoints, so a refusal must not make one active.
    #[inline(always)]
    fn would_refuse_idle(&self, id: EpId, len: usize) -> bool {
        let Endpoint { core: ep, active: None } = &self.eps[id.index()] else { return false };
        let (peer, agenda) = (&self.peers[ep.peer], &self.common.agenda);
        let must_wait = agenda.is_line_full(peer) && agenda.pass_for(ep, peer).is_none();
        (ep.state != State::Open || must_wait)
            && len <= self.common.params.max_message(peer, ep.dialect)
    }

    /// The endpoint, if it has or will have a peer.
    #[inline(always)]
    fn usable(&self, handle: Ep) -> Result<EpId, SendError> {
        let id = self.find_live(handle)?;
        match self.eps[id.index()].core.state {
            State::Ended(cause) => Err(SendError::Failed(cause)),
            State::Unconnected => Err(SendError::NotConnected),
            _ => Ok(id),
        }
    }

    /// As [`usable`](Self::usable), if a send would overtake no pending request.
    #[inline(always)]
    fn sender_id(&self, handle: Ep) -> Result<EpId, SendError> {
        let id = self.usable(handle)?;
        if self.eps[id.index()].core.marks.has(Marks::HAS_PENDING)
            && self.common.agenda.pending_turn != Some(handle)
        {
            return Err(SendError::NoResource);
        }
        Ok(id)
    }

    #[inline(always)]
    pub fn sender(&mut self, handle: Ep) -> Result<Conn<'_>, SendError> {
        Ok(self.conn(self.sender_id(handle)?))
    }

    /// Gives `transfer` back if it is refused.
    #[allow(clippy::result_large_err, reason = "it is inlined, and boxing would allocate")]
    #[inline]
    pub fn submit(&mut self, ep: Ep, transfer: Transfer) -> Result<(), (SendError, Transfer)> {
        match self
            .sender(ep)
            .and_then(|conn| conn.may_queue(&transfer.record, transfer.size()).map(|()| conn))
        {
            Ok(mut conn) => {
                conn.queue(transfer);
                Ok(())
            }
            Err(error) => Err((error, transfer)),
        }
    }

    pub fn defer(&mut self, counter: Counter, threshold: u64, ep: Ep, transfer: Transfer) {
        if self.common.tallies.get(counter).is_some() {
            self.common.tallies.defer(counter, threshold, ep, transfer);
        } else {
            self.drop_transfer(ep, transfer, Failure::Cancelled);
        }
    }

    /// Nobody could act on a refusal now, so a deferred operation queues whatever the load.
    pub(super) fn trigger(&mut self, ep: Ep, transfer: Transfer) {
        match self.usable(ep) {
            Ok(id) => self.conn(id).queue(transfer),
            Err(SendError::Failed(cause)) => self.drop_transfer(ep, transfer, cause),
            Err(_) => self.drop_transfer(ep, transfer, Failure::Cancelled),
        }
    }

    pub fn drop_transfer(&mut self, ep: Ep, transfer: Transfer, cause: Failure) {
        if let Ok(id) = self.usable(ep) {
            return self.conn(id).fail_transfer(transfer, cause);
        }
        self.common.outbox.complete(
            Completion { ep, notify: transfer.notify, buf: transfer.into_buf() },
            Err(cause),
        );
    }

    pub fn flush(&mut self, handle: Ep, notify: Notify) -> Result<Flush, SendError> {
        let id = self.find_live(handle)?;
        let Endpoint { core: ep, active } = &mut self.eps[id.index()];
        if let Some(failure) = ep.unreported.take() {
            return Err(SendError::Earlier(failure));
        }
        let is_settled = active.as_ref().is_none_or(|active| active.is_flushed())
            && !ep.marks.has(Marks::UNSYNCED);
        match ep.state {
            State::Unconnected => Ok(Flush::Done),
            State::Open if is_settled && !self.common.outbox.may_have_completions_of(handle) => {
                Ok(Flush::Done)
            }
            State::Ended(_) if ep.marks.has(Marks::LOST_NOTHING) => Ok(Flush::Done),
            State::Ended(cause) => Err(SendError::Failed(cause)),
            _ => {
                self.conn(id).flush(notify);
                Ok(Flush::InProgress)
            }
        }
    }

    pub fn flush_all(&mut self) -> Flush {
        let is_waiting = self.common.outbox.has_completions() || !self.backlogs.is_empty();
        let mut hurried = 0;
        for index in 0..self.active.len() {
            let mut conn = self.conn(self.active[index]);
            let is_connecting =
                matches!(conn.ep.state, State::Requesting | State::Resolving | State::Applying);
            if is_connecting || !conn.active.is_flushed() || conn.active.closing.is_some() {
                conn.ask_for_last_ack();
                hurried += 1;
                if hurried == MOST_HURRIED {
                    break;
                }
            }
        }
        self.serve();
        if is_waiting || hurried > 0 { Flush::InProgress } else { Flush::Done }
    }

    pub fn fence(&mut self, handle: Ep) -> Result<(), SendError> {
        let Some(mut conn) = self.active_conn(self.usable(handle)?) else { return Ok(()) };
        let is_needed = !conn.active.awaited.is_empty() || !conn.active.jobs.is_empty();
        if is_needed && !matches!(conn.active.jobs.back(), Some(Job::Fence)) {
            conn.queue_job(Job::Fence, true);
        }
        Ok(())
    }

    pub fn check(&mut self, handle: Ep, notify: Notify) -> Result<(), SendError> {
        let mut conn = self.conn(self.usable(handle)?);
        conn.ping()?;
        if notify.is_wanted() {
            conn.queue_job(Job::Flush(notify), true);
        }
        Ok(())
    }

    pub fn add_pending(&mut self, handle: Ep, request: Token) -> Result<(), SendError> {
        let mut conn = self.conn(self.usable(handle)?);
        conn.ep.marks.set(Marks::HAS_PENDING, true);
        conn.active.packer.end_run();
        conn.common.agenda.pending.push(handle, request);
        if conn.is_writable() {
            conn.common.agenda.pending.schedule(handle);
        }
        Ok(())
    }

    pub fn purge_pending(&mut self, handle: Ep) -> Vec<Token> {
        let had_pending =
            self.find(handle).is_some_and(|id| self.ep(id).marks.take(Marks::HAS_PENDING));
        self.common.agenda.pending_turn.take_if(|turn| *turn == handle);
        if had_pending { self.common.agenda.pending.purge(handle).into() } else { Vec::new() }
    }

    pub fn begin_pending_turn(&mut self) -> Option<(Ep, Token)> {
        let turn = self.common.agenda.pending.next_turn();
        self.common.agenda.pending_turn = turn.map(|(ep, _)| ep);
        turn
    }

    pub fn end_pending_turn(&mut self, outcome: Pending) {
        // Gone if the handler has purged the queue.
        let Some(handle) = self.common.agenda.pending_turn.take() else { return };
        let has_more = outcome == Pending::Later || self.common.agenda.pending.pop(handle);
        let Some(id) = self.find(handle) else { return };
        self.ep(id).marks.set(Marks::HAS_PENDING, has_more);
        self.ep(id).marks.set(Marks::HAD_TURN, !has_more);
        if has_more && self.usable(handle).is_ok() {
            let mut conn = self.conn(id);
            conn.active.packer.end_run();
            if conn.is_writable() {
                conn.common.agenda.pending.schedule(handle);
            }
        }
    }

    pub fn post_buffer(&mut self, handle: Ep, region: Region) -> Result<(), (SendError, Region)> {
        let id = match self.usable(handle) {
            Ok(id) => id,
            Err(SendError::NotConnected) => handle.id,
            Err(error) => return Err((error, region)),
        };
        let mut conn = self.conn(id);
        conn.active.posted.push_back(region);
        conn.ask_for_relief();
        Ok(())
    }

    pub fn set_paused(&mut self, handle: Ep, is_paused: bool) {
        let Some(id) = self.find(handle) else { return };
        self.ep(id).marks.set(Marks::PAUSED, is_paused);
        if is_paused {
            self.common.intake.leave_line(id);
        } else if let Some(mut conn) = self.active_conn(id) {
            conn.ask_for_relief();
        }
    }

    pub fn user_data(&mut self, handle: Ep) -> Option<&mut u64> {
        self.find(handle).map(|id| &mut self.ep(id).user_data)
    }

    pub fn ep_info(&self, handle: Ep) -> Option<EpInfo> {
        let endpoint = &self.eps[self.find(handle)?.index()];
        let (ep, peer) = (&endpoint.core, &self.peers[endpoint.core.peer]);
        (ep.owner != Owner::Nobody).then(|| EpInfo {
            peer: (ep.peer != PeerId::NOBODY).then_some(peer.address),
            dialect: (ep.state == State::Open).then_some(ep.dialect),
            max_message: self.common.params.max_message(peer, ep.dialect),
            mtu: peer.mtu.into(),
            unacknowledged: endpoint.active.as_ref().map_or(0, |active| active.window.len()),
            window: peer.congestion.window() as usize,
            round_trip: peer.rtt.smoothed(),
        })
    }
}
