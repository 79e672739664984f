//! Several flows at one bottleneck.

use std::time::Duration;

use uct_ib_ud::sim::{Config, Impairments};
use ud_tests::cluster::{ENDLESS, MS};

use crate::{FULL, Incast, jain};

/// Measured from the first datagram, so the opening burst counts.
fn incast(senders: usize, millis: u32) {
    let mut incast = Incast::new(Config::default(), senders).flood();
    let figures = incast.measure(&format!("{senders} senders"), millis * MS);
    assert!(figures.goodput >= 0.9 && figures.resends < 0.02 && jain(&figures.shares) >= 0.95);
}

#[test]
fn a_few_senders_share_the_link() {
    [2, 3, 4, 8].into_iter().for_each(|senders| incast(senders, 20));
}

#[test]
fn dozens_of_senders_share_the_link() {
    [16, 32, 64].into_iter().for_each(|senders| incast(senders, 30));
}

#[test]
fn hundreds_of_senders_share_the_link() {
    incast(128, 50);
    incast(256, 100);
}

#[test]
fn a_flow_that_joins_behind_a_queue_gets_a_fair_share() {
    for incumbents in [1, 4, 16] {
        let mut incast = Incast::new(Config::default(), incumbents).flood();
        incast.cluster.run_for(3 * MS);
        let late = incast.cluster.add();
        let ep = incast.cluster.connect(late, incast.receiver);
        incast.cluster.send(late, ep, ENDLESS, FULL);
        incast.cluster.run_for(5 * MS);
        let figures = incast.measure(&format!("one joins {incumbents}"), 15 * MS);
        let fair = figures.shares.iter().sum::<u64>() as f64 / (incumbents + 1) as f64;
        let share = figures.shares[incumbents] as f64 / fair;
        println!("  it gets {share:.2} of an equal share");
        assert!(figures.goodput >= 0.9 && (0.7..1.4).contains(&share));
    }
}

#[test]
fn a_flow_takes_up_what_others_leave() {
    let mut incast = Incast::new(Config::default(), 32).flood();
    incast.cluster.run_for(3 * MS);
    incast.senders.drain(1..).for_each(|(node, _)| incast.cluster.kill(node));
    assert!(incast.measure("the 2 ms after 31 of 32 leave", 2 * MS).goodput >= 0.85);
}

#[test]
fn a_thousand_endpoints_to_one_peer_take_one_share_and_none_starves() {
    let mut incast = Incast::new(Config::default(), 2);
    let (crowded, receiver) = (incast.senders[1].0, incast.receiver);
    let eps: Vec<_> = (1..1000).map(|_| incast.cluster.connect(crowded, receiver)).collect();
    let mut incast = incast.flood();
    eps.into_iter().for_each(|ep| incast.cluster.send(crowded, ep, ENDLESS, FULL));
    incast.cluster.run_for(10 * MS);
    let figures = incast.measure("1 endpoint beside 1000", 40 * MS);
    let (lone, crowd) = (figures.shares[0], &figures.shares[1..]);
    let peers = [lone, crowd.iter().sum()];
    println!("  by peer {peers:?}, Jain index among the 1000: {:.3}", jain(crowd));
    assert!(figures.goodput >= 0.9 && jain(&peers) >= 0.95);
    assert!(crowd.len() == 1000 && !crowd.contains(&0) && jain(crowd) >= 0.95);
}

#[test]
fn a_shallow_queue_does_not_collapse() {
    for senders in [2, 8, 32] {
        let config = Config { queue_bytes: 64 << 10, ..Config::default() };
        let mut incast = Incast::new(config, senders).flood();
        // With exactly equal clocks, one flow's datagrams take every place that comes free.
        let max_reorder_delay = Duration::from_nanos(300);
        let jitter = Impairments { reorder: 1.0, max_reorder_delay, ..Impairments::default() };
        incast.cluster.network.set_impairments(jitter);
        let figures = incast.measure(&format!("{senders} senders, 64 KiB queue"), 15 * MS);
        let equal = figures.shares.iter().sum::<u64>() / senders as u64;
        let least = *figures.shares.iter().min().unwrap() as f64 / equal as f64;
        println!("  the least is {least:.2} of an equal share");
        assert!(figures.goodput >= 0.9 && figures.resends < 0.2);
        assert!(least > 0.0 && jain(&figures.shares) >= 0.6);
    }
}
