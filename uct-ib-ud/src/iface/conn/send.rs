//! The application's operations enter an endpoint here.

use uct_core::SendError;

use super::{Blocked, Conn};
use crate::iface::agenda::Pass;
use crate::iface::endpoint::{Marks, State};
use crate::iface::event::Notify;
use crate::iface::job::{Content, Job, Transfer};
use crate::iface::outbox::MAX_PREFIX;
use crate::wire::number::AmId;
use crate::wire::record::{self, Record};
use crate::wire::{extended, stock};

/// The longest header of a zero-copy send.
pub(crate) const MAX_ZCOPY_HEADER: usize = 128;
const _: () = assert!(MAX_ZCOPY_HEADER + record::HEADER_LEN <= MAX_PREFIX);
/// What the extended dialect adds to a lone message.
pub(crate) const MESSAGE_OVERHEAD: usize = extended::HEADER_LEN + record::HEADER_LEN;
/// The most operations that queue on one endpoint.
const MAX_JOBS: usize = 256;

impl From<Blocked> for SendError {
    fn from(_: Blocked) -> Self {
        Self::NoResource
    }
}

impl Conn<'_> {
    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.peer.capacity(self.ep.dialect)
    }

    #[inline]
    pub fn max_message(&self) -> usize {
        self.common.params.max_message(self.peer, self.ep.dialect)
    }

    #[inline]
    fn check_size(&self, len: usize) -> Result<(), SendError> {
        let is_known = self.ep.state == State::Open;
        let limit = if is_known {
            self.max_message()
        } else {
            self.common.params.settings.max_message_size
        };
        if len > limit { Err(SendError::TooLarge { len, limit }) } else { Ok(()) }
    }

    /// Whether a new record may go straight into a datagram.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.ep.state == State::Open
            && self.active.jobs.is_empty()
            && self.active.replies.is_empty()
    }

    /// Whether the line is full. A pass for it is used up.
    #[inline(always)]
    fn must_wait_for_others(&mut self) -> bool {
        if self.is_one_too_many() {
            match self.common.agenda.pass_for(self.ep, self.peer) {
                Some(Pass::Turn) => self.ep.marks.set(Marks::HAD_TURN, false),
                Some(Pass::Newcomer) => self.peer.admits_newcomer = false,
                None => return true,
            }
        }
        false
    }

    /// Whether a send is likely to succeed. If not, the endpoint will be pumped when that changes.
    pub fn is_writable(&mut self) -> bool {
        self.is_clear()
            && !self.active.status.is_blocked
            && (self.active.packer.has_buffer() || self.may_take_buffer() || {
                self.wait_for_buffer();
                false
            })
    }

    /// Makes room for `bytes` more, in the open datagram or in a new one.
    #[inline(always)]
    pub(super) fn make_room(&mut self, bytes: usize) -> Result<(), Blocked> {
        if self.active.packer.is_open() {
            if self.active.packer.room() >= bytes.max(1) {
                return Ok(());
            }
            self.again().transmit_full()?;
        }
        let skb = match self.active.packer.has_buffer() {
            true => None,
            false => Some(self.take_buffer()?),
        };
        let capacity = self.capacity();
        self.active.packer.start(skb, capacity);
        Ok(())
    }

    /// Sends a datagram that nothing more will join, after any that were lost.
    #[inline(never)]
    pub(super) fn transmit_full(&mut self) -> Result<(), Blocked> {
        if self.active.window.has_lost() {
            self.resend_lost()?;
        }
        self.transmit()
    }

    /// Sends what an operation has just added, unless the iface is holding.
    #[inline(always)]
    fn dispatch(&mut self) {
        let hold = self.common.hold.should_hold();
        if !self.common.params.settings.pack {
            self.active.packer.close();
        }
        let agenda = &self.common.agenda;
        let has_place =
            self.active.status.listed.ready || agenda.ready.len() < agenda.rotation.line();
        if hold && has_place && self.active.packer.room() > 0 {
            return self.schedule();
        }
        // A datagram that cannot leave yet is on a list, and leaves later.
        let _ = if self.active.window.has_lost() {
            self.again().transmit_full()
        } else {
            self.again().transmit()
        };
        if !hold || !self.common.outbox.has_room() {
            self.common.outbox.ring();
        }
    }

    /// A message whose `len` bytes `fill` writes.
    #[inline(always)]
    pub fn send_message(
        &mut self,
        id: AmId,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        self.check_size(len)?;
        if !self.is_clear() || self.must_wait_for_others() {
            return Err(SendError::NoResource);
        }
        if self.ep.is_stock() {
            self.make_room(usize::MAX)?;
            self.active.packer.push_stock(stock::Kind::Message(id), len, fill);
        } else if len + record::HEADER_LEN <= self.capacity() {
            // Only an endpoint with an alias gets here with a run that the message fits.
            if let Err(fill) = self.active.packer.extend_run(id, len, fill) {
                self.make_room(record::HEADER_LEN + len)?;
                self.active.packer.start_run(id, len, fill);
            }
        } else {
            return self.again().send_staged(
                Record::Message { id, total: len as u32 },
                len,
                Notify::NONE,
                fill,
            );
        }
        self.common.hold.count_send();
        self.dispatch();
        Ok(())
    }

    /// A put or an atomic, whose `len` bytes of data `fill` writes.
    #[inline(always)]
    pub fn send_access(
        &mut self,
        record: Record,
        len: usize,
        notify: Notify,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        self.check_supported()?;
        if self.is_unhindered(record.head_len(), len) && self.may_await() {
            self.send_at_once(&record, len, fill);
            self.common.hold.count_send();
            self.note_sent(self.active.window.last(), &record, notify, None, None);
            return Ok(());
        }
        self.check_size(len)?;
        let size = record.head_len() + len;
        if !self.is_clear() || size > self.capacity() || (record.is_answered() && !self.may_await())
        {
            return self.again().send_staged(record, len, notify, fill);
        }
        if self.must_wait_for_others() {
            return Err(SendError::NoResource);
        }
        self.make_room(size)?;
        self.active.packer.push(&record, len, len, fill);
        self.note_sent(self.active.window.last() + 1, &record, notify, None, None);
        self.common.hold.count_send();
        self.dispatch();
        Ok(())
    }

    fn check_supported(&self) -> Result<(), SendError> {
        if self.ep.is_stock() { Err(SendError::Unsupported) } else { Ok(()) }
    }

    /// Copies the data aside, to be cut into datagrams as the window allows.
    #[inline(never)]
    fn send_staged(
        &mut self,
        record: Record,
        len: usize,
        notify: Notify,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        // Once connected, one copy at a time bounds the memory that a fast sender takes.
        let limit = if self.ep.state == State::Open { 1 } else { MAX_JOBS };
        if self.active.jobs.len() >= limit {
            return Err(SendError::NoResource);
        }
        let mut region = self.common.intake.spares.take(len).ok_or(SendError::NoResource)?;
        region.fill(len, &[]);
        fill(&mut region[..len]);
        self.queue(Transfer::new(record, Content::Staged(region), len, notify));
        Ok(())
    }

    /// Whether [`queue`](Self::queue) may take `transfer` from the application.
    pub fn may_queue(&self, record: &Record, size: usize) -> Result<(), SendError> {
        if record.accesses_memory() {
            self.check_supported()?;
        }
        self.check_size(size)?;
        if self.active.jobs.len() >= MAX_JOBS { Err(SendError::NoResource) } else { Ok(()) }
    }

    pub fn queue(&mut self, transfer: Transfer) {
        let record = &transfer.record;
        if matches!(record, Record::Get { .. })
            && self.objection(&transfer).is_none()
            && self.is_unhindered(record.head_len(), 0)
            && self.may_await()
        {
            self.send_at_once(record, 0, |_| ());
            self.common.hold.count_send();
            return self.finish_transfer(self.active.window.last(), transfer);
        }
        self.common.hold.count_send();
        self.queue_job(Job::Transfer(transfer), !self.common.hold.should_hold());
    }

    pub fn queue_job(&mut self, job: Job, release: bool) {
        self.active.packer.end_run();
        self.active.jobs.push_back(job);
        self.pump(release);
        if release || !self.common.outbox.has_room() {
            self.common.outbox.ring();
        }
    }

    pub fn flush(&mut self, notify: Notify) {
        let is_unsynced = self.ep.marks.has(Marks::UNSYNCED);
        // A flush that is polled must not add work each time.
        if notify.is_wanted() || (is_unsynced && self.active.jobs.is_empty()) {
            self.queue_job(Job::Flush(notify), true);
        } else {
            self.hurry();
        }
    }

    /// Sends what is held, and has the peer acknowledge it at once.
    pub fn hurry(&mut self) {
        self.ask_for_last_ack();
        if !self.active.status.is_blocked {
            self.pump(true);
        }
        self.common.outbox.ring();
    }

    pub fn ask_for_last_ack(&mut self) {
        if self.active.packer.is_open() {
            self.active.packer.is_urgent = true;
        } else if self.active.status.unasked > 0 && !self.active.window.is_empty() {
            self.send_probe();
        }
    }

    /// Gives an idle peer something to acknowledge, so that its death would show.
    pub fn ping(&mut self) -> Result<(), Blocked> {
        if !self.is_clear() || !self.active.is_flushed() {
            return Ok(());
        }
        if self.ep.is_stock() {
            self.make_room(usize::MAX)?;
            let body = stock::KEEPALIVE_BODY;
            self.active
                .packer
                .push_stock(stock::Kind::Put, body.len(), |out| out.copy_from_slice(&body));
        } else {
            self.active.packer.close();
        }
        self.hurry();
        Ok(())
    }
}
