//! Datagrams on their way to the link, and the buffers that must outlive them.
//!
//! A datagram points into its [`Body`]'s skb, and into the buffer of a [`Completion`]. Once
//! anything has been staged from them, both leave the engine only through this module, which
//! holds them until the link has completed every payload staged so far. The link is dropped
//! before either.

use std::collections::VecDeque;

use ucs_util::{Pool, Skb};
use uct_core::Failure;

use super::active::Completion;
use super::event::Ep;
use super::packer::Body;
use super::peer::Peer;
use crate::link::{Link, MAX_HEADER, Outgoing, RouteId, Segment, Ticket};
use crate::wire::record::{self, Record};
use crate::wire::{extended, stock};

/// The most bytes of a body that may come ahead of its tail.
pub(super) const MAX_PREFIX: usize = MAX_HEADER - extended::HEADER_LEN;
/// A body this short is copied behind its header, and so never read late.
const SHORT_BODY: usize = 40;
/// Room that data leaves for acks and other control packets.
const CONTROL_RESERVE: usize = 16;
const MOST_SEARCHED: usize = 4096;

pub(super) struct Outbox {
    pub link: Box<dyn Link>,
    pub pool: Pool,
    /// Datagrams that wait for reassembly space, or for replies, may hold every other buffer.
    pub last_resort: Option<Skb>,
    staged: Box<[Outgoing]>,
    count: usize,
    /// How many of them the link has been offered, and has not taken.
    refused: usize,
    batch: usize,
    /// The ticket of the first staged datagram.
    taken: Ticket,
    /// The ticket after the last one that has a payload.
    payloads_end: Ticket,
    skbs: VecDeque<(Ticket, Skb)>,
    completions: VecDeque<(Ticket, Completion, Result<u64, Failure>)>,
    /// How many of those were still waiting when the link was last asked.
    settled: usize,
    pub doorbells: u64,
}

impl Outbox {
    pub fn new(link: Box<dyn Link>, mut pool: Pool) -> Self {
        let batch = link.info().batch.max(1);
        Self {
            link,
            last_resort: pool.get(),
            pool,
            staged: vec![Outgoing::EMPTY; batch + CONTROL_RESERVE].into(),
            count: 0,
            refused: 0,
            settled: 0,
            batch,
            taken: Ticket(0),
            payloads_end: Ticket(0),
            skbs: VecDeque::new(),
            completions: VecDeque::new(),
            doorbells: 0,
        }
    }

    pub fn datagrams_sent(&self) -> u64 {
        self.taken.0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Whether something waits for the link to take or complete a datagram.
    #[inline]
    pub fn is_settling(&self) -> bool {
        !self.skbs.is_empty() || !self.completions.is_empty()
    }

    /// Whether something was staged or completed since the link was last asked about it.
    pub fn is_unattended(&self) -> bool {
        self.count > self.refused || self.completions.len() > self.settled
    }

    /// Too many to search count as a yes, or flushing a crowd would take quadratic time.
    pub fn may_have_completions_of(&self, ep: Ep) -> bool {
        self.completions.len() > MOST_SEARCHED
            || self.completions.iter().any(|(_, completion, _)| completion.ep == ep)
    }

    pub fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.count < self.batch
    }

