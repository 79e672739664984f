//! One iface with a peer in each dialect.

use std::fs;

use uct_ib_ud::{AtomicOp, Dialect, IfaceAddress, Notify, Rights, SendError, Width};
use ud_tests::world::{ID, Link, World};

use crate::process::{Load, Process, Program, address_file};

/// UCX's messages go through node 0 to node 1, and back the same way for UCX to check.
pub fn through_an_extended_peer(ucx: Program) {
    let (folder, load) = (tempfile::tempdir().unwrap(), Load::new(1, 500));
    let mut world = World::new(Link::Named, 2);
    let (near, far) = world.connect_both(0, 1);

    let own = world.address(0);
    let (device, iface) = own.to_ucx();
    let text = format!("{}:{}\n", hex::encode(device), hex::encode(iface));
    fs::write(address_file(folder.path(), 0), text).unwrap();
    let mut process = Process::start(ucx, folder.path(), 1, load, "early");
    let text = world.wait_for(|_| {
        assert!(!process.has_succeeded());
        fs::read_to_string(address_file(folder.path(), 1)).ok()
    });
    let (device, iface) = text.trim().split_once(':').unwrap();
    let [device, iface] = [device, iface].map(|part| hex::decode(part).unwrap());
    let stock = world[0].tx().connect(&IfaceAddress::from_ucx(&device, &iface).unwrap()).unwrap();

    for (node, from, to) in [(0, stock, near), (1, far, far), (0, near, stock)] {
        for message in world.receive(node, load.total() as usize) {
            assert_eq!(message.ep, from);
            world.send(node, to, &message.data);
        }
    }
    world.flush(0, stock);

    let mut tx = world[0].tx();
    assert_eq!(tx.ep_info(stock).unwrap().dialect, Some(Dialect::Stock));
    assert_eq!(tx.ep_info(near).unwrap().dialect, Some(Dialect::Extended));
    let place = tx.expose(vec![0; 8], Rights::ALL).unwrap().at(0);
    let add = tx.atomic(stock, place, Width::U64, AtomicOp::Add(1), Notify::NONE);
    assert_eq!(add, Err(SendError::Unsupported));
    assert!(matches!(tx.am_short(stock, ID, &[0; 5000]), Err(SendError::TooLarge { .. })));
    world.run_until(|_| process.has_succeeded());
}
