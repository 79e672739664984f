//! Input that no honest peer or user would give. The targets in `fuzz/` run the same bodies.

mod addresses;
mod live;
mod settings;

use std::iter::repeat_with;
use std::panic::catch_unwind;

use fastrand::Rng;
use uct_ib_ud::sim::Network;
use uct_ib_ud::{Iface, Rights, Settings};

/// Runs `body` on `count` inputs, and shows the one that it fails on.
fn feed(count: u64, body: fn(&[u8]), input: impl Fn(&mut Rng) -> Vec<u8>) {
    for seed in 0..count {
        let input = input(&mut Rng::with_seed(seed));
        assert!(catch_unwind(|| body(&input)).is_ok(), "on b\"{}\"", input.escape_ascii());
    }
}

fn noise(rng: &mut Rng, most: usize) -> Vec<u8> {
    let len = rng.usize(..=most);
    repeat_with(|| rng.u8(..)).take(len).collect()
}

fn mutate(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..rng.usize(..3) {
        let start = rng.usize(..=bytes.len());
        let end = (start + rng.usize(..3)).min(bytes.len());
        bytes.splice(start..end, noise(rng, 2));
    }
    bytes
}

#[test]
fn addresses_and_keys_are_refused_or_round_trip() {
    let network = Network::default();
    let mut iface =
        Iface::open_simulated(&network, network.add_node(), &Settings::default()).unwrap();
    let (address, mut tx) = (iface.address(), iface.tx());
    let ep = tx.create_ep().unwrap();
    let samples = [
        address.to_bytes(),
        address.to_string().into_bytes(),
        tx.ep_address(ep).unwrap().to_bytes(),
        tx.expose(vec![0; 8], Rights::ALL).unwrap().to_bytes(),
    ];
    feed(5000, addresses::parse, |rng| noise(rng, 48));
    feed(5000, addresses::parse, |rng| {
        let sample = rng.choice(&samples).unwrap().clone();
        mutate(rng, sample)
    });
}

#[test]
fn settings_are_refused_or_valid() {
    let words: Vec<_> = include_str!("../../../fuzz/settings.dict")
        .lines()
        .map(|line| line.trim_matches('"'))
        .collect();
    let (names, values): (Vec<_>, Vec<_>) = words.iter().partition(|word| word.ends_with('='));
    feed(3000, settings::parse, |rng| {
        let [name, number, unit] =
            [&names, &values, &values].map(|words| *rng.choice(words).unwrap());
        let unit: &str = if rng.bool() { unit } else { "" };
        let text = mutate(rng, [name, number, unit, "\n"].concat().into_bytes());
        [vec![rng.u8(..3)], text].concat()
    });
}

#[test]
fn a_live_iface_survives_forged_traffic() {
    feed(2000, live::run, |rng| noise(rng, 600));
}

#[test]
fn it_does_so_while_its_tables_grow_and_shrink_for_a_crowd() {
    feed(40, |input| live::run_in_crowd(input, 1100), |rng| noise(rng, 600));
}

#[test]
fn scripts_that_once_leaked_endpoints_leave_none() {
    live::run(include_bytes!("findings/leaked-ep.bin"));

    // The ifaces connect and are parted. Then come, in one batch, a message whose handler destroys
    // the endpoint, a close, and two resets.
    let parted = [0xc0, 0, 0, 18, 146];
    let (records, reset) = ([3, 0, 3, 0, 0, 12, 0, 0], [89, 0, 0, 10, 0, 0, 0, 0, 0]);
    live::run(&[&parted[..], &[89, 0, 0, 0, 0, 0, 0, 0], &records, &reset, &reset].concat());
}