    /// Like [`has_room`](Self::has_room), after offering a full batch to the link once more.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        self.has_room() || {
            self.ring();
            self.has_room()
        }
    }

    /// Stages a datagram of data. The caller has made room.
    #[inline(always)]
    pub fn stage<const N: usize>(
        &mut self,
        route: RouteId,
        header: [u8; N],
        body: &Body,
        solicited: bool,
    ) {
        let out = &mut self.staged[self.count];
        self.count += 1;
        let (front, rest) = out.header.split_at_mut(N);
        front.copy_from_slice(&header);
        let len = usize::from(body.len);
        let (copied, payload) = match &body.skb {
            Some(skb) if body.tail.len == 0 && len <= SHORT_BODY => {
                // Word by word, which the loads of what was just written are quickest at.
                let words = skb[..SHORT_BODY].as_chunks::<8>().0.iter().take(len.div_ceil(8));
                words.zip(rest.as_chunks_mut().0).for_each(|(word, out)| *out = *word);
                (len, Segment::EMPTY)
            }
            Some(skb) if body.tail.len == 0 => (0, Segment::new(&skb[..len], skb.key())),
            Some(skb) if len > 0 => {
                rest[..len].copy_from_slice(&skb[..len]);
                (len, body.tail)
            }
            _ if body.tail.len > 0 && N == extended::HEADER_LEN => {
                Record::More.write(body.tail.len as usize, rest);
                (record::HEADER_LEN, body.tail)
            }
            _ => (0, body.tail),
        };
        (out.route, out.header_len, out.payload, out.solicited) =
            (route, (N + copied) as u16, payload, solicited);
        if payload.len > 0 {
            self.payloads_end = Ticket(self.taken.0 + self.count as u64);
        }
    }

    /// Sends `header` and the `len` bytes that `fill` writes. A short body goes first, and is kept
    /// afterwards. Nothing may be staged, and the pool must have a buffer ready.
    #[inline(always)]
    pub fn send_alone<const N: usize>(
        &mut self,
        route: RouteId,
        header: [u8; N],
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Body {
        let mut body = Body { len: len as u16, ..Body::bare(stock::Kind::Put) };
        if len > SHORT_BODY {
            fill(&mut body.skb.insert(self.pool.get().expect("one is ready"))[..len]);
            self.stage(route, header, &body, false);
            self.ring();
            return body;
        }
        let out = &mut self.staged[0];
        out.header[..N].copy_from_slice(&header);
        fill(&mut out.header[N..][..len]);
        (out.route, out.header_len, out.payload.len, out.solicited) =
            (route, (N + len) as u16, 0, false);
        self.count = 1;
        self.ring();
        let skb = body.skb.insert(self.pool.get().expect("one is ready"));
        skb[..SHORT_BODY].copy_from_slice(&self.staged[0].header[N..][..SHORT_BODY]);
        body
    }

    /// Stages a datagram that needs no buffer, if there is any room at all.
    pub fn stage_control(
        &mut self,
        route: RouteId,
        header: &[u8],
        body: &[u8],
        solicited: bool,
    ) -> bool {
        self.make_room();
        let Some(out) = self.staged.get_mut(self.count) else { return false };
        let len = header.len() + body.len();
        out.header[..header.len()].copy_from_slice(header);
        out.header[header.len()..len].copy_from_slice(body);
        (out.route, out.header_len, out.payload, out.solicited) =
            (route, len as u16, Segment::EMPTY, solicited);
        self.count += 1;
        true
    }

    /// Stages `header` and zeros, `len` bytes in all, on a link that needs no registration.
    pub fn stage_padded(&mut self, route: RouteId, header: &[u8], len: u16) {
        static ZEROS: [u8; u16::MAX as usize] = [0; _];
        if self.stage_control(route, header, &[], false) {
            let padding = &ZEROS[header.len()..len.into()];
            self.staged[self.count - 1].payload = Segment::new(padding, Default::default());
        }
    }

    /// Offers what is staged to the link.
    #[inline(always)]
    pub fn ring(&mut self) {
        if self.count == 0 {
            return;
        }
        // SAFETY: payloads are static, or lie in buffers that this module holds back until
        // `completed` has passed them; see the top of the file.
        let taken = unsafe { self.link.send(&self.staged[..self.count]) };
        if taken < self.count {
            self.keep_refused(taken);
        }
        self.count -= taken;
        self.refused = self.count;
        self.taken.0 += taken as u64;
        self.doorbells += 1;
    }

    #[cold]
    fn keep_refused(&mut self, taken: usize) {
        self.staged[..self.count].rotate_left(taken);
    }

    #[inline(always)]
    fn put_back(&mut self, skb: Skb) {
        match self.last_resort {
            Some(_) => self.pool.put(skb),
            None => self.last_resort = Some(skb),
        }
    }

    /// A peer that stays busy keeps the buffers of what was sent to it, so it must leave some to the
    /// others. Only one peer at a time can be beyond this share.
    #[inline(always)]
    pub fn is_within_share(&self, peer: &Peer) -> bool {
        4 * (peer.buffers as usize) < 3 * self.pool.limits().max
    }

    /// A buffer, which counts against `peer` until its body is retired.
    #[inline(always)]
    pub fn take_for(&mut self, peer: &mut Peer) -> Option<Skb> {
        self.is_within_share(peer).then(|| self.pool.get())?.inspect(|_| peer.buffers += 1)
    }

    /// Like [`take_for`](Self::take_for), beyond the share and if need be beyond the pool.
    pub fn take_last_resort(&mut self, peer: &mut Peer) -> Option<Skb> {
        self.pool.get().or_else(|| self.last_resort.take()).inspect(|_| peer.buffers += 1)
    }

    /// Frees a body that will not be sent to `peer` again.
    #[inline(always)]
    pub fn retire(&mut self, body: Body, peer: &mut Peer) {
        let Some(skb) = body.skb else { return };
        peer.buffers -= 1;
        if usize::from(body.len) <= SHORT_BODY || body.tail.len > 0 {
            self.put_back(skb);
        } else {
            self.skbs.push_back((self.payloads_end, skb));
        }
    }

    /// Ends an operation, none of whose bodies will be sent again.
    #[inline]
    pub fn complete(&mut self, completion: Completion, result: Result<u64, Failure>) {
        self.completions.push_back((self.payloads_end, completion, result));
    }

    /// Releases what the link is done with, and reports the operations among it in order.
    #[inline]
    pub fn settle(&mut self, mut report: impl FnMut(Completion, Result<u64, Failure>)) {
        let completed = self.link.completed();
        while let Some((_, skb)) = self.skbs.pop_front_if(|(until, _)| *until <= completed) {
            self.put_back(skb);
        }
        while let Some((_, completion, result)) =
            self.completions.pop_front_if(|(until, ..)| *until <= completed)
        {
            report(completion, result);
        }
        self.settled = self.completions.len();
    }

    /// Drops the link, which ends its use of every buffer, and goes on with `link`.
    pub fn replace_link(&mut self, link: Box<dyn Link>) {
        self.link = link;
        (self.count, self.refused) = (0, 0);
    }
}
