//! Closing, cancelling, destroying and losing a peer.

use uct_ib_ud::{Failure, Notify, SendError, Token};
use ud_tests::world::ID;

use crate::case::{Case, MINUTE, MS, expect_numbers, send_numbers};

scenarios! { all, both:
    a_close_delivers_everything_first,
    cancelling_gives_buffers_back,
    a_stale_handle_never_names_a_later_endpoint,
    a_check_succeeds_while_the_peer_lives,
}
scenarios! { all, extended: destroying_an_endpoint_resets_only_its_peer }
// A simulated node that is unplugged forgets what it has not yet sent.
scenarios! { real, extended: dropping_an_iface_resets_its_peers }
scenarios! { sim, both:
    a_vanished_peer_fails_once_by_name,
    keepalive_finds_an_idle_peer_gone,
    a_close_ends_at_its_deadline,
}
scenarios! { sim, stock: a_destroyed_endpoint_lingers_and_accepts_nothing_new }

fn a_close_delivers_everything_first(case: Case) {
    let (mut world, a, b) = case.pair();
    send_numbers(&mut world, 0, a, 100);
    world[0].tx().close(a, MINUTE, Token(1)).unwrap();
    assert_eq!(world[0].tx().am_short(a, ID, &[]), Err(SendError::Closed));
    assert_eq!(world.done(0, Token(1)).result, Ok(0));
    if !case.is_stock() {
        assert_eq!(world[1].log.messages.len(), 100);
        assert_eq!(world.wait_for(|world| world[1].log.failure(b)), Failure::PeerClosed);
        world.run_until(|world| world[0].tx().usage().eps == 0);
    }
    expect_numbers(&mut world, 1, 100);
}

fn cancelling_gives_buffers_back(case: Case) {
    let (mut world, a, b) = case.pair();
    world[1].tx().pause(b);
    world[0].tx().am_zcopy(a, ID, &[], vec![7; 500].into(), Token(1)).unwrap();
    world[0].tx().cancel(a);
    let done = world.done(0, Token(1));
    assert_eq!((done.result, done.buf), (Err(Failure::Cancelled), Some(vec![7; 500].into())));
    assert_eq!(world[0].tx().am_short(a, ID, &[]), Err(SendError::Failed(Failure::Cancelled)));
    world[0].tx().destroy(a);
    world.run_until(|world| world[0].tx().usage().send_buffers == 0);
}

fn a_stale_handle_never_names_a_later_endpoint(case: Case) {
    let mut world = case.world(2);
    let old = world[0].tx().create_ep().unwrap();
    world[0].tx().set_user_data(old, 5);
    world[0].tx().destroy(old);
    let new = world.connect(0, 1);
    assert_eq!(world[0].tx().am_short(old, ID, &[]), Err(SendError::Closed));
    world[0].tx().destroy(old);
    assert_eq!([old, new].map(|ep| world[0].tx().user_data(ep)), [None, Some(0)]);
    world.send(0, new, b"unharmed");
    world.receive(1, 1);
}

fn a_check_succeeds_while_the_peer_lives(case: Case) {
    let (mut world, a, _) = case.pair();
    world[0].tx().check(a, Token(1)).unwrap();
    assert_eq!(world.done(0, Token(1)).result, Ok(0));
    world[1].progress();
    assert_eq!(world[1].log.messages, []);
}

fn destroying_an_endpoint_resets_only_its_peer(case: Case) {
    let (mut world, a, b) = case.pair();
    let (_, other) = world.connect_both(0, 1);
    world[0].tx().destroy(a);
    assert_eq!(world.wait_for(|world| world[1].log.failure(b)), Failure::Reset);
    assert_eq!(world[1].log.failure(other), None);
}

fn dropping_an_iface_resets_its_peers(case: Case) {
    let (mut world, _, b) = case.pair();
    drop(world.remove(0));
    assert_eq!(world.wait_for(|world| world[1].log.failure(b)), Failure::Reset);
}

fn a_vanished_peer_fails_once_by_name(case: Case) {
    let (mut world, a, _) = case.pair();
    world.drop_if(|_| true);
    world[0].tx().set_user_data(a, 9);
    world[0].tx().check(a, Token(1)).unwrap();
    world[0].tx().am_zcopy(a, ID, b"more", vec![].into(), Notify::NONE).unwrap();
    assert_eq!(world.done(0, Token(1)).result, Err(Failure::Timeout));
    assert!((MINUTE / 2..MINUTE).contains(&world.now()));
    world.run_for(MINUTE);
    let [error] = &world[0].log.failed[..] else { panic!("{:?}", world[0].log) };
    assert_eq!((error.ep, error.peer, error.user_data), (a, Some(world.address(1)), 9));
    assert_eq!(world[0].tx().am_short(a, ID, &[]), Err(SendError::Failed(Failure::Timeout)));
}

fn keepalive_finds_an_idle_peer_gone(case: Case) {
    let (mut world, a, _) = case.pair_with(|set| set.keepalive_interval = Some(1000 * MS));
    world.run_for(2 * MINUTE);
    assert_eq!(world[0].log.failure(a), None);
    world.drop_if(|_| true);
    assert_eq!(world.wait_for(|world| world[0].log.failure(a)), Failure::Timeout);
}

fn a_close_ends_at_its_deadline(case: Case) {
    let (mut world, a, _) = case.pair();
    world.drop_if(|_| true);
    world.send(0, a, b"lost");
    world[0].tx().close(a, 100 * MS, Token(1)).unwrap();
    assert_eq!(world.done(0, Token(1)).result, Err(Failure::Deadline));
    assert!((100 * MS..110 * MS).contains(&world.now()));
}

fn a_destroyed_endpoint_lingers_and_accepts_nothing_new(case: Case) {
    let (mut world, a, b) = case.pair();
    world.drop_if(|seen| seen.from == 0);
    world.send(1, b, b"accepted");
    world.receive(0, 1);
    world[0].tx().destroy(a);
    world.run_for(MS);
    world.tap();
    world.flush(1, b);
    assert_ne!(world[0].tx().create_ep().unwrap().index(), a.index());
    world.send(1, b, b"too late");
    assert_eq!(world.wait_for(|world| world[1].log.failure(b)), Failure::Timeout);
    assert_eq!((world[0].log.messages.len(), world[0].tx().usage().eps), (0, 2));
    world.run_for(5 * MINUTE);
    assert_eq!(world[0].tx().usage().eps, 1);
}
