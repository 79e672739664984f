//! Each limit refuses at once and says why, or holds the sender back and loses nothing.

use uct_ib_ud::sim::{Impairments, NodeId, Verdict};
use uct_ib_ud::{
    Dialect, Ep, Error, Event, Failure, Listen, Refusal, Rights, SendError, ServiceId, Settings,
    Token, Usage,
};
use ud_tests::cluster::{Cluster, MS, NOTE, SECOND};

fn settings(change: impl FnOnce(&mut Settings)) -> Settings {
    let mut settings = Settings::default();
    change(&mut settings);
    settings
}

/// Senders with default settings, connected to a receiver with a changed one.
struct Fan {
    cluster: Cluster,
    receiver: NodeId,
    senders: Vec<(NodeId, Ep)>,
}

impl Fan {
    fn new(senders: usize, change: impl FnOnce(&mut Settings)) -> Self {
        let mut cluster = Cluster::default();
        let receiver = cluster.add_with(&settings(change));
        let add = |_| {
            let sender = cluster.add();
            (sender, cluster.connect(sender, receiver))
        };
        Self { senders: (0..senders).map(add).collect(), cluster, receiver }
    }

    fn send(&mut self, count: u64, len: usize) {
        self.senders.iter().for_each(|&(node, ep)| self.cluster.send(node, ep, count, len));
    }

    /// Runs until the receiver has `messages`, and returns the most that `gauge` has shown there.
    #[track_caller]
    fn peak_until(&mut self, messages: u64, gauge: impl Fn(Usage) -> usize) -> usize {
        let mut peak = 0;
        self.cluster.run_until(5 * SECOND, |cluster| {
            peak = peak.max(gauge(cluster.usage(self.receiver)));
            cluster.app(self.receiver).messages == messages
        });
        peak
    }
}

#[test]
fn an_endpoint_beyond_the_limit_is_refused_with_the_setting_to_raise() {
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add_with(&settings(|it| it.max_num_eps = 3)), cluster.add());
    let eps = [(); 3].map(|()| cluster.connect(a, b));
    for refused in [cluster.tx(a).connect(&b.address()), cluster.tx(a).create_ep()] {
        let error = refused.unwrap_err();
        assert!(matches!(error, Error::Limit { limit: 3, .. }));
        assert!(error.to_string().contains("UCX_MAX_NUM_EPS"));
    }
    cluster.tx(a).destroy(eps[0]);
    cluster.run_for(MS);
    cluster.connect(a, b);
}

#[test]
fn a_connect_to_a_full_iface_is_refused_at_once_unless_it_is_stock() {
    let Fan { mut cluster, receiver, senders } = Fan::new(3, |it| it.max_num_eps = 3);
    let (late, stock) =
        (cluster.add(), cluster.add_with(&settings(|it| it.dialect = Dialect::Stock)));
    let [refused, _] = [late, stock].map(|node| cluster.start_connect(node, receiver));
    cluster.run_until(MS, |cluster| !cluster.app(late).failed.is_empty());
    assert_eq!(cluster.app(late).failed[0].cause, Failure::PeerFull);
    cluster.tx(late).destroy(refused);
    cluster.run_for(100 * MS);
    assert_eq!([late, stock, receiver].map(|node| cluster.usage(node).eps), [0, 1, 3]);
    assert!(cluster.tx(receiver).counters().drops.over_limit > 1);
    cluster.tx(senders[0].0).destroy(senders[0].1);
    cluster.run_until(SECOND, |cluster| cluster.app(stock).connected == 1);
}

