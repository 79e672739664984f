//! Devices that can do little, and work requests that fail.

use ud_tests::softverbs::{DeviceSpec, Fault};
use ud_tests::station::eventually;
use ud_tests::world::pattern;

use crate::{Pair, infiniband_pair};

#[test]
fn a_device_with_few_capabilities_works() {
    let cuts: [fn(&mut DeviceSpec); 5] = [
        |device| device.max_inline = 0,
        |device| device.max_inline = 32,
        |device| device.max_sge = 1,
        |device| device.completion_channels = false,
        |device| (device.max_qp_wr, device.max_cqe) = (16, 8),
    ];
    for chosen in cuts.chunks(1).chain([&[cuts[0], cuts[2], cuts[3], cuts[4]][..]]) {
        let mut devices = infiniband_pair();
        chosen.iter().for_each(|cut| devices.iter_mut().for_each(cut));
        let mut pair = Pair::new(devices);
        pair.transfer();
        pair.finish();
    }
}

#[test]
fn without_completion_events_background_progress_still_acknowledges() {
    let devices = infiniband_pair().map(|it| DeviceSpec { completion_channels: false, ..it });
    let mut pair = Pair::new(devices);
    for number in 0..10 {
        assert!(pair.a.try_send(pair.ep, &pattern(number, 100)));
        eventually(|| pair.a.is_flushed(pair.ep));
    }
    pair.b.poll();
    assert_eq!(pair.b.log.messages.len(), 10);
    pair.finish();
}

#[test]
fn a_refused_or_failed_work_request_loses_nothing() {
    let mut pair = Pair::new(infiniband_pair());
    for fault in [Fault::RefuseSendAfter, Fault::FailSendAfter, Fault::RefuseReceiveAfter] {
        for (after, device) in (0..12).flat_map(|after| [(after, "a"), (after, "b")]) {
            pair.fabric.inject(device, fault(after));
            pair.transfer();
        }
    }
    assert!(pair.a.iface.tx().counters().resends > 0);
    assert_eq!((&pair.a.log.device[..], &pair.b.log.device[..]), (&[][..], &[][..]));
    pair.finish();
}

#[test]
fn sends_that_were_queued_by_a_failed_call_are_not_left_with_the_device() {
    let mut pair = Pair::with(infiniband_pair(), |settings| settings.tx_queue_len = 8);
    for (after, device) in (0..12).flat_map(|after| [(after, "a"), (after, "b")]) {
        pair.fabric.inject(device, Fault::FailDoorbellAfter(after));
        pair.transfer();
    }
    assert!(pair.a.iface.tx().counters().resends > 0);
    pair.finish();
}

/// As on mlx5, where a UD send takes two of the places that the device counts.
#[test]
fn a_device_that_grants_less_than_it_reports_works() {
    let devices = infiniband_pair().map(|it| DeviceSpec { max_sends: 8192, max_ud_sge: 6, ..it });
    let max_inline = Pair::new(devices.clone()).a.iface.capabilities().max_inline;
    for (sends, sge) in [(16384, 2), (256, 8), (16384, 8)] {
        let mut pair =
            Pair::with(devices.clone(), |it| (it.tx_queue_len, it.tx_min_sge) = (sends, sge));
        assert_eq!(pair.a.iface.capabilities().max_inline, max_inline);
        pair.transfer();
        pair.finish();
    }
}
