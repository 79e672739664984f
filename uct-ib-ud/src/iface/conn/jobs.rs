//! Cuts queued operations into datagrams.

use uct_core::{Buf, Failure, Region};

use super::{Blocked, Conn};
use crate::iface::active::{Awaited, Completion};
use crate::iface::copy::gather;
use crate::iface::endpoint::{Marks, State};
use crate::iface::event::Notify;
use crate::iface::job::{Content, Job, Transfer};
use crate::link::Segment;
use crate::wire::number::Seq;
use crate::wire::record::Record;
use crate::wire::stock;

/// The most requests that may wait for the peer's answer, which bounds what the peer must queue.
pub(super) const MAX_AWAITED: usize = 1024;
/// A transfer does not start in less room than this.
const LEAST_PIECE: usize = 128;

impl Conn<'_> {
    pub(super) fn may_await(&self) -> bool {
        self.active.awaited.len() < MAX_AWAITED
    }

    pub(super) fn run_jobs(&mut self) -> Result<(), Blocked> {
        loop {
            let has_begun = matches!(
                self.active.jobs.front(),
                Some(Job::Transfer(Transfer { sent: Some(_), .. }))
            );
            let is_reply = !has_begun && !self.active.replies.is_empty();
            if !is_reply
                && !self.active.jobs.front().is_some_and(|job| has_begun || self.may_start(job))
            {
                return Ok(());
            }
            if self.is_one_too_many() && self.common.agenda.quantum == 0 {
                self.common.agenda.schedule_peer(self.ep.peer, self.peer);
                return Err(self.wait_at_peer());
            }
            let queue = if is_reply { &mut self.active.replies } else { &mut self.active.jobs };
            let mut transfer = match queue.pop_front() {
                Some(Job::Transfer(transfer)) => transfer,
                Some(Job::Flush(notify)) if self.needs_sync() => {
                    Transfer::bare(Record::Sync, notify)
                }
                Some(Job::Flush(notify)) => {
                    self.flush_by_ack(notify);
                    continue;
                }
                Some(Job::Fence) | None => continue,
            };
            if let Some(failure) = self.objection(&transfer) {
                self.fail_transfer(transfer, failure);
            } else if self.write_transfer(&mut transfer).is_ok() {
                self.finish_transfer(self.active.window.last() + 1, transfer);
            } else {
                let queue = if is_reply { &mut self.active.replies } else { &mut self.active.jobs };
                queue.push_front(Job::Transfer(transfer));
                return Err(Blocked);
            }
            if is_reply {
                self.on_reply_sent();
            }
        }
    }

    fn on_reply_sent(&mut self) {
        self.common.intake.replies -= 1;
        if self.active.replies.is_empty() {
            self.ask_for_relief();
        }
    }

    /// A job that may not start is woken by the reply or the accept that it waits for.
    fn may_start(&self, job: &Job) -> bool {
        match job {
            Job::Transfer(Transfer {
                record: Record::Request { .. } | Record::Reject { .. },
                ..
            }) => true,
            _ if self.ep.state != State::Open => false,
            Job::Fence | Job::Transfer(Transfer { record: Record::Close, .. }) => {
                self.active.awaited.is_empty()
            }
            Job::Transfer(transfer) => !transfer.record.is_answered() || self.may_await(),
            Job::Flush(_) => self.may_await(),
        }
    }

    fn needs_sync(&self) -> bool {
        self.ep.marks.has(Marks::UNSYNCED) || !self.active.awaited.is_empty()
    }

    fn flush_by_ack(&mut self, notify: Notify) {
        if notify.is_wanted()
            && let Some(failure) = self.ep.unreported.take()
        {
            return self.complete(notify, Err(failure));
        }
        if self.active.window.is_empty() && !self.active.packer.is_open() {
            return self.complete(notify, Ok(0));
        }
        self.ask_for_last_ack();
        let seq = self.active.window.last() + usize::from(self.active.packer.is_open());
        self.active.unacked.push_back((
            seq,
            Completion { ep: self.ep.handle, notify, buf: None },
            Ok(0),
        ));
    }

    /// What is wrong with an operation that was queued before the peer was known.
    pub(super) fn objection(&self, transfer: &Transfer) -> Option<Failure> {
        match transfer.record {
            _ if transfer.sent.is_some() => None,
            Record::Put { .. } | Record::Get { .. } | Record::Atomic { .. }
                if self.ep.is_stock() =>
            {
                Some(Failure::Unsupported)
            }
            Record::Message { .. } | Record::Put { .. } | Record::Get { .. } => {
                (transfer.size() > self.max_message()).then_some(Failure::TooLarge)
            }
            _ => None,
        }
    }

    pub fn fail_transfer(&mut self, transfer: Transfer, failure: Failure) {
        let notify = transfer.notify;
        self.finish_operation(
            Completion { ep: self.ep.handle, notify, buf: transfer.into_buf() },
            Err(failure),
        );
    }

    /// A failure that nobody asked to hear of is kept for the next flush.
    #[inline]
    pub(super) fn finish_operation(
        &mut self,
        completion: Completion,
        result: Result<u64, Failure>,
    ) {
        if let Err(failure) = result
            && !completion.notify.is_wanted()
        {
            self.ep.unreported.get_or_insert(failure);
        }
        self.common.outbox.complete(completion, result);
    }

    fn write_transfer(&mut self, transfer: &mut Transfer) -> Result<(), Blocked> {
        if self.ep.is_stock() {
            return self.write_stock_message(transfer);
        }
        // Copying a little is quicker than a datagram of its own.
        let is_large = 3 * transfer.len > self.capacity();
        while transfer.sent.is_none_or(|sent| sent < transfer.len) {
            let (record, header, sent) = match transfer.sent {
                None => (transfer.record, &*transfer.header, 0),
                Some(sent) => (Record::More, &[][..], sent),
            };
            let (head, left) = (record.head_len() + header.len(), transfer.len - sent);
            let most = left.min(self.capacity() - head);
            let written = match &transfer.content {
                Content::Buf(buf)
                    if is_large
                        && let Some(piece) = self.common.params.segment(buf, sent..sent + most) =>
                {
                    self.write_in_place(&record, header, piece)?
                }
                content => {
                    // What fits in one datagram is not split, so that it is delivered in place.
                    let is_whole = sent == 0 && most == left;
                    let wanted = head + if is_whole { left } else { most.min(LEAST_PIECE) };
                    let is_last_resort = self.take_last_resort(&record)?;
                    // Enough for a denial too, should the content be revoked.
                    self.make_room(wanted.max(Record::Reply(Ok(0)).head_len()))?;
                    let len = left.min(self.active.packer.room() - head);
                    let written = self.write_copy(&record, header, content, sent..sent + len);
                    if is_last_resort {
                        // What joined it might be refused, and would hold the buffer.
                        self.active.packer.close();
                    }
                    written.unwrap_or(left)
                }
            };
            transfer.sent = Some(sent + written);
        }
        Ok(())
    }

    fn write_in_place(
        &mut self,
        record: &Record,
        header: &[u8],
        piece: Segment,
    ) -> Result<usize, Blocked> {
        if !matches!(record, Record::More) {
            self.take_last_resort(record)?;
            self.make_room(usize::MAX)?;
            let len = header.len() + piece.len as usize;
            self.active.packer.push(record, len, header.len(), |out| out.copy_from_slice(header));
        } else if self.active.packer.is_open() {
            self.transmit_full()?;
        }
        self.active.packer.finish_with(piece);
        Ok(piece.len as usize)
    }

    /// `None` if the content is exposed memory that was revoked, which ends the transfer.
    fn write_copy(
        &mut self,
        record: &Record,
        header: &[u8],
        content: &Content,
        range: std::ops::Range<usize>,
    ) -> Option<usize> {
        let data = match content {
            Content::Buf(buf) => &buf[range],
            Content::Staged(region) => &region[range],
            Content::None | Content::Destination(_) => &[],
            Content::Exposed(place) => {
                let part = place.key.at(place.offset + range.start as u64);
                match self.common.exposed.read(part, range.len()) {
                    Ok(data) => data,
                    Err(denial) => {
                        self.active.packer.push(&Record::Reply(Err(denial)), 0, 0, |_| ());
                        return None;
                    }
                }
            }
        };
        let len = header.len() + data.len();
        self.active.packer.push(record, len, len, |out| gather(&[header, data], out));
        Some(data.len())
    }

    fn write_stock_message(&mut self, transfer: &Transfer) -> Result<(), Blocked> {
        // Only a close gets here otherwise, which a stock peer is not told of.
        let Record::Message { id, .. } = transfer.record else {
            self.ask_for_last_ack();
            return Ok(());
        };
        self.make_room(usize::MAX)?;
        let (copied, tail) = match &transfer.content {
            Content::Buf(buf) => match self.common.params.segment(buf, 0..buf.len()) {
                Some(segment) => (&[][..], segment),
                None => (&buf[..], Segment::EMPTY),
            },
            _ => (&[][..], Segment::EMPTY),
        };
        let len = transfer.header.len() + copied.len();
        self.active.packer.push_stock(stock::Kind::Message(id), len, |out| {
            gather(&[&transfer.header, copied], out)
        });
        self.active.packer.finish_with(tail);
        Ok(())
    }

    pub(super) fn finish_transfer(&mut self, seq: Seq, transfer: Transfer) {
        let (buf, into) = match transfer.content {
            Content::Buf(buf) => (Some(buf), None),
            Content::Destination(region) => (None, Some(region)),
            Content::Staged(region) => {
                self.common.intake.spares.put(region);
                (None, None)
            }
            Content::None | Content::Exposed(_) => (None, None),
        };
        self.note_sent(seq, &transfer.record, transfer.notify, buf, into);
        // A close writes nothing for a stock peer, and must not open a datagram.
        if !self.common.params.settings.pack && self.active.packer.is_open() {
            self.active.packer.close();
        }
    }

    /// An operation has its last record in datagram `seq`.
    #[inline(always)]
    pub(super) fn note_sent(
        &mut self,
        seq: Seq,
        record: &Record,
        notify: Notify,
        buf: Option<Buf>,
        into: Option<Region>,
    ) {
        let completion = Completion { ep: self.ep.handle, notify, buf };
        if record.is_answered() {
            let is_flush = matches!(record, Record::Sync);
            if is_flush {
                self.ep.marks.set(Marks::UNSYNCED, false);
            }
            return self.active.awaited.push_back(Awaited { seq, completion, is_flush, into });
        }
        if record.accesses_memory() {
            self.ep.marks.set(Marks::UNSYNCED, true);
        }
        if notify.is_wanted() || completion.buf.is_some() {
            self.active.packer.is_urgent |= notify.is_wanted();
            self.active.unacked.push_back((seq, completion, Ok(0)));
        }
    }
}
