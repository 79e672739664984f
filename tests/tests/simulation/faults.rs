//! What the network and the hosts do to the ifaces.

use std::hash::{DefaultHasher, Hash};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use uct_ib_ud::sim::{Network, NodeId, Time, Verdict};
use uct_ib_ud::{DeviceEvent, Interest};

use crate::app::node_id;
use crate::node::Node;
use crate::plan::{Weather, pick, span};
use crate::world::World;

const MOST_RECORDED: usize = 400;

/// A record of the wire.
#[derive(Default)]
pub struct Tap {
    /// Of when each datagram left, whither, and how long it was.
    pub digest: DefaultHasher,
    recorded: Vec<(NodeId, NodeId, Vec<u8>)>,
}

impl Tap {
    pub fn install(network: &Network, is_traced: bool) -> Arc<Mutex<Self>> {
        let shared = Arc::new(Mutex::new(Self::default()));
        let tap = shared.clone();
        network.set_filter(move |datagram| {
            let (from, to, bytes) = (datagram.from, datagram.to, &**datagram.bytes);
            let mut tap = tap.lock().unwrap();
            (datagram.time.0, from, to, bytes.len()).hash(&mut tap.digest);
            if tap.recorded.len() < MOST_RECORDED {
                tap.recorded.push((from, to, bytes.to_vec()));
            }
            if is_traced {
                let words = bytes.as_chunks().0.iter().take(8);
                let words: Vec<_> = words.map(|word| u32::from_le_bytes(*word)).collect();
                let (time, len) = (datagram.time.0, bytes.len());
                println!("{time:>12}   {} > {} {len:>4} {words:08x?}", from.0 - 1, to.0 - 1);
            }
            Verdict::Deliver
        });
        shared
    }
}

impl World {
    pub fn cause_fault(&mut self) {
        let (node, plan) = (self.rng.usize(..self.nodes.len()), &self.ledger.plan);
        let (network, other) = (self.ledger.network.clone(), self.rng.usize(..self.nodes.len()));
        match self.rng.u32(..16) {
            0 if plan.has_crashes => self.restart(node),
            1 if plan.has_crashes && self.rng.bool() => {
                self.ledger.histories[node].crashed = Some(network.now());
                let event = pick(&mut self.rng, &[DeviceEvent::QpError, DeviceEvent::DeviceFatal]);
                self.device_event(node, event);
            }
            2 if plan.has_endings => self.revoke(),
            _ if plan.weather == Weather::Clear => {}
            3..6 => network.set_impairments(plan.impairments(&mut self.rng)),
            // A stock datagram that outlives 2^15 later ones passes for a new one.
            6..9 if !plan.has_stock || plan.stream == 0 => self.replay(),
            9 => {
                network.partition(&[node_id(node)]);
                self.heals_at = self.heals_at.min(self.end_of_outage());
            }
            10 => {
                network.cut(node_id(node), node_id(other));
                self.heals_at = self.heals_at.min(self.end_of_outage());
            }
            11 => {
                self.device_event(node, DeviceEvent::PortDown);
                self.ports_down.push(node);
                self.heals_at = self.heals_at.min(self.end_of_outage());
            }
            12 => self.nodes[node].stalled_until = self.end_of_outage(),
            _ => self.nodes[node].away_until = self.end_of_outage(),
        }
    }

    /// Outside a storm, all outages together stay well within the timeout.
    fn end_of_outage(&mut self) -> Time {
        let length: Duration = if self.ledger.plan.weather == Weather::Storm {
            span(&mut self.rng, 8 * self.ledger.plan.timeout)
        } else {
            let length = span(&mut self.rng, self.outage_allowance);
            self.outage_allowance -= length;
            length
        };
        self.ledger.trace(format_args!("an outage of {length:?}"));
        self.ledger.network.now() + length
    }

    pub fn heal(&mut self) {
        self.heals_at = Time::NEVER;
        self.ledger.network.heal();
        while let Some(node) = self.ports_down.pop() {
            self.device_event(node, DeviceEvent::PortUp);
        }
    }

    fn device_event(&mut self, node: usize, event: DeviceEvent) {
        let history = &mut self.ledger.histories[node];
        if history.is_broken {
            return;
        }
        history.is_broken = event.is_fatal();
        self.nodes[node].state.device_events.push_back(event);
        self.ledger.trace(format_args!("node {node}: {event:?}"));
        self.ledger.network.device_event(node_id(node), event);
        // Progress calls look for device events only once a millisecond.
        let _ = self.nodes[node].iface.arm(Interest::Both);
        self.after_call(node);
    }

    /// The simulated device drops what is still posted, so peers hear nothing of it.
    fn restart(&mut self, node: usize) {
        self.ledger.trace(format_args!("node {node} restarts"));
        drop(self.nodes.remove(node));
        self.ledger.on_restart(node);
        self.nodes.insert(node, Node::open(&self.ledger, node));
        self.with_app(node, |app, tx| app.listen(tx));
    }

    fn revoke(&mut self) {
        let Some(end) = self.rng.choice(&mut self.ledger.ends) else { return };
        let peer = end.peer;
        end.memories().for_each(|memory| memory.revoke(&mut self.nodes[peer].iface.tx()));
        self.after_call(peer);
    }

    fn replay(&mut self) {
        let recorded = &self.tap.lock().unwrap().recorded;
        let start = self.rng.usize(..=recorded.len()) / pick(&mut self.rng, &[1, 8]);
        let count = pick(&mut self.rng, &[1, 5, 40]);
        self.ledger.trace(format_args!("{count} datagrams from number {start} are replayed"));
        for (from, to, bytes) in recorded.iter().skip(start).take(count) {
            self.ledger.network.inject(*from, *to, bytes);
        }
    }
}
