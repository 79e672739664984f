//! Paths that are lossy, long, slow or disordered, and hosts that stall.

use std::time::Duration;

use uct_ib_ud::sim::{Config, Impairments, Verdict};
use uct_ib_ud::{Dialect, Settings};
use ud_tests::cluster::{MS, SECOND, US};

use crate::{FULL, Incast, jain};

fn impaired(impairments: Impairments) -> Incast {
    let incast = Incast::new(Config::default(), 1);
    incast.cluster.network.set_impairments(impairments);
    incast.flood()
}

fn loss(loss: f64) -> Impairments {
    Impairments { loss, ..Impairments::default() }
}

#[test]
fn a_flow_opens_in_a_few_round_trips() {
    for (round_trip, rounds) in [(10 * US, 4), (100 * US, 7)] {
        let mut incast =
            Incast::new(Config { delay: round_trip / 2, ..Config::default() }, 1).flood();
        incast.cluster.run_for(rounds * round_trip);
        let name = format!("after {rounds} round trips of {round_trip:?}");
        assert!(incast.measure(&name, 4 * round_trip).goodput >= 0.9);
    }
}

#[test]
fn random_loss_does_not_close_the_window() {
    for (share, least) in [(0.0, 0.98), (0.001, 0.95), (0.01, 0.8), (0.05, 0.6)] {
        let figures = impaired(loss(share)).measure(&format!("{}% loss", 100.0 * share), 10 * MS);
        assert!(figures.goodput >= least && figures.resends <= 1.5 * share);
    }
}

#[test]
fn reordering_causes_few_needless_resends() {
    for (reorder, max_reorder_delay) in [(0.01, 5 * US), (0.2, 5 * US), (0.01, 30 * US)] {
        let mut incast = impaired(Impairments { reorder, max_reorder_delay, ..loss(0.0) });
        let name = format!("{}% delayed by up to {max_reorder_delay:?}", 100.0 * reorder);
        let figures = incast.measure(&name, 10 * MS);
        assert!(figures.goodput >= 0.9 && figures.resends < 0.002);
    }
}

#[test]
fn the_stock_dialect_survives_loss() {
    let mut settings = Settings::default();
    settings.dialect = Dialect::Stock;
    let mut incast = Incast::with_settings(Config::default(), 1, &settings).flood();
    incast.cluster.network.set_impairments(loss(0.02));
    let figures = incast.measure("stock dialect, 2% loss", 50 * MS);
    assert!(figures.goodput >= 0.2 && figures.resends < 0.5);
}

#[test]
fn compute_gaps_cause_no_resends() {
    let mut incast = Incast::new(Config::default(), 1);
    let ((sender, ep), receiver) = (incast.senders[0], incast.receiver);
    let mut sent = 0;
    for (gap, node) in
        [1, 3, 10, 30, 100].into_iter().flat_map(|gap| [(gap, sender), (gap, receiver)])
    {
        incast.cluster.send(sender, ep, 2000, FULL);
        sent += 2000;
        incast.cluster.run_for(200 * US);
        incast.cluster.stall(node, gap * MS);
        let took =
            incast.cluster.run_until(SECOND, |cluster| cluster.app(receiver).messages == sent);
        assert!(took < gap * MS + 600 * US, "{took:?} with a gap of {gap} ms at {node:?}");
    }
    assert_eq!(incast.resends(), 0);
}

#[test]
fn host_stalls_cost_no_more_than_themselves() {
    for stall in [20 * US, 100 * US, 2 * MS] {
        let mut incast = Incast::new(Config::default(), 1).flood();
        let nodes = [incast.senders[0].0, incast.receiver];
        let figures = incast.measure_during(&format!("stalls of {stall:?}"), |cluster| {
            for node in nodes.repeat(10) {
                cluster.stall(node, stall);
                cluster.run_for(stall + 400 * US);
            }
        });
        let running = (400 * US).div_duration_f64(stall + 400 * US);
        assert!(figures.goodput >= 0.95 * running && figures.resends == 0.0);
    }
}

#[test]
fn a_slow_link_does_not_collapse() {
    let config = Config { bits_per_second: 100_000_000, delay: 500 * US, ..Config::default() };
    for senders in [1, 8] {
        let mut incast = Incast::new(config, senders).flood();
        let figures = incast.measure(&format!("{senders} senders, 100 Mb/s, 1 ms"), 5 * SECOND);
        assert!(figures.goodput >= 0.9 && figures.resends < 0.02 && jain(&figures.shares) >= 0.95);
    }
}

#[test]
fn a_path_that_becomes_longer_is_filled_again() {
    let mut incast = Incast::new(Config::default(), 1).flood();
    incast.cluster.run_for(MS);
    incast.cluster.network.set_filter(|_| Verdict::Delay(100 * US));
    incast.cluster.run_for(10 * MS);
    let (receiver, before) = (incast.receiver, incast.cluster.app(incast.receiver).messages);
    let took = incast
        .cluster
        .run_until(SECOND, |cluster| cluster.app(receiver).messages > before + 20_000);
    println!("a detour is taken for a queue for {took:?}");
    assert!(incast.measure("after a detour of 200 us", 5 * MS).goodput >= 0.85);
}

/// As between two processes of one host, where the whole round trip is the receiver's queue.
#[test]
fn a_receiver_that_is_the_bottleneck_is_kept_busy() {
    let delay = Duration::from_nanos(150);
    let config = Config { bits_per_second: 1_000_000_000_000, delay, ..Config::default() };
    for (nanos, share) in [(200, 0.0), (200, 0.01), (1500, 0.0), (1500, 0.01), (20_000, 0.01)] {
        let (mut incast, cost) = (Incast::new(config, 1).flood(), Duration::from_nanos(nanos));
        incast.cluster.app(incast.receiver).cost = cost;
        incast.cluster.network.set_impairments(loss(share));
        incast.cluster.run_for(20_000 * cost);
        let busy = incast.cluster.app(incast.receiver).messages as f64 / 20_000.0;
        println!("{cost:?} a message, {}% loss: busy {:.1}%", 100.0 * share, 100.0 * busy);
        assert!(busy >= 0.9);
    }
}
