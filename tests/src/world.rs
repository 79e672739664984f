//! Ifaces on one link, driven from one thread, with a record of all that they report.
//!
//! ```
//! use ud_tests::world::{ID, Link, World};
//!
//! let mut world = World::new(Link::Sim, 2);
//! let ep = world.connect(0, 1);
//! world.send(0, ep, b"hello");
//! world.run_until(|world| world[1].log.messages.len() == 1);
//! assert_eq!((world[1].log.messages[0].id, world[1].log.payloads()), (ID, vec![&b"hello"[..]]));
//! ```

mod link;
mod log;
mod packet;

use std::ops::{Index, IndexMut};
use std::thread;
use std::time::{Duration, Instant};

use uct_ib_ud::{AmId, Done, Ep, Flush, Iface, IfaceAddress, SendError, Settings, Token, Tx, sim};

use crate::softverbs::Fabric;
use link::Medium;
pub use link::{DEVICES_VARIABLE, Link};
pub use log::{Log, Received};
pub use packet::{Kind, Packet, Seen, Tap};

/// The id that [`World::send`] uses.
pub const ID: AmId = AmId::new(1);

const REAL_TIME_LIMIT: Duration = Duration::from_secs(60);
const VIRTUAL_TIME_LIMIT: Duration = Duration::from_secs(3600);
/// How far virtual time jumps when nothing is due.
const IDLE_STEP: Duration = Duration::from_secs(1);

/// Bytes in which a misplaced piece of any size shows.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// An iface, and what it has reported.
#[derive(Debug)]
pub struct Node {
    /// The iface.
    pub iface: Iface,
    /// The handler of its progress calls.
    pub log: Log,
    /// Whether the world makes progress calls on it. Clear it to have the application compute.
    pub polling: bool,
}

impl Node {
    /// Short for `iface.tx()`.
    pub fn tx(&mut self) -> Tx<'_> {
        self.iface.tx()
    }

    /// One progress call.
    pub fn progress(&mut self) -> usize {
        self.iface.progress(&mut self.log)
    }
}

/// Nodes, numbered from zero, that can reach each other. Indexing gives a [`Node`].
///
/// Its methods panic where the library reports an error, and every wait is bounded.
pub struct World {
    /// Before the medium, which must outlive them.
    nodes: Vec<Option<Node>>,
    medium: Medium,
    started: Instant,
    tokens: u64,
}

/// # Building
impl World {
    /// `count` nodes with the default settings.
    pub fn new(link: Link, count: usize) -> Self {
        Self::with(link, count, |_| ())
    }

    /// `count` nodes whose settings `configure` has changed.
    pub fn with(link: Link, count: usize, configure: impl Fn(&mut Settings)) -> Self {
        let mut world = Self::over(Medium::new(link));
        (0..count).for_each(|_| _ = world.add(&configure));
        world
    }

    /// No nodes yet, on a simulated network of this shape.
    pub fn simulated(config: sim::Config) -> Self {
        Self::over(Medium::Sim(sim::Network::new(config)))
    }

    fn over(medium: Medium) -> Self {
        Self { nodes: Vec::new(), medium, started: Instant::now(), tokens: 1 << 48 }
    }

    /// Adds a node, and returns its number. Except on sim, it has background progress.
    pub fn add(&mut self, configure: impl FnOnce(&mut Settings)) -> usize {
        let node = self.nodes.len();
        self.medium.add_place(node);
        self.nodes.push(None);
        self.reopen(node, configure);
        node
    }

    /// Takes a node out of the world. Dropping the result closes its iface.
    pub fn remove(&mut self, node: usize) -> Node {
        self.nodes[node].take().expect("the node is open")
    }

    /// Drops the node's iface, if it has one, and opens another in its place.
    pub fn reopen(&mut self, node: usize, configure: impl FnOnce(&mut Settings)) {
        self.nodes[node] = None;
        let mut settings = self.settings(node);
        configure(&mut settings);
        let iface = self.medium.open(node, &settings).expect("the iface opens");
        self.nodes[node] = Some(Node { iface, log: Log::default(), polling: true });
    }

    /// The settings that open an iface on the node's device.
    pub fn settings(&self, node: usize) -> Settings {
        self.medium.settings(node)
    }
}

/// # The link
impl World {
    /// The simulated network.
    pub fn network(&self) -> &sim::Network {
        let Medium::Sim(network) = &self.medium else { panic!("the link is not simulated") };
        network
    }

    /// A node's place in the simulated network.
    pub fn sim_node(node: usize) -> sim::NodeId {
        sim::NodeId(node as u32 + 1)
    }

    /// The software verbs fabric, in which node `n` has the device `soft<n>`.
    pub fn fabric(&self) -> &Fabric {
        let Medium::Soft(_, fabric) = &self.medium else { panic!("the link is not softverbs") };
        fabric
    }

    /// What peers connect to.
    pub fn address(&self, node: usize) -> IfaceAddress {
        self[node].iface.address()
    }
}

/// # Running
impl World {
    /// The age of the world, which is virtual on sim.
    pub fn now(&self) -> Duration {
        match &self.medium {
            Medium::Sim(network) => network.now() - sim::Time::default(),
            _ => self.started.elapsed(),
        }
    }

