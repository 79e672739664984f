//! The send queue.
//!
//! Sends are numbered as they are posted, and complete in that order. Few ask for a completion,
//! and each completion frees the places of all sends before it.

use std::{hint, ptr};

use ucs_util::{Memory, MemoryError, Registrar};

use super::api::{PostError, QKEY, QueueLimits, QueuePair};
use super::routes::Target;
use super::sys::{self, ibv_send_flags};
use crate::link::{MAX_HEADER, Outgoing, Ticket};

const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;
const SIGNALED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
const SOLICITED: u32 = ibv_send_flags::IBV_SEND_SOLICITED.0;

/// The most sends posted with one doorbell.
const MAX_CHAIN: usize = 32;
const MAX_REAP: usize = 8;
const MAX_SIGNAL_INTERVAL: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Working,
    /// A send failed, and the device is returning those behind it.
    Flushing,
    /// All sends are returned, and the queue pair must be told to go on.
    Flushed,
    /// Only a reset of the queue pair will help.
    Stuck,
    /// Every datagram is taken and lost.
    Dead,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Request {
    /// First, so that a pointer to it is a pointer to the request.
    work: sys::ibv_send_wr,
    parts: [sys::ibv_sge; 2],
}

impl Request {
    fn new() -> Self {
        let opcode = sys::ibv_wr_opcode::IBV_WR_SEND;
        let mut work = sys::ibv_send_wr { opcode, num_sge: 1, ..Default::default() };
        work.wr.ud.remote_qkey = QKEY;
        Self { work, parts: Default::default() }
    }

    /// Makes this send number `number`, which its completion reports plus one.
    #[inline]
    fn address(&mut self, number: u64, target: &mut Target) {
        target.used_until = number + 1;
        self.work.wr_id = number + 1;
        self.work.wr.ud.ah = target.handle;
        self.work.wr.ud.remote_qpn = target.qpn.0;
    }
}

pub struct Sender {
    /// For a lone inline header, so that little of it changes from one send to the next.
    lone: Request,
    posted: u64,
    /// Sends before this number have room and need no signal. Zero unless `Working`.
    quiet_until: u64,
    /// The device is done with the sends before this number.
    reaped: u64,
    /// One past the last send that was signalled.
    signalled_until: u64,
    /// One past the last send whose payload is read late. Never beyond `signalled_until`.
    borrowed_until: u64,
    /// Datagrams that took a ticket but were not posted.
    lost: u64,
    /// What `completed` last returned.
    done: Ticket,
    /// At least this many were lost before any payload that is still borrowed. `None` holds
    /// `done` back until none is.
    lost_earlier: Option<u64>,
    health: Health,
    depth: u64,
    signal_interval: u64,
    max_inline: usize,
    /// The longest header that goes inline.
    max_lone: usize,
    gathers: bool,
    mtu: usize,
    chain: Vec<Request>,
    completions: [sys::ibv_wc; MAX_REAP],
    /// A registered slot for each place in the queue: for a header, or without `gathers`, for all.
    slots: Memory,
    slot_size: usize,
    slot_mask: usize,
    slot_key: u32,
}

// SAFETY: the pointers in requests mean nothing between one call and the next.
unsafe impl Send for Sender {}

impl Sender {
    pub fn new(limits: QueueLimits, mtu: u16, domain: &dyn Registrar) -> Result<Self, MemoryError> {
        let (gathers, mtu) = (limits.sge > 1, usize::from(mtu));
        let slot_size = if gathers { MAX_HEADER } else { mtu }.next_multiple_of(64);
        let slot_count = limits.sends.next_power_of_two() as usize;
        let slots = Memory::new(slot_count * slot_size, Some(domain))?;
        let depth = u64::from(limits.sends);
        let mut sender = Self {
            lone: Request::new(),
            posted: 0,
            quiet_until: 0,
            reaped: 0,
            signalled_until: 0,
            borrowed_until: 0,
            lost: 0,
            done: Ticket(0),
            lost_earlier: Some(0),
            health: Health::Working,
            depth,
            signal_interval: (depth / 4).clamp(1, MAX_SIGNAL_INTERVAL),
            max_inline: (limits.inline as usize).min(mtu),
            max_lone: (limits.inline as usize).min(MAX_HEADER),
            gathers,
            mtu,
            chain: vec![Request::new(); MAX_CHAIN],
            completions: Default::default(),
            slot_key: slots.registration().map_or(0, |registration| registration.key.0),
            slots,
            slot_size,
            slot_mask: slot_count - 1,
        };
        sender.update_quiet();
        Ok(sender)
    }

    #[inline]
    pub fn health(&self) -> Health {
        self.health
    }

    pub fn reaped(&self) -> u64 {
        self.reaped
    }

