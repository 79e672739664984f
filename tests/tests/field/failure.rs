//! Telling a dead peer from a slow one.

use uct_ib_ud::sim::Verdict;
use uct_ib_ud::{Failure, SendError, Token};
use ud_tests::cluster::{Cluster, MS, NOTE, SECOND, US};

use crate::{TIMEOUT, await_failure, by_number, note, notes, pair, results};

#[test]
fn one_silent_peer_of_a_hundred_fails_alone() {
    let mut cluster = Cluster::default();
    let hub = cluster.add();
    let peers: Vec<_> = (0..100).map(|_| cluster.add()).collect();
    let eps: Vec<_> = peers.iter().map(|&peer| cluster.connect(hub, peer)).collect();
    let silent = 37;
    cluster.kill(peers[silent]);
    for token in 0..3 {
        cluster
            .tx(hub)
            .am_zcopy(eps[silent], NOTE, &[], vec![0; 9000].into(), Token(token))
            .unwrap();
    }
    cluster.tx(hub).flush(eps[silent], Token(3)).unwrap();
    for round in 1..=4 {
        let others = || (0..100).filter(|&index| index != silent);
        others().for_each(|index| cluster.send(hub, eps[index], 10, 1000));
        cluster.run_for(MS);
        assert!(others().all(|index| cluster.app(peers[index]).messages == 10 * round));
        cluster.run_for(TIMEOUT / 2);
    }
    let app = cluster.app(hub);
    let ends: Vec<_> = app.done.iter().map(|done| (done.token.0, done.result)).collect();
    assert_eq!(ends, [0, 1, 2, 3].map(|token| (token, Err(Failure::Timeout))));
    let [error] = &app.failed[..] else { panic!("{:?}", app.failed) };
    assert_eq!((error.ep, error.peer), (eps[silent], Some(peers[silent].address())));
    assert!(error.to_string().contains(&format!("{:?}", peers[silent].address())));
}

#[test]
fn a_program_that_handles_no_errors_outlives_a_silent_peer() {
    let mut cluster = Cluster::default();
    let hub = cluster.add();
    let peers: Vec<_> = (0..100).map(|_| cluster.add()).collect();
    let eps: Vec<_> = peers.iter().map(|&peer| cluster.connect(hub, peer)).collect();
    // From now on, only the progress calls below have a handler.
    cluster.app(hub).is_away = true;
    cluster.kill(peers[0]);
    let mut outcome = Ok(());
    for round in 1..=40 {
        outcome = cluster.tx(hub).am_short(eps[0], NOTE, b"anyone?");
        eps[1..].iter().for_each(|&ep| cluster.tx(hub).am_short(ep, NOTE, b"news").unwrap());
        cluster.run_for(SECOND);
        while cluster.iface(hub).progress(&mut ()) > 0 {}
        assert!(peers[1..].iter().all(|&peer| cluster.app(peer).notes.len() == round));
    }
    assert_eq!(outcome, Err(SendError::Failed(Failure::Timeout)));
    assert!(cluster.app(hub).failed.is_empty());
}

#[test]
fn our_own_pause_is_not_held_against_the_peer() {
    let (mut cluster, a, b, ep) = pair();
    cluster.network.partition(&[b]);
    note(&mut cluster, a, ep, b"patience");
    cluster.run_for(SECOND);
    cluster.stall(a, 10 * TIMEOUT);
    cluster.stall(b, 10 * TIMEOUT);
    cluster.run_for(10 * TIMEOUT + SECOND);
    cluster.network.heal();
    cluster.run_for(2 * SECOND);
    assert_eq!(results(&mut cluster, a), [Ok(0)]);
    assert!(cluster.app(a).failed.is_empty() && cluster.app(b).failed.is_empty());
}

#[test]
fn new_sends_do_not_hide_a_dead_peer() {
    for interval in [MS, 300 * MS, 7 * SECOND] {
        let (mut cluster, a, b, ep) = pair();
        cluster.kill(b);
        let start = cluster.now();
        while cluster.now() - start < TIMEOUT - interval {
            let outcome = cluster.tx(a).am_short(ep, NOTE, b"anyone?");
            assert!(matches!(outcome, Ok(()) | Err(SendError::NoResource)));
            cluster.run_for(interval);
        }
        assert_eq!(await_failure(&mut cluster, a).0, Failure::Timeout);
        assert!((cluster.now() - start).abs_diff(TIMEOUT) < SECOND, "sending every {interval:?}");
    }
}

#[test]
fn a_sleeping_program_wakes_for_tail_loss_and_death_and_then_sleeps() {
    let (mut cluster, a, b, ep) = pair();
    cluster.run_for(SECOND);
    by_number(&cluster, |number| if number == 0 { Verdict::Drop } else { Verdict::Deliver });
    cluster.tx(a).am_short(ep, NOTE, b"tail").unwrap();
    cluster.run_for(200 * US);
    assert_eq!(notes(&mut cluster, b), [b"tail"]);

    cluster.run_for(SECOND);
    cluster.kill(b);
    let runs = cluster.runs(a);
    cluster.tx(a).am_short(ep, NOTE, b"void").unwrap();
    assert_eq!(await_failure(&mut cluster, a).0, Failure::Timeout);
    assert!(cluster.runs(a) - runs < 200, "woken {} times", cluster.runs(a) - runs);

    cluster.tx(a).destroy(ep);
    cluster.run_for(2 * SECOND);
    assert_eq!(cluster.iface(a).next_deadline(), None);
}

#[test]
fn a_peer_that_dies_within_a_large_message_leaves_nothing_behind() {
    let (mut cluster, a, b, ep) = pair();
    cluster
        .network
        .set_impairments(uct_ib_ud::sim::Impairments { loss: 0.05, ..Default::default() });
    note(&mut cluster, a, ep, &vec![7; 8 << 20]);
    cluster.run_until(SECOND, |cluster| cluster.usage(b).reorder_bytes > 50_000);
    cluster.network.partition(&[a]);
    assert_eq!(cluster.usage(b).reassembly_bytes, 8 << 20);
    for node in [a, b] {
        assert_eq!(await_failure(&mut cluster, node).0, Failure::Timeout);
        let usage = cluster.usage(node);
        let held = [usage.reassembly_bytes, usage.reorder_bytes, usage.send_buffers];
        assert_eq!((held, usage.receive_buffers), ([0; 3], 0));
    }
    assert!(cluster.app(b).notes.is_empty());
    assert_eq!(results(&mut cluster, a), [Err(Failure::Timeout)]);
}
