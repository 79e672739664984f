//! The software device's own tests: it must catch what it claims to, and misbehave as it is told.

#![allow(unsafe_code)]

mod port;
#[path = "../../../uct-ib-ud/src/link/verbs/sys/mod.rs"]
#[allow(dead_code, unexpected_cfgs)]
mod sys;

use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::thread;

use port::{DEPTH, OUTBOX, Port, call, is_readable};
use sys::ibv_wc_status::*;
use sys::*;
use ud_tests::softverbs::{DeviceSpec, Dropped, Event, Fabric, Fault, Gid};

/// Two ports, the first aimed at the second, which has a receive posted.
fn connect(a: DeviceSpec, b: DeviceSpec) -> (Fabric, Port, Port) {
    let gid = b.gids[0].filter(|_| b.lid.is_none()).map(|gid| gid.address);
    let fabric = Fabric::new([a, b]);
    let (mut a, mut b) = (Port::open(&fabric, c"a").unwrap(), Port::open(&fabric, c"b").unwrap());
    a.aim(2, gid).unwrap();
    b.expect();
    (fabric, a, b)
}

fn infiniband() -> (Fabric, Port, Port) {
    connect(DeviceSpec::infiniband("a", 1), DeviceSpec::infiniband("b", 2))
}

fn roce(a: Gid, b: Gid) -> (Fabric, Port, Port) {
    connect(DeviceSpec::roce("a", [Some(a)]), DeviceSpec::roce("b", [Some(b), None]))
}

fn ipv4(host: u8) -> Gid {
    Gid::v2_ipv4([192, 0, 2, host])
}

/// Sends one datagram, and gives the reason if it was dropped.
fn dropped(fabric: &Fabric, from: &mut Port, to: u32, len: u32) -> Option<Dropped> {
    let before = fabric.report().dropped;
    from.send(to, 1, len);
    assert_eq!(from.poll().unwrap().status, IBV_WC_SUCCESS);
    let mut after = fabric.report().dropped.into_iter();
    after.find(|(why, count)| before.get(why) != Some(count)).map(|(why, _)| why)
}

#[test]
fn a_datagram_arrives_and_nothing_leaks() {
    let (fabric, mut a, mut b) = infiniband();
    a.buffer[OUTBOX..][..2].copy_from_slice(b"hi");
    a.send(b.number, 1, 2);
    let wc = b.poll().unwrap();
    assert_eq!((wc.status, wc.byte_len, wc.src_qp, wc.slid, wc.wc_flags), (0, 42, a.number, 1, 0));
    assert_eq!(&b.buffer[40..42], b"hi");
    assert_eq!(fabric.report().live.values().sum::<u64>(), 13);
    drop((a, b));
    fabric.assert_clean();
}

#[test]
fn a_buffer_is_read_late_unless_the_receiver_sleeps() {
    let (fabric, mut a, mut b) = infiniband();
    a.send(b.number, 1, 1);
    a.buffer[OUTBOX] = 9;
    assert!(b.poll().is_some());
    assert_eq!(b.buffer[40], 9);
    assert_eq!(fabric.violations(), ["changed a send buffer while it was posted"]);

    b.expect();
    let fd = b.arm();
    assert!(!is_readable(fd));
    a.send(b.number, 1, 1);
    assert!(is_readable(fd));
    assert_eq!(call!(b, ibv_get_cq_event(b.channel, &mut null_mut(), &mut null_mut())), 0);
    drop(b);
    assert_eq!(fabric.violations(), ["destroyed Cq with unacknowledged events"]);
}

#[test]
fn only_a_polled_completion_frees_send_slots() {
    let (fabric, mut a, mut b) = infiniband();
    assert_eq!(a.send(b.number, DEPTH as usize, 1), 4);
    b.poll().unwrap();
    assert_eq!(a.send(b.number, 1, 1), 0);
    assert_eq!(fabric.violations(), ["posted to a full send queue"]);
    a.poll().unwrap();
    fabric.inject("a", Fault::RefuseSendAfter(3));
    assert_eq!(a.send(b.number, DEPTH as usize, 1), 3);
}

#[test]
fn early_and_repeated_teardown_is_recorded() {
    let (fabric, mut a, b) = infiniband();
    a.send(b.number, 1, 1);
    a.aim(2, None).unwrap();
    assert_eq!(call!(a, ibv_destroy_cq(a.cq)), libc::EBUSY);
    call!(a, ibv_dereg_mr(a.mr));
    assert_eq!(a.poll().unwrap().status, IBV_WC_LOC_PROT_ERR);
    drop(a);
    let expected = [
        "destroyed Ah that a posted request needs",
        "destroyed Cq before the objects that use it",
        "destroyed Mr that a posted request needs",
        "sent from memory that its lkey does not cover",
        "used Mr that does not exist",
    ];
    assert_eq!(fabric.violations(), expected);
}

