use super::*;
use crate::link::sim::Network;
use crate::link::tester::{Tester, numbered};

fn pair(faults: Settings) -> (Network, Tester, Tester) {
    let settings =
        Settings { tx_queue_len: 4096, rx_queue_len: 4096, rx_queue_len_init: 4096, ..faults };
    let network = Network::default();
    let open = || wrap(network.attach(network.add_node(), &settings).unwrap().0, &settings);
    let (mut a, b) = (Tester::new(open()), Tester::new(open()));
    a.route(0, b.address());
    (network, a, b)
}

fn carry(faults: Settings) -> Vec<Vec<u8>> {
    let (network, mut a, mut b) = pair(faults);
    a.send(&numbered(2000, 32));
    network.advance(MAX_HOLD);
    let mut received = b.drain();
    network.advance(MAX_HOLD);
    received.extend(b.drain());
    assert_eq!(b.pool.in_use(), 0);
    received
}

#[test]
fn without_faults_the_link_is_untouched() {
    let network = Network::default();
    let (link, _) = network.attach(network.add_node(), &Settings::default()).unwrap();
    let before: *const dyn Link = &*link;
    assert!(std::ptr::addr_eq(before, &*wrap(link, &Settings::default())));
}

#[test]
fn loss_follows_the_seed() {
    let run = |fault_seed| carry(Settings { fault_loss: 0.1, fault_seed, ..Settings::default() });
    let received = run(1);
    assert!((1750..1850).contains(&received.len()) && received.is_sorted());
    assert!(received == run(1) && received != run(2));
}

#[test]
fn repeats_and_reordering_lose_nothing() {
    let mut received =
        carry(Settings { fault_duplicate: 0.1, fault_reorder: 0.1, ..Settings::default() });
    assert!((2150..2250).contains(&received.len()) && !received.is_sorted());
    received.sort();
    received.dedup();
    assert_eq!(received, numbered(2000, 32));
}

#[test]
fn a_datagram_that_nothing_overtakes_is_released_at_the_deadline() {
    let (network, mut a, mut b) = pair(Settings { fault_reorder: 1.0, ..Settings::default() });
    a.send(&numbered(1, 32));
    network.advance(MAX_HOLD);
    assert!(b.drain().is_empty());
    assert_eq!(b.link.next_deadline(), Some(network.now() + MAX_HOLD));
    network.advance(MAX_HOLD);
    assert_eq!((b.drain(), b.link.next_deadline()), (numbered(1, 32), None));
}
