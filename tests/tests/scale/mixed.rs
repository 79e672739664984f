//! Every kind of call at once on thousands of endpoints, most of which have yet to connect.

use std::collections::BTreeMap;
use std::time::Duration;

use uct_ib_ud::sim::{Config, Impairments, NodeId};
use uct_ib_ud::{Dialect, Ep, Event, Failure, Flush, Listen, RemoteKey, Rights, ServiceId};
use uct_ib_ud::{Settings, Token};
use ud_tests::cluster::{Cluster, MS, NOTE, SECOND};

const SERVICE: ServiceId = ServiceId(1);
const LARGE: usize = 40_000;
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Healthy,
    Paused,
    Dead,
    Restarted,
}

struct Peer {
    node: NodeId,
    fate: Fate,
    key: RemoteKey,
    /// What the hub has given to endpoints that it did not abandon.
    messages: u64,
}

struct Crowd {
    cluster: Cluster,
    hub: NodeId,
    is_stock: bool,
    rng: fastrand::Rng,
    /// By token: whether the operation must succeed.
    operations: Vec<bool>,
    eps: BTreeMap<Ep, Fate>,
}

impl Crowd {
    fn connect_and_act(&mut self, peer: &mut Peer) {
        let Self { cluster, hub, rng, .. } = self;
        let ep = if !self.is_stock && rng.u8(..4) == 0 {
            cluster.tx(*hub).connect_service(peer.node.address(), SERVICE, &[]).unwrap()
        } else {
            cluster.start_connect(*hub, peer.node)
        };
        self.eps.insert(ep, peer.fate);
        let ending = rng.u8(..8);
        let is_kept = ending >= 2;
        let must_succeed = is_kept && matches!(peer.fate, Fate::Healthy | Fate::Paused);
        let mut tx = cluster.tx(*hub);
        let mut token = || {
            self.operations.push(must_succeed);
            Token(self.operations.len() as u64 - 1)
        };
        for _ in 0..rng.u8(..3) {
            let data = vec![0; if self.is_stock || rng.bool() { 100 } else { LARGE }];
            match rng.u8(..if self.is_stock { 3 } else { 5 }) {
                0 => assert_eq!(tx.flush(ep, token()), Ok(Flush::InProgress)),
                1 => tx.check(ep, token()).unwrap(),
                2 => tx.am_zcopy(ep, NOTE, &[], data.into(), token()).unwrap(),
                3 => tx.put_zcopy(ep, peer.key.at(0), data.into(), token()).unwrap(),
                _ => tx.get(ep, peer.key.at(0), data.into(), token()).unwrap(),
            }
        }
        match ending {
            0 => tx.cancel(ep),
            1 => tx.destroy(ep),
            2 | 3 => tx.close(ep, PATIENCE / 2, token()).unwrap(),
            4 | 5 => {
                cluster.send(*hub, ep, 3, 3000);
                peer.messages += 3;
            }
            _ => {}
        }
    }

    /// Lets `span` pass, and then accepts what has asked.
    fn run_for(&mut self, peers: &[Peer], span: Duration) {
        self.cluster.run_for(span);
        for peer in peers {
            for event in std::mem::take(&mut self.cluster.app(peer.node).events) {
                let Event::Request(request) = event else { panic!("{event:?}") };
                // Its client may have gone.
                let _ = self.cluster.tx(peer.node).accept(&request, &[]);
            }
        }
    }
}

fn run(seed: u64, dialect: Dialect, eps: usize, loss: f64) {
    let mut cluster = Cluster::new(Config { seed, ..Config::default() });
    let (mut settings, is_stock) = (Settings::default(), dialect == Dialect::Stock);
    settings.dialect = dialect;
    let hub = cluster.add_with(&settings);
    let listen = Listen { backlog: usize::MAX, ..Listen::default() };
    let start = |cluster: &mut Cluster, node| {
        cluster.restart(node, &settings);
        assert!(is_stock || cluster.tx(node).listen(SERVICE, listen).is_ok());
        cluster.tx(node).expose(vec![0; LARGE], Rights::ALL).unwrap()
    };
    let mut peers = [Fate::Healthy, Fate::Paused, Fate::Dead, Fate::Restarted].map(|fate| {
        let node = cluster.add_vacant();
        Peer { node, fate, key: start(&mut cluster, node), messages: 0 }
    });
    cluster.network.set_impairments(Impairments { loss, ..Impairments::default() });
    let (rng, operations) = (fastrand::Rng::with_seed(seed), Vec::new());
    let mut crowd = Crowd { cluster, hub, is_stock, rng, operations, eps: BTreeMap::new() };

    for wave in 0..4 {
        for _ in 0..eps / 4 {
            peers.iter_mut().for_each(|peer| crowd.connect_and_act(peer));
        }
        let span = crowd.rng.u32(1..2000) * MS / 1000;
        crowd.run_for(&peers, span);
        if wave == 1 {
            crowd.cluster.stall(peers[1].node, 2 * SECOND);
            crowd.cluster.kill(peers[2].node);
            // A stock peer may take the messages of one connection for another's.
            if !is_stock {
                start(&mut crowd.cluster, peers[3].node);
            }
        }
    }
    let (start, mut span) = (crowd.cluster.now(), MS);
    while crowd.cluster.app(hub).done.len() < crowd.operations.len()
        || peers[..2].iter().any(|peer| crowd.cluster.app(peer.node).messages < peer.messages)
    {
        crowd.run_for(&peers, span);
        span = SECOND.min(span * 2);
        assert!(crowd.cluster.now() - start < PATIENCE, "{:?}", crowd.cluster.usage(hub));
    }

    let Crowd { mut cluster, operations, eps, .. } = crowd;
    let app = cluster.app(hub);
    app.done.sort_by_key(|done| done.token);
    for (index, done) in app.done.iter().enumerate() {
        assert_eq!(done.token, Token(index as u64));
        assert!(done.result.is_ok() || !operations[index], "{done:?} to {:?}", eps[&done.ep]);
    }
    for error in &app.failed {
        let fate = eps[&error.ep];
        assert!(matches!(fate, Fate::Dead | Fate::Restarted), "{error} to {fate:?}");
    }
    eps.into_keys().for_each(|ep| cluster.tx(hub).destroy(ep));
    cluster.run_for(PATIENCE);
    // A stock peer is not told of an end.
    let told = peers.iter().filter(|peer| !is_stock && peer.fate != Fate::Dead);
    for node in told.map(|peer| peer.node).chain([hub]) {
        for error in std::mem::take(&mut cluster.app(node).failed) {
            assert!(node == hub || error.cause != Failure::Timeout, "{error}");
            cluster.tx(node).destroy(error.ep);
        }
        cluster.run_for(PATIENCE);
        let usage = cluster.usage(node);
        let held = [usage.eps, usage.active_eps, usage.send_buffers, usage.reassembly_bytes];
        assert_eq!(held, [0; 4], "{node:?}: {usage:?}");
        assert_eq!(cluster.tx(node).flush_all(), Flush::Done);
    }
}

#[test]
fn every_call_on_a_crowd_ends_once_whatever_befalls_other_peers() {
    let _turn = crate::take_turn();
    for dialect in [Dialect::Extended, Dialect::Stock] {
        run(0, dialect, 2000, 0.02);
        run(2, dialect, 2000, 0.1);
    }
}
