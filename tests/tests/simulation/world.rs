//! One run: mayhem, then calm, then a shutdown.
//!
//! A node runs only when something has arrived for it or its own deadline is due. So a forgotten
//! wake-up shows as a run that does not end, and a deadline that stays at zero as a spin.

use std::hash::Hasher;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use uct_ib_ud::sim::{Impairments, Network, NodeId, Time};
use uct_ib_ud::{AmId, EpAddress, Flush, Interest, PathIndex, SendError};

use crate::app::node_id;
use crate::faults::Tap;
use crate::ledger::{EndId, History, LABEL_LEN, Ledger, Origin};
use crate::node::Node;
use crate::plan::{Plan, Weather, one_in, span};

/// Rounds of progress calls in which time may stand still.
const MOST_SPINS: usize = 5000;
/// Rounds that one wait may take.
const MOST_ROUNDS: usize = 500_000;

pub struct World {
    pub nodes: Vec<Node>,
    pub ledger: Ledger,
    pub rng: Rng,
    pub tap: Arc<Mutex<Tap>>,
    pub heals_at: Time,
    pub ports_down: Vec<usize>,
    pub outage_allowance: Duration,
    pub is_lively: bool,
    /// How many ends have been given memory at their peers.
    pub equipped: usize,
    spins: usize,
    ready: Vec<NodeId>,
}

impl World {
    pub fn new(plan: Plan, is_traced: bool) -> Self {
        let (network, count) = (Network::new(plan.network), plan.nodes.len());
        let mut rng = Rng::with_seed(!plan.network.seed);
        (0..count).for_each(|node| assert_eq!(network.add_node(), node_id(node)));
        network.set_impairments(plan.impairments(&mut rng));
        let (tap, histories) = (Tap::install(&network, is_traced), vec![History::default(); count]);
        let ledger = Ledger {
            plan,
            network,
            ends: Vec::new(),
            histories,
            to_audit: Vec::new(),
            calm_from: None,
            is_traced,
        };
        ledger.trace(format_args!("{:?}", ledger.plan));
        Self {
            nodes: (0..count).map(|node| Node::open(&ledger, node)).collect(),
            outage_allowance: ledger.plan.timeout / 4,
            ledger,
            rng,
            tap,
            heals_at: Time::NEVER,
            ports_down: Vec::new(),
            is_lively: true,
            equipped: 0,
            spins: 0,
            ready: Vec::new(),
        }
    }

    /// Returns a digest of all that crossed the wire.
    pub fn run(mut self) -> u64 {
        self.on_each_node(|app, tx| app.listen(tx));
        self.stream();
        for _ in 0..self.ledger.plan.actions {
            self.take_action();
        }
        self.calm_down();
        self.ledger.judge();
        self.shut_down();
        self.ledger.judge();
        self.tap.lock().unwrap().digest.finish()
    }

    fn stream(&mut self) {
        let count = self.ledger.plan.stream;
        if count == 0 {
            return;
        }
        self.is_lively = false;
        let id = self.with_app(0, |app, tx| app.connect(tx, 1)).unwrap();
        while self.ledger.ends[id].ops.len() < count {
            self.with_app(0, |app, tx| while app.send(tx, id, AmId::new(0), LABEL_LEN).is_ok() {});
            assert!(self.ledger.ends[id].is_live(), "the stream broke");
            assert!((0..8).filter(|_| self.step(Time::NEVER)).count() > 0, "the stream is stuck");
        }
        self.is_lively = true;
    }

    fn take_action(&mut self) {
        let node = self.rng.usize(..self.nodes.len());
        match self.rng.u32(..100) {
            0..12 => self.cause_fault(),
            12..14 => self.connect_by_ep_address(node),
            14 => self.nodes[node].iface.enable_progress(),
            _ => self.with_app(node, |app, tx| app.act(tx)),
        }
        let plan = &self.ledger.plan;
        let most = match self.rng.u32(..100) {
            0..30 => return,
            30..98 => 50 * plan.network.delay,
            _ => 4 * plan.timeout,
        };
        let pause = span(&mut self.rng, most);
        self.pass(pause);
    }

    /// One side may send before the other has connected.
    fn connect_by_ep_address(&mut self, node: usize) {
        let nodes = [node, self.rng.usize(..self.nodes.len())];
        let is_stock = self.ledger.plan.has_stock && one_in(&mut self.rng, 3);
        let made = nodes.map(|node| {
            let mut tx = self.nodes[node].iface.tx();
            let ep = if is_stock { tx.create_stock_ep() } else { tx.create_ep() }.ok()?;
            assert_eq!(tx.am_short(ep, AmId::new(0), &[]), Err(SendError::NotConnected));
            Some((ep, EpAddress::from_bytes(&tx.ep_address(ep).unwrap().to_bytes()).unwrap()))
        });
        let ends: [Option<EndId>; 2] = [0, 1].map(|side| {
            let (ep, _) = made[side]?;
            self.with_app(nodes[side], |app, tx| {
                let Some((_, other)) = made[1 - side] else {
                    tx.destroy(ep);
                    return None;
                };
                match app.rng.u8(..4) {
                    0 => tx.connect_to_ep(ep, &other).unwrap(),
                    path => tx.connect_to_ep_via(ep, &other, PathIndex(path)).unwrap(),
                }
                assert!(tx.connect_to_ep(ep, &other).is_err(), "{ep:?} was connected twice");
                let id = app.add_end(tx, nodes[1 - side], ep, Origin::EpAddress);
                app.ledger.ends[id].is_stock |= is_stock;
                let _ = app.send_any(tx, id);
                Some(id)
            })
        });
        if let [Some(one), Some(other)] = ends {
            self.ledger.pair(one, other);
        }
    }

