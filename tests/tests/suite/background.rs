//! What goes on while the application computes or sleeps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use uct_ib_ud::{AmId, Interest, Message, Notify, Rights, Token, Tx};
use ud_tests::world::{ID, pattern};

use crate::case::{Case, expect_numbers, send_numbers};

scenarios! { real, both:
    messages_are_acknowledged_and_kept_for_later,
    held_and_lost_messages_arrive_while_the_sender_computes,
    an_async_handler_answers_for_the_application,
    an_arrival_wakes_an_armed_waker,
}
scenarios! { real, extended: puts_and_gets_end_while_the_target_computes }

fn messages_are_acknowledged_and_kept_for_later(case: Case) {
    let (mut world, a, _) = case.pair();
    for count in [1, 42] {
        world[1].polling = false;
        send_numbers(&mut world, 0, a, count);
        world.flush(0, a);
        world[1].polling = true;
        expect_numbers(&mut world, 1, count);
    }
}

fn held_and_lost_messages_arrive_while_the_sender_computes(case: Case) {
    let (mut world, a, _) = case.pair_with(|set| (set.fault_loss, set.pack) = (0.1, false));
    world[0].polling = false;
    send_numbers(&mut world, 0, a, 100);
    expect_numbers(&mut world, 1, 100);
    assert!(world[0].tx().counters().resends > 0);
}

fn an_async_handler_answers_for_the_application(case: Case) {
    let (mut world, a, _) = case.pair();
    world[1].polling = false;
    world[1].iface.set_async_handler([AmId::new(2)], |tx: &mut Tx<'_>, ping: Message<'_>| {
        tx.am_zcopy(ping.ep(), ID, &[], ping.keep(), Notify::NONE).unwrap();
    });
    world.send(0, a, b"sync");
    world.retry(0, |tx| tx.am_short(a, AmId::new(2), b"async")).unwrap();
    assert_eq!(world.receive(0, 1)[0].data, b"async");
    world[1].polling = true;
    assert_eq!(world.receive(1, 1)[0].data, b"sync");
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

fn an_arrival_wakes_an_armed_waker(case: Case) {
    let (mut world, a, _) = case.pair();
    let flag = Arc::new(Flag(false.into()));
    let waker = Waker::from(flag.clone());
    world.run_until(|world| world[1].iface.arm_waker(Interest::Both, &waker).is_ok());
    world[1].polling = false;
    world.send(0, a, b"wake");
    world.run_until(|_| flag.0.load(Ordering::Acquire));
    world.flush(0, a);
    assert!(world[1].iface.arm(Interest::Both).is_err(), "a message waits");
}

fn puts_and_gets_end_while_the_target_computes(case: Case) {
    let (mut world, a, _) = case.pair();
    world[1].polling = false;
    let (data, key) = (pattern(1, 100_000), world[1].tx().expose(vec![0; 100_000], Rights::ALL));
    let place = key.unwrap().at(0);
    world[0].tx().put_zcopy(a, place, data.clone().into(), Notify::NONE).unwrap();
    world[0].tx().get(a, place, vec![0; data.len()].into(), Token(1)).unwrap();
    assert!(world.done(0, Token(1)).buf.unwrap() == data);
}
