//! One iface under measurement, and as many idle connections to it as are wanted.

use uct_ib_ud::Settings;
use uct_ib_ud::sim::NodeId;

use super::{Cluster, MS, SECOND};

/// Connects that are under way at once.
const WAVE: usize = 250;

/// A hub whose peers exist only while they connect, so that all the memory left is the hub's.
#[derive(Debug)]
pub struct Population {
    /// The hub's cluster.
    pub cluster: Cluster,
    /// The iface under measurement.
    pub hub: NodeId,
    vacant: Vec<NodeId>,
}

impl Population {
    /// A hub with no endpoints, on a network with room for `peers`.
    pub fn new(peers: usize) -> Self {
        let (mut cluster, mut settings) = (Cluster::default(), Settings::default());
        // It must not notice that they are gone.
        settings.timeout = 1_000_000 * SECOND;
        let hub = cluster.add_with(&settings);
        Self { vacant: (0..peers).map(|_| cluster.add_vacant()).collect(), cluster, hub }
    }

    /// Has a new peer make `eps` connections, and vanish.
    pub fn add_peer(&mut self, eps: usize) {
        let (cluster, hub) = (&mut self.cluster, self.hub);
        let (peer, before) = (self.vacant.pop().expect("room for a peer"), cluster.usage(hub).eps);
        cluster.restart(peer, &Settings::default());
        for first in (0..eps).step_by(WAVE) {
            for _ in first..eps.min(first + WAVE) {
                cluster.start_connect(peer, hub);
            }
            cluster.run_for(MS);
        }
        let usage = cluster.usage(hub);
        assert_eq!(
            (cluster.app(peer).connected, usage.eps - before, usage.half_open),
            (eps, eps, 0)
        );
        cluster.kill(peer);
    }

    /// Lets the hub's endpoints fall idle.
    pub fn settle(&mut self) {
        self.cluster.run_for(SECOND);
        assert_eq!(self.cluster.usage(self.hub).active_eps, 0);
    }
}
