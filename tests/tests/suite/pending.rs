//! Requests that wait for room to send.

use uct_ib_ud::{Ep, Pending, SendError, Token};
use ud_tests::world::{ID, World};

use crate::case::{Case, MS, expect_numbers, fill};

scenarios! { all, both:
    requests_run_in_order_once_connected,
    requests_wait_for_the_application_and_purge_returns_them,
    a_request_that_never_finishes_stays_first,
    endpoints_take_turns,
}
scenarios! { sim, both: requests_run_when_the_window_or_send_queue_has_room }

/// Queues requests on node 0 that each send their own number.
fn queue(world: &mut World, ep: Ep, numbers: std::ops::Range<usize>) {
    world[0].log.on_writable = Some(Box::new(|tx, ep, Token(number)| {
        tx.am_short(ep, ID, &number.to_le_bytes()).map_or(Pending::Later, |()| Pending::Done)
    }));
    numbers.for_each(|number| world[0].tx().pending_add(ep, Token(number as u64)).unwrap());
}

fn requests_run_in_order_once_connected(case: Case) {
    let mut world = case.world(2);
    let a = world.start_connect(0, 1);
    queue(&mut world, a, 0..100);
    assert_eq!(world[0].tx().am_short(a, ID, b"overtakes"), Err(SendError::NoResource));
    world.flush(0, a);
    expect_numbers(&mut world, 1, 100);
    assert_eq!(world[0].tx().pending_purge(a), []);
}

fn requests_wait_for_the_application_and_purge_returns_them(case: Case) {
    let (mut world, a, _) = case.pair();
    world[0].polling = false;
    queue(&mut world, a, 0..3);
    world.run_for(20 * MS);
    assert_eq!(world[0].tx().pending_purge(a), [0, 1, 2].map(Token));
    assert_eq!(world[0].tx().am_short(a, ID, b"free again"), Ok(()));
}

fn a_request_that_never_finishes_stays_first(case: Case) {
    let (mut world, a, _) = case.pair();
    queue(&mut world, a, 0..3);
    world[0].log.on_writable = Some(Box::new(|_, _, request| {
        assert_eq!(request, Token(0));
        Pending::Later
    }));
    (0..10).for_each(|_| assert!(world[0].progress() > 0));
    assert_eq!(world[0].tx().pending_purge(a), [0, 1, 2].map(Token));
}

fn endpoints_take_turns(case: Case) {
    let (mut world, a, _) = case.pair();
    let other = world.connect(0, 1);
    for ep in [a, a, a, other, other, other] {
        world[0].tx().pending_add(ep, Token(0)).unwrap();
    }
    world.run_until(|world| world[0].log.served.len() == 6);
    assert!(world[0].log.served.iter().map(|(ep, _)| *ep).eq([a, other].repeat(3)));
}

fn requests_run_when_the_window_or_send_queue_has_room(case: Case) {
    for (max_window, tx_queue_len) in [(5, 256), (1025, 8)] {
        let (mut world, a, _) = case.pair_with(|settings| {
            (settings.max_window, settings.tx_queue_len) = (max_window, tx_queue_len);
            settings.pack = false;
        });
        let sent = fill(&mut world, a);
        queue(&mut world, a, sent..sent + 50);
        expect_numbers(&mut world, 1, sent + 50);
    }
}
