//! A node's side of the network, as a [`Link`].

use ucs_util::{Clock, Pool};
use uct_core::Error;

use super::{Network, NodeId};
use crate::Settings;
use crate::link::{
    Arrivals, Incoming, Link, LinkEvent, LinkInfo, LinkKind, MAX_HEADER, Outgoing, Route, RouteId,
    Segment, Source, Ticket,
};
use crate::wire::address::{IfaceAddress, PathIndex, Qpn};

/// No node has this number, so what is sent on a closed route is lost.
const NOWHERE: NodeId = NodeId(0);

/// A payload that [`Link::send`] has taken. It lives only in its node's send queue, and is read
/// with the network locked, before its ticket completes.
pub(super) struct LatePayload(Segment);

impl LatePayload {
    pub fn len(&self) -> usize {
        self.0.len as usize
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        // SAFETY: the sender keeps the bytes until the ticket completes, which it has not, or
        // until the link is dropped, which empties the send queue.
        bytes.extend_from_slice(unsafe { self.0.bytes() });
    }
}

pub(super) struct SimLink {
    network: Network,
    node: NodeId,
    info: LinkInfo,
    routes: Vec<NodeId>,
    tx_queue_len: usize,
    rx_max_poll: usize,
}

impl SimLink {
    pub fn open(network: Network, node: NodeId, settings: &Settings) -> Result<(Self, u64), Error> {
        let config = network.fabric().config;
        let mtu = settings.seg_size.min(config.mtu.into());
        if mtu < MAX_HEADER {
            return Err(Error::Setting(format!(
                "the network's MTU ({}) and seg_size ({}) must be at least {MAX_HEADER}",
                config.mtu, settings.seg_size
            )));
        }
        if config.bits_per_second == 0 {
            return Err(Error::Setting("the network's bits_per_second must not be 0".into()));
        }
        let receive_limit = settings.rx_queue_len_init.min(settings.rx_queue_len);
        let seed = network.fabric().plug(node, mtu, receive_limit)?;
        let info = LinkInfo {
            kind: LinkKind::Sim,
            device: "sim".into(),
            description: format!("simulated node {}", node.0),
            address: node.address(),
            mtu: mtu as u16,
            safe_mtu: mtu as u16,
            rx_buffer_size: mtu as u32,
            // Buffers are taken only as datagrams are handed over, which keeps a node small.
            rx_buffers: 0,
            rx_capacity: settings.rx_queue_len,
            max_inline: settings.tx_min_inline,
            max_sge: 2,
            num_paths: 1,
            burst: 16,
            batch: 8,
            latency: config.delay,
            bandwidth: config.bits_per_second as f64 / 8.0,
        };
        let (tx_queue_len, rx_max_poll) = (settings.tx_queue_len, settings.rx_max_poll.max(1));
        Ok((Self { network, node, info, routes: Vec::new(), tx_queue_len, rx_max_poll }, seed))
    }
}

fn source(node: NodeId) -> Source {
    Source { qpn: Qpn(node.0), host: 0 }
}

impl Link for SimLink {
    fn info(&self) -> &LinkInfo {
        &self.info
    }

    fn clock(&self) -> Clock {
        Clock::Virtual(self.network.clock.clone())
    }

    fn open_route(
        &mut self,
        id: RouteId,
        to: &IfaceAddress,
        _path: PathIndex,
        _heard: Option<&[u8]>,
    ) -> Result<Route, Error> {
        let node = NodeId::of(to).ok_or_else(|| {
            Error::Unreachable("a simulated iface reaches only simulated addresses".into())
        })?;
        let index = id.0 as usize;
        if index >= self.routes.len() {
            self.routes.resize(index + 1, NOWHERE);
        }
        self.routes[index] = node;
        Ok(Route { source: source(node), mtu: self.info.mtu, ready: true })
    }

    fn close_route(&mut self, id: RouteId) {
        if let Some(route) = self.routes.get_mut(id.0 as usize) {
            *route = NOWHERE;
        }
    }

    unsafe fn send(&mut self, batch: &[Outgoing]) -> usize {
        let mut fabric = self.network.fabric();
        let room = fabric.nic(self.node).map_or(0, |nic| self.tx_queue_len - nic.posted());
        let taken = &batch[..batch.len().min(room)];
        for datagram in taken {
            let to = self.routes.get(datagram.route.0 as usize).copied().unwrap_or(NOWHERE);
            fabric.post(self.node, to, datagram.header(), LatePayload(datagram.payload));
        }
        taken.len()
    }

    fn completed(&mut self) -> Ticket {
        self.network.fabric().nic(self.node).map(|nic| nic.completed).unwrap_or_default()
    }

    fn receive(&mut self, pool: &mut Pool, arrivals: &mut Arrivals) {
        let mut fabric = self.network.fabric();
        for _ in 0..self.rx_max_poll {
            let Some(nic) = fabric.nic(self.node) else { return };
            let Some((arrived, packet)) = nic.received.pop_front_if(|_| pool.has_free()) else {
                return;
            };
            let len = packet.bytes.len();
            if len > self.info.mtu.into() {
                arrivals.foreign += 1;
            } else if let Some(mut skb) = pool.get() {
                skb[..len].copy_from_slice(&packet.bytes);
                arrivals.waited = arrivals.waited.max(Some(self.network.now() - arrived));
                arrivals.datagrams.push(Incoming {
                    buffer: arrivals.buffers.len() as u32,
                    offset: 0,
                    len: len as u32,
                    source: source(packet.from),
                });
                arrivals.buffers.push(skb);
            }
            fabric.recycle(packet);
        }
        if fabric.nic(self.node).is_some_and(|nic| !nic.received.is_empty()) {
            fabric.mark_ready(self.node);
        }
    }

    fn enable_receive(&mut self) {
        if let Some(nic) = self.network.fabric().nic(self.node) {
            nic.receive_limit = self.info.rx_capacity;
        }
    }

    fn poll_events(&mut self, events: &mut Vec<LinkEvent>) {
        if let Some(nic) = self.network.fabric().nic(self.node) {
            events.extend(nic.events.drain(..).map(LinkEvent::Device));
        }
    }
}

impl Drop for SimLink {
    fn drop(&mut self) {
        self.network.fabric().unplug(self.node);
    }
}
