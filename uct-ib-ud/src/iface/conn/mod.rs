//! One active endpoint at work, with its peer and the engine's common parts at hand.
//!
//! An endpoint can wait in these ways, and each has something that ends it:
//!
//! | It is | Because of | Until |
//! |---|---|---|
//! | *blocked* | its own window or its peer's credit, or either of the next two | an ack |
//! | *at its peer* | the shared congestion window, or a route | its turn |
//! | *stalled* | the link's queue, or the send pool | either has room |
//! | *rationed* | its peer's share of the send pool | that peer acknowledges some, or an endpoint to it ends |
//! | *stuck*, and says *busy* | no memory for what it receives, or a pause | relief |

mod acks;
mod alarm;
mod buffers;
mod express;
mod greeting;
mod jobs;
mod receive;
mod records;
mod send;
mod stock;
mod transmit;

use uct_core::Failure;

pub(super) use alarm::Activity;

pub(super) use receive::Datagram;
pub(super) use send::{MAX_ZCOPY_HEADER, MESSAGE_OVERHEAD};

use super::active::{Active, Alarm, Completion};
use super::common::Common;
use super::endpoint::{EpCore, Marks, State};
use super::event::Notify;
use super::job::Job;
use super::keep::OVERHEAD;
use super::peer::Peer;
use crate::wire::number::EpId;
use receive::SLOT_COST;

/// Something could not be sent. The endpoint is on the list that will give it another turn.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocked;

pub(super) struct Conn<'a> {
    pub id: EpId,
    pub ep: &'a mut EpCore,
    pub active: &'a mut Active,
    pub peer: &'a mut Peer,
    pub common: &'a mut Common,
}

impl Conn<'_> {
    /// The same endpoint, for a call that is not inlined. Passing `self` would pin it in memory,
    /// and the inlined code around the call would reload each field after every store.
    #[inline(always)]
    fn again(&mut self) -> Conn<'_> {
        Conn { id: self.id, ep: self.ep, active: self.active, peer: self.peer, common: self.common }
    }

    /// Has the endpoint served by the end of the progress call.
    #[inline]
    pub fn schedule(&mut self) {
        if !std::mem::replace(&mut self.active.status.listed.ready, true) {
            self.common.agenda.ready.push_back(self.id);
        }
    }

    /// Has the alarm set afresh when the clock is next read.
    #[inline]
    pub fn want_alarm(&mut self) {
        if std::mem::replace(&mut self.active.status.alarm, Alarm::Wanted) != Alarm::Wanted {
            self.common.agenda.unarmed.push(self.id);
        }
    }

    /// Takes up to `count` of the endpoint's datagrams out of the peer's congestion window.
    #[inline]
    pub fn discharge(&mut self, count: u32) {
        let count = count.min(self.active.status.charged);
        self.active.status.charged -= count;
        self.peer.flying -= u16::from(count > 0 && self.active.status.charged == 0);
        self.peer.congestion.release(count);
        if !self.peer.waiting.is_empty() {
            self.common.agenda.schedule_peer(self.ep.peer, self.peer);
        }
    }

    /// Sends what is due: data first, so that it can carry the ack.
    #[inline]
    pub fn serve(&mut self) {
        self.pump(true);
        self.send_owed_ack();
    }

    /// The handshake is over, and its request or reply is no longer in flight.
    pub fn end_handshake(&mut self) {
        let status = &mut self.active.status;
        status.handshake_due = false;
        status.watchdog.on_progress();
        self.peer.congestion.on_delivered(status.charged, &self.common.params.limits);
        // Either host may have been slow to notice, so it says nothing of congestion.
        if let Some(timed) = self.active.status.timed {
            self.sample(timed, true);
        }
        self.discharge(u32::MAX);
        self.want_alarm();
    }

    fn complete(&mut self, notify: Notify, result: Result<u64, Failure>) {
        self.common.outbox.complete(Completion { ep: self.ep.handle, notify, buf: None }, result);
    }

    /// Gives up all that the endpoint holds, and ends each of its operations with `cause`.
    pub fn abandon(&mut self, cause: Failure) {
        let is_settled = self.active.is_flushed() && !self.ep.marks.has(Marks::UNSYNCED);
        self.ep.marks.set(Marks::LOST_NOTHING, self.ep.state == State::Open && is_settled);
        self.discharge(u32::MAX);
        self.drop_assembly();
        let Common { outbox, intake, .. } = &mut *self.common;
        let active = &mut *self.active;
        active
            .window
            .abandon()
            .chain([active.packer.seal()])
            .for_each(|body| outbox.retire(body, self.peer));
        intake.reorder -= active.reorder.span() * SLOT_COST;
        intake.reorder -=
            active.reorder.drain().map(|datagram| datagram.len() + OVERHEAD).sum::<usize>();
        intake.leave_line(self.id);

        let ep = self.ep.handle;
        let unacked = active.unacked.drain(..).map(|(_, completion, _)| completion);
        let awaited = active.awaited.drain(..).map(|awaited| Completion {
            buf: awaited.into.map(Into::into).or(awaited.completion.buf),
            ..awaited.completion
        });
        let queued = active.jobs.drain(..).filter_map(|job| match job {
            Job::Transfer(transfer) => {
                Some(Completion { ep, notify: transfer.notify, buf: transfer.into_buf() })
            }
            Job::Flush(notify) => Some(Completion { ep, notify, buf: None }),
            Job::Fence => None,
        });
        let closing = active.closing.take().map(|closing| Completion {
            ep,
            notify: closing.notify,
            buf: None,
        });
        for completion in unacked.chain(awaited).chain(queued).chain(closing) {
            outbox.complete(completion, Err(cause));
        }
        intake.replies -= active.replies.drain(..).len();
        active.posted.clear();
    }
}
