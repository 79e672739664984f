//! Opening a device, and failing to.

use std::collections::BTreeSet;
use std::io;

use uct_ib_ud::{Iface, LinkChoice};
use ud_tests::softverbs::{DeviceSpec, Fabric, Kind};
use ud_tests::station::{Station, on_device, roce};

use crate::{assert_mentions, infiniband_pair, refusal, warnings};

#[test]
fn each_set_up_call_that_fails_gives_one_error_and_leaks_nothing() {
    for errno in [libc::EIO, libc::ENOMEM] {
        let fabric = Fabric::new([roce("a", 1)]);
        let mut settings = on_device(&fabric, "a");
        // A broken device must not turn into a quiet choice of UDP.
        (settings.link, settings.net_devices) = (LinkChoice::Auto, Vec::new());
        settings.udp_address = Some([127, 0, 0, 1].into());
        let cause = io::Error::from_raw_os_error(errno).to_string();
        let mut calls = BTreeSet::new();
        for after in 0..100 {
            fabric.fail_call(after, errno);
            let opened = Iface::open(&settings).map(drop);
            fabric.assert_clean();
            let Some(call) = fabric.report().failed_call else {
                opened.unwrap();
                break;
            };
            assert_mentions(&opened.unwrap_err().to_string(), &[call.trim_matches('_'), &cause]);
            calls.insert(call);
        }
        assert_eq!(calls.len(), 12, "{calls:?}");
    }
}

#[test]
fn too_little_memlock_is_refused_with_the_bytes_needed_and_allowed() {
    let fabric = Fabric::new([DeviceSpec { memlock: 64 << 10, ..roce("a", 1) }]);
    let settings = on_device(&fabric, "a");
    let allowed = match uct_ib_ud::survey(&settings).memlock_limit {
        Some(limit) => format!("memlock allows {limit}"),
        None => "memlock is unlimited".into(),
    };
    let error = refusal(&settings);
    assert_mentions(&error, &["ibv_reg_mr", "bytes must be locked", &allowed]);
    let needed = error.split("at least ").nth(1).and_then(|rest| rest.split(' ').next());
    assert!(needed.unwrap().parse::<usize>().unwrap() > 64 << 10, "{error}");
    fabric.assert_clean();
}

#[test]
fn a_queue_beyond_the_memlock_limit_is_cut_short_and_leaves_room() {
    warnings::collect();
    let fabric = Fabric::new(infiniband_pair().map(|it| DeviceSpec { memlock: 8 << 20, ..it }));
    let [mut a, mut b] = ["a", "b"].map(|device| {
        let mut settings = on_device(&fabric, device);
        settings.rx_queue_len = 4096;
        Station::open(&settings)
    });
    let ep = a.connect(&mut b);
    (0..10).for_each(|_| a.transfer(ep, &mut b));
    assert_mentions(&warnings::text(), &["a:1", "receive queue", "memlock"]);
    assert!((512..2048).contains(&b.iface.tx().usage().receive_buffers));

    drop(a.iface.tx().alloc(1 << 20).unwrap());
    let mut second = Station::open(&on_device(&fabric, "b"));
    let ep = a.connect(&mut second);
    a.transfer(ep, &mut second);
    drop((a, b, second));
    fabric.assert_clean();
}

#[test]
fn a_device_is_shared_by_name_or_index_and_released_with_its_last_user() {
    let fabric = Fabric::new(infiniband_pair());
    let [mut one, mut two] = ["b:1", "1"].map(|device| Station::open(&on_device(&fabric, device)));
    assert_eq!(two.iface.capabilities().device, "b:1");
    let ep = one.connect(&mut two);
    one.transfer(ep, &mut two);
    let region = one.iface.tx().alloc(100).unwrap();
    drop((one, two));
    assert_eq!(fabric.report().live, [(Kind::Context, 1), (Kind::Pd, 1), (Kind::Mr, 1)].into());
    drop(region);
    fabric.assert_clean();
    assert_eq!(fabric.report().created[&Kind::Context], 1);
}
