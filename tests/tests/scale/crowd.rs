//! Thousands of endpoints that act at once.

use uct_ib_ud::sim::{Config, Impairments, Verdict};
use uct_ib_ud::{Dialect, SendError, Settings, Token};
use ud_tests::cluster::{Cluster, ENDLESS, MS, NOTE, SECOND, US};

#[test]
fn closing_a_crowd_at_once_takes_few_buffers_and_probes() {
    const EPS: usize = 50_000;
    let _turn = crate::take_turn();
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add(), cluster.add());
    let eps: Vec<_> = (0..EPS).map(|_| cluster.start_connect(a, b)).collect();
    cluster.run_until(SECOND, |cluster| cluster.app(a).connected == EPS);
    // A slow path, on which most of them wait far beyond their alarms.
    cluster.network.set_filter(|_| Verdict::Delay(MS));
    eps.into_iter().for_each(|ep| cluster.tx(a).close(ep, 60 * SECOND, Token(0)).unwrap());
    cluster.run_until(60 * SECOND, |cluster| cluster.app(a).done.len() == EPS);
    assert!(cluster.app(a).done.iter().all(|done| done.result.is_ok()));
    let (pools, probes) = (cluster.usage(a).pool_bytes, cluster.tx(a).counters().probes_sent);
    assert!(pools < 20 << 20 && probes < EPS as u64 / 10, "{pools} bytes, {probes} probes");
}

#[test]
fn connects_with_work_queued_do_not_time_out_before_their_turn() {
    const EPS: usize = 5000;
    let _turn = crate::take_turn();
    let (mut cluster, mut settings) = (Cluster::default(), Settings::default());
    settings.timeout = SECOND / 2;
    let (a, b) = (cluster.add_with(&settings), cluster.add());
    cluster.network.set_filter(|_| Verdict::Delay(20 * MS));
    for _ in 0..EPS {
        let ep = cluster.start_connect(a, b);
        cluster.tx(a).flush(ep, Token(0)).unwrap();
    }
    let took = cluster.run_until(60 * SECOND, |cluster| cluster.app(a).done.len() == EPS);
    assert_eq!(cluster.app(a).failed.len(), 0);
    assert!(took > settings.timeout);
}

#[test]
fn asking_for_the_address_of_a_queued_connect_does_not_stop_it() {
    const EPS: usize = 100;
    let _turn = crate::take_turn();
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add(), cluster.add());
    for _ in 0..EPS {
        let ep = cluster.start_connect(a, b);
        cluster.tx(a).ep_address(ep).unwrap();
    }
    cluster.run_until(3600 * SECOND, |cluster| cluster.app(a).connected == EPS);
}

#[test]
fn going_round_a_crowd_keeps_few_endpoints_active() {
    const EPS: usize = 20_000;
    let _turn = crate::take_turn();
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add(), cluster.add());
    let eps: Vec<_> = (0..EPS).map(|_| cluster.start_connect(a, b)).collect();
    for &ep in &eps {
        assert_eq!(cluster.tx(a).am_short(ep, NOTE, &[]), Err(SendError::NoResource));
    }
    assert!(cluster.usage(a).active_eps < 200, "a refusal makes no endpoint active");
    cluster.run_until(SECOND, |cluster| cluster.app(a).connected == EPS);

    let (mut active, mut buffers) = (0, 0);
    for &ep in eps.iter().cycle().take(2 * EPS) {
        while cluster.tx(a).am_short(ep, NOTE, &[0; 8]) == Err(SendError::NoResource) {
            active = active.max(cluster.usage(a).active_eps).max(cluster.usage(b).active_eps);
            buffers = buffers.max(cluster.usage(a).send_buffers);
            cluster.run_for(US);
        }
    }
    cluster.run_until(SECOND, |cluster| cluster.usage(a).send_buffers == 0);
    assert_eq!(cluster.tx(b).counters().messages_received, 2 * EPS as u64);
    assert!(active < 1000 && (1..800).contains(&buffers), "{active} active, {buffers} buffers");
}

#[test]
fn a_send_that_is_retried_gets_into_a_line_that_others_keep_full() {
    let _turn = crate::take_turn();
    for (peers, eps) in [(1, 128), (1, 3000), (12, 200)] {
        let mut cluster = Cluster::default();
        let a = cluster.add();
        let peers: Vec<_> = (0..peers).map(|_| cluster.add()).collect();
        let lone = cluster.connect(a, peers[0]);
        let crowd = peers.iter().cycle().take(peers.len() * eps);
        for ep in crowd.map(|&b| cluster.connect(a, b)).collect::<Vec<_>>() {
            cluster.send(a, ep, ENDLESS, 4000);
        }
        cluster.run_for(10 * MS);
        let is_accepted = (0..1000).any(|_| {
            cluster.run_for(10 * US);
            cluster.tx(a).am_short(lone, NOTE, &[]).is_ok()
        });
        assert!(is_accepted, "beside {eps} endpoints to each peer");
        cluster.run_until(SECOND, |cluster| cluster.app(peers[0]).notes.len() == 1);
    }
}