#[test]
fn half_open_connections_are_bounded_and_expire() {
    let mut fan = Fan::new(1, |it| it.max_half_open = 8);
    let (receiver, established) = (fan.receiver, fan.senders[0].0);
    let deaf = move |to| to != receiver && to != established;
    fan.cluster
        .network
        .set_filter(move |it| if deaf(it.to) { Verdict::Drop } else { Verdict::Deliver });
    let clients: Vec<_> = (0..50).map(|_| fan.cluster.add()).collect();
    for &client in &clients {
        fan.cluster.start_connect(client, receiver);
    }
    fan.send(1000, 4000);
    assert_eq!(fan.peak_until(1000, |usage| usage.half_open), 8);
    let usage = fan.cluster.usage(receiver);
    assert_eq!((usage.eps, usage.peers), (9, 9));
    clients.into_iter().for_each(|client| fan.cluster.kill(client));
    fan.cluster.run_for(40 * SECOND);
    let usage = fan.cluster.usage(receiver);
    assert_eq!((usage.half_open, usage.eps, usage.peers), (0, 1, 1));
}

#[test]
fn a_message_beyond_either_ends_limit_is_refused_and_the_endpoint_lives() {
    const LIMIT: usize = 10_000;
    let mut cluster = Cluster::default();
    let (strict, lax) =
        (cluster.add_with(&settings(|it| it.max_message_size = LIMIT)), cluster.add());
    let long = vec![0; LIMIT + 1];
    // Before the handshake the peer's limit is unknown, so the operation itself fails.
    let from_lax = cluster.start_connect(lax, strict);
    cluster.tx(lax).am_zcopy(from_lax, NOTE, &[], long.clone().into(), Token(0)).unwrap();
    cluster.run_for(MS);
    assert_eq!(cluster.app(lax).done[0].result, Err(Failure::TooLarge));
    for (from, ep, to) in [(lax, from_lax, strict), (strict, cluster.connect(strict, lax), lax)] {
        let refusal = SendError::TooLarge { len: LIMIT + 1, limit: LIMIT };
        assert_eq!(cluster.tx(from).am_short(ep, NOTE, &long), Err(refusal));
        cluster.send(from, ep, 1, LIMIT);
        cluster.run_until(MS, |cluster| cluster.app(to).messages == 1);
    }
}

#[test]
fn large_messages_take_turns_at_the_reassembly_space() {
    const LEN: usize = 400_000;
    // One message may always proceed, even if the limit is less.
    for (limit, at_once) in [(1 << 20, 2), (1000, 1)] {
        let mut fan = Fan::new(16, |it| it.max_reassembly = limit);
        fan.send(4, LEN);
        assert_eq!(fan.peak_until(64, |usage| usage.reassembly_bytes), at_once * LEN);
    }
}

#[test]
fn datagrams_beyond_the_reorder_space_are_sent_again() {
    for limit in [0, 20_000] {
        let mut fan = Fan::new(4, |it| it.max_reorder = limit);
        fan.cluster.network.set_impairments(Impairments { loss: 0.02, ..Default::default() });
        fan.send(1000, 4000);
        assert!(fan.peak_until(4000, |usage| usage.reorder_bytes) <= limit);
        assert!(fan.cluster.tx(fan.receiver).counters().drops.out_of_order > 0);
    }
}

/// The limits on what the application has yet to take or give back are checked between batches.
const BATCH: usize = 16 * 4200;

#[test]
fn deferred_messages_stop_the_senders_until_the_application_polls() {
    let mut fan = Fan::new(4, |it| it.max_deferred = 200_000);
    fan.cluster.app(fan.receiver).is_away = true;
    fan.send(5000, 4000);
    fan.cluster.run_for(100 * MS);
    let deferred = fan.cluster.usage(fan.receiver).deferred_bytes;
    assert!((200_000..200_000 + BATCH).contains(&deferred), "{deferred}");
    fan.cluster.app(fan.receiver).is_away = false;
    fan.peak_until(20_000, |usage| usage.deferred_bytes);
}

