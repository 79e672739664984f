//! Real ifaces on a simulated network, driven from one seed and judged by an independent oracle.
//!
//! `UD_SIM_SEEDS=0..100000` widens the search. `UD_SIM_SEEDS=17` replays one schedule, and with
//! `--nocapture` shows every call, event and datagram of it.

mod access;
mod app;
mod connections;
mod faults;
mod ledger;
#[allow(unsafe_code)]
mod memory;
mod node;
mod plan;
mod spells;
mod traffic;
mod verdict;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use plan::Plan;
use uct_ib_ud::Dialect;
use world::World;

/// The search stops after this many, since they are likely to have one cause.
const MOST_FAILURES: usize = 20;

fn seeds(quick: u64) -> Range<u64> {
    let Ok(text) = std::env::var("UD_SIM_SEEDS") else { return 0..quick };
    let number = |text: &str| text.parse::<u64>().expect("UD_SIM_SEEDS is N or FROM..TO");
    match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    }
}

fn search(seeds: Range<u64>, plan: fn(u64) -> Plan) {
    let is_traced = seeds.end - seeds.start == 1;
    let fails = |&seed: &u64| {
        let has_failed = catch_unwind(|| World::new(plan(seed), is_traced).run()).is_err();
        if has_failed {
            eprintln!("replay with UD_SIM_SEEDS={seed}");
        }
        has_failed
    };
    let failed: Vec<_> = seeds.filter(fails).take(MOST_FAILURES).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn random_schedules_keep_every_promise() {
    search(seeds(600), Plan::random);
}

#[test]
fn long_streams_survive_the_wrap_of_16_bit_numbers() {
    search(seeds(4), |seed| {
        Plan::long_stream(seed, [Dialect::Stock, Dialect::Extended][seed as usize % 2])
    });
}

#[test]
fn a_seed_replays_exactly() {
    for seed in seeds(100) {
        let [first, second] = [(); 2].map(|()| World::new(Plan::random(seed), false).run());
        assert_eq!(first, second, "seed {seed}");
    }
}
