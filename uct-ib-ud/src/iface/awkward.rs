//! A simulated link with the habits of real ones, so that the fuzzer reaches the code for them.

use std::collections::BTreeMap;

use ucs_util::{Clock, Pool};
use uct_core::{Error, ManualProgress};

use super::Iface;
use crate::Settings;
use crate::link::{Arrivals, Link, LinkEvent, LinkInfo, Outgoing, Route, RouteId, Ticket, sim};
use crate::wire::address::{IfaceAddress, PathIndex};

/// Only short datagrams are known to pass, as on UDP.
const UNKNOWN_MTU: u8 = 1;
/// Datagrams in a batch are unaligned, as after receive offload.
const UNALIGNED: u8 = 2;
/// There are two paths to each peer.
const TWO_PATHS: u8 = 4;
/// Routes take time to resolve, as on RoCE.
const SLOW_ROUTES: u8 = 8;
/// Every second one of those fails.
const FAILING_ROUTES: u8 = 16;

const SHIFT: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum RouteState {
    Resolving,
    Ready,
    Failed,
}

/// Also checks that the engine keeps to the terms of [`Link`] on routes.
struct Awkward {
    link: Box<dyn Link>,
    info: LinkInfo,
    habits: u8,
    routes: BTreeMap<u32, RouteState>,
    resolved: usize,
}

impl Iface {
    /// Like [`open_simulated`](Self::open_simulated). Each bit of `habits` adds one to the link.
    pub fn open_awkward(
        network: &sim::Network,
        node: sim::NodeId,
        settings: &Settings,
        habits: u8,
    ) -> Result<Self, Error> {
        let (link, seed) = network.attach(node, settings)?;
        let mut info = link.info().clone();
        info.rx_buffer_size += SHIFT;
        info.safe_mtu = if habits & UNKNOWN_MTU != 0 { 256 } else { info.mtu };
        let link = Awkward { link, info, habits, routes: BTreeMap::new(), resolved: 0 };
        Self::over(Box::new(link), settings, seed, &ManualProgress)
    }
}

impl Link for Awkward {
    fn info(&self) -> &LinkInfo {
        &self.info
    }

    fn clock(&self) -> Clock {
        self.link.clock()
    }

    fn canonical_path(&self, path: PathIndex) -> PathIndex {
        PathIndex(path.0 & u8::from(self.habits & TWO_PATHS != 0))
    }

    fn open_route(
        &mut self,
        id: RouteId,
        to: &IfaceAddress,
        path: PathIndex,
        heard: Option<&[u8]>,
    ) -> Result<Route, Error> {
        let route = self.link.open_route(id, to, path, heard)?;
        let ready = self.habits & SLOW_ROUTES == 0;
        let state = if ready { RouteState::Ready } else { RouteState::Resolving };
        assert_eq!(self.routes.insert(id.0, state), None, "{id:?} is open already");
        Ok(Route { ready, ..route })
    }

    fn close_route(&mut self, id: RouteId) {
        assert!(self.routes.remove(&id.0).is_some(), "{id:?} is not open");
        self.link.close_route(id);
    }

    #[allow(unsafe_code)]
    unsafe fn send(&mut self, batch: &[Outgoing]) -> usize {
        for datagram in batch {
            assert_eq!(self.routes.get(&datagram.route.0), Some(&RouteState::Ready));
            assert!(datagram.len() <= self.info.mtu.into());
        }
        // SAFETY: the tickets are the inner link's own, so the caller's promise carries over.
        unsafe { self.link.send(batch) }
    }

    fn completed(&mut self) -> Ticket {
        self.link.completed()
    }

    fn receive(&mut self, pool: &mut Pool, arrivals: &mut Arrivals) {
        let first = arrivals.datagrams.len();
        self.link.receive(pool, arrivals);
        if self.habits & UNALIGNED != 0 {
            for datagram in arrivals.datagrams.iter_mut().skip(first + 1) {
                let buffer = &mut arrivals.buffers[datagram.buffer as usize];
                buffer.copy_within(datagram.range(), SHIFT as usize);
                datagram.offset = SHIFT;
            }
        }
    }

    fn enable_receive(&mut self) {
        self.link.enable_receive();
    }

    /// Resolves one route at a time.
    fn poll_events(&mut self, events: &mut Vec<LinkEvent>) {
        self.link.poll_events(events);
        let mut routes = self.routes.iter_mut();
        let Some((&id, state)) = routes.find(|(_, state)| **state == RouteState::Resolving) else {
            return;
        };
        self.resolved += 1;
        if self.habits & FAILING_ROUTES != 0 && self.resolved.is_multiple_of(2) {
            *state = RouteState::Failed;
            events.push(LinkEvent::RouteFailed(RouteId(id), Error::Unreachable("no route".into())));
        } else {
            *state = RouteState::Ready;
            events.push(LinkEvent::RouteReady(RouteId(id)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{AmId, Message, Tx};

    #[test]
    fn an_mtu_probe_that_comes_before_the_route_back_is_not_answered_on_it() {
        let network = sim::Network::default();
        let [mut sender, mut receiver] = [UNKNOWN_MTU, SLOW_ROUTES].map(|habits| {
            Iface::open_awkward(&network, network.add_node(), &Settings::default(), habits).unwrap()
        });
        // Another route is ahead of it in line.
        receiver.tx().connect(&network.add_node().address()).unwrap();
        let (from, to) = (sender.tx().create_ep().unwrap(), receiver.tx().create_ep().unwrap());
        receiver.tx().connect_to_ep(to, &sender.tx().ep_address(from).unwrap()).unwrap();
        sender.tx().connect_to_ep(from, &receiver.tx().ep_address(to).unwrap()).unwrap();
        sender.tx().am_short(from, AmId::new(0), &[1; 200]).unwrap();
        sender.progress(&mut ());
        network.advance(Duration::from_micros(20));

        let mut lengths = Vec::new();
        receiver.progress(&mut |_: &mut Tx<'_>, message: Message<'_>| {
            lengths.push(message.data().len())
        });
        assert_eq!(lengths, [200]);
        assert!(receiver.tx().counters().datagrams_received > 1, "probes came with it");
    }
}