#[test]
fn kept_messages_stop_the_senders_until_some_are_dropped() {
    let mut fan = Fan::new(4, |it| (it.max_kept, it.max_reorder) = (200_000, 50_000));
    fan.cluster.app(fan.receiver).keeps = true;
    fan.send(500, 4000);
    for _ in 0..60 {
        fan.cluster.run_for(20 * MS);
        let kept = fan.cluster.usage(fan.receiver).kept_bytes;
        // What waited in the reorder space is handed over in one batch.
        assert!(kept < 250_000 + BATCH, "{kept} bytes are kept");
        fan.cluster.app(fan.receiver).kept.clear();
        fan.cluster.iface(fan.receiver);
    }
    assert_eq!(fan.cluster.app(fan.receiver).messages, 2000);
}

#[test]
fn a_small_receive_pool_only_slows_the_senders() {
    let mut fan = Fan::new(8, |it| (it.rx_max_bufs, it.tx_max_bufs) = (16, 16));
    fan.cluster.network.set_impairments(Impairments { loss: 0.02, ..Default::default() });
    fan.cluster.app(fan.receiver).keeps = true;
    fan.send(500, 4000);
    assert!(fan.peak_until(4000, |usage| usage.pool_bytes) <= 2 * 16 * 4096);
}

#[test]
fn an_empty_send_pool_is_back_pressure_that_endpoints_share() {
    let mut cluster = Cluster::default();
    let (a, b) = (cluster.add_with(&settings(|it| it.tx_max_bufs = 16)), cluster.add());
    let eps = [(); 40].map(|()| cluster.connect(a, b));
    let outcomes = eps.map(|ep| cluster.tx(a).am_short(ep, NOTE, &[0; 4000]));
    // One peer may hold three quarters of the pool.
    assert_eq!((&outcomes[..12], outcomes[12]), (&[Ok(()); 12][..], Err(SendError::NoResource)));
    eps.into_iter().for_each(|ep| cluster.send(a, ep, 100, 4000));
    cluster.run_until(SECOND, |cluster| {
        assert!(cluster.usage(a).send_buffers <= 16);
        cluster.app(b).messages == 4000
    });
}

#[test]
fn queued_operations_on_an_endpoint_are_bounded() {
    let Fan { mut cluster, senders, .. } = Fan::new(1, |_| ());
    let (node, ep) = senders[0];
    let mut send = || cluster.tx(node).am_zcopy(ep, NOTE, &[], vec![0; 9000].into(), Token(0));
    let refusal = (0..1000).find_map(|_| send().err());
    assert!(matches!(refusal, Some((SendError::NoResource, buf)) if buf.len() == 9000));
}

#[test]
fn gets_beyond_the_unanswered_ones_queue_until_answers_come() {
    let Fan { mut cluster, receiver, senders } = Fan::new(1, |_| ());
    let (node, ep) = senders[0];
    let key = cluster.tx(receiver).expose(vec![0; 8], Rights::ALL).unwrap();
    // So that the congestion window is not the limit.
    cluster.send(node, ep, 1000, 4000);
    cluster.run_for(MS);
    let mut get = || cluster.tx(node).get(ep, key.at(0), vec![0; 8].into(), Token(0));
    let accepted = (0..2000).take_while(|_| get().is_ok()).count();
    assert_eq!(accepted, 1024 + 256);
    cluster.run_until(SECOND, |cluster| cluster.app(node).done.len() == accepted);
    assert!(cluster.app(node).done.iter().all(|done| done.result.is_ok()));
}

#[test]
fn a_request_beyond_the_backlog_is_refused_in_a_few_round_trips() {
    let mut cluster = Cluster::default();
    let (server, client) = (cluster.add(), cluster.add());
    cluster.tx(server).listen(ServiceId(1), Listen { backlog: 2, ..Listen::default() }).unwrap();
    for _ in 0..3 {
        cluster.tx(client).connect_service(server.address(), ServiceId(1), &[]).unwrap();
    }
    cluster.run_for(MS / 10);
    assert_eq!(cluster.app(server).events.len(), 2);
    let events = &cluster.app(client).events[..];
    assert!(
        matches!(events, [Event::Rejected { refusal: Refusal::BacklogFull, .. }]),
        "{events:?}"
    );
}

