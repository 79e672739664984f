use super::*;
use crate::link::tester::{Tester, numbered};
use crate::link::{LinkEvent, Ticket};

const LONG: Duration = Duration::from_secs(1);

fn roomy() -> Settings {
    Settings {
        tx_queue_len: 4096,
        rx_queue_len: 4096,
        rx_queue_len_init: 4096,
        ..Settings::default()
    }
}

fn open(network: &Network, node: NodeId, settings: &Settings) -> Tester {
    Tester::new(network.attach(node, settings).unwrap().0)
}

/// Nodes 1 and 2, each with route 0 to the other.
fn pair(config: Config, settings: &Settings) -> (Network, Tester, Tester) {
    let network = Network::new(config);
    let [mut a, mut b] = [(); 2].map(|()| open(&network, network.add_node(), settings));
    a.route(0, b.address());
    b.route(0, a.address());
    (network, a, b)
}

fn carry(network: &Network, from: &mut Tester, to: &mut Tester, sent: &[Vec<u8>]) -> Vec<Vec<u8>> {
    assert_eq!(from.send(sent), sent.len());
    network.advance(LONG);
    to.drain()
}

#[test]
fn a_datagram_takes_two_serialisations_and_the_delay() {
    let (network, mut a, mut b) = pair(Config::default(), &roomy());
    a.send(&numbered(1, 1250));
    assert_eq!((a.link.completed(), network.next_event()), (Ticket(0), Some(Time(100))));
    network.advance_to(Time(100));
    assert_eq!(a.link.completed(), Ticket(1));
    network.advance_to(Time(5199));
    assert!(b.drain().is_empty());
    network.advance_to(Time(5230));
    let arrivals = b.poll();
    assert_eq!(arrivals.waited, Some(Duration::from_nanos(30)));
    assert!(arrivals.datagrams[0].source.may_be(b.route(1, a.address()).source));
    assert_eq!(network.next_event(), None);
}

#[test]
fn queues_hold_what_the_settings_say() {
    let settings = Settings { tx_queue_len: 8, rx_queue_len: 6, rx_queue_len_init: 2, ..roomy() };
    let (network, mut a, mut b) = pair(Config::default(), &settings);
    assert_eq!(a.send(&numbered(10, 64)), 8);
    network.advance(LONG);
    assert_eq!(b.drain(), numbered(2, 64));
    b.link.enable_receive();
    assert_eq!(carry(&network, &mut a, &mut b, &numbered(8, 64)), numbered(6, 64));
    assert_eq!(network.statistics().receive_overflows, 8);
}

#[test]
fn an_incast_overflows_the_switch_port() {
    let (network, mut a, mut b) =
        pair(Config { queue_bytes: 12_500, ..Config::default() }, &roomy());
    let mut c = open(&network, network.add_node(), &roomy());
    c.route(0, b.address());
    c.send(&numbered(100, 1250));
    assert_eq!(carry(&network, &mut a, &mut b, &numbered(100, 1250)).len(), 110);
    assert_eq!(network.statistics().switch_overflows, 90);
    assert_eq!(network.statistics().max_queueing, Duration::from_micros(1));
}

#[test]
fn the_seed_decides_the_impairments() {
    let run = |seed| {
        let (network, mut a, mut b) = pair(Config { seed, ..Config::default() }, &roomy());
        network.set_impairments(Impairments {
            loss: 0.05,
            burst: 0.01,
            duplicate: 0.05,
            reorder: 0.05,
            long_delay: 0.01,
            ..Impairments::default()
        });
        (carry(&network, &mut a, &mut b, &numbered(2000, 64)), network.statistics())
    };
    let (received, counts) = run(1);
    assert!(received == run(1).0 && received != run(2).0 && !received.is_sorted());
    assert!((150..450).contains(&counts.lost) && (50..130).contains(&counts.duplicated));
    assert_eq!(received.len() as u64, 2000 - counts.lost + counts.duplicated);
}

