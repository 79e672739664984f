//! Congestion control and credit on a simulated fabric. `--nocapture` shows the figures.

mod paths;
mod sharing;

use std::time::Duration;

use uct_ib_ud::sim::{Config, NodeId};
use uct_ib_ud::{Ep, Settings};
use ud_tests::cluster::{Cluster, ENDLESS, MS};

/// A message that fills a datagram of 4096 bytes.
const FULL: usize = 4064;

/// Senders that are connected to one receiver.
struct Incast {
    cluster: Cluster,
    receiver: NodeId,
    senders: Vec<(NodeId, Ep)>,
    bits_per_second: f64,
}

/// What a stretch of time brought.
struct Figures {
    /// The share of the receiver's link that carried payload which was delivered.
    goodput: f64,
    /// Datagrams sent again, for each message delivered.
    resends: f64,
    /// Messages by the receiver's endpoint, in the order of their connects.
    shares: Vec<u64>,
}

impl Incast {
    fn new(config: Config, senders: usize) -> Self {
        Self::with_settings(config, senders, &Settings::default())
    }

    fn with_settings(config: Config, senders: usize, settings: &Settings) -> Self {
        let mut cluster = Cluster::new(config);
        let receiver = cluster.add_with(settings);
        let add = |_| {
            let sender = cluster.add_with(settings);
            (sender, cluster.connect(sender, receiver))
        };
        let senders = (0..senders).map(add).collect();
        cluster.run_for(MS);
        Self { cluster, receiver, senders, bits_per_second: config.bits_per_second as f64 }
    }

    /// Has every sender send as fast as it may, from the same instant.
    fn flood(mut self) -> Self {
        self.senders.iter().for_each(|&(node, ep)| self.cluster.send(node, ep, ENDLESS, FULL));
        self
    }

    fn resends(&mut self) -> u64 {
        self.senders.iter().map(|&(node, _)| self.cluster.tx(node).counters().resends).sum()
    }

    fn measure(&mut self, name: &str, span: Duration) -> Figures {
        self.measure_during(name, |cluster| cluster.run_for(span))
    }

    fn measure_during(&mut self, name: &str, run: impl FnOnce(&mut Cluster)) -> Figures {
        let (start, resends) = (self.cluster.now(), self.resends());
        let before = self.cluster.app(self.receiver).received.clone();
        run(&mut self.cluster);
        let after = self.cluster.app(self.receiver).received.iter();
        let mut shares: Vec<_> =
            after.map(|(ep, count)| count - before.get(ep).unwrap_or(&0)).collect();
        shares.resize(shares.len().max(self.senders.len()), 0);
        let messages = shares.iter().sum::<u64>() as f64;
        let capacity = self.bits_per_second / 8.0 * (self.cluster.now() - start).as_secs_f64();
        let figures = Figures {
            goodput: messages * FULL as f64 / capacity,
            resends: (self.resends() - resends) as f64 / messages,
            shares,
        };
        println!(
            "{name}: {:.1}% of the link, {:.2}% resent, Jain index {:.3}",
            100.0 * figures.goodput,
            100.0 * figures.resends,
            jain(&figures.shares)
        );
        figures
    }
}

/// One if all have the same, and 1/n if one has everything.
fn jain(shares: &[u64]) -> f64 {
    let sum = shares.iter().sum::<u64>() as f64;
    let squares = shares.iter().map(|&share| (share as f64).powi(2)).sum::<f64>();
    sum * sum / (shares.len() as f64 * squares)
}