#[test]
fn a_peer_that_stays_busy_leaves_send_buffers_to_the_others() {
    let mut cluster = Cluster::default();
    let sender = cluster.add_with(&settings(|it| it.tx_max_bufs = 64));
    let (stuck, healthy) = (cluster.add_with(&settings(|it| it.max_kept = 1)), cluster.add());
    cluster.app(stuck).keeps = true;
    for ep in [(); 100].map(|()| cluster.connect(sender, stuck)) {
        cluster.send(sender, ep, 10, 4000);
    }
    cluster.run_for(100 * MS);
    assert_eq!(cluster.usage(sender).send_buffers, 48);

    let ep = cluster.connect(sender, healthy);
    cluster.send(sender, ep, 1000, 4000);
    cluster.run_until(10 * MS, |cluster| cluster.app(healthy).messages == 1000);

    cluster.app(stuck).keeps = false;
    cluster.app(stuck).kept.clear();
    cluster.run_until(SECOND, |cluster| cluster.app(stuck).messages == 1000);
}

#[test]
fn requests_beyond_the_queued_replies_wait_for_them() {
    const LEN: usize = 20_000;
    let mut fan = Fan::new(4, |it| it.max_replies = 10);
    let key = fan.cluster.tx(fan.receiver).expose(vec![7; LEN], Rights::READ).unwrap();
    for &(node, ep) in fan.senders.iter().cycle().take(800) {
        fan.cluster.tx(node).get(ep, key.at(0), vec![0; LEN].into(), Token(0)).unwrap();
    }
    let mut peak = 0;
    fan.cluster.run_until(SECOND, |cluster| {
        peak = peak.max(cluster.usage(fan.receiver).queued_replies);
        fan.senders.iter().all(|&(node, _)| cluster.app(node).done.len() == 200)
    });
    // Each endpoint may always have one.
    assert!((10..14).contains(&peak), "{peak}");
    for (node, _) in fan.senders {
        let done = &fan.cluster.app(node).done;
        assert!(done.iter().all(|done| done.buf.as_deref() == Some(&[7; LEN])));
    }
}

#[test]
fn ends_that_both_owe_too_many_replies_do_not_wait_for_each_other() {
    let mut cluster = Cluster::default();
    let nodes = [(); 2].map(|()| cluster.add_with(&settings(|it| it.max_replies = 1)));
    let eps = [0, 1].map(|side| cluster.connect(nodes[side], nodes[1 - side]));
    let keys = nodes.map(|node| cluster.tx(node).expose(vec![0; 1 << 18], Rights::READ).unwrap());
    for side in [0, 1].repeat(50) {
        let (from, into) = (keys[1 - side].at(0), vec![0; 1 << 18].into());
        cluster.tx(nodes[side]).get(eps[side], from, into, Token(0)).unwrap();
    }
    cluster.run_until(SECOND, |cluster| nodes.iter().all(|&it| cluster.app(it).done.len() == 50));
}

#[test]
fn only_the_latest_closed_services_are_remembered() {
    let mut cluster = Cluster::default();
    let (server, client) = (cluster.add(), cluster.add());
    for service in (0..=1024).map(ServiceId) {
        cluster.tx(server).listen(service, Listen::default()).unwrap();
        cluster.tx(server).unlisten(service);
    }
    for (service, wanted) in [(0, Refusal::UnknownService), (1, Refusal::ListenerClosed)] {
        cluster.tx(client).connect_service(server.address(), ServiceId(service), &[]).unwrap();
        cluster.run_for(MS);
        let event = cluster.app(client).events.pop();
        assert!(matches!(event, Some(Event::Rejected { refusal, .. }) if refusal == wanted));
    }
}
