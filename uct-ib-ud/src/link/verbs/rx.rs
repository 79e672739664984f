//! The receive queue. Receives complete in the order that they were posted.

use std::collections::VecDeque;
use std::ptr;

use ucs_util::{Pool, Skb};

use super::api::QueuePair;
use super::grh::{GRH_LEN, Senders};
use super::sys;
use crate::Settings;
use crate::link::{Arrivals, Incoming, Source};
use crate::wire::address::Qpn;

/// Where a datagram starts in its buffer: after the route header, and on a cache line, so that
/// a short one takes only that line.
const DATAGRAM_OFFSET: usize = 64;
const GRH_OFFSET: usize = DATAGRAM_OFFSET - GRH_LEN;

/// Buffers hold the port's whole MTU whatever the settings say, because on many devices one
/// datagram that does not fit stops the queue pair.
pub fn buffer_size(port_mtu: u16) -> u32 {
    DATAGRAM_OFFSET as u32 + u32::from(port_mtu)
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Request {
    /// First, so that a pointer to it is a pointer to the request.
    work: sys::ibv_recv_wr,
    buffer: sys::ibv_sge,
}

pub struct Receiver {
    completions: Box<[sys::ibv_wc]>,
    /// The device's buffers, oldest first.
    posted: VecDeque<Skb>,
    /// With fewer than this posted, a batch is missing.
    low_water: usize,
    pub senders: Senders,
    /// How many buffers to keep posted.
    target: usize,
    chain: Vec<Request>,
}

// SAFETY: the pointers in requests mean nothing between one call and the next.
unsafe impl Send for Receiver {}

impl Receiver {
    pub fn new(depth: usize, senders: Senders, settings: &Settings) -> Self {
        let mut receiver = Self {
            completions: vec![Default::default(); settings.rx_max_poll.clamp(1, depth)].into(),
            posted: VecDeque::with_capacity(depth),
            low_water: 0,
            senders,
            target: 0,
            chain: vec![Request::default(); settings.rx_max_batch.clamp(1, depth)],
        };
        receiver.set_target(settings.rx_queue_len_init.clamp(1, depth));
        receiver
    }

    pub fn set_target(&mut self, target: usize) {
        // A short queue cannot spare a whole batch.
        let batch = self.chain.len().min(target / 4).max(1);
        (self.target, self.low_water) = (target, target + 1 - batch);
    }

    /// Returns false if a receive failed, after which the queue pair may have stopped.
    #[inline]
    pub fn receive(&mut self, qp: &QueuePair, pool: &mut Pool, arrivals: &mut Arrivals) -> bool {
        match qp.recv_cq.poll(&mut self.completions).len() {
            0 => true,
            1 if self.take_usual(0, arrivals) => true,
            count => self.take_all(count, pool, arrivals),
        }
    }

    #[inline(never)]
    fn take_all(&mut self, count: usize, pool: &mut Pool, arrivals: &mut Arrivals) -> bool {
        let mut healthy = true;
        for index in 0..count {
            healthy &= self.take_usual(index, arrivals) || self.take_unusual(index, pool, arrivals);
        }
        healthy
    }

    /// Delivers a good datagram for which `arrivals` has room, or does nothing.
    #[inline(always)]
    fn take_usual(&mut self, index: usize, arrivals: &mut Arrivals) -> bool {
        let Some(completion) = self.completions.get(index) else { return false };
        if arrivals.buffers.len() != arrivals.buffers.capacity()
            && arrivals.datagrams.len() != arrivals.datagrams.capacity()
            && let Some(grh) = self.posted.front().and_then(|skb| route_header(completion, skb))
            && let Some(host) = self.senders.identify_usual(completion.slid, grh)
            && let Some(skb) = self.posted.pop_front()
        {
            deliver(completion, skb, host, arrivals);
            return true;
        }
        false
    }

    /// Returns false if the receive failed.
    #[cold]
    fn take_unusual(&mut self, index: usize, pool: &mut Pool, arrivals: &mut Arrivals) -> bool {
        let completion = &self.completions[index];
        let Some(skb) = self.posted.pop_front() else { return false };
        let status = completion.error().map(|(status, _)| status);
        match route_header(completion, &skb)
            .and_then(|grh| self.senders.identify(completion.slid, grh))
        {
            Some(host) => deliver(completion, skb, host, arrivals),
            None => {
                arrivals.foreign +=
                    u64::from(status != Some(sys::ibv_wc_status::IBV_WC_WR_FLUSH_ERR));
                pool.put(skb);
            }
        }
        status.is_none()
    }

    #[inline]
    pub fn replenish(&mut self, qp: &QueuePair, pool: &mut Pool) {
        if self.posted.len() < self.low_water {
            self.refill(qp, pool);
        }
    }

    #[inline(never)]
    fn refill(&mut self, qp: &QueuePair, pool: &mut Pool) {
        while self.posted.len() < self.low_water {
            let before = self.posted.len();
            let wanted = (self.target - before).min(self.chain.len());
            for _ in 0..wanted {
                let Some(skb) = pool.get() else { break };
                self.posted.push_back(skb);
            }
            let accepted = self.post(qp, before);
            if accepted < wanted {
                self.posted.drain(before + accepted..).for_each(|skb| pool.put(skb));
                return;
            }
        }
    }

    /// Gives the buffers back to a queue pair that was reset. Those that it refuses are dropped,
    /// which returns them to their pool.
    pub fn repost(&mut self, qp: &QueuePair) {
        let mut done = 0;
        while let accepted @ 1.. = self.post(qp, done) {
            done += accepted;
        }
        self.posted.truncate(done);
    }

    /// Posts one chain of the buffers from `posted[from]` on, and returns how many were accepted.
    #[inline]
    fn post(&mut self, qp: &QueuePair, from: usize) -> usize {
        let count = (self.posted.len() - from).min(self.chain.len());
        if count == 0 {
            return 0;
        }
        let first = self.chain.as_mut_ptr();
        // SAFETY: `count` requests fit in the chain. Each buffer stays unread in `posted` until
        // its completion, and the link drops its queue pair before this.
        unsafe {
            for (index, skb) in self.posted.range(from..from + count).enumerate() {
                let request = first.add(index);
                (*request).buffer = sys::ibv_sge {
                    addr: skb.start().as_ptr() as u64 + GRH_OFFSET as u64,
                    length: skb.len().saturating_sub(GRH_OFFSET) as u32,
                    lkey: skb.key().0,
                };
                (*request).work.next = request.add(1).cast();
                (*request).work.sg_list = &raw mut (*request).buffer;
                (*request).work.num_sge = 1;
            }
            (*first.add(count - 1)).work.next = ptr::null_mut();
            match qp.post_recv(first.cast()) {
                Ok(()) => count,
                Err(refused) => refused.cast::<Request>().offset_from_unsigned(first),
            }
        }
    }
}

/// `None` unless the receive succeeded.
#[inline]
fn route_header<'a>(completion: &sys::ibv_wc, skb: &'a Skb) -> Option<&'a [u8; GRH_LEN]> {
    let whole = completion.error().is_none() && completion.len() >= GRH_LEN;
    skb.first_chunk::<DATAGRAM_OFFSET>().filter(|_| whole)?.last_chunk()
}

#[inline(always)]
fn deliver(completion: &sys::ibv_wc, skb: Skb, host: u32, arrivals: &mut Arrivals) {
    let buffer = arrivals.buffers.len() as u32;
    let (offset, len) = (DATAGRAM_OFFSET as u32, (completion.len() - GRH_LEN) as u32);
    let source = Source { qpn: Qpn(completion.src_qp), host };
    arrivals.buffers.push(skb);
    arrivals.datagrams.push(Incoming { buffer, offset, len, source });
}
