//! Asynchronous device events.

use uct_ib_ud::{DeviceEvent, Failure, SendError, Token};
use ud_tests::softverbs::{DeviceSpec, Dropped, Event, Fabric, Fault, Gid, Kind};
use ud_tests::station::{Station, eventually, on_device, roce};
use ud_tests::world::{ID, pattern};

use crate::{Pair, assert_mentions, assert_released, infiniband_pair, roce_pair};

fn fatal_events() -> [(Event, DeviceEvent); 3] {
    [
        (Event::CqError, DeviceEvent::CqError),
        (Event::QpError, DeviceEvent::QpError),
        (Event::Fatal, DeviceEvent::DeviceFatal),
    ]
}

#[test]
fn each_event_reaches_every_iface_of_its_device_and_no_other() {
    for fatal in fatal_events() {
        let fabric = Fabric::new(infiniband_pair());
        let [mut one, mut two, mut other] =
            ["a", "a", "b"].map(|device| Station::open(&on_device(&fabric, device)));
        let mut expected = Vec::new();
        for (event, typed) in [
            (Event::PortDown, DeviceEvent::PortDown),
            (Event::PortUp, DeviceEvent::PortUp),
            (Event::Lid(9), DeviceEvent::LidChanged),
            (Event::Gids(DeviceSpec::infiniband("a", 9).gids), DeviceEvent::GidChanged),
            (Event::Pkeys(vec![0xffff, 0x8002]), DeviceEvent::PkeyChanged),
            (Event::SubnetManager, DeviceEvent::SubnetManagerChanged),
            (Event::Reregister, DeviceEvent::SubnetManagerChanged),
            fatal,
        ] {
            fabric.raise("a", event);
            expected.push(typed);
            let has_heard = |station: &Station| station.log.device.len() >= expected.len();
            one.run(&mut two, |one, two| has_heard(one) && has_heard(two));
            assert_eq!((&one.log.device, &two.log.device), (&expected, &expected));
        }
        other.poll();
        assert_eq!(other.log.device, []);
        drop((one, two, other));
        assert_released(&fabric);
    }
}

#[test]
fn a_port_flap_loses_nothing() {
    for (devices, side) in
        [infiniband_pair, roce_pair].into_iter().flat_map(|f| [(f(), "a"), (f(), "b")])
    {
        let mut pair = Pair::new(devices);
        pair.transfer();
        pair.fabric.raise(side, Event::PortDown);
        let messages: Vec<_> = (0..20).map(|number| pattern(number, 3000)).collect();
        for data in &messages {
            pair.a.iface.tx().am_zcopy(pair.ep, ID, &[], data.clone().into(), Token(0)).unwrap();
        }
        let probes = pair.a.iface.tx().counters().probes_sent;
        pair.a.run(&mut pair.b, |a, _| a.iface.tx().counters().probes_sent >= probes + 3);
        assert!(pair.fabric.report().dropped[&Dropped::PortDown] > 0);
        assert!(pair.a.log.done.is_empty());

        pair.fabric.raise(side, Event::PortUp);
        pair.a.run(&mut pair.b, |a, b| a.log.done.len() == 20 && b.log.messages.len() >= 20);
        assert!(pair.a.log.done.iter().all(|done| done.result.is_ok()));
        assert!(pair.b.log.messages == messages && pair.a.log.failed.is_empty());
        pair.finish();
    }
}

#[test]
fn handles_that_an_event_makes_stale_are_renewed() {
    let moved = vec![Some(Gid::v2_ipv4([192, 0, 2, 77])), None, Some(Gid::v2_ipv4([192, 0, 2, 1]))];
    for (devices, event) in [
        (infiniband_pair(), Event::SubnetManager),
        (infiniband_pair(), Event::Reregister),
        (roce_pair(), Event::Gids(moved)),
    ] {
        let mut pair = Pair::new(devices);
        pair.transfer();
        let made = pair.fabric.report().created[&Kind::Ah];
        pair.fabric.raise("a", event);
        pair.transfer();
        assert!(pair.fabric.report().created[&Kind::Ah] > made);
        pair.finish();
    }
}

#[test]
fn a_renewal_that_fails_is_tried_again() {
    let mut pair = Pair::new(infiniband_pair());
    pair.transfer();
    pair.fabric.fail_call(3, libc::ENOMEM);
    pair.fabric.raise("a", Event::SubnetManager);
    pair.transfer();
    assert_eq!(pair.fabric.report().failed_call.as_deref(), Some("ibv_create_ah"));
    pair.finish();
}

#[test]
fn a_port_that_cannot_be_read_after_an_event_is_read_again() {
    let mut pair = Pair::new(infiniband_pair());
    pair.transfer();
    pair.fabric.fail_call(0, libc::EAGAIN);
    pair.fabric.raise("a", Event::Pkeys(vec![0x8002, 0xffff]));
    pair.transfer();
    assert_eq!(pair.fabric.report().failed_call.as_deref(), Some("ibv_query_port"));
    pair.finish();
}

