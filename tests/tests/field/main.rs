//! Kinds of failure that users of such transports have met in the field, each as one scenario.

mod closing;
mod crowds;
mod failure;
mod handshake;
mod identity;
mod mtu;
mod stock;

use std::time::Duration;

use uct_ib_ud::sim::{NodeId, Verdict};
use uct_ib_ud::{Ep, Failure, Settings, Token};
use ud_tests::cluster::{Cluster, NOTE, SECOND};

/// The default, which virtual time makes cheap to wait for.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Two nodes, and the first one's endpoint to the second.
fn pair() -> (Cluster, NodeId, NodeId, Ep) {
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add(), cluster.add());
    let ep = cluster.connect(a, b);
    (cluster, a, b, ep)
}

fn settings(change: impl FnOnce(&mut Settings)) -> Settings {
    let mut settings = Settings::default();
    change(&mut settings);
    settings
}

/// Sends a note whose end is reported.
fn note(cluster: &mut Cluster, from: NodeId, ep: Ep, data: &[u8]) {
    cluster.tx(from).am_zcopy(ep, NOTE, &[], data.to_vec().into(), Token(0)).unwrap();
}

fn notes(cluster: &mut Cluster, node: NodeId) -> Vec<Vec<u8>> {
    cluster.app(node).notes.iter().map(|(_, data)| data.clone()).collect()
}

fn results(cluster: &mut Cluster, node: NodeId) -> Vec<Result<u64, Failure>> {
    cluster.app(node).done.iter().map(|done| done.result).collect()
}

/// Runs until an endpoint of `node` fails. Returns why, and how long that took.
#[track_caller]
fn await_failure(cluster: &mut Cluster, node: NodeId) -> (Failure, Duration) {
    let took = cluster.run_until(TIMEOUT + SECOND, |cluster| !cluster.app(node).failed.is_empty());
    (cluster.app(node).failed[0].cause, took)
}

/// Has `judge` decide on each datagram by its number, counting from now.
fn by_number(cluster: &Cluster, judge: impl Fn(usize) -> Verdict + Send + 'static) {
    let mut numbers = 0..;
    cluster.network.set_filter(move |_| numbers.next().map_or(Verdict::Deliver, &judge));
}
