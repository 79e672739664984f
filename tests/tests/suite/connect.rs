//! How connections are made and matched.

use std::collections::HashSet;

use uct_ib_ud::{Dialect, EpAddress, Error, Flush, Iface, PathIndex, SendError};
use ud_tests::world::{ID, Link};

use crate::case::{Case, expect_joined};

scenarios! { all, both:
    later_connects_adopt_what_the_peer_made,
    simultaneous_connects_pair_up_in_order,
    more_connects_than_the_send_queue_holds_do_not_block,
    connections_are_counted_for_each_peer_and_path,
    endpoints_connect_without_a_handshake,
    a_connect_beyond_the_limit_changes_nothing,
    a_stock_peer_is_spoken_to_in_its_dialect,
}
scenarios! { real, extended: an_iface_opens_as_its_settings_say }

fn later_connects_adopt_what_the_peer_made(case: Case) {
    let mut world = case.world(2);
    let eps = [world.connect(0, 1), world.connect(0, 1)];
    assert_ne!(eps[0], eps[1]);
    for ep in eps {
        world.send(0, ep, b"first");
        let passive = world.receive(1, 1)[0].ep;
        assert_eq!(world.connect(1, 0), passive);
        expect_joined(&mut world, ep, passive);
    }
    assert_eq!(world[1].tx().usage().eps, 2);
}

fn simultaneous_connects_pair_up_in_order(case: Case) {
    let mut world = case.world(2);
    let [first, second] = [(); 2].map(|()| (world.start_connect(0, 1), world.start_connect(1, 0)));
    expect_joined(&mut world, second.0, second.1);
    expect_joined(&mut world, first.0, first.1);
    for node in 0..2 {
        assert_eq!((world[node].tx().usage().eps, world[node].log.connected.len()), (2, 2));
    }
}

fn more_connects_than_the_send_queue_holds_do_not_block(case: Case) {
    let mut world = case.world(2);
    let eps: Vec<_> = (0..2000).map(|_| world.start_connect(0, 1)).collect();
    assert!(eps.iter().map(|ep| ep.index()).eq(0..2000));
    world.run_until(|world| world[0].tx().flush_all() == Flush::Done);
    assert!(eps.iter().all(|&ep| world[0].tx().ep_info(ep).unwrap().dialect == Some(case.dialect)));
    assert_eq!(world[1].tx().usage().eps, 2000);
}

fn connections_are_counted_for_each_peer_and_path(case: Case) {
    let mut world = case.world_with(3, |settings| settings.num_paths = Some(4));
    let mut eps = HashSet::new();
    for (peer, path) in (0..4).flat_map(|path| [(1, PathIndex(path)), (2, PathIndex(path))]) {
        let (own, other) = (world.address(0), world.address(peer));
        let near = world[0].tx().connect_via(&other, path).unwrap();
        let far = world[peer].tx().connect_via(&own, path).unwrap();
        world.send(peer, far, b"path");
        assert_eq!(world.receive(0, 1)[0].ep, near);
        assert!(eps.insert(near));
    }
    assert_eq!(world[0].tx().usage().eps, 8);
}

fn endpoints_connect_without_a_handshake(case: Case) {
    let mut world = case.world(2);
    let eps = [0, 1].map(|node| world[node].tx().create_ep().unwrap());
    assert_eq!(world[0].tx().am_short(eps[0], ID, &[]), Err(SendError::NotConnected));
    for node in 0..2 {
        let text = world[1 - node].tx().ep_address(eps[1 - node]).unwrap().to_string();
        let address: EpAddress = text.parse().unwrap();
        world[node].tx().connect_to_ep(eps[node], &address).unwrap();
        let again = world[node].tx().connect_to_ep_via(eps[node], &address, PathIndex(1));
        assert!(matches!(again, Err(Error::Usage(_))));
    }
    expect_joined(&mut world, eps[0], eps[1]);
    assert_eq!(world[0].tx().ep_info(eps[0]).unwrap().dialect, Some(case.dialect));
}

fn a_connect_beyond_the_limit_changes_nothing(case: Case) {
    let mut world = case.world_with(2, |settings| settings.max_num_eps = 2);
    let (a, b) = world.connect_both(0, 1);
    let (spare, address) = (world[0].tx().create_ep().unwrap(), world.address(1));
    assert!(matches!(world[0].tx().connect(&address), Err(Error::Limit { limit: 2, .. })));
    world[0].tx().destroy(spare);
    let (c, d) = world.connect_both(0, 1);
    expect_joined(&mut world, a, b);
    expect_joined(&mut world, c, d);
}

fn a_stock_peer_is_spoken_to_in_its_dialect(case: Case) {
    let mut world = case.world(1);
    world.add(|settings| settings.dialect = Dialect::Stock);
    let (a, b) = world.connect_both(0, 1);
    expect_joined(&mut world, a, b);
    assert_eq!(world[0].tx().ep_info(a).unwrap().dialect, Some(Dialect::Stock));
}

fn an_iface_opens_as_its_settings_say(case: Case) {
    let world = case.world(1);
    let mut settings = world.settings(0);
    settings.timer_backoff = 0.9;
    assert!(matches!(Iface::open(&settings), Err(Error::Setting(why)) if why.contains("BACKOFF")));
    settings.timer_backoff = 1.0;
    let second = Iface::open(&settings).unwrap();
    assert_eq!(second.capabilities().device, settings.net_devices[0]);
    let (first, other) = (world.address(0), second.address());
    assert_ne!(first, other);
    if !matches!(case.link, Link::Udp4 | Link::Udp6) {
        assert_eq!(first.to_ucx().0, other.to_ucx().0, "only the queue pair differs");
        assert!(second.capabilities().max_sge >= settings.tx_min_sge);
    }
}