    /// With the faults over and nothing held back, all that was begun must end by itself.
    fn calm_down(&mut self) {
        self.ledger.trace(format_args!("calm"));
        self.is_lively = false;
        self.heal();
        let outages = self.nodes.iter().map(|node| node.stalled_until.max(node.away_until));
        self.ledger.calm_from = Some(outages.fold(self.ledger.network.now(), Time::max));
        if self.rng.bool() || self.ledger.plan.weather == Weather::Storm {
            self.ledger.network.set_impairments(Impairments::default());
        }
        self.on_each_node(|app, tx| {
            for id in Vec::from_iter(app.state.ends.values().copied()) {
                app.set_paused(tx, id, false);
            }
            app.release_kept();
            app.fire_triggers(tx);
            app.serve_requests(tx);
        });
        self.wait_for_ledger();
        for node in 0..self.nodes.len() {
            self.wait_until("flush_all", |world| {
                world.with_app(node, |app, tx| app.flush_all(tx)) == Flush::Done
            });
        }
        for id in 0..self.ledger.ends.len() {
            if self.ledger.ends[id].is_live() {
                self.with_app(self.ledger.ends[id].node, |app, tx| app.flush(tx, id));
            }
        }
        self.wait_for_ledger();
    }

    fn shut_down(&mut self) {
        self.ledger.trace(format_args!("shutdown"));
        let deadline = 4 * self.ledger.plan.timeout;
        let mut id = 0;
        // Whatever was still on its way may reveal more ends.
        loop {
            while let Some(end) = self.ledger.ends.get(id) {
                if !end.is_released {
                    self.with_app(end.node, |app, tx| app.close(tx, id, deadline));
                    let pause = span(&mut self.rng, 50 * self.ledger.plan.network.delay);
                    self.pass(pause);
                }
                id += 1;
            }
            if id == self.ledger.ends.len() && !self.wait_for_more_ends(id) {
                break;
            }
        }
        assert_eq!(self.ledger.outstanding(), None, "this never came");
        for node in 0..self.nodes.len() {
            // It would otherwise look for device events only after a millisecond.
            let _ = self.nodes[node].iface.arm(Interest::Both);
            self.progress(node);
            self.check_empty(node);
        }
        for (id, end) in self.ledger.ends.iter_mut().enumerate() {
            let mut lent = end.ops.iter_mut().flat_map(|op| &mut op.lent);
            assert!(lent.all(|buf| buf.get_mut().is_some()), "end {id} has kept a buffer");
        }
    }

    /// False once nothing at all is left to happen.
    fn wait_for_more_ends(&mut self, known: usize) -> bool {
        for _ in 0..MOST_ROUNDS {
            if !self.step(Time::NEVER) || self.ledger.ends.len() > known {
                return self.ledger.ends.len() > known;
            }
        }
        let usage: Vec<_> = self.nodes.iter_mut().map(|node| node.iface.tx().usage()).collect();
        panic!("the network never falls quiet: {usage:?}");
    }

    fn wait_for_ledger(&mut self) {
        self.wait_until("the ledger", |world| world.ledger.outstanding().is_none());
    }

    fn wait_until(&mut self, what: &str, mut is_over: impl FnMut(&mut Self) -> bool) {
        // Long enough that not every look falls while a keepalive is in flight.
        let limit = self.ledger.network.now() + 160 * self.ledger.plan.timeout;
        for _ in 0..MOST_ROUNDS / 16 {
            if is_over(self) {
                return;
            }
            // A fixed stride could look only while keepalives are in flight.
            if (0..self.rng.u32(1..32)).take_while(|_| self.step(limit)).count() == 0 {
                break;
            }
        }
        panic!("waited in vain for {what}; outstanding: {:?}", self.ledger.outstanding());
    }

    fn pass(&mut self, pause: Duration) {
        let end = self.ledger.network.now() + pause;
        while self.step(end) {}
        self.ledger.network.advance_to(end);
    }

    /// Goes to the next moment at which something happens, unless that is after `limit`.
    fn step(&mut self, limit: Time) -> bool {
        let network = &self.ledger.network;
        let timers = self.nodes.iter().map(Node::next_run).fold(self.heals_at, Time::min);
        let next = network.next_event().map_or(timers, |event| event.min(timers));
        if next > limit || next == Time::NEVER {
            return false;
        }
        self.spins = if next > network.now() { 0 } else { self.spins + 1 };
        assert!(self.spins < MOST_SPINS, "a deadline stays at zero");
        network.advance_to(next);
        let now = network.now();
        if self.heals_at <= now {
            self.heal();
        }
        self.note_arrivals();
        for node in 0..self.nodes.len() {
            if self.nodes[node].next_run() <= now {
                self.run_node(node, now);
            }
        }
        self.note_arrivals();
        true
    }

    fn note_arrivals(&mut self) {
        self.ledger.network.take_ready(&mut self.ready);
        for NodeId(number) in self.ready.drain(..) {
            self.nodes[number as usize - 1].due = self.ledger.network.now();
        }
    }
}
