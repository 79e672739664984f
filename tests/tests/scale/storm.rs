//! Thousands of peers connect at once.
//!
//! An iface holds six descriptors, so only every fourth client is a real one. The others replay
//! a real client's request, on the library's schedule, and acknowledge the reply.

use std::sync::mpsc;
use std::time::Duration;

use uct_ib_ud::Settings;
use uct_ib_ud::sim::{NodeId, Time, Verdict};
use ud_tests::cluster::{Cluster, ENDLESS, MS, SECOND, US};

const CLIENTS: usize = 4096;

struct Scripted {
    node: NodeId,
    request: Vec<u8>,
    due: Time,
    wait: Duration,
}

impl Scripted {
    fn record(cluster: &mut Cluster, server: NodeId) -> Self {
        let (node, (recorder, record)) = (cluster.add(), mpsc::channel());
        cluster.network.set_filter(move |datagram| {
            recorder.send(datagram.bytes.clone()).unwrap();
            Verdict::Drop
        });
        cluster.start_connect(node, server);
        cluster.run_for(US);
        cluster.kill(node);
        let wait = Settings::default().timer_tick;
        Self { node, request: record.try_recv().unwrap(), due: Time(0), wait }
    }
}

/// The extended ack that answers a connect reply. The layouts are in `docs/protocol.md`.
fn ack_for(reply: &[u8]) -> Vec<u8> {
    let word = |at: usize| u32::from_le_bytes(reply[at..at + 4].try_into().unwrap());
    let (ep, tag, origin) = (word(12) & 0xFF_FFFF, word(72).wrapping_add(word(76)), 0xFFFF_FF00);
    [0x01FF_FFFE, ep | 1 << 24, tag, origin, origin, 0].map(u32::to_le_bytes).concat()
}

#[test]
fn thousands_of_peers_connect_to_a_short_receive_queue_beside_established_traffic() {
    let _turn = crate::take_turn();
    let (mut cluster, mut settings) = (Cluster::default(), Settings::default());
    settings.rx_queue_len = 128;
    let server = cluster.add_with(&settings);
    let mut scripted: Vec<_> =
        (0..CLIENTS / 4 * 3).map(|_| Scripted::record(&mut cluster, server)).collect();
    let (sender, (forward, replies)) = (cluster.add(), mpsc::channel());
    cluster.network.set_filter(move |datagram| {
        if server < datagram.to && datagram.to < sender {
            forward.send((datagram.to, ack_for(datagram.bytes))).unwrap();
        }
        Verdict::Deliver
    });
    let ep = cluster.connect(sender, server);
    cluster.app(server).cost = US;
    cluster.send(sender, ep, ENDLESS, 4000);
    cluster.run_for(MS);
    let real: Vec<_> = (0..CLIENTS / 4).map(|_| cluster.add()).collect();
    for &client in &real {
        cluster.start_connect(client, server);
    }

    let (start, mut slowest, mut rng) = (cluster.now(), u64::MAX, fastrand::Rng::with_seed(1));
    while cluster.usage(server).eps <= CLIENTS || cluster.usage(server).half_open > 0 {
        let before = cluster.app(server).messages;
        for _ in 0..10 {
            for (node, ack) in replies.try_iter() {
                cluster.network.inject(node, server, &ack);
                scripted.retain(|client| client.node != node);
            }
            for client in scripted.iter_mut().filter(|client| client.due <= cluster.now()) {
                cluster.network.inject(client.node, server, &client.request);
                client.due = cluster.now() + client.wait.mul_f64(0.75 + rng.f64() / 2.0);
                client.wait *= 2;
            }
            cluster.run_for(MS / 10);
        }
        slowest = slowest.min(cluster.app(server).messages - before);
        assert!(cluster.now() - start < SECOND / 2, "{:?}", cluster.usage(server));
    }
    let (took, dropped) = (cluster.now() - start, cluster.network.statistics().receive_overflows);
    println!("connected in {took:?}, {dropped} dropped, at least {slowest} messages each ms");
    assert!(dropped > 2000 && slowest >= 500);
    assert!(real.iter().all(|&client| cluster.app(client).connected == 1));
}
