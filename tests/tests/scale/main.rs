//! What very many endpoints and peers cost. `benches/scale.rs` measures the full sizes.

mod crowd;
mod mixed;
mod storm;

use std::alloc::System;
use std::sync::{Mutex, MutexGuard, PoisonError};

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use uct_ib_ud::Flush;
use ud_tests::cluster::{Population, SECOND};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// The allocator counts for the whole process, so the tests take turns.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn heap() -> f64 {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated as f64 - stats.bytes_deallocated as f64
}

/// The heap that each further peer with `eps` endpoints takes. Tables grow by doubling, so this
/// goes from `peers` to twice as many, which leaves them as full as they were.
fn bytes_for_each_peer(peers: usize, eps: usize) -> f64 {
    let mut population = Population::new(2 * peers);
    let [half, whole] = [(); 2].map(|()| {
        (0..peers).for_each(|_| population.add_peer(eps));
        population.settle();
        heap()
    });
    (whole - half) / peers as f64
}

#[test]
fn idle_endpoints_and_peers_stay_small() {
    let _turn = take_turn();
    // A million divided by powers of two, so that the tables are as full as at a million.
    let ep = bytes_for_each_peer(1, 62_500) / 62_500.0;
    let peer = bytes_for_each_peer(3906, 1) - ep;
    println!("{ep:.1} bytes an endpoint, {peer:.1} a peer");
    assert!(ep <= 132.0 && peer <= 256.0);
}

#[test]
fn idle_endpoints_need_no_attention() {
    let _turn = take_turn();
    let mut population = Population::new(1);
    population.add_peer(20_000);
    population.settle();
    let Population { cluster, hub, .. } = &mut population;
    let runs = cluster.runs(*hub);
    cluster.run_for(3600 * SECOND);
    assert!(cluster.runs(*hub) - runs <= 2);
    assert_eq!(cluster.tx(*hub).flush_all(), Flush::Done);
}
