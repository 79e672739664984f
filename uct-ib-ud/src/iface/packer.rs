//! The datagram that an endpoint is filling.

use std::ptr::NonNull;

use ucs_util::Skb;

use crate::link::Segment;
use crate::wire::number::AmId;
use crate::wire::record::{self, Record};
use crate::wire::stock;

/// A datagram without its header: the front of a buffer, then the application's own bytes.
/// It never changes once it is sent.
#[derive(Debug)]
pub(super) struct Body {
    pub skb: Option<Skb>,
    /// Points into the buffer of a completion, which outlives the body.
    pub tail: Segment,
    pub len: u16,
    /// What the header of a stock datagram says.
    pub kind: stock::Kind,
}

impl Body {
    pub fn bare(kind: stock::Kind) -> Self {
        Self { skb: None, tail: Segment::EMPTY, len: 0, kind }
    }

    #[inline]
    pub fn total_len(&self) -> usize {
        usize::from(self.len) + self.tail.len as usize
    }
}

/// The id and length that a message needs to join the run at the end of the datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RunKey(u64);

impl RunKey {
    const NONE: Self = Self(u64::MAX);

    #[inline]
    fn new(id: AmId, len: usize) -> Self {
        Self((len as u64).min(u32::MAX.into()) << 8 | u64::from(id.get()))
    }
}

#[derive(Debug)]
pub(super) struct Packer {
    run: RunKey,
    used: usize,
    /// How far the buffer may be filled; zero once nothing more may join.
    limit: usize,
    skb: Option<Skb>,
    /// The first byte of `skb`, so that joining a run needs no look at it.
    start: NonNull<u8>,
    run_at: usize,
    run_count: u32,
    tail: Segment,
    kind: stock::Kind,
    is_open: bool,
    /// Someone waits for the datagram's ack.
    pub is_urgent: bool,
}

// SAFETY: `start` points into `skb`, which is `Send`.
unsafe impl Send for Packer {}

impl Default for Packer {
    fn default() -> Self {
        Self {
            run: RunKey::NONE,
            used: 0,
            limit: 0,
            skb: None,
            start: NonNull::dangling(),
            run_at: 0,
            run_count: 0,
            tail: Segment::EMPTY,
            kind: stock::Kind::Put,
            is_open: false,
            is_urgent: false,
        }
    }
}

impl Packer {
    /// Whether there is a datagram to send.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    #[inline]
    pub fn has_buffer(&self) -> bool {
        self.skb.is_some()
    }

    /// Prepares a datagram of up to `limit` bytes, which opens with the first thing written.
    #[inline(always)]
    pub fn start(&mut self, skb: Option<Skb>, limit: usize) {
        debug_assert!(!self.is_open);
        self.run = RunKey::NONE;
        if let Some(skb) = skb {
            self.skb.get_or_insert(skb);
        }
        self.limit = limit;
    }

    /// Bytes left for another record.
    #[inline]
    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.used.next_multiple_of(record::ALIGN))
    }

    /// Adds a message to the current run, or gives `fill` back if it does not belong or fit.
    #[inline(always)]
    pub fn extend_run<F: FnOnce(&mut [u8])>(
        &mut self,
        id: AmId,
        len: usize,
        fill: F,
    ) -> Result<(), F> {
        let end = self.used.wrapping_add(len);
        if self.run != RunKey::new(id, len) || end > self.limit {
            return Err(fill);
        }
        // SAFETY: while there is a run, `start` is that of `skb`, which nothing else refers to and
        // which is at least `limit` long. The run's length is short, so `end` has not wrapped.
        fill(unsafe { NonNull::slice_from_raw_parts(self.start.add(self.used), len).as_mut() });
        self.used = end;
        self.run_count += 1;
        Ok(())
    }

    /// Adds a message that starts a run. The caller has checked [`room`](Self::room).
    #[inline(always)]
    pub fn start_run(&mut self, id: AmId, len: usize, fill: impl FnOnce(&mut [u8])) {
        self.run_at = self.push(&Record::Run { id, count: 1 }, len, len, fill);
        self.run_count = 1;
        if let Some(skb) = self.skb.as_ref().filter(|skb| len > 0 && self.limit <= skb.len()) {
            (self.run, self.start) = (RunKey::new(id, len), skb.start());
        }
    }

    /// Adds a record that announces `len` bytes, of which `fill` writes the first `here`.
    /// The caller has checked [`room`](Self::room). Returns where the record starts.
    #[inline(always)]
    pub fn push(
        &mut self,
        record: &Record,
        len: usize,
        here: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> usize {
        self.end_run();
        let start = self.used.next_multiple_of(record::ALIGN);
        let skb = self.skb.as_mut().expect("room implies a buffer");
        if start != self.used {
            // What an earlier message left here must not travel as padding.
            skb[self.used..][..record::ALIGN].fill(0);
        }
        let (head, data) = skb[start..].split_at_mut(record.head_len());
        record.write(len, head);
        fill(&mut data[..here]);
        (self.used, self.is_open) = (start + head.len() + here, true);
        start
    }

    /// Makes the datagram a stock one, of which `fill` writes the first `len` bytes.
    #[inline(always)]
    pub fn push_stock(&mut self, kind: stock::Kind, len: usize, fill: impl FnOnce(&mut [u8])) {
        fill(&mut self.skb.as_mut().expect("room implies a buffer")[..len]);
        (self.used, self.kind) = (len, kind);
        self.close();
    }

    /// Ends the datagram with bytes that are not copied. With nothing ahead of them, they
    /// continue a transfer.
    #[inline]
    pub fn finish_with(&mut self, tail: Segment) {
        self.tail = tail;
        self.close();
    }

    /// Lets nothing more join the datagram, which is sent even if it is empty.
    #[inline]
    pub fn close(&mut self) {
        self.end_run();
        (self.limit, self.is_open) = (0, true);
    }

    /// Sends further messages down the slow path, where they are checked.
    #[inline(always)]
    pub fn end_run(&mut self) {
        self.run = RunKey::NONE;
        if self.run_count > 1
            && let Some(skb) = &mut self.skb
        {
            record::set_run_count(&mut skb[self.run_at..], self.run_count);
        }
        self.run_count = 0;
    }

    #[inline(always)]
    pub fn seal(&mut self) -> Body {
        self.end_run();
        let len = std::mem::take(&mut self.used) as u16;
        (self.limit, self.is_open, self.is_urgent) = (0, false, false);
        let tail = std::mem::replace(&mut self.tail, Segment::EMPTY);
        Body { skb: self.skb.take(), tail, len, kind: self.kind }
    }
}
