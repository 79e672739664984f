//! Acknowledgements, the window, and recovery from loss.

use uct_ib_ud::sim::Verdict;
use uct_ib_ud::{Ep, Settings};
use ud_tests::world::{ID, Kind, World};

use crate::case::{Case, MINUTE, MS, expect_numbers, fill, send_numbers};

scenarios! { sim, both:
    acks_ride_on_the_data_of_a_ping_pong,
    a_full_window_stays_closed_until_an_ack,
    acks_are_requested_before_the_window_closes,
    the_window_opens_with_few_acks_and_shrinks_with_loss,
    silence_brings_a_few_probes_and_then_a_resend,
    lost_datagrams_are_resent_through_a_short_queue,
    an_idle_iface_has_no_timer,
}
scenarios! { sim, stock: an_ack_for_what_was_never_sent_changes_nothing }

fn unpacked(settings: &mut Settings) {
    (settings.hold, settings.pack) = (false, false);
}

fn unacknowledged(world: &mut World, ep: Ep) -> usize {
    world[0].tx().ep_info(ep).unwrap().unacknowledged
}

fn acks_ride_on_the_data_of_a_ping_pong(case: Case) {
    let (mut world, a, _) = case.pair();
    world.run_for(MS);
    world[1].log.on_message = Some(Box::new(|tx, ping| tx.am_short(ping.ep(), ID, &[]).unwrap()));
    let tap = world.tap();
    for _ in 0..20 {
        world.send(0, a, b"ping");
        world.receive(0, 1);
        assert_eq!(unacknowledged(&mut world, a), 0);
    }
    assert_eq!((tap.sent(1, Kind::Data).len(), tap.sent(1, Kind::Ack)), (20, vec![]));
}

fn a_full_window_stays_closed_until_an_ack(case: Case) {
    let (mut world, a, _) = case.pair_with(|settings| {
        unpacked(settings);
        settings.max_window = 9;
    });
    world.drop_if(|seen| seen.from == 1);
    let sent = fill(&mut world, a);
    world.run_for(MS);
    expect_numbers(&mut world, 1, 8);
    assert_eq!((unacknowledged(&mut world, a), fill(&mut world, a)), (8, 0));
    assert_eq!(sent, 9, "one datagram waits for the window");
    world.tap();
    assert_eq!(world.receive(1, 1)[0].data, 8usize.to_le_bytes());
    send_numbers(&mut world, 0, a, 20);
    expect_numbers(&mut world, 1, 20);
}

fn acks_are_requested_before_the_window_closes(case: Case) {
    let (mut world, a, _) = case.pair_with(unpacked);
    let (tap, sent) = (world.tap(), fill(&mut world, a));
    let window = unacknowledged(&mut world, a);
    world.run_until(|world| unacknowledged(world, a) == 0);
    let data = tap.sent(0, Kind::Data);
    assert!(data[..window / 4].iter().any(|packet| packet.ack_request));
    assert!(data[window - 1].ack_request);
    assert_eq!((data.len(), tap.sent(0, Kind::Probe)), (sent, vec![]));
}

fn the_window_opens_with_few_acks_and_shrinks_with_loss(case: Case) {
    let (mut world, a, _) = case.pair_with(unpacked);
    let window = |world: &mut World| world[0].tx().ep_info(a).unwrap().window;
    let initial = window(&mut world);
    send_numbers(&mut world, 0, a, 5000);
    expect_numbers(&mut world, 1, 5000);
    let open = window(&mut world);
    assert!(open >= 8 * initial, "from {initial} to {open}");
    assert!(world[1].tx().counters().acks_sent < 5000 / 4);
    let mut rng = fastrand::Rng::with_seed(1);
    world.drop_if(move |seen| seen.is(0, Kind::Data) && rng.bool());
    send_numbers(&mut world, 0, a, 3000);
    expect_numbers(&mut world, 1, 3000);
    assert!(window(&mut world) <= initial);
}

fn silence_brings_a_few_probes_and_then_a_resend(case: Case) {
    let (mut world, a, _) = case.pair();
    let tap = world.drop_if(|_| true);
    world[0].tx().am_short_iov(a, ID, &[b"in ", b"parts"]).unwrap();
    world.run_for(1000 * MS);
    let (probes, data) = (tap.sent(0, Kind::Probe).len(), tap.sent(0, Kind::Data).len());
    assert!((1..50).contains(&probes) && data == 1, "{probes} probes, {data} of data");
    let tap = world.tap();
    assert_eq!(world.receive(1, 1)[0].data, b"in parts");
    assert!(tap.sent(0, Kind::Data)[0].ack_request);
}

fn lost_datagrams_are_resent_through_a_short_queue(case: Case) {
    for (lost, sent) in [(1, 1), (14, 24), (42, 42)] {
        let (mut world, a, _) = case.pair_with(|settings| {
            unpacked(settings);
            settings.tx_queue_len = 8;
        });
        world.drop_next(lost, 0, Kind::Data);
        send_numbers(&mut world, 0, a, sent);
        world.flush(0, a);
        expect_numbers(&mut world, 1, sent);
        assert!(world[0].tx().counters().resends >= lost as u64);
    }
}

fn an_idle_iface_has_no_timer(case: Case) {
    let (mut world, a, _) = case.pair();
    world.send(0, a, b"unacknowledged");
    assert!(world[0].iface.next_deadline().is_some());
    world.run_for(MINUTE);
    let tap = world.tap();
    world.run_for(MINUTE);
    assert_eq!((tap.all().len(), world[0].tx().usage().active_eps), (0, 0));
    assert_eq!(world[0].iface.next_deadline(), None);
}

fn an_ack_for_what_was_never_sent_changes_nothing(case: Case) {
    let (mut world, a, b) = case.pair();
    world.run_for(MS);
    world.filter(|seen| {
        seen.bytes[6..8].copy_from_slice(&1000u16.to_le_bytes());
        if seen.from == 0 { Verdict::Drop } else { Verdict::Deliver }
    });
    send_numbers(&mut world, 0, a, 3);
    world.send(1, b, b"with a wild ack");
    world.receive(0, 1);
    assert_eq!(unacknowledged(&mut world, a), 3);
    world.tap();
    expect_numbers(&mut world, 1, 3);
}
