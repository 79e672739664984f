//! GIDs, address handles, route headers, MTUs and partitions.

use std::net::Ipv6Addr;
use std::time::Duration;

use uct_ib_ud::{Failure, Token};
use ud_tests::softverbs::{DeviceSpec, Dropped, Event, Fabric, Fault, Gid, Kind};
use ud_tests::station::{Station, eventually, on_device, roce};

use crate::{Pair, assert_mentions, assert_released, infiniband_pair, refusal, roce_pair};

fn ipv6(prefix: u16, host: u8) -> Gid {
    Gid::v2_ipv6([prefix, 0, 0, 0, 0, 0, 0, host.into()])
}

#[test]
fn a_routable_roce_v2_gid_is_chosen_and_shown() {
    for (has_ipv4, chosen) in
        [(true, "GID 7 (RoCE v2 192.0.2.1)"), (false, "GID 4 (RoCE v2 fd00::1)")]
    {
        let device = |name, host| {
            let (local, global) = (ipv6(0xfe80, host), ipv6(0xfd00, host));
            let mut gids =
                vec![Some(local.v1()), Some(local), None, Some(global.v1()), Some(global)];
            let ipv4 = has_ipv4.then_some(Gid::v2_ipv4([192, 0, 2, host]));
            gids.extend([None, ipv4.map(Gid::v1), ipv4]);
            // Only a routable choice crosses subnets.
            DeviceSpec { subnet: host, ..DeviceSpec::roce(name, gids) }
        };
        let mut pair = Pair::new([device("a", 1), device("b", 2)]);
        assert_mentions(&pair.a.iface.capabilities().description, &[chosen]);
        pair.transfer();
        pair.finish();
    }
}

#[test]
fn a_blocked_address_handle_holds_up_no_other_peer() {
    let mut pair = Pair::new([roce("a", 1), roce("b", 2), roce("c", 3)]);
    let mut c = Station::open(&on_device(&pair.fabric, "c"));
    pair.fabric.inject("a", Fault::BlockCreateAh(true));
    let slow = pair.a.dial(&c);
    eventually(|| pair.fabric.report().blocked == 1);
    pair.transfer();
    assert!(!pair.a.log.connected.contains(&slow));

    pair.fabric.inject("a", Fault::BlockCreateAh(false));
    pair.a.transfer(slow, &mut c);
    drop(c);
    pair.finish();
}

#[test]
fn a_failed_address_handle_names_device_gids_and_cause() {
    let mut pair = Pair::new([roce("a", 1), roce("b", 2), roce("c", 3)]);
    let mut c = Station::open(&on_device(&pair.fabric, "c"));
    pair.fabric.inject("a", Fault::FailCreateAh(Some(libc::EHOSTUNREACH)));
    let ep = pair.a.dial(&c);
    pair.a.run(&mut c, |a, _| !a.log.failed.is_empty());
    pair.transfer();
    let [error] = &pair.a.log.failed[..] else { panic!("{:?}", pair.a.log.failed) };
    assert_eq!((error.ep, error.cause), (ep, Failure::Unreachable));
    assert_mentions(&error.to_string(), &["a:1", "192.0.2.1", "192.0.2.3", "No route to host"]);

    pair.fabric.inject("a", Fault::FailCreateAh(None));
    let again = pair.a.connect(&mut c);
    pair.a.transfer(again, &mut c);
    drop(c);
    pair.finish();
}

#[test]
fn on_infiniband_a_failed_address_handle_fails_the_connect_call() {
    let mut pair = Pair::new(infiniband_pair().into_iter().chain([DeviceSpec::infiniband("c", 3)]));
    let c = Station::open(&on_device(&pair.fabric, "c"));
    pair.fabric.inject("a", Fault::FailCreateAh(Some(libc::ENOMEM)));
    let error = pair.a.iface.tx().connect(&c.iface.address()).unwrap_err().to_string();
    assert_mentions(&error, &["ibv_create_ah", "a:1", "LID 3", "Cannot allocate memory"]);
    pair.transfer();
    drop(c);
    pair.finish();
}

#[test]
fn a_resolver_that_outlives_its_iface_releases_the_device() {
    let fabric = Fabric::new(roce_pair());
    let [mut a, b] = ["a", "b"].map(|device| Station::open(&on_device(&fabric, device)));
    fabric.inject("a", Fault::BlockCreateAh(true));
    a.dial(&b);
    eventually(|| fabric.report().blocked == 1);
    drop((a, b));
    assert_eq!(fabric.report().live, [(Kind::Context, 1), (Kind::Pd, 1)].into());
    fabric.inject("a", Fault::BlockCreateAh(false));
    assert_released(&fabric);
}

#[test]
fn after_a_mac_change_a_reconnect_resolves_afresh() {
    let mut pair = Pair::with(roce_pair(), |settings| settings.timeout = Duration::from_secs(3));
    pair.transfer();
    pair.fabric.inject("b", Fault::NewMac);
    pair.a.iface.tx().check(pair.ep, Token(0)).unwrap();
    pair.a.run(&mut pair.b, |a, _| !a.log.done.is_empty());
    assert!(pair.fabric.report().dropped[&Dropped::StaleHandle] > 0);

    pair.a.iface.tx().destroy(pair.ep);
    pair.ep = pair.a.connect(&mut pair.b);
    pair.transfer();
    pair.finish();
}