    /// Sends `datagram` if it is only an inline header and nothing else is due. This is the
    /// whole path of a short message.
    #[inline]
    pub fn try_lone(
        &mut self,
        qp: &QueuePair,
        targets: &mut [Target],
        datagram: &Outgoing,
    ) -> bool {
        let Some(target) = targets.get_mut(datagram.route.0 as usize) else { return false };
        // An empty header wraps round and fails the test: a length of zero means 2 GiB to some.
        if usize::from(datagram.header_len).wrapping_sub(1) >= self.max_lone
            || datagram.payload.len != 0
            || self.posted >= self.quiet_until
            || target.handle.is_null()
        {
            return false;
        }
        let request = &mut self.lone;
        request.address(self.posted, target);
        request.parts[0].addr = datagram.header.as_ptr() as u64;
        request.parts[0].length = datagram.header_len.into();
        request.work.sg_list = request.parts.as_mut_ptr();
        request.work.send_flags = INLINE | (u32::from(datagram.solicited) * SOLICITED);
        self.posted += 1;
        // SAFETY: the header is copied during the call, and `Routes` keeps the handle.
        if let Err(error) = unsafe { qp.post_send(&raw mut request.work) } {
            hint::cold_path();
            match error {
                PostError::Refused(_) => {
                    (self.posted, self.lost) = (self.posted - 1, self.lost + 1)
                }
                PostError::Unknown => (self.health, self.quiet_until) = (Health::Stuck, 0),
            }
        }
        true
    }

    /// # Safety
    /// As for `Link::send`.
    #[inline]
    pub unsafe fn send(
        &mut self,
        qp: &QueuePair,
        targets: &mut [Target],
        batch: &[Outgoing],
    ) -> usize {
        if self.health == Health::Dead {
            self.lost += batch.len() as u64;
            return batch.len();
        }
        if self.room() < batch.len() {
            self.reap(qp);
        }
        let mut taken = 0;
        while self.health == Health::Working {
            let len = (batch.len() - taken).min(self.room()).min(MAX_CHAIN);
            if len == 0 {
                break;
            }
            // SAFETY: the caller's promise.
            taken += unsafe { self.post_chain(qp, targets, &batch[taken..taken + len]) };
        }
        self.update_quiet();
        taken
    }

    /// Posts from the front of `batch`, for which there is room, and takes at least one.
    ///
    /// # Safety
    /// As for `Link::send`.
    #[inline]
    unsafe fn post_chain(
        &mut self,
        qp: &QueuePair,
        targets: &mut [Target],
        batch: &[Outgoing],
    ) -> usize {
        let first = self.chain.as_mut_ptr();
        let (mut signalled_until, mut borrowed_until) = (self.signalled_until, self.borrowed_until);
        let mut count = 0;
        for datagram in batch {
            let target = targets.get_mut(datagram.route.0 as usize);
            let fits = (1..=self.mtu).contains(&datagram.len());
            let Some(target) = target.filter(|target| fits && !target.handle.is_null()) else {
                break;
            };
            let number = self.posted + count as u64;
            // SAFETY: `batch` is no longer than the chain, which `describe` does not touch. The
            // slot is free since there is room, and the caller answers for the payload.
            unsafe {
                let request = first.add(count);
                (*request).address(number, target);
                if self.describe(&mut *request, number, datagram) {
                    borrowed_until = number + 1;
                }
                if number + 1 - signalled_until >= self.signal_interval {
                    (*request).work.send_flags |= SIGNALED;
                    signalled_until = number + 1;
                }
                (*request).work.sg_list = (&raw mut (*request).parts).cast();
                (*request).work.next = request.add(1).cast();
            }
            count += 1;
        }
        if count == 0 {
            self.lost += 1;
            return 1;
        }
        // SAFETY: `count` requests were filled in above. `Routes` keeps their handles, `slots`
        // outlives the queue pair, and the caller answers for the payloads.
        unsafe {
            let last = &raw mut (*first.add(count - 1)).work;
            (*last).next = ptr::null_mut();
            if borrowed_until > signalled_until {
                (*last).send_flags |= SIGNALED;
                signalled_until = self.posted + count as u64;
            }
            match qp.post_send(first.cast()) {
                Ok(()) => {}
                Err(PostError::Refused(request)) => {
                    let accepted = request.as_ptr().cast::<Request>().offset_from_unsigned(first);
                    return self.refused(qp, targets, batch, accepted);
                }
                Err(PostError::Unknown) => self.health = Health::Stuck,
            }
        }
        self.posted += count as u64;
        (self.signalled_until, self.borrowed_until) = (signalled_until, borrowed_until);
        count
    }

