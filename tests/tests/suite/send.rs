//! The forms and sizes of a send, and flushing.

use uct_ib_ud::{AmId, Buf, Flush, Notify, SendError, Token};
use ud_tests::world::{ID, Kind, pattern};

use crate::case::{Case, MINUTE, expect_numbers, send_numbers};

scenarios! { all, both:
    every_form_delivers_the_same_bytes,
    every_id_is_delivered_as_sent,
    sizes_around_every_boundary_arrive_whole,
    what_is_too_large_is_refused_untouched,
    a_flush_leaves_nothing_unacknowledged,
    a_stream_survives_loss_repeats_and_reordering,
}
scenarios! { sim, both: a_lone_message_leaves_before_the_call_returns }
scenarios! { sim, extended: a_burst_is_packed_unless_that_is_turned_off }

fn every_form_delivers_the_same_bytes(case: Case) {
    let (mut world, a, _) = case.pair();
    let data = pattern(1, 900);
    let (head, tail) = data.split_at(8);
    let mut registered = world[0].tx().alloc(tail.len()).unwrap();
    registered.copy_from_slice(tail);
    world.send(0, a, &data);
    world.retry(0, |tx| tx.am_short_iov(a, ID, &[head, &[], &tail[..3], &tail[3..]])).unwrap();
    world.retry(0, |tx| tx.am_bcopy(a, ID, 900, |out| out.copy_from_slice(&data))).unwrap();
    for buf in [registered.freeze(), tail.to_vec().into()] {
        let start = buf.as_ptr();
        world[0].tx().am_zcopy(a, ID, head, buf, Token(1)).unwrap();
        let done = world.done(0, Token(1));
        assert_eq!((done.ep, done.result), (a, Ok(0)));
        assert_eq!(done.buf.unwrap().try_into_region().unwrap().as_ptr(), start);
    }
    assert!(world.receive(1, 5).iter().all(|message| message.data == data));
}

fn every_id_is_delivered_as_sent(case: Case) {
    let (mut world, a, _) = case.pair();
    let ids: Vec<_> = (0..=u8::MAX).filter_map(AmId::checked).collect();
    ids.iter().for_each(|&id| world.retry(0, |tx| tx.am_short(a, id, &[])).unwrap());
    assert!(world.receive(1, 32).iter().map(|message| message.id).eq(ids));
}

fn sizes_around_every_boundary_arrive_whole(case: Case) {
    let (mut world, a, _) = case.pair();
    let (inline, info) = (world[0].iface.capabilities().max_inline, world[0].tx().ep_info(a));
    let (mtu, most) = info.map(|info| (info.mtu, info.max_message)).unwrap();
    let around = |edge: usize| edge.saturating_sub(2)..edge + 3;
    let edges = [0, 8, inline, mtu - 32, mtu - 24, mtu - 8, mtu, 2 * mtu - 56, 1 << 16];
    let source = Buf::from(pattern(2, (5 << 20) + 1));
    let sizes = edges.into_iter().flat_map(around).chain([1 << 20, source.len()]);
    for len in sizes.filter(|&len| len <= most) {
        let data = source.slice(source.len() - len..source.len());
        world.send(0, a, &data);
        let zcopy = world.retry(0, |tx| {
            tx.am_zcopy(a, ID, &[], data.clone(), Notify::NONE).map_err(|(error, _)| error)
        });
        zcopy.unwrap();
        assert!(world.receive(1, 2).iter().all(|message| data == message.data), "{len} bytes");
    }
}

fn what_is_too_large_is_refused_untouched(case: Case) {
    let (mut world, a, _) = case.pair_with(|settings| settings.max_message_size = 100_000);
    let limit = world[0].tx().ep_info(a).unwrap().max_message;
    let (len, header_limit) = (limit + 1, world[0].iface.capabilities().max_zcopy_header);
    let refused = world[0].tx().am_bcopy(a, ID, len, |_| panic!("nothing is packed"));
    assert_eq!(refused, Err(SendError::TooLarge { len, limit }));
    for (header, data) in [(0, len), (header_limit + 1, 1)] {
        let refused =
            world[0].tx().am_zcopy(a, ID, &vec![0; header], vec![0; data].into(), Token(1));
        assert!(matches!(refused, Err((SendError::TooLarge { .. }, buf)) if buf.len() == data));
    }
    world.send(0, a, &pattern(3, limit));
    assert!(world.receive(1, 1)[0].data == pattern(3, limit));
}

fn a_flush_leaves_nothing_unacknowledged(case: Case) {
    let (mut world, a, _) = case.pair();
    send_numbers(&mut world, 0, a, 13);
    world.flush(0, a);
    assert_eq!(world[0].tx().ep_info(a).unwrap().unacknowledged, 0);
    expect_numbers(&mut world, 1, 13);
    send_numbers(&mut world, 0, a, 13);
    world.run_until(|world| world[0].tx().flush_all() == Flush::Done);
    assert_eq!(world[0].tx().ep_info(a).unwrap().unacknowledged, 0);
    assert_eq!(world[0].tx().flush(a, Token(1)), Ok(Flush::Done));
    expect_numbers(&mut world, 1, 13);
    assert_eq!(world[0].tx().counters().messages_sent, 26);
    assert_eq!(world[1].tx().counters().messages_received, 26);
}

fn a_stream_survives_loss_repeats_and_reordering(case: Case) {
    let (mut world, a, _) = case.pair_with(|settings| {
        (settings.fault_loss, settings.fault_duplicate, settings.fault_reorder) =
            (0.03, 0.03, 0.03);
        settings.pack = false;
    });
    send_numbers(&mut world, 0, a, 500);
    world.flush(0, a);
    expect_numbers(&mut world, 1, 500);
    assert!(world[0].tx().counters().resends > 0);
}

fn a_lone_message_leaves_before_the_call_returns(case: Case) {
    let (mut world, a, _) = case.pair();
    world[0].polling = false;
    world[0].tx().am_short(a, ID, b"lone").unwrap();
    assert_eq!(world.receive(1, 1)[0].data, b"lone");
}

fn a_burst_is_packed_unless_that_is_turned_off(case: Case) {
    for (hold, pack) in [(true, true), (true, false), (false, true)] {
        let (mut world, a, _) = case.pair_with(|set| (set.hold, set.pack) = (hold, pack));
        // Messages that wait for a closed window are packed even without holding.
        world.send(0, a, &pattern(1, 4 << 20));
        world.receive(1, 1);
        world.run_for(MINUTE);
        let tap = world.tap();
        send_numbers(&mut world, 0, a, 30);
        expect_numbers(&mut world, 1, 30);
        let datagrams = tap.sent(0, Kind::Data).len();
        assert_eq!(datagrams < 30, hold && pack, "{datagrams} with hold {hold}, pack {pack}");
    }
}
