//! What a handler can do with a message.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use uct_ib_ud::{AmId, Buf, HandlerTable, Message, Tx};
use ud_tests::world::{ID, Log, World, pattern};

use crate::case::{Case, MS, expect_numbers, send_numbers};

scenarios! { all, both:
    kept_messages_outlive_later_traffic_and_the_iface,
    headroom_comes_before_the_payload,
    a_table_routes_by_id,
    a_panic_in_a_handler_loses_no_other_message,
    a_paused_endpoint_delivers_once_resumed,
}
scenarios! { all, extended: a_posted_buffer_takes_the_next_large_message }

/// Maps node 1's next `count` messages. The world must not poll that node.
fn take<T>(world: &mut World, count: usize, map: impl Fn(Message<'_>) -> T) -> Vec<T> {
    let mut taken = Vec::new();
    world.run_until(|world| {
        world[1]
            .iface
            .progress(&mut |_: &mut Tx<'_>, message: Message<'_>| taken.push(map(message)));
        taken.len() >= count
    });
    taken
}

fn kept_messages_outlive_later_traffic_and_the_iface(case: Case) {
    let (mut world, a, _) = case.pair();
    world[1].polling = false;
    let most = world[0].tx().ep_info(a).unwrap().max_message;
    let sent = [1, 900, most.min(3000), most.min(30_000)].map(|len| pattern(len as u64, len));
    sent.iter().for_each(|data| world.send(0, a, data));
    let mut kept: Vec<Buf> = take(&mut world, 4, |message| message.keep());
    let before = world[1].tx().usage().kept_bytes;
    kept.remove(0);
    assert!(world[1].tx().usage().kept_bytes < before);
    world[1].polling = true;
    send_numbers(&mut world, 0, a, 500);
    expect_numbers(&mut world, 1, 500);
    drop(world.remove(1));
    assert!(kept == sent[1..]);
}

fn headroom_comes_before_the_payload(case: Case) {
    let (mut world, a, _) = case.pair();
    world[1].polling = false;
    world.send(0, a, b"body");
    assert_eq!(take(&mut world, 1, |message| message.keep_with_headroom(2))[0][..], *b"\0\0body");
}

fn a_table_routes_by_id(case: Case) {
    let (mut world, a, _) = case.pair();
    world[1].polling = false;
    let calls = Cell::new(0);
    let mut table = HandlerTable::new(Log::default());
    table.set(ID, |_, _| panic!("replaced"));
    table.set(ID, |_, _| calls.set(calls.get() + 1));
    for round in 0..2 {
        world.send(0, a, b"one");
        world.retry(0, |tx| tx.am_short(a, AmId::new(2), b"two")).unwrap();
        world.run_until(|world| {
            world[1].iface.progress(&mut table);
            table.rest.messages.len() > 2 * round
        });
        table.clear(ID);
    }
    assert_eq!((calls.get(), table.rest.payloads()), (1, vec![&b"two"[..], b"one", b"two"]));
}

fn a_panic_in_a_handler_loses_no_other_message(case: Case) {
    let (mut world, a, _) = case.pair();
    world[1].polling = false;
    send_numbers(&mut world, 0, a, 10);
    let (mut seen, mut panics) = (Vec::new(), 0);
    world.run_until(|world| {
        let mut handler = |_: &mut Tx<'_>, message: Message<'_>| {
            seen.push(message.data()[0]);
            if message.data()[0] % 4 == 1 {
                resume_unwind(Box::new(()));
            }
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| world[1].iface.progress(&mut handler)));
        panics += usize::from(outcome.is_err());
        seen.len() >= 10
    });
    assert_eq!((seen, panics), ((0..10).collect(), 3));
    world[1].polling = true;
    world.flush(0, a);
}

fn a_paused_endpoint_delivers_once_resumed(case: Case) {
    let (mut world, a, b) = case.pair();
    world[1].tx().pause(b);
    // Only one, as the window of a stock sender may close that far.
    send_numbers(&mut world, 0, a, 1);
    world.run_for(20 * MS);
    assert_eq!(world[1].log.messages, []);
    world[1].tx().resume(b);
    expect_numbers(&mut world, 1, 1);
}

fn a_posted_buffer_takes_the_next_large_message(case: Case) {
    let (mut world, a, b) = case.pair();
    world[1].polling = false;
    let region = world[1].tx().alloc(40_000).unwrap();
    let start = region.as_ptr();
    world[1].tx().post_buffer(b, region).unwrap();
    world.send(0, a, b"small");
    world.send(0, a, &pattern(1, 30_000));
    let kept = take(&mut world, 2, |message| message.keep());
    assert!(kept[0] == b"small" && kept[1] == pattern(1, 30_000));
    assert_eq!(kept[1].as_ptr(), start);
}
