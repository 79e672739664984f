//! Loses, repeats and reorders what any link receives.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ucs_util::{Clock, Pool, Registrar, Time};
use uct_core::Error;

use super::{Arrivals, Incoming, Link, LinkEvent, LinkInfo, Outgoing, Route, RouteId, Ticket};
use crate::Settings;
use crate::wire::address::{IfaceAddress, PathIndex};

/// How long a reordered datagram waits for another to overtake it.
const MAX_HOLD: Duration = Duration::from_millis(1);

/// Adds the faults that `settings` ask for. If there are none, this is `link` itself.
pub(crate) fn wrap(link: Box<dyn Link>, settings: &Settings) -> Box<dyn Link> {
    let Settings { fault_loss: loss, fault_duplicate: duplicate, fault_reorder: reorder, .. } =
        *settings;
    if loss == 0.0 && duplicate == 0.0 && reorder == 0.0 {
        return link;
    }
    Box::new(FaultyLink {
        clock: link.clock(),
        link,
        loss,
        duplicate,
        reorder,
        rng: Rng::with_seed(settings.fault_seed),
        held: VecDeque::new(),
        spare: Vec::new(),
    })
}

/// A datagram that will be handed over later, in a buffer of its own.
struct Held {
    datagram: Incoming,
    /// Its buffer from the very start, where the link may have noted how to answer.
    bytes: Vec<u8>,
    until: Time,
}

struct FaultyLink {
    link: Box<dyn Link>,
    clock: Clock,
    loss: f64,
    duplicate: f64,
    reorder: f64,
    rng: Rng,
    held: VecDeque<Held>,
    spare: Vec<Vec<u8>>,
}

impl FaultyLink {
    fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.f64() < probability
    }

    fn hold(&mut self, datagram: Incoming, arrivals: &Arrivals) {
        let mut bytes = self.spare.pop().unwrap_or_default();
        bytes.clear();
        let buffer = &arrivals.buffers[datagram.buffer as usize];
        bytes.extend_from_slice(&buffer[..datagram.range().end]);
        self.held.push_back(Held { datagram, bytes, until: self.clock.now() + MAX_HOLD });
    }

    /// Applies the faults to the datagrams from `first` on, and returns how many of the held
    /// ones now have a delivered datagram ahead of them.
    fn disturb(&mut self, arrivals: &mut Arrivals, first: usize) -> usize {
        let (mut kept, mut overtaken) = (first, 0);
        for index in first..arrivals.datagrams.len() {
            let datagram = arrivals.datagrams[index];
            if self.chance(self.loss) {
                continue;
            }
            if self.chance(self.duplicate) {
                self.hold(datagram, arrivals);
            }
            if self.chance(self.reorder) {
                self.hold(datagram, arrivals);
            } else {
                arrivals.datagrams[kept] = datagram;
                kept += 1;
                overtaken = self.held.len();
            }
        }
        arrivals.datagrams.truncate(kept);
        overtaken
    }

    fn release(&mut self, overtaken: usize, pool: &mut Pool, arrivals: &mut Arrivals) {
        let now = self.clock.now();
        let due = overtaken.max(self.held.partition_point(|held| held.until <= now));
        for Held { datagram, bytes, .. } in self.held.drain(..due) {
            // Without a buffer the datagram is lost, as it would be on a device.
            if let Some(mut skb) = pool.get() {
                skb[..bytes.len()].copy_from_slice(&bytes);
                let buffer = arrivals.buffers.len() as u32;
                arrivals.datagrams.push(Incoming { buffer, ..datagram });
                arrivals.buffers.push(skb);
            }
            self.spare.push(bytes);
        }
    }
}

impl Link for FaultyLink {
    fn receive(&mut self, pool: &mut Pool, arrivals: &mut Arrivals) {
        let first = arrivals.datagrams.len();
        self.link.receive(pool, arrivals);
        let overtaken = self.disturb(arrivals, first);
        if !self.held.is_empty() {
            self.release(overtaken, pool, arrivals);
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        let release = self.held.front().map(|held| held.until);
        release.into_iter().chain(self.link.next_deadline()).min()
    }

    fn info(&self) -> &LinkInfo {
        self.link.info()
    }

    fn clock(&self) -> Clock {
        self.clock.clone()
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        self.link.registrar()
    }

    fn canonical_path(&self, path: PathIndex) -> PathIndex {
        self.link.canonical_path(path)
    }

    fn open_route(
        &mut self,
        id: RouteId,
        to: &IfaceAddress,
        path: PathIndex,
        heard: Option<&[u8]>,
    ) -> Result<Route, Error> {
        self.link.open_route(id, to, path, heard)
    }

    fn renew_route(&mut self, id: RouteId) {
        self.link.renew_route(id);
    }

    fn close_route(&mut self, id: RouteId) {
        self.link.close_route(id);
    }

    #[allow(unsafe_code)]
    unsafe fn send(&mut self, batch: &[Outgoing]) -> usize {
        // SAFETY: the tickets are the inner link's own, so the caller's promise carries over.
        unsafe { self.link.send(batch) }
    }

    fn completed(&mut self) -> Ticket {
        self.link.completed()
    }

    fn replenish(&mut self, pool: &mut Pool) {
        self.link.replenish(pool);
    }

    fn enable_receive(&mut self) {
        self.link.enable_receive();
    }

    fn poll_events(&mut self, events: &mut Vec<LinkEvent>) {
        self.link.poll_events(events);
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.link.descriptors()
    }

    fn arm(&mut self) {
        self.link.arm();
    }
}
