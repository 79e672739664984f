//! What a handshake costs, and what a replayed one cannot do.

use std::sync::{Arc, Mutex};

use uct_ib_ud::sim::Verdict;
use uct_ib_ud::{Failure, Flush, Settings};
use ud_tests::cluster::{Cluster, MS, SECOND, US};

use crate::{by_number, note, notes, pair, settings};

#[test]
fn a_connect_that_meets_the_peers_request_makes_none_of_its_own() {
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add(), cluster.add());
    cluster.start_connect(a, b);
    cluster.run_until(MS, |cluster| cluster.usage(b).half_open == 1);
    cluster.start_connect(b, a);
    cluster.run_for(100 * MS);
    assert_eq!([a, b].map(|node| cluster.app(node).connected), [1, 1]);
    assert_eq!([a, b].map(|node| cluster.tx(node).counters().datagrams_sent), [2, 1]);
}

#[test]
fn data_connects_an_endpoint_whose_own_request_was_lost() {
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add(), cluster.add());
    by_number(&cluster, |number| if number == 0 { Verdict::Drop } else { Verdict::Deliver });
    cluster.start_connect(b, a);
    let ep = cluster.start_connect(a, b);
    note(&mut cluster, a, ep, b"first");
    // Far less than the wait before a request is repeated.
    cluster.run_for(100 * US);
    assert_eq!((cluster.app(b).connected, notes(&mut cluster, b)), (1, vec![b"first".to_vec()]));
}

#[test]
fn a_replayed_request_does_not_take_a_live_connections_number() {
    let mut cluster = Cluster::default();
    let (client, server) = (cluster.add(), cluster.add());
    let first = Arc::new(Mutex::new(None));
    let recorder = first.clone();
    cluster.network.set_filter(move |datagram| {
        recorder.lock().unwrap().get_or_insert_with(|| datagram.bytes.clone());
        Verdict::Deliver
    });
    cluster.connect(client, server);
    cluster.restart(client, &Settings::default());
    let ep = cluster.connect(client, server);
    cluster.run_for(MS);
    let old_request = first.lock().unwrap().clone().unwrap();
    cluster.network.inject(client, server, &old_request);
    cluster.run_until(MS, |cluster| cluster.usage(server).half_open == 1);

    let adopted = cluster.connect(server, client);
    note(&mut cluster, server, adopted, b"paired");
    cluster.run_for(MS);
    assert_eq!(cluster.app(client).notes, [(ep, b"paired".to_vec())]);
}

#[test]
fn a_burst_of_connects_stays_idle_until_its_turn_and_lets_traffic_pass() {
    let (mut cluster, a, b, ep) = pair();
    (0..100_000).for_each(|_| _ = cluster.start_connect(a, b));
    assert!(cluster.usage(a).active_eps < 100);
    assert_eq!(cluster.tx(a).flush_all(), Flush::InProgress);
    note(&mut cluster, a, ep, b"established");
    cluster.run_until(100 * US, |cluster| !cluster.app(b).notes.is_empty());
    cluster.run_until(SECOND, |cluster| cluster.app(a).connected == 100_001);
}

#[test]
fn a_burst_of_connects_to_nobody_fails_without_each_taking_its_turn() {
    let mut cluster = Cluster::default();
    let a = cluster.add_with(&settings(|it| it.timeout = SECOND / 10));
    let nobody = cluster.add_vacant();
    (0..10_000).for_each(|_| _ = cluster.start_connect(a, nobody));
    cluster.run_for(SECOND / 8);
    let failed = &cluster.app(a).failed;
    assert!(failed.len() > 9000 && failed.iter().all(|error| error.cause == Failure::Timeout));
    // Those that have made a request have a timeout of their own.
    cluster.run_for(SECOND / 8);
    assert_eq!(cluster.app(a).failed.len(), 10_000);
}

#[test]
fn a_late_ack_of_an_earlier_life_does_not_end_a_new_connection() {
    let mut cluster = Cluster::default();
    let (client, server) = (cluster.add(), cluster.add());
    // Each handshake ends with an ack.
    by_number(&cluster, |number| match number {
        2 => Verdict::Delay(500 * US),
        5 => Verdict::Drop,
        _ => Verdict::Deliver,
    });
    cluster.connect(client, server);
    cluster.run_for(100 * US);
    cluster.restart(client, &Settings::default());
    let ep = cluster.connect(client, server);
    cluster.run_for(MS);
    note(&mut cluster, client, ep, b"alive");
    cluster.run_for(MS);
    assert_eq!(notes(&mut cluster, server), [b"alive"]);
}
