//! Many simulated ifaces, each with a small [`App`], run by events.
//!
//! A node runs only when something has arrived for it or its deadline is due, as a program that
//! sleeps on its descriptor would. So a wake-up that the library forgets to ask for is a hang here.

mod app;
mod population;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use uct_ib_ud::sim::{Config, Network, NodeId, Time};
use uct_ib_ud::{Ep, Iface, Interest, Settings, Tx, Usage};

pub use app::{App, ENDLESS, NOTE};
pub use population::Population;

/// A microsecond.
pub const US: Duration = Duration::from_micros(1);
/// A millisecond.
pub const MS: Duration = Duration::from_millis(1);
/// A second.
pub const SECOND: Duration = Duration::from_secs(1);
/// More runs than this at one instant mean that some node spins.
const MOST_RUNS_AT_ONCE: u32 = 5_000_000;

#[derive(Debug)]
struct Node {
    iface: Option<Iface>,
    app: App,
    runs: u64,
    due: Time,
    /// The node's earliest entry in the agenda, which may be before it is due.
    listed: Time,
    stalled_until: Time,
}

/// A network and the programs on it.
#[derive(Debug)]
pub struct Cluster {
    /// For faults and statistics. Only the cluster may advance it.
    pub network: Network,
    nodes: Vec<Node>,
    agenda: BinaryHeap<Reverse<(Time, NodeId)>>,
    ready: Vec<NodeId>,
}

impl Default for Cluster {
    fn default() -> Self {
        Self::new(Config::default())
    }
}

impl Cluster {
    /// A cluster without nodes.
    pub fn new(config: Config) -> Self {
        // Each iface holds a few descriptors.
        rlimit::increase_nofile_limit(u64::MAX).expect("raising the descriptor limit");
        let network = Network::new(config);
        Self { network, nodes: Vec::new(), agenda: BinaryHeap::new(), ready: Vec::new() }
    }

    /// Adds a node with default settings.
    pub fn add(&mut self) -> NodeId {
        self.add_with(&Settings::default())
    }

    /// Adds a node.
    pub fn add_with(&mut self, settings: &Settings) -> NodeId {
        let id = self.add_vacant();
        self.restart(id, settings);
        id
    }

    /// Adds a node without an iface.
    pub fn add_vacant(&mut self) -> NodeId {
        let (due, listed, app) = (Time::NEVER, Time::NEVER, App::default());
        self.nodes.push(Node { iface: None, app, runs: 0, due, listed, stalled_until: Time(0) });
        self.network.add_node()
    }

    /// Ends the node's program at once. Nothing that it has yet to send leaves.
    pub fn kill(&mut self, id: NodeId) {
        let node = self.node(id);
        (node.iface, node.app) = (None, App::default());
    }

    /// Kills the node's program, and starts a new one at the same address.
    pub fn restart(&mut self, id: NodeId, settings: &Settings) {
        self.kill(id);
        let iface = Iface::open_simulated(&self.network, id, settings).expect("opening an iface");
        self.node(id).iface = Some(iface);
        self.wake(id, self.now());
    }

    /// Keeps the whole node, background progress included, from running for `span`.
    pub fn stall(&mut self, id: NodeId, span: Duration) {
        self.node(id).stalled_until = self.now() + span;
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.network.now()
    }

    /// The node's iface. The node runs next, in case something is started on it.
    pub fn iface(&mut self, id: NodeId) -> &mut Iface {
        self.wake(id, self.now());
        self.node(id).iface.as_mut().expect("a live node")
    }

    /// Acts on the node's iface.
    pub fn tx(&mut self, id: NodeId) -> Tx<'_> {
        self.iface(id).tx()
    }

    /// What the node's program has seen, and how it behaves.
    pub fn app(&mut self, id: NodeId) -> &mut App {
        &mut self.node(id).app
    }

    /// What the node's iface holds. Asking does not wake it.
    pub fn usage(&mut self, id: NodeId) -> Usage {
        self.node(id).iface.as_mut().expect("a live node").tx().usage()
    }

    /// How often the node has been woken.
    pub fn runs(&mut self, id: NodeId) -> u64 {
        self.node(id).runs
    }

    /// Starts to connect.
    pub fn start_connect(&mut self, from: NodeId, to: NodeId) -> Ep {
        self.tx(from).connect(&to.address()).expect("connecting")
    }

    /// Connects, and runs until that has succeeded.
    pub fn connect(&mut self, from: NodeId, to: NodeId) -> Ep {
        let (ep, before) = (self.start_connect(from, to), self.app(from).connected);
        self.run_until(10 * SECOND, |cluster| cluster.app(from).connected > before);
        ep
    }

    /// Has the node send `count` more numbered messages of `len` bytes, as fast as it may.
    pub fn send(&mut self, id: NodeId, ep: Ep, count: u64, len: usize) {
        self.wake(id, self.now());
        let Node { iface, app, .. } = self.node(id);
        app.start_flow(&mut iface.as_mut().expect("a live node").tx(), ep, count, len);
    }

    /// Lets `span` pass.
    pub fn run_for(&mut self, span: Duration) {
        let end = self.now() + span;
        while self.step(end) {}
    }

    /// Runs until `is_done`, and returns how long that took. Panics if it takes beyond `limit`.
    ///
    /// `is_done` must not wake a node, or time would stand still.
    #[track_caller]
    pub fn run_until(
        &mut self,
        limit: Duration,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> Duration {
        let start = self.now();
        while !is_done(self) {
            assert!(self.step(start + limit), "still waiting after {limit:?}");
        }
        self.now() - start
    }

    /// Runs what happens at the next instant. False if that is after `end`, which it then is.
    fn step(&mut self, end: Time) -> bool {
        let timer = self.agenda.peek().map_or(Time::NEVER, |entry| entry.0.0);
        let next = timer.min(self.network.next_event().unwrap_or(Time::NEVER));
        self.network.advance_to(next.min(end));
        let now = self.now();
        for _ in 0..MOST_RUNS_AT_ONCE {
            self.network.take_ready(&mut self.ready);
            while let Some(id) = self.ready.pop() {
                self.wake(id, now);
            }
            let Some(&Reverse((at, id))) = self.agenda.peek().filter(|entry| entry.0.0 <= now)
            else {
                return next <= end;
            };
            self.agenda.pop();
            if self.node(id).listed == at {
                self.attend(id, now);
            }
        }
        panic!("a node spins at {now:?}");
    }

    fn attend(&mut self, id: NodeId, now: Time) {
        let node = self.node(id);
        node.listed = Time::NEVER;
        if node.due.max(node.stalled_until) <= now {
            node.run(now);
        }
        let due = node.due;
        self.wake(id, due);
    }

    fn wake(&mut self, id: NodeId, at: Time) {
        let node = self.node(id);
        node.due = node.due.min(at);
        let at = node.due.max(node.stalled_until);
        if at < node.listed {
            node.listed = at;
            self.agenda.push(Reverse((at, id)));
        }
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize - 1]
    }
}

impl Node {
    fn run(&mut self, now: Time) {
        self.due = Time::NEVER;
        let Some(iface) = &mut self.iface else { return };
        self.runs += 1;
        if self.app.is_away {
            // Arming makes the same pass as background progress does.
            let _ = iface.arm(Interest::SendCompletion);
            self.due = now + MS;
            return;
        }
        let before = self.app.messages;
        iface.progress(&mut self.app);
        self.stalled_until = now + self.app.cost * (self.app.messages - before) as u32;
        self.due = iface.next_deadline().map_or(Time::NEVER, |wait| now + wait);
    }
}