#[test]
fn a_peer_that_returns_with_another_mac_or_gid_is_reached_at_the_first_connect() {
    let mut pair = Pair::new([roce("a", 1), roce("b", 2), roce("spare", 3)]);
    let gid = |host| Event::Gids(vec![Some(Gid::v2_ipv4([192, 0, 2, host]))]);
    // The earlier endpoints stay, and with them the handles that have gone stale.
    let mut reconnect = |device, change: &dyn Fn(&Fabric)| {
        change(&pair.fabric);
        pair.b = Station::open(&on_device(&pair.fabric, device));
        pair.ep = pair.a.connect(&mut pair.b);
        pair.transfer();
    };
    reconnect("b", &|fabric| fabric.inject("b", Fault::NewMac));
    reconnect("b", &|fabric| fabric.raise("b", gid(4)));
    // The first address fails over to another port.
    reconnect("spare", &|fabric| fabric.raise("spare", gid(2)));
    assert!(pair.fabric.report().dropped[&Dropped::StaleHandle] > 0);
    pair.finish();
}

/// The device fills the undefined bytes, the SL and on RoCE the source LID at random.
#[test]
fn valid_datagrams_pass_whatever_their_undefined_fields_hold() {
    let framings: [fn(u8) -> Gid; 3] = [
        |host| Gid::v2_ipv4([192, 0, 2, host]),
        |host| Gid::v2_ipv4([69, 0, 0, host]).v1(),
        |host| ipv6(0xfd00, host),
    ];
    let roce =
        framings.map(|gid| [("a", 1), ("b", 2)].map(|(n, h)| DeviceSpec::roce(n, [Some(gid(h))])));
    for devices in roce.into_iter().chain([infiniband_pair()]) {
        let mut pair = Pair::new(devices);
        (0..5).for_each(|_| pair.transfer());
        for station in [&mut pair.a, &mut pair.b] {
            let drops = station.iface.tx().counters().drops;
            assert_eq!((drops.foreign, drops.wrong_sender), (0, 0));
        }
        pair.finish();
    }
}

#[test]
fn datagrams_for_another_gid_are_counted_and_dropped() {
    let mut pair = Pair::new(roce_pair());
    let other: Ipv6Addr = Gid::v2_ipv4([192, 0, 2, 9]).address;
    pair.fabric.inject("b", Fault::ForeignGid(Some(other)));
    assert!(pair.a.try_send(pair.ep, b"ours"));
    pair.a.run(&mut pair.b, |_, b| b.iface.tx().counters().drops.foreign > 0);
    assert!(pair.b.log.messages.is_empty());

    pair.fabric.inject("b", Fault::ForeignGid(None));
    pair.a.run(&mut pair.b, |_, b| b.log.messages == [b"ours"]);
    pair.finish();
}

#[test]
fn ends_that_differ_in_mtu_use_the_smaller() {
    for mtus in [[4096, 256], [1024, 4096]] {
        for mut devices in [infiniband_pair(), roce_pair()] {
            [devices[0].mtu, devices[1].mtu] = mtus;
            let mut pair = Pair::new(devices);
            let back = pair.b.connect(&mut pair.a);
            pair.transfer();
            pair.b.transfer(back, &mut pair.a);
            for (station, ep) in [(&mut pair.a, pair.ep), (&mut pair.b, back)] {
                assert_eq!(
                    station.iface.tx().ep_info(ep).unwrap().mtu as u32,
                    mtus[0].min(mtus[1])
                );
            }
            assert_eq!(pair.fabric.report().dropped.get(&Dropped::Mtu), None);
            pair.finish();
        }
    }
}

fn partitioned(a: &[u16], b: &[u16]) -> [DeviceSpec; 2] {
    let mut devices = infiniband_pair();
    (devices[0].pkeys, devices[1].pkeys) = (a.into(), b.into());
    devices
}

#[test]
fn partitions_other_than_the_default_work() {
    for devices in [partitioned(&[0, 0x7fff, 0x8005], &[0x8005]), partitioned(&[5], &[0, 0x8005])] {
        let mut pair = Pair::new(devices);
        pair.transfer();
        pair.finish();
    }
}

#[test]
fn partitions_that_cannot_work_are_refused_with_the_reason() {
    for (a, b, reason) in [(5, 5, "limited members"), (0x8005, 0x8006, "different partitions")] {
        let fabric = Fabric::new(partitioned(&[a], &[b]));
        let [mut a, b] = ["a", "b"].map(|device| Station::open(&on_device(&fabric, device)));
        let error = a.iface.tx().connect(&b.iface.address()).unwrap_err();
        assert_mentions(&error.to_string(), &[reason]);
        drop((a, b));
        fabric.assert_clean();
    }
    let fabric = Fabric::new(partitioned(&[0, 0x8000], &[0x8005]));
    assert_mentions(&refusal(&on_device(&fabric, "a")), &["a:1", "no partition"]);
    let mut settings = on_device(&fabric, "b");
    settings.pkey = Some(7);
    assert_mentions(&refusal(&settings), &["UCX_UD_PKEY", "0x8005"]);
    fabric.assert_clean();
}