#[test]
fn two_crowds_that_meet_overflow_no_receive_queue() {
    const EPS: usize = 5000;
    let _turn = crate::take_turn();
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add(), cluster.add());
    for (from, to) in [(a, b), (b, a)] {
        for _ in 0..EPS {
            let ep = cluster.start_connect(from, to);
            cluster.send(from, ep, 1, 8);
        }
    }
    cluster.run_until(SECOND, |cluster| cluster.app(a).connected >= EPS / 2);
    // What the peer sends meanwhile, and its answers, must fit the queue together.
    cluster.stall(a, MS);
    cluster
        .run_until(SECOND, |cluster| [a, b].map(|id| cluster.app(id).messages) == [EPS as u64; 2]);
    assert_eq!(cluster.network.statistics().receive_overflows, 0);
}

#[test]
fn a_pause_of_the_peer_draws_few_probes_however_many_endpoints_wait() {
    let _turn = crate::take_turn();
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add(), cluster.add());
    for ep in [(); 1000].map(|()| cluster.connect(a, b)) {
        cluster.send(a, ep, 20, 4000);
    }
    cluster.run_for(2 * MS);
    let before = cluster.tx(a).counters();
    cluster.stall(b, 5 * MS);
    cluster.run_until(SECOND, |cluster| cluster.app(b).messages == 20_000);
    let after = cluster.tx(a).counters();
    let probes = after.probes_sent - before.probes_sent;
    assert!(probes < 200 && after.resends == before.resends, "{probes} probes, {after:?}");
}

#[test]
fn the_peer_hears_of_each_end_when_a_crowd_is_destroyed_at_once() {
    const EPS: usize = 20_000;
    let _turn = crate::take_turn();
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add(), cluster.add());
    let eps: Vec<_> = (0..EPS).map(|_| cluster.start_connect(a, b)).collect();
    cluster.run_for(SECOND);
    cluster.stall(b, 5 * MS);
    eps.into_iter().for_each(|ep| cluster.tx(a).destroy(ep));
    cluster.run_for(SECOND);
    assert_eq!([a, b].map(|node| cluster.usage(node).eps), [0; 2]);
    assert_eq!(cluster.app(b).failed.len(), EPS);
}

/// Sends on so many endpoints, over so slow a link, that a round of turns outlasts the timeout.
fn send_in_long_rounds(count: usize, len: usize, loss: f64) {
    const EPS: usize = 1500;
    let mut cluster = Cluster::new(Config { bits_per_second: 10_000_000, ..Config::default() });
    let mut settings = Settings::default();
    settings.timeout = 3 * SECOND;
    let (a, b) = (cluster.add_with(&settings), cluster.add_with(&settings));
    let eps = [(); EPS].map(|()| cluster.connect(a, b));
    cluster.network.set_impairments(Impairments { loss, ..Impairments::default() });
    for &ep in eps.iter().cycle().take(count * EPS) {
        cluster.tx(a).am_zcopy(ep, NOTE, &[], vec![0; len].into(), Token(0)).unwrap();
    }
    cluster.run_until(600 * SECOND, |cluster| cluster.app(a).done.len() == count * EPS);
    assert_eq!([a, b].map(|node| cluster.app(node).failed.len()), [0; 2]);
    assert_eq!(cluster.app(b).notes.len(), count * EPS);
}

#[test]
fn a_lost_datagram_does_not_time_out_behind_a_crowd() {
    let _turn = crate::take_turn();
    send_in_long_rounds(3, 3000, 0.01);
}

#[test]
fn the_rest_of_a_large_message_may_wait_behind_a_crowd() {
    let _turn = crate::take_turn();
    send_in_long_rounds(1, 10_000, 0.0);
}

#[test]
fn connects_that_a_full_peer_drops_do_not_hold_up_established_traffic() {
    let _turn = crate::take_turn();
    let (mut cluster, mut settings) = (Cluster::default(), Settings::default());
    // A stock peer cannot refuse them.
    (settings.max_num_eps, settings.dialect) = (1, Dialect::Stock);
    let (a, b) = (cluster.add(), cluster.add_with(&settings));
    let ep = cluster.connect(a, b);
    for _ in 0..1000 {
        cluster.start_connect(a, b);
    }
    for sent in 1..=20 {
        cluster.run_for(SECOND);
        cluster.send(a, ep, 25, 4000);
        cluster.run_until(100 * MS, |cluster| cluster.app(b).messages == 25 * sent);
    }
}