#[test]
fn a_pkey_that_moves_is_followed_even_with_sends_posted() {
    let mut pair = Pair::new(infiniband_pair());
    pair.transfer();
    pair.fabric.inject("a", Fault::HoldSends(true));
    let data = pattern(0, 50_000);
    pair.a.iface.tx().am_zcopy(pair.ep, ID, &[], data.clone().into(), Token(0)).unwrap();
    for device in ["a", "b"] {
        pair.fabric.raise(device, Event::Pkeys(vec![0x8002, 0, 0xffff]));
    }
    pair.a.run(&mut pair.b, |a, b| !a.log.device.is_empty() && !b.log.device.is_empty());
    pair.fabric.inject("a", Fault::HoldSends(false));
    pair.a.run(&mut pair.b, |a, b| !a.log.done.is_empty() && !b.log.messages.is_empty());
    assert!(pair.a.log.done[0].result.is_ok() && pair.b.log.messages.remove(0) == data);
    pair.transfer();
    pair.finish();
}

#[test]
fn a_fatal_event_fails_every_outstanding_operation_once() {
    for (event, typed) in fatal_events() {
        let mut pair = Pair::new(infiniband_pair());
        let second = pair.a.connect(&mut pair.b);
        pair.fabric.inject("a", Fault::HoldSends(true));
        let connecting = pair.a.dial(&pair.b);
        let (eps, mut tokens) = ([pair.ep, second, connecting], (0..).map(Token));
        let mut tx = pair.a.iface.tx();
        for ep in eps {
            for len in [8, 4000, 1 << 20] {
                let data = tx.alloc(len).unwrap().freeze();
                tx.am_zcopy(ep, ID, &[], data, tokens.next().unwrap()).unwrap();
            }
            tx.flush(ep, tokens.next().unwrap()).unwrap();
        }
        pair.fabric.raise("a", event);
        pair.a.run(&mut pair.b, |a, _| a.log.done.len() >= 12 && a.log.failed.len() >= 3);

        let mut tx = pair.a.iface.tx();
        assert_eq!(tx.am_short(pair.ep, ID, b"late"), Err(SendError::Failed(Failure::Device)));
        assert!(tx.connect(&pair.b.iface.address()).is_err());
        eps.into_iter().for_each(|ep| tx.destroy(ep));
        pair.a.poll();
        let log = std::mem::take(&mut pair.a.log);
        let mut ended: Vec<_> = log.done.iter().map(|done| (done.token.0, done.result)).collect();
        ended.sort_by_key(|&(token, _)| token);
        assert_eq!(ended, Vec::from_iter((0..12).map(|token| (token, Err(Failure::Device)))));
        assert_eq!(log.done.iter().filter(|done| done.buf.is_some()).count(), 9);
        assert_eq!(Vec::from_iter(log.failed.iter().map(|it| it.cause)), [Failure::Device; 3]);
        assert_eq!(log.device, [typed]);
        drop(log);
        pair.finish();
    }
}

#[test]
fn events_are_handled_while_the_application_is_away() {
    let mut pair = Pair::new(infiniband_pair());
    pair.fabric.raise("a", Event::Fatal);
    eventually(|| pair.fabric.report().live[&Kind::Qp] == 1);
    pair.a.poll();
    assert_eq!(pair.a.log.device, [DeviceEvent::DeviceFatal]);
    pair.finish();
}

#[test]
fn a_device_that_died_with_no_iface_to_hear_it_is_opened_afresh() {
    let fabric = Fabric::new(infiniband_pair());
    let open = |device| Station::open(&on_device(&fabric, device));
    let region = open("a").iface.tx().alloc(100).unwrap();
    fabric.raise("a", Event::Fatal);
    fabric.inject("a", Fault::Replug);
    let [mut a, mut b] = ["a", "b"].map(open);
    let ep = a.connect(&mut b);
    a.transfer(ep, &mut b);
    drop((a, b, region));
    assert_released(&fabric);
}

#[test]
fn nothing_is_sent_from_a_gid_that_took_the_place_of_ours() {
    let mut pair = Pair::new([roce("a", 1), roce("b", 2), roce("c", 3)]);
    let mut c = Station::open(&on_device(&pair.fabric, "c"));
    pair.transfer();
    let [ours, other] = [1, 77].map(|host| Some(Gid::v2_ipv4([192, 0, 2, host])));
    // An address handle cannot name an index beyond 255.
    let out_of_reach = [vec![other; 256], vec![ours]].concat();
    for gids in [vec![other], out_of_reach] {
        let made = pair.fabric.report().created[&Kind::Ah];
        pair.fabric.raise("a", Event::Gids(gids));
        pair.a.run(&mut c, |a, _| a.log.device.pop().is_some());
        pair.a.dial(&c);
        pair.a.run(&mut c, |a, _| !a.log.failed.is_empty());
        let error = pair.a.log.failed.remove(0);
        assert_mentions(&error.to_string(), &["a:1", "192.0.2.1", "no longer has"]);
        assert_eq!(pair.fabric.report().created[&Kind::Ah], made);
    }
    pair.fabric.raise("a", Event::Gids(vec![other, ours]));
    pair.transfer();
    drop(c);
    pair.finish();
}