    /// One progress call on each polling node. If none did anything, a little time passes.
    pub fn step(&mut self) {
        self.step_at_most(IDLE_STEP);
    }

    fn step_at_most(&mut self, limit: Duration) {
        let work: usize = polling(&mut self.nodes).map(Node::progress).sum();
        if work > 0 {
            return;
        }
        let Medium::Sim(network) = &self.medium else { return thread::yield_now() };
        let timers = polling(&mut self.nodes).filter_map(|node| node.iface.next_deadline());
        let arrival = network.next_event().map(|time| time - network.now());
        let wait = timers.chain(arrival).fold(limit, Duration::min);
        network.advance(wait.max(Duration::from_nanos(1)));
    }

    /// Steps until `condition` holds. Panics after a minute, or a virtual hour.
    #[track_caller]
    pub fn run_until(&mut self, mut condition: impl FnMut(&mut Self) -> bool) {
        let (real_start, start) = (Instant::now(), self.now());
        while !condition(self) {
            if real_start.elapsed() > REAL_TIME_LIMIT || self.now() - start > VIRTUAL_TIME_LIMIT {
                panic!("still waiting after {:?}\n{}", self.now() - start, self.describe());
            }
            self.step();
        }
    }

    /// Steps for `span`.
    pub fn run_for(&mut self, span: Duration) {
        let end = self.now() + span;
        while self.now() < end {
            self.step_at_most(end.saturating_sub(self.now()));
        }
    }

    /// Steps until `find` finds something.
    #[track_caller]
    pub fn wait_for<T>(&mut self, mut find: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut found = None;
        self.run_until(|world| {
            found = find(world);
            found.is_some()
        });
        found.expect("the wait has ended")
    }

    fn describe(&mut self) -> String {
        let describe = |node: &mut Node| {
            let (counters, usage) = (node.tx().counters(), node.tx().usage());
            format!("{:?}\n  {:?}\n  {counters:?}\n  {usage:?}\n", node.iface, node.log)
        };
        self.nodes.iter_mut().flatten().map(describe).collect()
    }
}

fn polling(nodes: &mut [Option<Node>]) -> impl Iterator<Item = &mut Node> {
    nodes.iter_mut().flatten().filter(|node| node.polling)
}

/// # Common steps
impl World {
    /// Starts to connect.
    #[track_caller]
    pub fn start_connect(&mut self, from: usize, to: usize) -> Ep {
        let address = self.address(to);
        self[from].tx().connect(&address).expect("the connect call succeeds")
    }

    /// Connects, and waits until the endpoint can carry messages.
    #[track_caller]
    pub fn connect(&mut self, from: usize, to: usize) -> Ep {
        let ep = self.start_connect(from, to);
        self.run_until(|world| world[from].log.is_connected(ep));
        ep
    }

    /// Connects from both sides at once, and returns the two ends.
    #[track_caller]
    pub fn connect_both(&mut self, a: usize, b: usize) -> (Ep, Ep) {
        let eps = (self.start_connect(a, b), self.start_connect(b, a));
        self.run_until(|w| w[a].log.is_connected(eps.0) && w[b].log.is_connected(eps.1));
        eps
    }

    /// Repeats `call` for as long as it meets back-pressure.
    #[track_caller]
    pub fn retry<T>(
        &mut self,
        node: usize,
        mut call: impl FnMut(&mut Tx<'_>) -> Result<T, SendError>,
    ) -> Result<T, SendError> {
        self.wait_for(|world| match call(&mut world[node].tx()) {
            Err(SendError::NoResource) => None,
            result => Some(result),
        })
    }

    /// Sends a copy of `data` with [`ID`], as soon as there is room.
    #[track_caller]
    pub fn send(&mut self, node: usize, ep: Ep, data: &[u8]) {
        self.retry(node, |tx| tx.am_short(ep, ID, data)).expect("the send succeeds");
    }

    /// Waits for `count` messages, and takes them from the log.
    #[track_caller]
    pub fn receive(&mut self, node: usize, count: usize) -> Vec<Received> {
        self.run_until(|world| world[node].log.messages.len() >= count);
        self[node].log.messages.drain(..count).collect()
    }

    /// A token that no other call has returned, far above those that tests write out.
    pub fn token(&mut self) -> Token {
        self.tokens += 1;
        Token(self.tokens)
    }

    /// Waits for the end of an operation, and takes it from the log.
    #[track_caller]
    pub fn done(&mut self, node: usize, token: Token) -> Done {
        self.wait_for(|world| world[node].log.take_done(token))
    }

    /// Waits until all that was sent on `ep` is acknowledged.
    #[track_caller]
    pub fn flush(&mut self, node: usize, ep: Ep) {
        let token = self.token();
        if self.retry(node, |tx| tx.flush(ep, token)).expect("the flush starts") != Flush::Done {
            self.done(node, token).result.expect("the flush succeeds");
        }
    }
}

impl Index<usize> for World {
    type Output = Node;

    #[track_caller]
    fn index(&self, node: usize) -> &Node {
        self.nodes[node].as_ref().expect("the node is open")
    }
}

impl IndexMut<usize> for World {
    #[track_caller]
    fn index_mut(&mut self, node: usize) -> &mut Node {
        self.nodes[node].as_mut().expect("the node is open")
    }
}
