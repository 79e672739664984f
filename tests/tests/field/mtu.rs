//! Ends and paths that differ in the datagrams they carry.

use std::net::Ipv4Addr;

use uct_ib_ud::Failure;
use uct_ib_ud::sim::Impairments;
use ud_tests::cluster::{Cluster, MS};
use ud_tests::station::{Station, on_loopback};

use crate::{await_failure, note, notes, pair, settings};

#[test]
fn two_ends_agree_on_the_smaller_mtu() {
    for sizes in [[1024, 4096], [4096, 1024]] {
        let mut cluster = Cluster::default();
        let [a, b] = sizes.map(|size| cluster.add_with(&settings(|it| it.seg_size = size)));
        let message: Vec<_> = (0..50_000).map(|index| (index % 251) as u8).collect();
        for (from, to) in [(a, b), (b, a)] {
            let ep = cluster.start_connect(from, to);
            note(&mut cluster, from, ep, &message);
            cluster.run_for(MS);
            assert_eq!(cluster.tx(from).ep_info(ep).unwrap().mtu, 1024);
            assert_eq!(notes(&mut cluster, to), [&message[..]]);
            assert_eq!(cluster.tx(to).counters().drops.total(), 0);
        }
    }
}

#[test]
fn udp_starts_from_a_safe_size_and_probes_up_to_the_smaller_end() {
    const SAFE: usize = 1280 - 48 - KEY;
    const KEY: usize = 8;
    for sizes in [[8192, 8192], [8192, 3000], [3000, 8192]] {
        let [mut a, mut b] = sizes.map(|seg_size| {
            let mut settings = on_loopback();
            // A socket that is bound to loopback itself knows its path, and does not probe.
            settings.udp_address = Some(Ipv4Addr::UNSPECIFIED.into());
            (settings.net_devices, settings.seg_size) = (vec!["lo".into()], seg_size);
            Station::open(&settings)
        });
        let ep = a.connect(&mut b);
        let mtu = |station: &mut Station| station.iface.tx().ep_info(ep).unwrap().mtu;
        assert_eq!(mtu(&mut a), SAFE);
        a.transfer(ep, &mut b);
        a.run(&mut b, |a, _| mtu(a) == sizes[0].min(sizes[1]) - KEY);
        a.transfer(ep, &mut b);
        assert_eq!(b.iface.tx().counters().drops.foreign, 0);
    }
}

#[test]
fn a_path_that_begins_to_drop_large_datagrams_is_named_as_the_cause() {
    for len in [2000, 100_000] {
        let (mut cluster, a, b, ep) = pair();
        cluster.send(a, ep, 10, len);
        cluster.run_for(MS);
        assert_eq!(cluster.app(b).messages, 10);
        cluster.network.set_impairments(Impairments { path_mtu: Some(1500), ..Default::default() });
        cluster.send(a, ep, 10, len);
        assert_eq!(await_failure(&mut cluster, a).0, Failure::PathMtu);
        assert!(cluster.app(a).failed[0].to_string().contains("drops large datagrams"));
    }
}