#[test]
fn partitions_cuts_and_the_path_mtu_lose_datagrams() {
    let (network, mut a, mut b) = pair(Config::default(), &roomy());
    let one = numbered(1, 1000);
    let mut passes = || {
        [carry(&network, &mut a, &mut b, &one) == one, carry(&network, &mut b, &mut a, &one) == one]
    };
    network.partition(&[NodeId(1)]);
    assert_eq!(passes(), [false, false]);
    network.heal();
    network.cut(NodeId(1), NodeId(2));
    assert_eq!(passes(), [false, true]);
    network.heal();
    for (path_mtu, fits) in [(999, false), (1000, true)] {
        network.set_impairments(Impairments { path_mtu: Some(path_mtu), ..Default::default() });
        assert_eq!(passes(), [fits; 2]);
    }
}

#[test]
fn a_filter_changes_drops_repeats_and_delays() {
    let (network, mut a, mut b) = pair(Config::default(), &roomy());
    network.set_filter(|datagram| {
        datagram.bytes.push(9);
        match datagram.bytes[0] {
            0 => Verdict::Delay(Duration::from_millis(1)),
            1 => Verdict::Drop,
            2 => Verdict::Duplicate,
            _ => Verdict::Deliver,
        }
    });
    network.inject(NodeId(7), NodeId(2), &[1, 1]);
    network.inject(NodeId(7), NodeId(2), &[0; 4097]);
    let received = carry(&network, &mut a, &mut b, &[vec![0], vec![1], vec![2], vec![3]]);
    assert_eq!(received, [[1, 1], [2, 9], [2, 9], [3, 9], [0, 9]]);
}

#[test]
fn a_reopened_node_forgets_its_queues_but_gets_what_was_under_way() {
    let (network, mut a, mut b) = pair(Config::default(), &roomy());
    assert!(network.attach(NodeId(1), &roomy()).is_err());
    assert!(network.attach(NodeId(3), &roomy()).is_err());
    a.send(&numbered(4, 64));
    b.send(&numbered(1, 64));
    drop(a);
    let seed = || network.attach(NodeId(1), &roomy()).unwrap().1;
    assert_ne!(seed(), seed());
    let mut a = open(&network, NodeId(1), &roomy());
    network.advance(LONG);
    assert_eq!((a.drain().len(), b.drain().len(), a.link.completed()), (1, 0, Ticket(0)));
}

#[test]
fn a_port_that_is_down_is_silent() {
    let (network, mut a, mut b) = pair(Config::default(), &roomy());
    for (event, count) in [(DeviceEvent::PortDown, 0), (DeviceEvent::PortUp, 1)] {
        network.device_event(NodeId(2), event);
        let mut events = Vec::new();
        b.link.poll_events(&mut events);
        assert!(matches!(events[..], [LinkEvent::Device(seen)] if seen == event));
        assert_eq!(carry(&network, &mut a, &mut b, &numbered(1, 8)).len(), count);
        assert_eq!(carry(&network, &mut b, &mut a, &numbered(1, 8)).len(), count);
    }
}

#[test]
fn only_busy_nodes_are_ready_among_very_many() {
    let (network, mut a, mut b) = pair(Config::default(), &roomy());
    let _idle: Vec<_> =
        (0..100_000).map(|_| network.attach(network.add_node(), &roomy()).unwrap()).collect();
    a.route(1, NodeId(500_000).address());
    a.send_to(&[(1, vec![1])]);
    a.send(&numbered(20, 8));
    network.advance(LONG);
    let ready = || {
        let mut nodes = Vec::new();
        network.take_ready(&mut nodes);
        nodes
    };
    assert_eq!(ready(), [NodeId(1), NodeId(2)]);
    assert_eq!((b.poll().datagrams.len(), ready()), (16, vec![NodeId(2)]));
    assert_eq!((b.poll().datagrams.len(), ready()), (4, vec![]));
    assert_eq!(network.statistics().unreachable, 1);
}
