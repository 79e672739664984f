//! Acts on the records of a datagram whose turn has come.

use std::ops::Range;

use uct_core::{Buf, Failure};

use super::Conn;
use super::jobs::MAX_AWAITED;
use super::receive::SLOT_COST;
use crate::iface::active::{AckOwed, Assembly, Completion, Target};
use crate::iface::endpoint::{Marks, Parting, State};
use crate::iface::event::Notify;
use crate::iface::exposed::Rights;
use crate::iface::inbox::{Delivery, Run, Storage};
use crate::iface::job::{Content, Job, Transfer};
use crate::iface::keep::OVERHEAD;
use crate::iface::listeners::MAX_PRIVATE_DATA;
use crate::wire::number::{AmId, Credit};
use crate::wire::record::{self, Denial, Record};

/// Where a datagram's records lie.
#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    Arrival { buffer: u32, offset: usize },
    Stored(&'a Buf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Taken {
    Wholly,
    /// There is no memory for a record. Those before it are done, and are skipped next time.
    Partly,
}

impl Conn<'_> {
    /// Takes in the next datagram in order.
    #[inline(always)]
    pub(super) fn take_in(&mut self, bytes: &[u8], origin: Origin<'_>) -> Result<Taken, Failure> {
        let mut at = usize::from(std::mem::take(&mut self.active.status.resume_at));
        while at < bytes.len() {
            let (record, data) = Record::parse(&bytes[at..]).ok_or(Failure::Protocol)?;
            let start = at + record.head_len();
            let range = start..start + data.len();
            let taken = match (record, &mut self.active.assembly) {
                (Record::Run { id, count }, None) if self.ep.state == State::Open => {
                    self.deliver(id, count, bytes, range.clone(), origin)
                }
                // The middle of a large message, which is most of a busy receiver's work.
                (
                    Record::More,
                    Some(Assembly { target: Target::Message { region, .. }, filled, total }),
                ) if *filled + data.len() < *total => {
                    region.fill(*filled, data);
                    *filled += data.len();
                    Taken::Wholly
                }
                _ => self.again().on_record(record, bytes, range.clone(), origin)?,
            };
            if taken == Taken::Partly {
                self.again().get_stuck(at, record.is_answered());
                return Ok(Taken::Partly);
            }
            at = range.end.next_multiple_of(record::ALIGN);
        }
        self.ep.head = self.ep.head + 1;
        if !self.active.reorder.is_empty() {
            self.active.reorder.advance();
            self.common.intake.reorder -= SLOT_COST;
        }
        if self.active.window.is_empty() || self.ep.credit == Credit::BUSY {
            self.active.status.watchdog.on_alive();
        }
        if self.ep.parting == Parting::Later && self.active.closing.is_none() {
            return Err(Failure::PeerClosed);
        }
        Ok(Taken::Wholly)
    }

    #[cold]
    fn get_stuck(&mut self, at: usize, is_request: bool) {
        let status = &mut self.active.status;
        (status.is_stuck, status.resume_at) = (true, at as u16);
        self.common.counters.busy += 1;
        // Otherwise it is the endpoint itself that will ask for relief.
        let needs_memory = !is_request && !self.ep.marks.has(Marks::PAUSED);
        if needs_memory && !std::mem::replace(&mut status.listed.busy, true) {
            self.common.agenda.busy.push_back(self.id);
        }
        self.owe_ack(AckOwed::Now);
    }

    #[inline(always)]
    pub(super) fn refuses_messages(&self) -> bool {
        self.common.intake.is_full || self.ep.marks.has(Marks::PAUSED)
    }

    /// Only an endpoint that has replies queued refuses, until they have left. One that awaits a
    /// reply itself never does, or each end could wait for the other.
    #[inline(always)]
    fn refuses_requests(&self) -> bool {
        !self.active.replies.is_empty()
            && self.active.awaited.is_empty()
            && self.common.intake.owes_too_many_replies()
    }

    /// Queues the `count` equal messages that fill `range` of `bytes`.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        id: AmId,
        count: u32,
        bytes: &[u8],
        range: Range<usize>,
        origin: Origin<'_>,
    ) -> Taken {
        if self.refuses_messages() {
            return Taken::Partly;
        }
        let len = if count == 1 { range.len() as u32 } else { range.len() as u32 / count };
        // Receive offload can put a datagram anywhere, and messages are promised an alignment.
        let is_aligned = (bytes.as_ptr().addr().is_multiple_of(record::ALIGN))
            || !(len as usize).is_multiple_of(record::ALIGN);
        let (storage, offset) = match origin {
            Origin::Arrival { buffer, offset } if is_aligned && !self.is_async(id) => {
                (Storage::Arrival(buffer), offset + range.start)
            }
            Origin::Stored(buf) if is_aligned => (Storage::Shared(buf.clone()), range.start),
            _ => (Storage::Shared(Buf::copy_from(&bytes[range])), 0),
        };
        self.queue_run(Run { ep: self.ep.handle, id, len, count, offset: offset as u32, storage });
        Taken::Wholly
    }

    #[inline(always)]
    pub(super) fn is_async(&self, id: AmId) -> bool {
        self.common.async_ids >> id.get() & 1 != 0
    }

    #[inline(always)]
    fn queue_run(&mut self, run: Run) {
        self.common.counters.messages_received += u64::from(run.count);
        if self.is_async(run.id) {
            self.common.intake.deferred_async += run.len as usize * run.count as usize + OVERHEAD;
            self.common.async_deliveries.push(Delivery::Run(run));
        } else {
            self.common.deliveries.push(Delivery::Run(run));
        }
    }

    #[inline(never)]
    fn on_record(
        &mut self,
        record: Record,
        bytes: &[u8],
        range: Range<usize>,
        origin: Origin<'_>,
    ) -> Result<Taken, Failure> {
        let data = &bytes[range.clone()];
        if let Some(assembly) = self.active.assembly.take() {
            match (record, &assembly.target) {
                (Record::More, _) => self.assemble(assembly, data)?,
                (Record::Reply(Err(denial)), Target::Fetched) => self.on_reply(Err(denial))?,
                _ => {
                    self.active.assembly = Some(assembly);
                    return Err(Failure::Protocol);
                }
            }
            return Ok(Taken::Wholly);
        }
        if record.is_answered() && self.refuses_requests() {
            return Ok(Taken::Partly);
        }
        let (target, total) = match (self.ep.state, record) {
            (State::Open, Record::Message { id, total }) if total as usize == data.len() => {
                return Ok(self.deliver(id, 1, bytes, range, origin));
            }
            (State::Open, Record::Message { id, total }) => {
                match self.message_target(id, total as usize)? {
                    Some(target) => (target, total),
                    None => return Ok(Taken::Partly),
                }
            }
            (State::Open, Record::Put { place, total, reply }) if total as usize != data.len() => {
                // Checked whole, so that a put that is refused touches nothing.
                let outcome =
                    self.common.exposed.check(place, total as usize, Rights::WRITE).map(drop);
                (Target::Put { place, reply, outcome }, total)
            }
            (State::Open, Record::Fetched { total }) => {
                let into = self.active.awaited.front().and_then(|awaited| awaited.into.as_ref());
                into.filter(|into| into.len() == total as usize).ok_or(Failure::Protocol)?;
                (Target::Fetched, total)
            }
            (State::Open, _) => {
                return self
                    .on_whole_record(record, data, range.end == bytes.len())
                    .map(|()| Taken::Wholly);
            }
            (State::Admitting, Record::Request { total, .. })
            | (State::Applying, Record::Accept { total } | Record::Reject { total, .. })
                if total as usize <= MAX_PRIVATE_DATA =>
            {
                (Target::Greeting(Box::new((record, Vec::new()))), total)
            }
            _ => return Err(Failure::Protocol),
        };
        self.assemble(Assembly { target, filled: 0, total: total as usize }, data)?;
        Ok(Taken::Wholly)
    }

    /// A record that needs nothing further, and is never refused.
    #[inline(always)]
    fn on_whole_record(
        &mut self,
        record: Record,
        data: &[u8],
        is_last: bool,
    ) -> Result<(), Failure> {
        let (reply, outcome) = match record {
            Record::Put { place, reply, .. } => {
                (reply, self.common.exposed.write(place, data).map(|()| 0))
            }
            Record::Atomic { place, atomic, reply } => {
                (reply, self.common.exposed.update(place, atomic))
            }
            Record::Get { place, len } => match self.common.exposed.read(place, len as usize) {
                Ok(_) => {
                    let (record, content) =
                        (Record::Fetched { total: len }, Content::Exposed(place));
                    return self.queue_reply(Transfer::new(
                        record,
                        content,
                        len as usize,
                        Notify::NONE,
                    ));
                }
                Err(denial) => (true, Err(denial)),
            },
            Record::Sync => (true, self.ep.denial.take().map_or(Ok(0), Err)),
            Record::Reply(outcome) => return self.on_reply(outcome),
            Record::Close => {
                self.ep.parting = Parting::Later;
                self.common.deliver_last(Delivery::AllDelivered(self.id, self.ep.handle));
                return Ok(());
            }
            _ => return Err(Failure::Protocol),
        };
        let record = Record::Reply(outcome);
        if reply
            && is_last
            && self.common.is_single_arrival
            && self.is_unhindered(record.head_len(), 0)
        {
            self.reply_at_once(&record);
            return Ok(());
        }
        self.answer(reply, outcome)
    }

    /// A buffer for a large message, if there is room for one now.
    fn message_target(&mut self, id: AmId, total: usize) -> Result<Option<Target>, Failure> {
        if total > self.common.params.settings.max_message_size {
            return Err(Failure::Protocol);
        }
        if self.refuses_messages() {
            return Ok(None);
        }
        let intake = &mut self.common.intake;
        if let Some(region) = self.active.posted.pop_front_if(|region| region.len() >= total) {
            intake.leave_line(self.id);
            return Ok(Some(Target::Message { id, region, is_posted: true }));
        }
        if !intake.grant_reassembly(self.id, total) {
            return Ok(None);
        }
        intake.keeper.collect(&mut intake.spares);
        let Some(region) = intake.spares.take(total) else {
            intake.release_reassembly(total);
            return Err(Failure::OutOfMemory);
        };
        Ok(Some(Target::Message { id, region, is_posted: false }))
    }

    #[inline]
    fn assemble(&mut self, mut assembly: Assembly, data: &[u8]) -> Result<(), Failure> {
        let at = assembly.filled;
        if data.len() > assembly.total - at {
            self.active.assembly = Some(assembly);
            return Err(Failure::Protocol);
        }
        match &mut assembly.target {
            Target::Message { region, .. } => region.fill(at, data),
            Target::Put { place, outcome, .. } => {
                let part = place.key.at(place.offset.wrapping_add(at as u64));
                *outcome = outcome.and_then(|()| self.common.exposed.write(part, data));
            }
            Target::Fetched => {
                let into =
                    self.active.awaited.front_mut().and_then(|awaited| awaited.into.as_mut());
                into.ok_or(Failure::Protocol)?.fill(at, data);
            }
            Target::Greeting(greeting) => greeting.1.extend_from_slice(data),
        }
        assembly.filled += data.len();
        if assembly.filled < assembly.total {
            self.active.assembly = Some(assembly);
            return Ok(());
        }
        match assembly.target {
            Target::Message { id, region, is_posted } => {
                let buf = self.common.intake.spares.freeze(region);
                let storage =
                    if is_posted { Storage::Posted(buf) } else { Storage::Assembled(buf) };
                if !is_posted {
                    self.common.intake.release_reassembly(assembly.total);
                }
                let (ep, len) = (self.ep.handle, assembly.total as u32);
                self.queue_run(Run { ep, id, len, count: 1, offset: 0, storage });
                Ok(())
            }
            Target::Put { reply, outcome, .. } => self.answer(reply, outcome.map(|()| 0)),
            Target::Fetched => self.finish_awaited(Ok(0)),
            Target::Greeting(greeting) => self.on_greeting(greeting.0, greeting.1.into()),
        }
    }

    pub(super) fn drop_assembly(&mut self) {
        if let Some(Assembly { target: Target::Message { is_posted: false, .. }, total, .. }) =
            self.active.assembly.take()
        {
            self.common.intake.release_reassembly(total);
        }
    }

    /// Tells the peer how its access went, now if it wants a `reply`, and otherwise at a sync.
    #[inline]
    fn answer(&mut self, reply: bool, outcome: Result<u64, Denial>) -> Result<(), Failure> {
        if !reply {
            self.ep.denial = self.ep.denial.or(outcome.err());
            return Ok(());
        }
        let record = Record::Reply(outcome);
        if self.is_clear() && self.make_room(record.head_len()).is_ok() {
            self.active.packer.push(&record, 0, 0, |_| ());
            self.schedule();
            return Ok(());
        }
        self.queue_reply(Transfer::bare(record, Notify::NONE))
    }

    fn queue_reply(&mut self, reply: Transfer) -> Result<(), Failure> {
        if self.active.replies.len() >= MAX_AWAITED {
            return Err(Failure::Protocol);
        }
        self.active.replies.push_back(Job::Transfer(reply));
        self.common.intake.replies += 1;
        self.schedule();
        Ok(())
    }

    fn on_reply(&mut self, outcome: Result<u64, Denial>) -> Result<(), Failure> {
        let is_get = self.active.awaited.front().is_some_and(|awaited| awaited.into.is_some());
        if is_get && outcome.is_ok() {
            return Err(Failure::Protocol);
        }
        self.finish_awaited(outcome.map_err(Failure::from))
    }

    fn finish_awaited(&mut self, result: Result<u64, Failure>) -> Result<(), Failure> {
        let awaited = self.active.awaited.pop_front().ok_or(Failure::Protocol)?;
        let kept = self.ep.unreported.take_if(|_| awaited.is_flush);
        let result = kept.map_or(result, Err);
        let buf = awaited.into.map(Buf::from).or(awaited.completion.buf);
        let completion = Completion { buf, ..awaited.completion };
        if awaited.seq > self.active.window.acked() {
            // The peer stopped part-way through that datagram, which may yet be sent again.
            let place = self.active.unacked.partition_point(|(seq, ..)| *seq <= awaited.seq);
            self.active.unacked.insert(place, (awaited.seq, completion, result));
        } else {
            self.finish_operation(completion, result);
        }
        if !self.active.jobs.is_empty() {
            self.schedule();
        }
        Ok(())
    }
}
