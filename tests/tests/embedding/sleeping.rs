//! Programs that sleep on the iface's descriptor, with no timer of their own.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use uct_ib_ud::progress::ManualProgress;
use uct_ib_ud::{Failure, Interest, Token};
use ud_tests::softverbs::{DeviceSpec, Event, Fabric, Fault, Gid};
use ud_tests::station::{PATIENCE, Station, eventually, roce};
use ud_tests::world::{ID, pattern};

use crate::{Link, on_each_link, os};

on_each_link!(crate::in_this_process:
    tail_loss_is_repaired_and_sleep_follows_close,
    a_dead_peer_is_reported_and_sleep_follows,
    each_interest_wakes_for_its_own_and_ignores_the_other,
);

fn is_woken(station: &Station, limit: Duration) -> bool {
    os::wait([station.iface.as_fd()], limit) == [true]
}

/// The event loop that the manual describes.
pub fn sleep_until(station: &mut Station, mut holds: impl FnMut(&mut Station) -> bool) {
    let start = Instant::now();
    loop {
        station.poll();
        if holds(station) {
            return;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        if station.iface.arm(Interest::Both).is_ok() {
            assert!(is_woken(station, PATIENCE), "nothing woke the program");
        }
    }
}

fn assert_falls_asleep(station: &mut Station) {
    let slept = (0..50).any(|_| {
        station.poll();
        station.iface.arm(Interest::Both).is_ok() && !is_woken(station, Duration::from_secs(1))
    });
    assert!(slept, "the program is woken again and again");
}

fn tail_loss_is_repaired_and_sleep_follows_close(link: &Link) {
    let [near, mut far] = link.settings();
    far.fault_loss = 0.25;
    let (mut a, mut b) = (Station::open_with(&near, &ManualProgress), Station::open(&far));
    let ep = a.dial(&b);
    // Each message is a tail, since the next waits for it.
    for number in 0..30 {
        sleep_until(&mut a, |a| a.try_send(ep, &pattern(number, 100)));
        a.iface.tx().flush(ep, Token(0)).unwrap();
        sleep_until(&mut a, |a| a.is_flushed(ep));
    }
    assert!(a.iface.tx().counters().resends > 0);
    b.poll();
    assert!(b.log.messages.drain(..).eq((0..30).map(|number| pattern(number, 100))));

    a.iface.tx().close(ep, PATIENCE, Token(1)).unwrap();
    a.run(&mut b, |a, _| a.log.done.last().is_some_and(|done| done.token == Token(1)));
    assert!(a.log.done.iter().all(|done| done.result.is_ok()));
    assert_falls_asleep(&mut a);
}

fn a_dead_peer_is_reported_and_sleep_follows(link: &Link) {
    let [mut a, mut b] = link.settings().map(|mut settings| {
        settings.timeout = Duration::from_secs(2);
        Station::open_with(&settings, &ManualProgress)
    });
    let ep = a.connect(&mut b);
    a.iface.tx().am_zcopy(ep, ID, &[], pattern(0, 100).into(), Token(0)).unwrap();
    let mut wakes = 0;
    sleep_until(&mut a, |a| {
        wakes += 1;
        !a.log.failed.is_empty() && !a.log.done.is_empty()
    });
    assert_eq!(a.log.failed[0].cause, Failure::Timeout);
    assert_eq!(a.log.done[0].result, Err(Failure::Timeout));
    assert!(wakes < 200, "{wakes} wake-ups");
    a.iface.tx().destroy(ep);
    assert_falls_asleep(&mut a);
}

fn each_interest_wakes_for_its_own_and_ignores_the_other(link: &Link) {
    use Interest::{Both, Receive, SendCompletion};
    let [mut a, mut b] = link.stations();
    let (ep, back) = (a.connect(&mut b), b.connect(&mut a));
    for (armed, happens, other) in [
        (Receive, Receive, SendCompletion),
        (Both, Receive, SendCompletion),
        (SendCompletion, SendCompletion, Receive),
        (Both, SendCompletion, Receive),
    ] {
        a.run(&mut b, |a, _| a.iface.arm(armed).is_ok());
        match happens {
            Receive => assert!(b.try_send(back, b"wake")),
            _ => a.iface.tx().am_zcopy(ep, ID, &[], pattern(0, 8).into(), Token(0)).unwrap(),
        }
        assert!(is_woken(&a, PATIENCE));
        eventually(|| {
            a.iface.arm(other).is_ok() && [happens, Both].iter().all(|&it| a.iface.arm(it).is_err())
        });
        a.poll();
        let got = (a.log.messages.drain(..).count(), a.log.done.drain(..).count());
        assert_eq!(got, if happens == Receive { (1, 0) } else { (0, 1) });
    }
}

#[test]
fn device_events_wake_a_sleeper_who_then_sleeps_again() {
    Link::verbs().run(|link| {
        let mut a = Station::open_with(&link.settings()[0], &ManualProgress);
        for event in [Event::PortDown, Event::PortUp, Event::Fatal] {
            assert_falls_asleep(&mut a);
            link.0.as_ref().unwrap().raise("a", event);
            assert!(is_woken(&a, PATIENCE));
            sleep_until(&mut a, |a| a.log.device.pop().is_some());
        }
        assert_falls_asleep(&mut a);
    });
}

#[test]
fn a_sleeper_needs_no_completion_events() {
    let devices = [roce("a", 1), roce("b", 2)];
    let devices = devices.map(|device| DeviceSpec { completion_channels: false, ..device });
    Link(Some(Fabric::new(devices))).run(|link| {
        let [near, far] = link.settings();
        let (mut a, mut b) = (Station::open_with(&near, &ManualProgress), Station::open(&far));
        let ep = b.dial(&a);
        b.iface.tx().am_zcopy(ep, ID, &[], pattern(0, 50_000).into(), Token(0)).unwrap();
        sleep_until(&mut a, |a| a.log.messages == [pattern(0, 50_000)]);
    });
}

#[test]
fn a_message_behind_a_foreign_datagram_is_not_slept_on() {
    Link::verbs().run(|link| {
        let fabric = link.0.as_ref().unwrap();
        let [near, mut far] = link.settings();
        far.rx_max_poll = 1;
        let [mut a, mut other, mut b] =
            [&near, &near, &far].map(|settings| Station::open_with(settings, &ManualProgress));
        let (ep, lost) = (a.connect(&mut b), other.connect(&mut b));
        for (sender, ep) in [(&mut a, ep), (&mut other, lost)] {
            sender.iface.tx().check(ep, Token(0)).unwrap();
            sender.run(&mut b, |sender, _| !sender.log.done.is_empty());
        }
        fabric.inject("b", Fault::ForeignGid(Some(Gid::v2_ipv4([192, 0, 2, 9]).address)));
        b.poll();
        let delivered = fabric.report().delivered;
        for (sender, ep, data) in [(&mut other, lost, b"lost"), (&mut a, ep, b"ours")] {
            assert!(sender.try_send(ep, data));
            // This also makes the device carry out the send.
            fabric.inject("b", Fault::ForeignGid(None));
        }
        assert!(fabric.report().delivered >= delivered + 2);
        assert!(b.iface.arm(Interest::Receive).is_err());
        sleep_until(&mut b, |b| b.log.messages == [b"ours"]);
    });
}
