//! Resident memory, and the time of common calls, against the number of idle endpoints.
//!
//! Run it with `cargo bench -p ud-tests --bench scale`. It uses the simulated network, whose own
//! work is part of each time, and the same in every row.

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use uct_ib_ud::sim::Network;
use uct_ib_ud::{Ep, Iface, Message, Settings, Tx};
use ud_tests::cluster::{NOTE, Population, US};

const EPS_A_PEER: usize = 10_000;
const PEERS: usize = 100_000;

fn main() {
    // Each part has a process of its own, so that it cannot reuse what another has freed.
    match env::args().nth(1).as_deref() {
        Some("endpoints") => endpoints(),
        Some("peers") => peers(),
        _ => ["endpoints", "peers"].into_iter().for_each(|part| {
            let status = Command::new(env::current_exe().unwrap()).arg(part).status().unwrap();
            assert!(status.success());
        }),
    }
}

fn endpoints() {
    println!("| Idle endpoints | Resident | Each | Idle progress | `flush_all` | Ping-pong |");
    println!("|---:|---:|---:|---:|---:|---:|");
    let mut population = Population::new(200);
    let (node, network) = (population.cluster.add_vacant(), population.cluster.network.clone());
    let mut echo = Iface::open_simulated(&network, node, &Settings::default()).unwrap();
    let ep = population.cluster.start_connect(population.hub, node);
    let (mut eps, mut empty) = (0, None);
    for wanted in [1, 1000, 100_000, 1_000_000] {
        while eps < wanted {
            let more = (wanted - eps).min(EPS_A_PEER);
            population.add_peer(more);
            eps += more;
        }
        let hub = population.cluster.iface(population.hub);
        let ping_pong = time(20_000, || ping_pong(&network, hub, ep, &mut echo));
        // The last ack, without which the endpoint would not fall idle.
        for _ in 0..10 {
            network.advance(10 * US);
            hub.progress(&mut ());
            echo.progress(&mut ());
        }
        population.settle();
        let hub = population.cluster.iface(population.hub);
        let progress = time(200_000, || hub.progress(&mut ()));
        let flush = time(200_000, || hub.tx().flush_all());
        let bytes = resident();
        let grown = bytes - *empty.get_or_insert(bytes);
        println!(
            "| {eps} | {:.1} MiB | {:.1} B | {progress:?} | {flush:?} | {ping_pong:?} |",
            grown / f64::from(1 << 20),
            grown / eps as f64
        );
    }
}

fn peers() {
    let mut population = Population::new(PEERS + 1);
    population.add_peer(1);
    let before = resident();
    (0..PEERS).for_each(|_| population.add_peer(1));
    population.settle();
    let each = (resident() - before) / PEERS as f64;
    println!("\n{PEERS} peers: {each:.1} resident bytes for each peer and its one endpoint");
}

fn ping_pong(network: &Network, hub: &mut Iface, ep: Ep, echo: &mut Iface) {
    let (mut is_sent, mut is_back) = (false, false);
    while !is_back {
        is_sent = is_sent || hub.tx().am_short(ep, NOTE, &[0; 8]).is_ok();
        network.advance(6 * US);
        echo.progress(&mut |tx: &mut Tx<'_>, message: Message<'_>| {
            tx.am_short(message.ep(), NOTE, message.data()).unwrap();
        });
        network.advance(6 * US);
        hub.progress(&mut |_: &mut Tx<'_>, _: Message<'_>| is_back = true);
    }
}

/// The time of one call, in the quickest of several rounds.
fn time<T>(calls: u32, mut call: impl FnMut() -> T) -> Duration {
    const ROUNDS: u32 = 20;
    let round = |_| {
        let start = Instant::now();
        (0..calls / ROUNDS).for_each(|_| drop(black_box(call())));
        start.elapsed() / (calls / ROUNDS)
    };
    (0..ROUNDS).map(round).min().unwrap()
}

fn resident() -> f64 {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = rollup.lines().find(|line| line.starts_with("Rss:")).unwrap();
    1024.0 * line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap()
}
