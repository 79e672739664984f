//! Congestion and memory, with many peers or slow ones.

use std::time::Duration;

use uct_ib_ud::Settings;
use ud_tests::cluster::{Cluster, ENDLESS, MS, SECOND, US};

use crate::{TIMEOUT, pair, settings};

#[test]
fn all_to_all_exchanges_have_no_cliff() {
    const LEN: usize = 64 << 10;
    for ranks in [2, 4, 8, 16, 32, 64] {
        let mut cluster = Cluster::default();
        let nodes: Vec<_> = (0..ranks).map(|_| cluster.add()).collect();
        let count = 63 / (ranks as u64 - 1);
        // Every rank starts with the same peer, which is the worst order.
        for &from in &nodes {
            for &to in nodes.iter().filter(|&&to| to != from) {
                let ep = cluster.start_connect(from, to);
                cluster.send(from, ep, count, LEN);
            }
        }
        let expected = count * (ranks as u64 - 1);
        let took = cluster.run_until(SECOND, |cluster| {
            nodes.iter().all(|&node| cluster.app(node).messages == expected)
        });
        let share = (expected * LEN as u64 * 8) as f64 / 100e9 / took.as_secs_f64();
        println!("all to all among {ranks}: {:.1}% of each link", 100.0 * share);
        assert!(share >= 0.5);
    }
}

#[test]
fn no_pair_starves_in_a_lasting_all_to_all_exchange() {
    let mut cluster = Cluster::default();
    let nodes: Vec<_> = (0..16).map(|_| cluster.add()).collect();
    for &from in &nodes {
        for &to in nodes.iter().filter(|&&to| to != from) {
            let ep = cluster.start_connect(from, to);
            cluster.send(from, ep, ENDLESS, 64 << 10);
        }
    }
    cluster.run_for(2 * MS);
    let counts = nodes.iter().flat_map(|&node| cluster.app(node).received.clone().into_values());
    let counts: Vec<_> = counts.collect();
    let (fewest, mean) = (counts.iter().min().unwrap(), counts.iter().sum::<u64>() / 240);
    assert!(counts.len() == 240 && mean >= 12 && 3 * fewest >= mean, "{counts:?}");
}

#[test]
fn a_computing_peer_is_probed_little_and_finds_the_window_open() {
    let (mut cluster, a, b, ep) = pair();
    cluster.send(a, ep, 1000, 4000);
    cluster.run_for(MS);
    for (round, gap) in [MS, 10 * MS, 100 * MS].repeat(3).into_iter().enumerate() {
        let probes = cluster.tx(a).counters().probes_sent;
        let (runs, window) = (cluster.runs(a), cluster.tx(a).ep_info(ep).unwrap().window);
        cluster.stall(b, gap);
        cluster.send(a, ep, 10, 4000);
        cluster.run_for(gap + MS);
        assert_eq!(cluster.app(b).messages, 1010 + 10 * round as u64);
        let counters = cluster.tx(a).counters();
        assert!(counters.probes_sent - probes <= 14 && counters.resends == 0, "{counters:?}");
        assert!(cluster.runs(a) - runs <= 80, "woken {} times", cluster.runs(a) - runs);
        assert!(cluster.tx(a).ep_info(ep).unwrap().window >= window);
    }
}

#[test]
fn scheduler_jitter_is_not_read_as_congestion() {
    let (mut cluster, a, b, ep) = pair();
    let (mut rng, mut stalled) = (fastrand::Rng::with_seed(1), Duration::ZERO);
    cluster.send(a, ep, 50_000, 4064);
    let start = cluster.now();
    while cluster.app(b).messages < 50_000 {
        let stall = rng.u32(1..300) * US;
        cluster.stall(if rng.bool() { a } else { b }, stall);
        cluster.run_for(stall + rng.u32(20..200) * US);
        stalled += stall;
        assert!(cluster.now() - start < SECOND);
    }
    let on_the_wire = 50_000 * 328 * US / 1000;
    assert!(
        cluster.now() - start <= on_the_wire + stalled,
        "{:?}",
        cluster.now() - start - stalled
    );
    assert_eq!(cluster.tx(a).counters().resends, 0);
}

#[test]
fn a_slow_consumer_holds_its_senders_back_within_its_memory() {
    const LIMIT: usize = 1 << 20;
    for keeps in [true, false] {
        let mut cluster = Cluster::default();
        let receiver =
            cluster.add_with(&settings(|it| (it.max_kept, it.max_deferred) = (LIMIT, LIMIT)));
        let senders: Vec<_> = (0..64).map(|_| cluster.add()).collect();
        let eps: Vec<_> = senders.iter().map(|&node| cluster.connect(node, receiver)).collect();
        (cluster.app(receiver).keeps, cluster.app(receiver).is_away) = (keeps, !keeps);
        senders.iter().zip(eps).for_each(|(&node, ep)| cluster.send(node, ep, 100_000, 1));
        let sent = |cluster: &mut Cluster| -> u64 {
            senders.iter().map(|&node| cluster.app(node).sent()).sum()
        };
        cluster.run_for(SECOND);
        let before = sent(&mut cluster);
        cluster.run_for(3 * TIMEOUT);
        assert!(sent(&mut cluster) == before && before < 6_400_000, "{before} were accepted");
        let usage = cluster.usage(receiver);
        assert!(usage.kept_bytes + usage.deferred_bytes <= LIMIT + LIMIT / 2, "{usage:?}");
        assert!(usage.reorder_bytes <= Settings::default().max_reorder);

        let app = cluster.app(receiver);
        (app.keeps, app.is_away, app.kept) = (false, false, Vec::new());
        cluster.iface(receiver);
        cluster.run_until(2 * SECOND, |cluster| cluster.app(receiver).messages == 6_400_000);
        assert!(senders.iter().all(|&node| cluster.app(node).failed.is_empty()));
    }
}

#[test]
fn ten_thousand_active_endpoints_share_a_short_receive_queue() {
    let mut cluster = Cluster::default();
    let receiver = cluster.add_with(&settings(|it| it.rx_queue_len = 256));
    cluster.app(receiver).cost = US / 2;
    let mut flows = Vec::new();
    for _ in 0..100 {
        let node = cluster.add();
        flows.extend((0..100).map(|_| (node, cluster.connect(node, receiver))));
    }
    flows.into_iter().for_each(|(node, ep)| cluster.send(node, ep, 10, 3000));
    // The receiver alone needs 50 ms for these.
    let most = cluster.run_until(55 * MS, |cluster| cluster.app(receiver).messages >= 95_000);
    let rest = cluster.run_until(SECOND, |cluster| cluster.app(receiver).messages == 100_000);
    println!("10 messages on each of 10,000 endpoints: 95% in {most:?}, the rest in {rest:?}");
    assert_eq!(cluster.app(receiver).received.len(), 10_000);
}