    /// Points `request` at the bytes of `datagram`, and returns whether it borrows the payload.
    ///
    /// # Safety
    /// The slot of send `number` must be free, and the datagram valid and within the MTU.
    #[inline]
    unsafe fn describe(&self, request: &mut Request, number: u64, datagram: &Outgoing) -> bool {
        let (header, payload) = (datagram.header(), datagram.payload);
        let inline = datagram.len() <= self.max_inline;
        let separate = payload.len != 0 && self.gathers;
        let (mut start, mut length) = (header.as_ptr(), header.len() as u32);
        let bounced = payload.len != 0 && !self.gathers;
        if !inline || bounced {
            // SAFETY: the slot is free, and holds any header, or if `bounced`, a whole MTU.
            unsafe {
                let slot =
                    self.slots.start().add((number as usize & self.slot_mask) * self.slot_size);
                ptr::copy_nonoverlapping(start, slot.as_ptr(), header.len());
                if bounced {
                    payload
                        .start
                        .copy_to_nonoverlapping(slot.add(header.len()), payload.len as usize);
                    length += payload.len;
                }
                start = slot.as_ptr();
            }
        }
        request.parts[0] = sys::ibv_sge { addr: start as u64, length, lkey: self.slot_key };
        let mut parts = usize::from(length != 0);
        if separate {
            let addr = payload.start.as_ptr() as u64;
            request.parts[parts] = sys::ibv_sge { addr, length: payload.len, lkey: payload.key.0 };
            parts += 1;
        }
        request.work.num_sge = parts as i32;
        request.work.send_flags =
            (u32::from(inline) * INLINE) | (u32::from(datagram.solicited) * SOLICITED);
        separate && !inline
    }

    /// The device took only `accepted` of a chain, and the next datagram is lost. The signal was
    /// perhaps lost with it, so a signalled repeat of its predecessor takes its place and number.
    ///
    /// # Safety
    /// The chain must be as it was posted from `batch`, within the same call of `send`.
    #[cold]
    unsafe fn refused(
        &mut self,
        qp: &QueuePair,
        targets: &mut [Target],
        batch: &[Outgoing],
        accepted: usize,
    ) -> usize {
        let Some(last) = accepted.checked_sub(1) else {
            self.lost += 1;
            return 1;
        };
        let (datagram, mut repeat) = (&batch[last], Request::new());
        self.posted += accepted as u64;
        repeat.address(self.posted, &mut targets[datagram.route.0 as usize]);
        // SAFETY: this is the original over again, in the slot that the refused send left free.
        unsafe {
            self.describe(&mut repeat, self.posted, datagram);
            repeat.work.send_flags |= SIGNALED;
            repeat.work.sg_list = repeat.parts.as_mut_ptr();
            if qp.post_send(&raw mut repeat.work).is_err() {
                self.health = Health::Stuck;
            }
        }
        // The original's ticket must not pass while the repeat reads its payload.
        self.lost_earlier = None;
        self.posted += 1;
        (self.signalled_until, self.borrowed_until) = (self.posted, self.posted);
        accepted + 1
    }

    #[inline]
    pub fn completed(&mut self, qp: &QueuePair) -> Ticket {
        if self.reaped < self.signalled_until {
            self.reap(qp);
            if self.reaped < self.borrowed_until {
                if let Some(lost) = self.lost_earlier {
                    self.done = self.done.max(Ticket(self.reaped + lost));
                }
                return self.done;
            }
        }
        (self.lost_earlier, self.done) = (Some(self.lost), Ticket(self.posted + self.lost));
        self.done
    }

    /// Takes completions, which come unasked for if a send fails.
    #[inline(never)]
    pub fn reap(&mut self, qp: &QueuePair) {
        if self.health == Health::Dead {
            return;
        }

        loop {
            let completions = qp.send_cq.poll(&mut self.completions);
            for completion in completions {
                self.reaped = self.reaped.max(completion.wr_id());
                if let (Some((status, vendor)), Health::Working) = (completion.error(), self.health)
                {
                    tracing::warn!(status, vendor, "a send failed");
                    self.health = Health::Flushing;
                }
            }
            if completions.len() < MAX_REAP {
                break;
            }
        }
        if self.health == Health::Flushing && self.reaped == self.posted {
            self.health = Health::Flushed;
        }
        self.update_quiet();
    }

    /// Starts afresh, once the device holds none of our sends.
    pub fn restart(&mut self, health: Health) {
        (self.reaped, self.signalled_until, self.health) = (self.posted, self.posted, health);
        self.update_quiet();
    }

    #[inline]
    fn room(&self) -> usize {
        (self.reaped + self.depth - self.posted) as usize
    }

    #[inline]
    fn update_quiet(&mut self) {
        self.quiet_until = match self.health {
            Health::Working => {
                (self.signalled_until + self.signal_interval - 1).min(self.reaped + self.depth)
            }
            _ => 0,
        };
    }
}
