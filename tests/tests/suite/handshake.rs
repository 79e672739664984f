//! Handshakes whose packets are lost, late or out of date.

use uct_ib_ud::sim::Verdict;
use uct_ib_ud::{Failure, Flush, Notify};
use ud_tests::world::{ID, Kind, Seen};

use crate::case::{Case, MS, expect_joined};

scenarios! { sim, both:
    a_connect_outlasts_lost_replies,
    a_simultaneous_connect_outlasts_each_kind_of_loss,
    adopting_sends_no_request,
    scattered_requests_are_adopted_in_order,
    a_restarted_peer_connects_afresh,
}
scenarios! { sim, stock: the_handshake_takes_the_first_psn_each_way }

fn a_connect_outlasts_lost_replies(case: Case) {
    let mut world = case.world(2);
    world.drop_if(|seen| seen.packet.kind == Kind::Crep);
    let a = world.start_connect(0, 1);
    world.run_for(100 * MS);
    assert_eq!((world[0].tx().flush_all(), world[0].log.connected.len()), (Flush::InProgress, 0));
    world.tap();
    world.send(0, a, b"at last");
    let b = world.receive(1, 1)[0].ep;
    expect_joined(&mut world, a, b);
    assert_eq!((world[0].log.connected.len(), world[1].tx().usage().eps), (1, 1));
}

fn a_simultaneous_connect_outlasts_each_kind_of_loss(case: Case) {
    let losses: [fn(&Seen) -> bool; 4] = [
        |seen| seen.packet.kind == Kind::Crep,
        |seen| seen.packet.kind == Kind::Ack,
        |seen| seen.is(1, Kind::Creq),
        |seen| seen.is(0, Kind::Creq) || seen.is(0, Kind::Crep),
    ];
    for lose in losses {
        let mut world = case.world(2);
        world.drop_if(lose);
        let (a, b) = (world.start_connect(0, 1), world.start_connect(1, 0));
        let early = world[0].tx().am_zcopy(a, ID, b"early", vec![].into(), Notify::NONE);
        early.unwrap();
        world.run_for(100 * MS);
        world.tap();
        assert_eq!(world.receive(1, 1)[0].data, b"early");
        expect_joined(&mut world, a, b);
        assert_eq!([0, 1].map(|node| world[node].tx().usage().eps), [1, 1]);
    }
}

fn adopting_sends_no_request(case: Case) {
    let mut world = case.world(2);
    let (tap, a) = (world.tap(), world.connect(0, 1));
    world.run_for(MS);
    let b = world.connect(1, 0);
    expect_joined(&mut world, a, b);
    assert_eq!(tap.sent(1, Kind::Creq), []);
}

fn scattered_requests_are_adopted_in_order(case: Case) {
    let mut world = case.world(2);
    let mut delays = [5, 1, 7, 0, 3, 2].into_iter().map(|tenths| tenths * MS / 10);
    world.filter(move |_| delays.next().map_or(Verdict::Deliver, Verdict::Delay));
    let eps = [(); 6].map(|()| world.start_connect(0, 1));
    world.run_for(10 * MS);
    for a in eps {
        let b = world.connect(1, 0);
        expect_joined(&mut world, a, b);
    }
}

fn a_restarted_peer_connects_afresh(case: Case) {
    let mut world = case.world(2);
    // A stock peer can tell the two lives apart only by their endpoint ids.
    world[0].tx().create_ep().unwrap();
    let old = world.connect(0, 1);
    world.send(0, old, b"old");
    let stale = world.receive(1, 1)[0].ep;
    world.drop_if(|_| true);
    world.reopen(0, |settings| settings.dialect = case.dialect);
    world.run_for(MS);
    world.tap();
    let a = world.connect(0, 1);
    world.send(0, a, b"new");
    let b = world.receive(1, 1)[0].ep;
    expect_joined(&mut world, a, b);
    assert_eq!(world[1].log.failure(stale), Some(Failure::Reset));
}

fn the_handshake_takes_the_first_psn_each_way(case: Case) {
    let mut world = case.world(2);
    let (tap, a) = (world.tap(), world.connect(0, 1));
    world.send(0, a, b"data");
    world.receive(1, 1);
    let first = |from, kind| tap.sent(from, kind)[0].seq;
    assert_eq!([first(0, Kind::Creq), first(1, Kind::Crep), first(0, Kind::Data)], [1, 1, 2]);
}
