//! Drives a bare link in unit tests.

use ucs_util::{LocalKey, Pool, PoolLimits};

use super::{Arrivals, Link, Outgoing, Route, RouteId, Segment};
use crate::wire::address::{IfaceAddress, PathIndex};

pub(super) struct Tester {
    // Dropped before the payloads that it may still read.
    pub link: Box<dyn Link>,
    pub pool: Pool,
    payloads: Vec<Vec<u8>>,
}

impl Tester {
    pub fn new(link: Box<dyn Link>) -> Self {
        let limits = PoolLimits { buffer_size: link.info().rx_buffer_size, grow: 16, max: 256 };
        Self { link, pool: Pool::new(limits, None), payloads: Vec::new() }
    }

    pub fn address(&self) -> IfaceAddress {
        self.link.info().address
    }

    pub fn route(&mut self, id: u32, to: IfaceAddress) -> Route {
        self.link.open_route(RouteId(id), &to, PathIndex(0), None).unwrap()
    }

    /// Sends one batch of (route, bytes), with up to four bytes of each as its header.
    pub fn send_to(&mut self, datagrams: &[(u32, Vec<u8>)]) -> usize {
        let mut batch = Vec::new();
        for (route, bytes) in datagrams {
            let (header, payload) = bytes.split_at(bytes.len().min(4));
            let payload = payload.to_vec();
            let mut datagram = Outgoing::EMPTY;
            datagram.route = RouteId(*route);
            datagram.header[..header.len()].copy_from_slice(header);
            datagram.header_len = header.len() as u16;
            datagram.payload = Segment::new(&payload, LocalKey(0));
            self.payloads.push(payload);
            batch.push(datagram);
        }
        // SAFETY: `payloads` keeps every payload unchanged until the link is dropped.
        unsafe { self.link.send(&batch) }
    }

    /// Sends one batch on route 0.
    pub fn send(&mut self, datagrams: &[Vec<u8>]) -> usize {
        self.send_to(&datagrams.iter().map(|bytes| (0, bytes.clone())).collect::<Vec<_>>())
    }

    pub fn poll(&mut self) -> Arrivals {
        let mut arrivals = Arrivals::default();
        self.link.receive(&mut self.pool, &mut arrivals);
        arrivals
    }

    /// Everything that is waiting.
    pub fn drain(&mut self) -> Vec<Vec<u8>> {
        let batches = std::iter::repeat_with(|| self.poll());
        batches.take_while(|batch| !batch.buffers.is_empty()).flat_map(|a| contents(&a)).collect()
    }
}

pub(super) fn contents(arrivals: &Arrivals) -> Vec<Vec<u8>> {
    let datagrams = arrivals.datagrams.iter();
    datagrams.map(|one| arrivals.buffers[one.buffer as usize][one.range()].to_vec()).collect()
}

/// Datagrams of `len` bytes that differ from each other and sort in the order given.
pub(super) fn numbered(count: usize, len: usize) -> Vec<Vec<u8>> {
    let one = |number: usize| {
        let filling = (number..).map(|value| (value % 251) as u8);
        (number as u32).to_be_bytes().into_iter().chain(filling).take(len).collect()
    };
    (0..count).map(one).collect()
}