#[test]
fn the_grh_has_the_form_of_its_address_family() {
    let (fabric, mut a, mut b) = roce(ipv4(1), ipv4(2));
    fabric.inject("b", Fault::ForeignGid(Some(ipv4(9).address)));
    a.send(b.number, 1, 1);
    assert_eq!(b.poll().unwrap().wc_flags, ibv_wc_flags::IBV_WC_GRH.0);
    assert_ne!(b.buffer[..20], [0; 20]);
    assert_eq!((b.buffer[20], &b.buffer[32..40]), (0x45, &[192, 0, 2, 1, 192, 0, 2, 9][..]));
    let words = b.buffer[20..40].chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1]));
    assert_eq!(words.sum::<u32>() % 0xffff, 0, "the IPv4 checksum");

    let ipv6 = |host| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host);
    let (_fabric, mut a, mut b) = roce(Gid::v2_ipv6(ipv6(1)), Gid::v2_ipv6(ipv6(2)));
    a.send(b.number, 1, 1);
    b.poll().unwrap();
    assert_eq!(
        (b.buffer[0], &b.buffer[8..40]),
        (0x60, &[ipv6(1).octets(), ipv6(2).octets()].concat()[..])
    );
}

#[test]
fn handles_go_stale_block_and_fail() {
    let (fabric, mut a, b) = roce(ipv4(1), ipv4(2));
    fabric.inject("b", Fault::NewMac);
    assert_eq!(dropped(&fabric, &mut a, b.number, 1), Some(Dropped::StaleHandle));
    assert_eq!(a.aim(0, Some(ipv4(3).address)).unwrap_err().raw_os_error(), Some(libc::ETIMEDOUT));

    fabric.inject("a", Fault::BlockCreateAh(true));
    thread::scope(|scope| {
        scope.spawn(|| {
            let was_blocked = (0..1_000_000).any(|_| fabric.report().blocked == 1);
            fabric.inject("a", Fault::BlockCreateAh(false));
            assert!(was_blocked);
        });
        a.aim(0, Some(ipv4(2).address)).unwrap();
    });
    assert_eq!(dropped(&fabric, &mut a, b.number, 1), None);
}

#[test]
fn each_check_on_the_way_drops_for_its_own_reason() {
    let small = DeviceSpec { mtu: 256, pkeys: vec![0x7fff], ..DeviceSpec::infiniband("b", 2) };
    let (fabric, mut a, b) = connect(DeviceSpec::infiniband("a", 1), small);
    let mut send = |to, len| dropped(&fabric, &mut a, to, len);
    assert_eq!(send(b.number, 257), Some(Dropped::Mtu));
    assert_eq!(send(b.number + 1, 1), Some(Dropped::NoQp));
    assert_eq!(send(b.number, 256), None);
    assert_eq!(send(b.number, 1), Some(Dropped::NoReceive));
    fabric.inject("a", Fault::Loss(1.0));
    assert_eq!(send(b.number, 1), Some(Dropped::Loss));
    fabric.raise("a", Event::Pkeys(vec![0x7fff]));
    assert_eq!(send(b.number, 1), Some(Dropped::Pkey));
    fabric.raise("b", Event::PortDown);
    assert_eq!(send(b.number, 1), Some(Dropped::PortDown));
    fabric.raise("b", Event::Lid(3));
    assert_eq!(send(b.number, 1), Some(Dropped::NoRoute));
    fabric.raise("a", Event::SubnetManager);
    assert_eq!(send(b.number, 1), Some(Dropped::StaleHandle));
    assert_eq!(a.events(), [IBV_EVENT_PKEY_CHANGE, IBV_EVENT_SM_CHANGE]);
    assert_eq!(b.events(), [IBV_EVENT_PORT_ERR, IBV_EVENT_LID_CHANGE]);
}

#[test]
fn errors_flush_the_queues() {
    let (fabric, mut a, mut b) = infiniband();
    fabric.inject("a", Fault::FailSendAfter(0));
    a.send(b.number, 2, 1);
    assert_eq!(a.poll().unwrap().status, IBV_WC_GENERAL_ERR);
    assert_eq!(a.poll().unwrap().status, IBV_WC_WR_FLUSH_ERR);
    a.modify(ibv_qp_state::IBV_QPS_RTS, ibv_qp_attr_mask(0)).unwrap();

    fabric.raise("b", Event::QpError);
    assert_eq!(b.poll().unwrap().status, IBV_WC_WR_FLUSH_ERR);
    assert_eq!(dropped(&fabric, &mut a, b.number, 1), Some(Dropped::NoQp));
    fabric.raise("a", Event::CqError);
    fabric.raise("b", Event::Fatal);
    assert_eq!(a.events(), [IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL]);
    assert_eq!(b.events(), [IBV_EVENT_QP_FATAL, IBV_EVENT_DEVICE_FATAL]);
    drop((a, b));
    fabric.assert_clean();
}

#[test]
fn each_set_up_call_can_fail() {
    let tight = DeviceSpec { memlock: 4096, ..DeviceSpec::infiniband("b", 2) };
    let fabric = Fabric::new([DeviceSpec::infiniband("a", 1), tight]);
    let errno = |name| Port::open(&fabric, name).err().and_then(|error| error.raw_os_error());
    assert_eq!(errno(c"b"), Some(libc::ENOMEM));
    for after in 0..=10 {
        fabric.fail_call(after, libc::EACCES);
        assert_eq!(errno(c"a"), (after < 10).then_some(libc::EACCES));
        assert_eq!(fabric.report().failed_call.is_some(), after < 10);
        fabric.assert_clean();
    }
}
