//! Handshakes in UCX's dialect, which has no tags to tell one connection from another.

use std::collections::BTreeSet;
use std::sync::mpsc;

use uct_ib_ud::sim::{NodeId, Verdict};
use uct_ib_ud::{Dialect, Failure, Settings, Token};
use ud_tests::cluster::{Cluster, MS, SECOND};

use crate::{TIMEOUT, note, notes, results, settings};

fn speaking(dialect: Dialect) -> Settings {
    settings(|settings| settings.dialect = dialect)
}

fn abandon_connect(cluster: &mut Cluster, from: NodeId, to: NodeId) {
    let ep = cluster.start_connect(from, to);
    cluster.tx(from).destroy(ep);
}

/// The id that a connect request or reply gives for its sender.
fn named_endpoint(datagram: &[u8]) -> Option<[u8; 3]> {
    match *datagram {
        [_, _, _, 0x20 | 0x22, _, _, _, _, 1, ..] => datagram[15..].first_chunk().copied(),
        [_, _, _, 0x20 | 0x22, _, _, _, _, 2, ..] => datagram[12..].first_chunk().copied(),
        _ => None,
    }
}

/// UCX aborts if a request and a reply for one connection name different endpoints.
#[test]
fn a_connect_that_crosses_an_abandoned_one_is_shown_one_endpoint() {
    // If the abandoned request arrives in time, the two connects are one connection.
    let cases = [
        (Verdict::Deliver, Err(Failure::Timeout)),
        (Verdict::Delay(50 * MS), Ok(0)),
        (Verdict::Drop, Ok(0)),
    ];
    for dialect in [Dialect::Stock, Dialect::Extended] {
        for (fate, result) in cases {
            let mut cluster = Cluster::default();
            let [quitter, stock] =
                [dialect, Dialect::Stock].map(|d| cluster.add_with(&speaking(d)));
            let ((names, named), mut fate_of_request) = (mpsc::channel(), Some(fate));
            cluster.network.set_filter(move |datagram| {
                if datagram.from != quitter {
                    return Verdict::Deliver;
                }
                names.send(named_endpoint(datagram.bytes)).unwrap();
                fate_of_request.take().unwrap_or(Verdict::Deliver)
            });
            abandon_connect(&mut cluster, quitter, stock);
            let ep = cluster.start_connect(stock, quitter);
            cluster.run_for(SECOND);
            note(&mut cluster, stock, ep, b"hello");
            cluster.run_for(TIMEOUT + SECOND);
            let ids: BTreeSet<_> = named.try_iter().flatten().collect();
            assert_eq!(ids.len(), 1, "{dialect:?}, {fate:?}");
            assert_eq!(results(&mut cluster, stock), [result], "{dialect:?}, {fate:?}");
        }
    }
}

#[test]
fn two_abandoned_connects_that_cross_leave_nothing_behind() {
    let mut cluster = Cluster::default();
    let [a, b] = [(); 2].map(|()| cluster.add_with(&speaking(Dialect::Stock)));
    for (from, to) in [(a, b), (b, a), (a, a)] {
        abandon_connect(&mut cluster, from, to);
    }
    cluster.run_for(Settings::default().linger_timeout + 3 * TIMEOUT);
    assert_eq!([a, b].map(|node| cluster.usage(node).eps), [0; 2]);
}

/// An extended reply has UCX's header, with the PSN that a first message has too.
#[test]
fn a_late_extended_reply_does_not_stand_in_for_a_stock_message() {
    let mut cluster = Cluster::default();
    let nodes @ [a, b] = [cluster.add(), cluster.add()];
    let (recorder, record) = mpsc::channel();
    cluster.network.set_filter(move |datagram| {
        if datagram.from == b {
            recorder.send(datagram.bytes.clone()).unwrap();
        }
        Verdict::Deliver
    });
    let earlier = cluster.connect(a, b);
    cluster.tx(a).destroy(earlier);
    cluster.run_for(SECOND);

    let eps = nodes.map(|node| cluster.tx(node).create_stock_ep().unwrap());
    assert_eq!(eps.map(|ep| ep.index()), [earlier.index(); 2], "the ids are used again");
    for (this, that) in [(0, 1), (1, 0)] {
        let address = cluster.tx(nodes[that]).ep_address(eps[that]).unwrap();
        cluster.tx(nodes[this]).connect_to_ep(eps[this], &address).unwrap();
    }
    cluster.network.inject(b, a, &record.try_recv().unwrap());
    cluster.run_for(MS);
    note(&mut cluster, b, eps[1], b"first");
    cluster.run_for(SECOND);
    assert_eq!(notes(&mut cluster, a), [b"first"]);
}

#[test]
fn a_close_that_waits_for_a_buffer_does_not_time_out_while_the_peer_answers() {
    let (mut cluster, mut settings) = (Cluster::default(), speaking(Dialect::Stock));
    settings.tx_max_bufs = 16;
    let (a, b) = (cluster.add_with(&settings), cluster.add());
    let [first, second, patient] = [(); 3].map(|()| cluster.connect(a, b));
    cluster.run_for(MS);
    // The first two get no answers, so each in turn holds the buffers for a whole timeout.
    cluster.network.set_filter(|datagram| match datagram.bytes[0] {
        0 | 1 => Verdict::Drop,
        _ => Verdict::Deliver,
    });
    for ep in [first, second, patient] {
        (0..20).for_each(|_| note(&mut cluster, a, ep, b"waits"));
    }
    cluster.tx(a).close(patient, 3 * TIMEOUT, Token(1)).unwrap();
    let took = cluster.run_until(3 * TIMEOUT, |cluster| cluster.app(a).done.len() == 61);
    assert_eq!((results(&mut cluster, a)[60], notes(&mut cluster, b).len()), (Ok(0), 20));
    assert!(took > TIMEOUT * 3 / 2);
}
