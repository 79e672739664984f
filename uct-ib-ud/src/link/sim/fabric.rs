//! The state of a network, and the events that move datagrams through it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use ucs_util::{Time, VirtualClock};
use uct_core::Error;

use super::impair::{Barriers, Dice};
use super::link::LatePayload;
use super::{Config, Datagram, Impairments, NodeId, Statistics, Verdict};
use crate::link::{DeviceEvent, Ticket};

type Filter = Box<dyn FnMut(Datagram<'_>) -> Verdict + Send>;

pub(super) struct Packet {
    pub from: NodeId,
    pub to: NodeId,
    pub bytes: Vec<u8>,
}

/// A send whose packet holds only the header so far.
struct Posted {
    packet: Packet,
    payload: LatePayload,
    leaves: Time,
}

/// The queues of an open link.
#[derive(Default)]
pub(super) struct Nic {
    posted: VecDeque<Posted>,
    pub completed: Ticket,
    pub received: VecDeque<(Time, Packet)>,
    pub receive_limit: usize,
    pub events: Vec<DeviceEvent>,
    mtu: usize,
    down: bool,
    broken: bool,
}

impl Nic {
    pub fn posted(&self) -> usize {
        self.posted.len()
    }

    fn is_silent(&self) -> bool {
        self.down || self.broken
    }
}

#[derive(Default)]
struct Node {
    nic: Option<Box<Nic>>,
    /// When the switch port will have passed on all that it holds for this node.
    port_idle: Time,
    ready: bool,
}

enum Event {
    /// The node's oldest posted send has been serialised.
    Leave(NodeId),
    ReachSwitch(Packet),
    Arrive(Packet),
}

pub(super) struct Fabric {
    pub config: Config,
    pub barriers: Barriers,
    pub filter: Option<Filter>,
    pub statistics: Statistics,
    clock: VirtualClock,
    nodes: Vec<Node>,
    ready: Vec<NodeId>,
    /// Events at the same time happen in the order in which they were scheduled.
    agenda: BTreeMap<(Time, u64), Event>,
    scheduled: u64,
    dice: Dice,
    seeds: Rng,
    spare: Vec<Vec<u8>>,
}

impl Fabric {
    pub fn new(config: Config, clock: VirtualClock) -> Self {
        let mut seeds = Rng::with_seed(config.seed);
        Self {
            config,
            barriers: Barriers::default(),
            filter: None,
            statistics: Statistics::default(),
            clock,
            nodes: Vec::new(),
            ready: Vec::new(),
            agenda: BTreeMap::new(),
            scheduled: 0,
            dice: Dice::new(seeds.fork()),
            seeds,
            spare: Vec::new(),
        }
    }

    pub fn add_node(&mut self) -> NodeId {
        self.nodes.push(Node::default());
        NodeId(self.nodes.len() as u32)
    }

    fn node(&mut self, id: NodeId) -> Option<&mut Node> {
        self.nodes.get_mut(id.0.checked_sub(1)? as usize)
    }

    pub fn nic(&mut self, id: NodeId) -> Option<&mut Nic> {
        self.node(id)?.nic.as_deref_mut()
    }

    /// Puts a NIC on the node, and returns a fresh seed.
    pub fn plug(&mut self, id: NodeId, mtu: usize, receive_limit: usize) -> Result<u64, Error> {
        let node = self.node(id).ok_or(Error::Usage("the node is not in this network"))?;
        if node.nic.is_some() {
            return Err(Error::Usage("an iface is already open on this node"));
        }
        node.nic = Some(Box::new(Nic { mtu, receive_limit, ..Nic::default() }));
        Ok(self.seeds.u64(..))
    }

    /// Forgets the node's queues. What is on the wire travels on.
    pub fn unplug(&mut self, id: NodeId) {
        if let Some(node) = self.node(id) {
            node.nic = None;
        }
    }

    pub fn set_impairments(&mut self, impairments: Impairments) {
        self.dice.set(impairments);
    }

    pub fn device_event(&mut self, id: NodeId, event: DeviceEvent) {
        let Some(nic) = self.nic(id) else { return };
        match event {
            DeviceEvent::PortDown => nic.down = true,
            DeviceEvent::PortUp => nic.down = false,
            _ => nic.broken |= event.is_fatal(),
        }
        nic.events.push(event);
        self.mark_ready(id);
    }

    pub fn mark_ready(&mut self, id: NodeId) {
        if self.node(id).is_some_and(|node| !std::mem::replace(&mut node.ready, true)) {
            self.ready.push(id);
        }
    }

    pub fn take_ready(&mut self, nodes: &mut Vec<NodeId>) {
        for id in self.ready.drain(..) {
            self.nodes[id.0 as usize - 1].ready = false;
            nodes.push(id);
        }
    }

    pub fn post(&mut self, from: NodeId, to: NodeId, header: &[u8], payload: LatePayload) {
        let packet = self.packet(from, to, header);
        let wire_time = self.config.wire_time(header.len() + payload.len());
        let now = self.clock.now();
        let Some(nic) = self.nic(from) else { return };
        let leaves = nic.posted.back().map_or(now, |last| last.leaves) + wire_time;
        nic.posted.push_back(Posted { packet, payload, leaves });
        self.schedule(leaves, Event::Leave(from));
    }

    pub fn inject(&mut self, from: NodeId, to: NodeId, bytes: &[u8]) {
        self.statistics.sent += 1;
        self.statistics.sent_bytes += bytes.len() as u64;
        let packet = self.packet(from, to, bytes);
        self.schedule(self.clock.now() + self.config.delay, Event::ReachSwitch(packet));
    }

    fn packet(&mut self, from: NodeId, to: NodeId, contents: &[u8]) -> Packet {
        let mut bytes = self.spare.pop().unwrap_or_default();
        bytes.extend_from_slice(contents);
        Packet { from, to, bytes }
    }

    pub fn recycle(&mut self, Packet { mut bytes, .. }: Packet) {
        bytes.clear();
        self.spare.push(bytes);
    }

    fn schedule(&mut self, time: Time, event: Event) {
        self.scheduled += 1;
        self.agenda.insert((time, self.scheduled), event);
    }

    pub fn next_event(&self) -> Option<Time> {
        self.agenda.first_key_value().map(|(&(time, _), _)| time)
    }

    pub fn run_until(&mut self, end: Time) {
        while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 <= end) {
            let ((now, _), event) = entry.remove_entry();
            self.clock.advance_to(now);
            match event {
                Event::Leave(node) => self.leave(node, now),
                Event::ReachSwitch(packet) => self.reach_switch(packet, now),
                Event::Arrive(packet) => self.arrive(packet, now),
            }
        }
        self.clock.advance_to(end);
    }

    fn leave(&mut self, id: NodeId, now: Time) {
        // The event may be left over from a link that has since been dropped.
        let Some(nic) = self.nic(id) else { return };
        let Some(posted) = nic.posted.pop_front_if(|posted| posted.leaves <= now) else { return };
        let mut packet = posted.packet;
        posted.payload.append_to(&mut packet.bytes);
        nic.completed.0 += 1;
        let (mtu, silent) = (nic.mtu, nic.is_silent());
        self.mark_ready(id);
        self.statistics.sent += 1;
        self.statistics.sent_bytes += packet.bytes.len() as u64;
        if silent {
            self.statistics.partitioned += 1;
        } else if packet.bytes.len() > mtu {
            self.statistics.too_long += 1;
        } else {
            self.travel(&mut packet, now);
        }
        self.recycle(packet);
    }

    fn travel(&mut self, packet: &mut Packet, now: Time) {
        let Packet { from, to, ref mut bytes } = *packet;
        let verdict = match &mut self.filter {
            Some(filter) => filter(Datagram { from, to, time: now, bytes }),
            None => Verdict::Deliver,
        };
        if verdict == Verdict::Drop {
            self.statistics.filtered += 1;
        } else if self.barriers.block(from, to) {
            self.statistics.partitioned += 1;
        } else if bytes.len() > self.dice.path_mtu() {
            self.statistics.too_long += 1;
        } else {
            let held = if let Verdict::Delay(held) = verdict { held } else { Duration::ZERO };
            let copies = self.dice.roll(from, verdict == Verdict::Duplicate);
            self.statistics.lost += u64::from(copies.is_empty());
            self.statistics.duplicated += u64::from(copies.len() > 1);
            for extra in copies {
                self.statistics.delayed += u64::from(!held.is_zero() || !extra.is_zero());
                let copy = self.packet(from, to, bytes);
                self.schedule(now + self.config.delay + held + extra, Event::ReachSwitch(copy));
            }
        }
    }

    fn reach_switch(&mut self, packet: Packet, now: Time) {
        let config = self.config;
        let Some(node) = self.node(packet.to) else {
            self.statistics.unreachable += 1;
            return self.recycle(packet);
        };
        let queueing = node.port_idle - now;
        let queued_bytes = queueing.as_nanos() * u128::from(config.bits_per_second) / 8_000_000_000;
        if queued_bytes > config.queue_bytes as u128 {
            self.statistics.switch_overflows += 1;
            return self.recycle(packet);
        }
        let arrives = now + queueing + config.wire_time(packet.bytes.len());
        node.port_idle = arrives;
        self.statistics.max_queueing = self.statistics.max_queueing.max(queueing);
        self.schedule(arrives, Event::Arrive(packet));
    }

    fn arrive(&mut self, packet: Packet, now: Time) {
        let (to, len) = (packet.to, packet.bytes.len());
        match self.nic(to) {
            None => self.statistics.unreachable += 1,
            Some(nic) if nic.is_silent() => self.statistics.partitioned += 1,
            Some(nic) if nic.received.len() >= nic.receive_limit => {
                self.statistics.receive_overflows += 1;
            }
            Some(nic) => {
                nic.received.push_back((now, packet));
                self.statistics.delivered += 1;
                self.statistics.delivered_bytes += len as u64;
                return self.mark_ready(to);
            }
        }
        self.recycle(packet);
    }
}
